"""Jobs with special layers, losses and optimizers."""

import torch
from job import BATCH, IMAGES, Job, Model, job, mlp, with_slope
from torch import nn


def _rows(width, *counts):
    return [(torch.randn(n, width),) for n in counts]


def _trainer(net, optimizer):
    def step(self, x):
        self.optimizer.zero_grad()
        (loss := (self.net(x) - 1).square().mean()).backward()
        self.optimizer.step()
        return loss.detach()

    return Job(Model(step, net=net, optimizer=optimizer), _rows(4, 5, 9, 3, 6), [BATCH])


@job("geotorch")
def orthogonal_training():
    """Successive steps of Adam on a layer that stays orthogonal"""
    import geotorch

    geotorch.orthogonal(net := nn.Linear(4, 3), "weight")
    return _trainer(net, torch.optim.Adam(net.parameters(), 0.05))


@job("schedulefree")
def schedule_free_training():
    """Successive steps of schedule-free AdamW, through its warm-up"""
    from schedulefree import AdamWScheduleFree

    optimizer = AdamWScheduleFree((net := mlp(4, 6, 2)).parameters(), lr=0.05, warmup_steps=2)
    optimizer.train()
    return _trainer(net, optimizer)


@job("geoopt")
def hyperbolic_distance():
    """The gradient of distances in the Poincaré ball"""
    import geoopt

    def spread(self, x):
        points = self.ball.expmap0(x / 3)
        return self.ball.dist(points, self.ball.weighted_midpoint(points))

    return Job(with_slope(spread, ball=geoopt.PoincareBall()), _rows(3, 4, 7), [{0: "points"}])


@job("sinabs")
def leaky_neurons():
    """The surrogate gradient of leaky integrate-and-fire neurons"""
    import sinabs
    from sinabs.layers import LIF

    def spikes(self, x):
        sinabs.reset_states(self.net)
        return self.net(x)

    net = nn.Sequential(nn.Linear(3, 4), LIF(tau_mem=5.0, norm_input=False))
    inputs = [(2 * torch.rand(2, n, 3),) for n in (6, 11)]
    return Job(with_slope(spikes, net=net), inputs, [{1: "time"}])


@job("pytorch-msssim")
def multiscale_similarity():
    """The gradient of the multi-scale structural similarity"""
    from pytorch_msssim import ms_ssim

    def similarity(self, x, y):
        return ms_ssim(x, y, data_range=1, win_size=3)

    images = [torch.rand(n, 1, h, w) for n, h, w in ((2, 40, 44), (3, 51, 37))]
    return Job(
        with_slope(similarity), [(x, x + torch.rand_like(x) / 5) for x in images], [IMAGES] * 2
    )


@job("entmax")
def sparse_attention():
    """Sparsemax, 1.5-entmax and entmax by bisection, and their gradient"""
    from entmax import entmax15, entmax_bisect, sparsemax

    def weights(self, x):
        return torch.stack([sparsemax(x, -1), entmax15(x, -1), entmax_bisect(x, 1.3)]).square()

    inputs = [(torch.randn(n, m),) for n, m in ((3, 5), (2, 9))]
    return Job(with_slope(weights), inputs, [{0: "batch", 1: "keys"}])


@job("vector-quantize-pytorch")
def residual_quantisation():
    """Successive calls of a residual quantiser that learns its codebooks, with the gradient"""
    from vector_quantize_pytorch import ResidualVQ

    def loss(self, x):
        quantised, _, commitment = self.net(x)
        return quantised.square().mean() + commitment.sum()

    model = with_slope(loss, net=ResidualVQ(dim=4, num_quantizers=2, codebook_size=6)).train()
    return Job(model, [(torch.randn(1, n, 4),) for n in (20, 31, 12)], [{1: "length"}])


@job("ncps")
def liquid_network():
    """A liquid time-constant network's sensitivity to its time series"""
    from ncps.torch import LTC
    from ncps.wirings import AutoNCP

    model = with_slope(lambda self, x: self.net(x)[0], net=LTC(3, AutoNCP(8, 2)))
    inputs = [(torch.randn(n, length, 3),) for n, length in ((2, 4), (3, 9))]
    return Job(model, inputs, [{0: "batch", 1: "time"}])


@job("diffsort")
def soft_sorting():
    """The gradient through a relaxed bitonic sorting network"""
    from diffsort import DiffSortNet

    net = DiffSortNet("bitonic", 8, steepness=5)
    return Job(
        with_slope(lambda self, x: self.net(x)[1].square(), net=net), _rows(8, 2, 5), [BATCH]
    )


@job("torchsurv")
def cox_loss():
    """The gradient of Cox's partial likelihood, with and without tied times"""
    from torchsurv.loss import cox

    def loss(self, hazard, event, time):
        return cox.neg_partial_log_likelihood(hazard, event, time)

    times = 1 + torch.rand(8), torch.randint(1, 5, (13,)).float()
    inputs = [(torch.randn(len(t), 1), torch.arange(len(t)) % 3 > 0, t) for t in times]
    return Job(with_slope(loss), inputs, [BATCH] * 3)
