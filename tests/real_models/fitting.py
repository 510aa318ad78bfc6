"""Jobs that fit, search or average: least squares, planners, optimizers and losses."""

import torch
from job import BATCH, IMAGES, Job, Model, job, mlp, with_slope
from torch import nn


def _batches(*sizes):
    return [(torch.randn(n, 3), torch.randn(n, 1)) for n in sizes]


def _trainer(make_optimizer):
    def step(self, x, y):
        self.optimizer.zero_grad()
        (loss := (self.net(x) - y).square().mean()).backward()
        self.optimizer.step()
        return loss.detach()

    net = mlp(3, 8, 1)
    model = Model(step, net=net, optimizer=make_optimizer(net.parameters()))
    return Job(model, _batches(4, 7, 2, 5), [BATCH] * 2)


def _trainer_with_closure(make_optimizer):
    def step(self, x, y):
        def closure():
            self.optimizer.zero_grad()
            loss = (self.net(x) - y).square().mean()
            if loss.requires_grad:
                loss.backward()
            return loss

        torch.manual_seed(0)
        self.optimizer.step(closure)
        return self.net(x).detach()

    net = nn.Linear(3, 1).double()
    model = Model(step, net=net, optimizer=make_optimizer(net.parameters()))
    return Job(model, [(x.double(), y.double()) for x, y in _batches(8, 12, 6)], [BATCH] * 2)


@job("torchimize")
def damped_least_squares():
    """An exponential decay, fitted by the Levenberg-Marquardt method"""
    from torchimize.functions import lsq_lma

    def fit(self, t, y):
        def residuals(p):
            return p[0] * (-p[1] * t).exp() - y

        def jacobian(p):
            return torch.stack([(-p[1] * t).exp(), -t * p[0] * (-p[1] * t).exp()], 1)

        return lsq_lma(t.new_ones(2), residuals, jacobian, max_iter=20)[-1]

    times = [torch.linspace(0, 2, n, dtype=torch.float64) for n in (9, 30)]
    inputs = [
        (t, k * (-t * k / 2).exp() + 0.01 * torch.randn_like(t)) for k, t in enumerate(times, 3)
    ]
    return Job(Model(fit), inputs, [{0: "points"}] * 2, takes_gradients=False)


@job("ncg-optimizer")
def nonlinear_conjugate_gradients():
    """Successive steps of conjugate gradients, with Armijo's line search

    Its state changes its structure, and its line search cannot be staged for each.
    """
    from ncg_optimizer import BASIC

    return _trainer_with_closure(lambda weights: BASIC(weights, method="PRP", line_search="Armijo"))


@job("torch-pso")
def particle_swarm():
    """Successive steps of a particle swarm over a layer's weights

    It seeds the generator in a call whose state changes its structure.
    """
    from torch_pso import ParticleSwarmOptimizer

    return _trainer_with_closure(lambda weights: ParticleSwarmOptimizer(weights, num_particles=4))


@job("TorchCRF")
def masked_viterbi():
    """The likelihood and the Viterbi paths of a conditional random field"""
    from TorchCRF import CRF

    def decode(self, scores):
        mask = torch.ones(scores.shape[:2], dtype=torch.bool)
        paths = torch.tensor(self.crf.viterbi_decode(scores, mask))
        return paths, self.crf(scores, paths, mask).detach()

    inputs = [(torch.randn(2, length, 4),) for length in (5, 9)]
    return Job(Model(decode, crf=CRF(4)), inputs, [{1: "length"}], takes_gradients=False)


@job("torchdr")
def doubly_stochastic_affinity():
    """The affinities of points, balanced by Sinkhorn's iteration"""
    from torchdr import SinkhornAffinity

    model = Model(lambda self, x: self.affinity(x), affinity=SinkhornAffinity(eps=2.0, tol=1e-9))
    inputs = [(torch.randn(n, 3, dtype=torch.float64),) for n in (6, 15)]
    return Job(model, inputs, [{0: "points"}], takes_gradients=False)


@job("mpc")
def linear_quadratic_control():
    """The controls of a linear system with a quadratic cost, by iterative LQR"""
    from mpc import mpc

    steps, like = 4, {"dtype": torch.float64}
    weights = torch.eye(3, **like).repeat(steps, 2, 1, 1)
    dynamics = torch.tensor([[1, 0.1, 0], [0, 1, 0.1]], **like).repeat(steps - 1, 2, 1, 1)

    def plan(self, start):
        cost = mpc.QuadCost(weights, torch.zeros(steps, 2, 3, **like))
        return self.planner(start, cost, mpc.LinDx(dynamics))[1]

    model = Model(plan, planner=mpc.MPC(2, 1, steps, lqr_iter=5, verbose=-1, n_batch=2))
    inputs = [(torch.randn(2, 2, **like),) for _ in range(2)]
    return Job(model, inputs, [{}], takes_gradients=False)


@job("torch-levenberg-marquardt")
def second_order_training():
    """Successive Levenberg-Marquardt steps on a small network

    Its weights are views of one flat tensor, which it writes to.
    """
    import torch_levenberg_marquardt as tlm

    def step(self, x, y):
        return self.trainer.training_step(x, y)[1].detach()

    net = mlp(3, 3, 1).double()
    trainer = tlm.training.LevenbergMarquardtModule(net, tlm.loss.MSELoss(), learning_rate=0.5)
    inputs = [(x.double(), y.double()) for x, y in _batches(24, 24, 24)]
    return Job(Model(step, net=net, trainer=trainer), inputs, [{}] * 2)


@job("stochman")
def curve_energy():
    """The energy of a spline on a manifold, and its gradient for the times"""
    from stochman import CubicSpline
    from stochman.manifold import EmbeddedManifold

    class Bowl(EmbeddedManifold):
        def embed(self, points, jacobian=False):
            return torch.cat([points, points.square().sum(-1, keepdim=True)], -1)

    def energy(self, times, begin, end):
        return Bowl().curve_energy(CubicSpline(begin, end)(times))

    inputs = [(torch.linspace(0, 1, 9), torch.randn(n, 2), torch.randn(n, 2)) for n in (3, 5)]
    return Job(with_slope(energy), inputs, [{}, BATCH, BATCH])


@job("torchmd")
def verlet_steps():
    """Successive runs of velocity Verlet steps, for atoms that a field pulls at"""
    from torchmd.integrator import Integrator
    from torchmd.systems import System

    class Springs:
        par = type("Parameters", (), {"masses": torch.ones(4, 1)})
        field = torch.zeros(3)

        def compute(self, positions, box, forces):
            forces[:] = self.field - positions
            return [0.0]

    def advance(self, field):
        self.integrator.forces.field = field
        self.integrator.step(niter=3)
        return self.integrator.systems.pos.clone()

    system = System(4, 1, torch.float32, "cpu")
    system.pos[:] = torch.randn(1, 4, 3)
    model = Model(advance, integrator=Integrator(system, Springs(), 4.0, "cpu"))
    return Job(model, [(torch.randn(3),) for _ in range(3)], [{}], takes_gradients=False)


@job("pymde")
def embedding_distortion():
    """A projected gradient step of a minimum-distortion embedding"""
    import pymde

    def step(self, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.problem.average_distortion(x), x)
        return self.problem.constraint.project_onto_constraint((x - slope).detach(), inplace=False)

    edges = pymde.all_edges(6)
    penalty = pymde.penalties.Log1p(torch.rand(len(edges)))
    problem = pymde.MDE(6, 2, edges, penalty, pymde.Standardized())
    return Job(Model(step, problem=problem), [(torch.randn(6, 2),) for _ in range(2)], [{}])


@job("torch-interpol")
def spline_warp():
    """An image, warped by cubic splines, and the gradient for the displacements"""
    import interpol

    def warp(self, shift, image):
        return interpol.grid_pull(image, interpol.add_identity_grid(shift), 3, "dct2", True)

    inputs = [(torch.randn(n, 5, 6, 2), torch.rand(n, 1, 5, 6)) for n in (2, 3)]
    return Job(with_slope(warp), inputs, [BATCH] * 2)


@job("torch-cubic-spline-grids")
def spline_grid():
    """The slopes of a two-dimensional B-spline"""
    from torch_cubic_spline_grids import CubicBSplineGrid2d

    grid = CubicBSplineGrid2d.from_grid_data(torch.randn(1, 4, 5))
    model = with_slope(lambda self, x: self.grid(x), grid=grid)
    return Job(model, [(torch.rand(n, 2),) for n in (5, 12)], [{0: "points"}])


@job("fft-conv-pytorch")
def fourier_convolution():
    """The gradient through a convolution by Fourier transforms"""
    from fft_conv_pytorch import FFTConv2d

    model = with_slope(lambda self, x: self.net(x).tanh(), net=FFTConv2d(2, 3, 5, padding=2))
    return Job(model, [(torch.randn(2, 2, 9, 12),), (torch.randn(3, 2, 14, 11),)], [IMAGES])


@job("g-mlp-pytorch")
def gated_mlp():
    """A gMLP's saliency"""
    from g_mlp_pytorch import gMLPVision

    net = gMLPVision(image_size=16, patch_size=4, num_classes=3, dim=16, depth=2)
    model = with_slope(lambda self, x: self.net(x), net=net)
    return Job(model, [(torch.randn(n, 3, 16, 16),) for n in (2, 3)], [BATCH])


@job("adan-pytorch")
def adan_steps():
    """Successive steps of Adan"""
    from adan_pytorch import Adan

    return _trainer(lambda weights: Adan(weights, lr=0.01))


@job("adam-atan2-pytorch")
def adam_atan2_steps():
    """Successive steps of Adam with an arc tangent in place of its quotient"""
    from adam_atan2_pytorch import AdamAtan2

    return _trainer(lambda weights: AdamAtan2(weights, lr=0.01))


@job("pytorch-toolbelt")
def lovasz_loss():
    """The gradient of the Lovász loss for segmentation"""
    from pytorch_toolbelt.losses import LovaszLoss

    model = with_slope(lambda self, x, y: self.loss(x.softmax(1), y), loss=LovaszLoss())
    sizes = (2, 6, 7), (3, 9, 5)
    inputs = [(torch.randn(n, 3, h, w), torch.randint(3, (n, h, w))) for n, h, w in sizes]
    return Job(model, inputs, [IMAGES, {0: "batch", 1: "height", 2: "width"}])


@job("hl-gauss-pytorch")
def histogram_loss():
    """The gradient of a regression loss over Gaussian histograms

    It warns once of a value out of range, through a flag in a closure.
    """
    from hl_gauss_pytorch import HLGaussLoss

    loss = HLGaussLoss(min_value=0.0, max_value=5.0, num_bins=16, sigma=0.5)
    inputs = [(torch.randn(n, 16), 5 * torch.rand(n)) for n in (4, 9)]
    return Job(with_slope(lambda self, x, y: self.loss(x, y), loss=loss), inputs, [BATCH] * 2)


@job("ema-pytorch")
def averaged_weights():
    """Successive training steps that keep an average of the weights, with a warm-up"""
    from ema_pytorch import EMA

    def step(self, x, y):
        self.optimizer.zero_grad()
        (self.net(x) - y).square().mean().backward()
        self.optimizer.step()
        self.average.update()
        return self.average(x).detach()

    net = mlp(3, 8, 1)
    average = EMA(net, beta=0.9, update_after_step=2, update_every=2)
    model = Model(step, net=net, average=average, optimizer=torch.optim.SGD(net.parameters(), 0.1))
    return Job(model, _batches(4, 7, 2, 5, 3, 3, 6, 4), [BATCH] * 2)


@job("torch-hd")
def hypervector_similarity():
    """The similarity of a projected sample to hyperdimensional classes, and its gradient"""
    import torchhd

    def similarity(self, x):
        return torchhd.cosine_similarity(self.encode(x), self.classes).as_subclass(torch.Tensor)

    members = {"encode": torchhd.embeddings.Sinusoid(4, 64), "classes": torchhd.random(3, 64)}
    return Job(with_slope(similarity, **members), [(torch.randn(n, 4),) for n in (2, 5)], [BATCH])
