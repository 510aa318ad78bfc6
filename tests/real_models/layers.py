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


def _sensitivity(net, inputs, dynamic):
    return Job(with_slope(lambda self, x: self.net(x).square(), net=net), inputs, [dynamic])


@job("lion-pytorch")
def sign_momentum_training():
    """Successive steps of Lion"""
    from lion_pytorch import Lion

    return _trainer(net := mlp(4, 6, 2), Lion(net.parameters(), lr=0.01, weight_decay=0.01))


@job("julius")
def resampled_bands():
    """The gradient through resampling and a split into bands"""
    import julius

    net = nn.Sequential(julius.ResampleFrac(3, 2), julius.SplitBands(8000, n_bands=3))
    inputs = [(torch.randn(n, length),) for n, length in ((2, 300), (3, 451))]
    return _sensitivity(net, inputs, {0: "batch", 1: "samples"})


@job("pytorch-tcn")
def causal_convolutions():
    """A temporal convolutional network's sensitivity to its time series"""
    from pytorch_tcn import TCN

    inputs = [(torch.randn(n, 3, length),) for n, length in ((2, 10), (3, 25))]
    return _sensitivity(TCN(3, [4, 4], causal=True), inputs, {0: "batch", 2: "time"})


@job("efficientnet-pytorch")
def same_padding():
    """The gradient of EfficientNet's first features, with padding for any image size"""
    from efficientnet_pytorch import EfficientNet
    from efficientnet_pytorch.utils import get_model_params

    blocks, settings = get_model_params("efficientnet-b0", {"image_size": None, "num_classes": 4})
    inputs = [(torch.randn(n, 3, h, w),) for n, h, w in ((2, 32, 32), (1, 45, 38))]
    return _sensitivity(EfficientNet(blocks[:2], settings), inputs, IMAGES)


@job("pytorch-tabnet")
def table_sensitivity():
    """TabNet's sensitivity to its columns"""
    from pytorch_tabnet.tab_network import TabNet

    net = TabNet(5, 2, group_attention_matrix=torch.eye(5))
    return Job(with_slope(lambda self, x: self.net(x)[0], net=net), _rows(5, 6, 300), [BATCH])


@job("siren-pytorch")
def implicit_surface():
    """The normals of a sinusoidal network's level sets"""
    from siren_pytorch import SirenNet

    return _sensitivity(SirenNet(3, 16, 1, num_layers=3), _rows(3, 4, 9), {0: "points"})


@job("mambapy")
def selective_scan():
    """Mamba's sensitivity to its sequence, through its parallel scan"""
    from mambapy.mamba import Mamba, MambaConfig

    inputs = [(torch.randn(n, 12, 8),) for n in (2, 3)]
    return _sensitivity(Mamba(MambaConfig(d_model=8, n_layers=1)), inputs, BATCH)


@job("perceiver-pytorch")
def latent_attention():
    """A Perceiver's saliency, for any image size"""
    from perceiver_pytorch import Perceiver

    sizes = {"num_latents": 4, "latent_dim": 8, "latent_heads": 2, "num_classes": 3}
    net = Perceiver(num_freq_bands=2, depth=1, max_freq=10.0, **sizes)
    inputs = [(torch.randn(n, h, w, 3),) for n, h, w in ((2, 4, 5), (3, 7, 6))]
    return _sensitivity(net, inputs, {0: "batch", 1: "height", 2: "width"})


@job("dsntnn")
def keypoint_loss():
    """The gradient of a keypoint's distance and its heat map's divergence"""
    import dsntnn

    def loss(self, scores, target):
        heat = dsntnn.flat_softmax(scores)
        distance = dsntnn.euclidean_losses(dsntnn.dsnt(heat), target)
        return dsntnn.average_loss(distance + dsntnn.js_reg_losses(heat, target, sigma_t=1.0))

    sizes = (2, 6, 5), (3, 9, 8)
    inputs = [(torch.randn(n, 2, h, w), torch.rand(n, 2, 2) - 0.5) for n, h, w in sizes]
    return Job(with_slope(loss), inputs, [IMAGES, BATCH])
