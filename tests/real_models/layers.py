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


@job("egnn-pytorch")
def equivariant_forces():
    """An equivariant graph network on nearest neighbours, and its gradient for the positions"""
    from egnn_pytorch import EGNN_Network

    def energy(self, positions, kinds, mask):
        return self.net(kinds, positions, mask=mask)[0].square()

    net = EGNN_Network(num_tokens=5, dim=8, depth=2, num_nearest_neighbors=3)
    sizes = (2, 6), (3, 9)
    inputs = [(torch.randn(*n, 3), torch.randint(5, n), torch.rand(n) < 0.9) for n in sizes]
    return Job(with_slope(energy, net=net), inputs, [{0: "batch", 1: "atoms"}] * 3)


@job("vit-pytorch")
def vision_transformer():
    """A vision transformer's saliency, for images up to its size"""
    from vit_pytorch import ViT

    net = ViT(image_size=32, patch_size=8, num_classes=4, dim=16, depth=2, heads=2, mlp_dim=16)
    model = with_slope(lambda self, x: self.net(x).amax(1), net=net)
    return Job(model, [(torch.rand(2, 3, 32, 32),), (torch.rand(3, 3, 16, 24),)], [IMAGES])


@job("FrEIA")
def invertible_network():
    """The score of an invertible network with affine couplings"""
    from FrEIA.framework import SequenceINN
    from FrEIA.modules import AllInOneBlock

    def log_density(self, x):
        z, log_determinant = self.net(x)
        return log_determinant - z.square().sum(1) / 2

    net = SequenceINN(4)
    for _ in range(3):
        net.append(AllInOneBlock, subnet_constructor=lambda a, b: mlp(a, 8, b), permute_soft=True)
    return Job(with_slope(log_density, net=net), _rows(4, 5, 9), [BATCH])


@job("coral-pytorch")
def ordinal_regression():
    """The gradient of the conditional ordinal loss, which picks rows by their labels"""
    from coral_pytorch.losses import corn_loss

    model = with_slope(lambda self, x, y: corn_loss(self.net(x), y, 5), net=mlp(3, 8, 4))
    inputs = [(torch.randn(n, 3), torch.randint(top, (n,))) for n, top in ((12, 5), (6, 2))]
    return Job(model, inputs, [BATCH] * 2)


@job("pytorch-optimizer")
def projected_adam():
    """Successive steps of AdamP, which projects the updates of scale-invariant weights"""
    from pytorch_optimizer import AdamP

    net = mlp(4, 8, 3)
    return _trainer(net, AdamP(net.parameters(), 0.05, weight_decay=0.01))


def _on_sequences(net, *lengths):
    def output(self, x):
        y = self.net(x)
        return y[0].square().mean() + y[1] if isinstance(y, tuple) else y.square()

    inputs = [(torch.randn(n, length, 16),) for n, length in zip((2, 3), lengths, strict=True)]
    return Job(with_slope(output, net=net), inputs, [{0: "batch", 1: "length"}])


@job("linformer")
def projected_attention():
    """A Linformer's sensitivity to its sequence"""
    from linformer import Linformer

    return _on_sequences(Linformer(dim=16, seq_len=16, depth=1, heads=2, k=4), 12, 16)


@job("local-attention")
def windowed_attention():
    """The sensitivity of causal attention in local windows"""
    from local_attention import LocalMHA

    return _on_sequences(LocalMHA(dim=16, window_size=4, dim_head=8, heads=2, causal=True), 10, 16)


@job("nystrom-attention")
def landmark_attention():
    """The sensitivity of attention by Nyström's method"""
    from nystrom_attention import NystromAttention

    return _on_sequences(NystromAttention(dim=16, dim_head=8, heads=2, num_landmarks=4), 10, 16)


@job("mixture-of-experts")
def sparse_experts():
    """The sensitivity of a mixture of experts with a capacity, and of its balancing loss"""
    from mixture_of_experts import MoE

    net = MoE(dim=16, num_experts=4, hidden_dim=8, second_policy_eval="all")
    return _on_sequences(net, 10, 21)


def _table(*counts):
    return [(torch.randn(n, 3), torch.randint(4, (n, 2))) for n in counts]


@job("tab-transformer-pytorch")
def tabular_transformer():
    """A TabTransformer's sensitivity to its continuous columns"""
    from tab_transformer_pytorch import TabTransformer

    sizes = {"num_continuous": 3, "dim": 8, "depth": 1, "heads": 2}
    net = TabTransformer(categories=(4, 5), mlp_act=nn.ReLU(), **sizes)
    model = with_slope(lambda self, x, kinds: self.net(kinds, x), net=net)
    return Job(model, _table(4, 7), [BATCH] * 2)


@job("rtdl-revisiting-models")
def feature_tokens():
    """An FT-Transformer's sensitivity to its continuous columns"""
    from rtdl_revisiting_models import FTTransformer

    sizes = FTTransformer.get_default_kwargs(1)
    net = FTTransformer(n_cont_features=3, cat_cardinalities=[4, 5], d_out=1, **sizes)
    model = with_slope(lambda self, x, kinds: self.net(x, kinds), net=net)
    return Job(model, _table(4, 7), [BATCH] * 2)


@job("mixture-density-nets")
def mixture_density():
    """The gradient of a mixture density network's likelihood"""
    from mixture_density_nets import MDN, MDDistribution

    model = with_slope(lambda self, x, y: MDDistribution(*self.net(x)).nll(y), net=MDN(4, 2, 3))
    return Job(model, [(torch.randn(n, 4), torch.randn(n, 2)) for n in (5, 9)], [BATCH] * 2)


@job("torchlie")
def relative_pose():
    """The gradient of a pose's error on SE(3), through its exponential and logarithm"""
    from torchlie.functional import SE3

    def error(self, twist, target):
        return SE3.log(SE3.compose(SE3.inv(SE3.exp(twist)), SE3.exp(target))).square()

    inputs = [(torch.randn(n, 6).double(), torch.randn(n, 6).double()) for n in (4, 7)]
    return Job(with_slope(error), inputs, [BATCH] * 2)


@job("performer-pytorch")
def random_feature_attention():
    """The sensitivity of attention by random features"""
    from performer_pytorch import SelfAttention

    return _on_sequences(SelfAttention(dim=16, heads=2, dim_head=8), 10, 17)


@job("conformer")
def convolution_and_attention():
    """The sensitivity of a Conformer block"""
    from conformer import ConformerBlock

    # It ends in a layer norm, so the sum of its squares is constant.
    block = ConformerBlock(dim=16, dim_head=8, heads=2, conv_kernel_size=5)
    return _on_sequences(nn.Sequential(block, nn.Tanh()), 10, 17)


@job("minGRU-pytorch")
def minimal_recurrence():
    """The sensitivity of a minimal GRU, through its parallel scan"""
    from minGRU_pytorch import minGRU

    return _on_sequences(minGRU(16), 10, 17)


@job("s5-pytorch")
def state_space_layer():
    """The sensitivity of an S5 layer, through its associative scan"""
    from s5 import S5

    net = S5(16, 8)
    model = with_slope(lambda self, x: self.net(x).square(), net=net)
    return Job(model, [(torch.randn(n, 10, 16),) for n in (2, 3)], [BATCH])


@job("slot-attention")
def slots():
    """The sensitivity of slot attention, from seeded slots"""
    from slot_attention import SlotAttention

    def attend(self, x):
        torch.manual_seed(0)
        return self.net(x).square()

    model = with_slope(attend, net=SlotAttention(num_slots=3, dim=16, iters=3))
    return Job(model, [(torch.randn(2, n, 16),) for n in (10, 17)], [{1: "length"}])


@job("mlp-mixer-pytorch")
def mixer():
    """An MLP-Mixer's saliency"""
    from mlp_mixer_pytorch import MLPMixer

    net = MLPMixer(image_size=16, channels=3, patch_size=4, dim=8, depth=2, num_classes=4)
    model = with_slope(lambda self, x: self.net(x).amax(1), net=net)
    return Job(model, [(torch.rand(n, 3, 16, 16),) for n in (2, 3)], [BATCH])


@job("torch-optimizer")
def layerwise_adaptation():
    """Successive steps of LAMB, with its trust ratio"""
    from torch_optimizer import Lamb

    net = mlp(4, 8, 3)
    return _trainer(net, Lamb(net.parameters(), 0.05))


@job("madgrad")
def dual_averaging():
    """Successive steps of MADGRAD"""
    from madgrad import MADGRAD

    net = mlp(4, 8, 3)
    return _trainer(net, MADGRAD(net.parameters(), 0.05))
