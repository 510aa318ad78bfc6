"""Jobs in chemistry, differential equations, statistics, geometry and imaging."""

import math
import os

import torch
from job import BATCH, IMAGES, Job, Model, atoms, job, mlp, with_slope
from torch import nn


@job("tad-dftd3")
def dispersion_forces():
    """The DFT-D3 dispersion energy and its forces"""
    import tad_dftd3

    def energy(self, positions, numbers):
        return tad_dftd3.dftd3(numbers, positions, self.damping)

    damping = {"a1": 0.49484001, "s8": 0.78981345, "a2": 5.73083694}
    kinds = [6, 1, 1, 7, 8], [8, 1, 1, 6, 6, 1, 16]
    inputs = [(2 * atoms(len(each), torch.float64), torch.tensor(each)) for each in kinds]
    model = with_slope(energy, damping={k: torch.tensor(v).double() for k, v in damping.items()})
    return Job(model, inputs, [{0: "atoms"}] * 2, 1e-7)


@job("neurodiffeq")
def laplace_residual():
    """The residual of Laplace's equation, under Dirichlet conditions"""
    import neurodiffeq
    from neurodiffeq.conditions import DirichletBVP2D
    from neurodiffeq.networks import FCNN

    def residual(self, x, y):
        x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
        u = self.condition.enforce(self.net, x, y)
        return u, neurodiffeq.diff(u, x, order=2) + neurodiffeq.diff(u, y, order=2)

    def zero(_):
        return 0

    condition = DirichletBVP2D(0, lambda y: torch.sin(math.pi * y), 1, zero, 0, zero, 1, zero)
    model = Model(residual, net=FCNN(2, 1, hidden_units=(16, 16)), condition=condition)
    return Job(model, [tuple(torch.rand(2, n, 1)) for n in (6, 11)], [{0: "points"}] * 2)


@job("torchsde")
def sde_sensitivity():
    """A neural SDE's sensitivity to its start, along a seeded Brownian path"""
    import torchsde

    class Sde(nn.Module):
        noise_type, sde_type = "diagonal", "ito"

        def __init__(self):
            super().__init__()
            self.drift, self.spread = mlp(3, 8, 3), mlp(3, 8, 3)

        def f(self, _, y):
            return self.drift(y)

        def g(self, _, y):
            return self.spread(y).sigmoid()

    def end(self, start):
        path = torchsde.BrownianInterval(0.0, 1.0, size=start.shape, entropy=7)
        return torchsde.sdeint(self.sde, start, self.times, bm=path, method="euler", dt=0.125)[-1]

    model = with_slope(end, sde=Sde(), times=torch.linspace(0, 1, 3))
    return Job(model, [(torch.randn(4, 3),), (2 * torch.randn(4, 3),)], [{}])


@job("geomloss")
def sinkhorn_flow():
    """The Sinkhorn divergence of two point clouds, and its gradient"""
    from geomloss import SamplesLoss

    loss = SamplesLoss("sinkhorn", p=2, blur=0.05)
    inputs = [(torch.rand(n, 2), s * torch.rand(m, 2)) for n, m, s in ((8, 9, 1), (14, 6, 5))]
    model = with_slope(lambda self, x, y: self.loss(x, y), loss=loss)
    return Job(model, inputs, [{0: "points"}, {0: "targets"}])


@job("pyro-ppl")
def log_joint_gradient():
    """The log joint density of a Bayesian regression, and its gradient"""
    import pyro
    from pyro import distributions, poutine

    def regression(x, y):
        weights = pyro.sample("weights", distributions.Normal(torch.zeros(3), 1.0).to_event(1))
        noise = pyro.sample("noise", distributions.HalfCauchy(1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", distributions.Normal(x @ weights, noise), obs=y)

    def log_joint(_, point, x, y):
        given = poutine.condition(regression, {"weights": point[:3], "noise": point[3].exp()})
        return poutine.trace(given).get_trace(x, y).log_prob_sum()

    inputs = [(torch.randn(4), torch.randn(n, 3), torch.randn(n)) for n in (7, 12)]
    return Job(with_slope(log_joint), inputs, [{}, {0: "rows"}, {0: "rows"}])


@job("torchkbnufft")
def mri_data_consistency():
    """The gradient of an MRI data term through a non-uniform Fourier transform"""
    import torchkbnufft

    def misfit(self, image, trajectory, measured):
        return (self.nufft(image, trajectory) - measured).abs().square().sum()

    def scan(count):
        image = torch.randn(1, 1, 12, 12, dtype=torch.complex64)
        measured = torch.randn(1, 1, count, dtype=torch.complex64)
        return image, math.pi * (2 * torch.rand(2, count) - 1), measured

    model = with_slope(misfit, nufft=torchkbnufft.KbNufft(im_size=(12, 12)))
    return Job(model, [scan(20), scan(33)], [{}, {1: "samples"}, {2: "samples"}])


def ani():
    import torchani

    settings = {"self_energies": "zero", "strategy": "pyaev"}
    return torchani.arch.simple_ani(("H", "C", "N", "O"), "wb97x-631gd", **settings)


@job("torchani")
def ani_forces():
    """Energies and forces, with the package's own neighbour search"""
    kinds = [6, 1, 7, 8, 1], [8, 6, 1, 6, 1, 1, 7, 1], [8, 1]
    inputs = [(atoms(len(each))[None], torch.tensor([each])) for each in kinds]
    model = with_slope(lambda self, x, numbers: self.net((numbers, x)).energies, net=ani())
    return Job(model, inputs, [{1: "atoms"}] * 2)


@job("schnetpack")
def painn_forces():
    """PaiNN's energy and forces, with the package's own neighbour list"""
    import schnetpack as spk

    def predict(self, numbers, positions):
        keys, closed = spk.properties, torch.zeros(3, dtype=torch.bool)
        data = {keys.Z: numbers, keys.R: positions, keys.cell: torch.zeros(1, 3, 3)}
        data = self.neighbours(data | {keys.pbc: closed, keys.idx_m: torch.zeros_like(numbers)})
        found = self.net(data)
        return found["energy"], found["forces"]

    painn = spk.representation.PaiNN(16, 2, spk.nn.BesselRBF(8, 2.5), spk.nn.CosineCutoff(2.5))
    heads = [spk.atomistic.Atomwise(16, output_key="energy"), spk.atomistic.Forces()]
    net = spk.model.NeuralNetworkPotential(painn, [spk.atomistic.PairwiseDistances()], heads)
    model = Model(predict, net=net, neighbours=spk.transform.TorchNeighborList(2.5))
    inputs = [(torch.randint(1, 9, (n,)), atoms(n)) for n in (5, 9)]
    return Job(model, inputs, [{0: "atoms"}] * 2)


@job("deepxde")
def burgers_residual():
    """A PINN's residual of Burgers' equation"""
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde

    def residual(self, points):
        points = points.detach().requires_grad_()
        u = self.net(points)
        along, later = (deepxde.grad.jacobian(u, points, j=j) for j in range(2))
        curvature = deepxde.grad.hessian(u, points)
        deepxde.grad.clear()
        return later + u * along - 0.01 * curvature

    model = Model(residual, net=deepxde.nn.FNN([2, 16, 16, 1], "tanh", "Glorot uniform"))
    return Job(model, [(torch.rand(n, 2),) for n in (6, 13)], [{0: "points"}])


@job("neuraloperator")
def operator_sensitivity():
    """A Fourier neural operator's sensitivity to its input field"""
    import neuralop

    net = neuralop.FNO((6,), in_channels=1, out_channels=1, hidden_channels=8, n_layers=2)
    model = with_slope(lambda self, field: self.net(field).square(), net=net)
    return Job(model, [(torch.randn(2, 1, 16),), (torch.randn(3, 1, 37),)], [BATCH | {2: "points"}])


@job("torchdiffeq")
def adjoint_sensitivity():
    """A neural ODE's sensitivity by the adjoint method, with adaptive steps"""
    from torchdiffeq import odeint_adjoint

    def end(self, start):
        return odeint_adjoint(self.field, start, self.times, rtol=1e-6, atol=1e-8)[-1]

    field = Model(lambda self, t, y: self.net(y) - t * y, net=mlp(2, 12, 2))
    model = with_slope(end, field=field, times=torch.tensor([0.0, 2.0]).double()).double()
    return Job(model, [(s * torch.randn(n, 2).double(),) for n, s in ((3, 1), (6, 4))], [BATCH])


@job("botorch")
def acquisition_gradient():
    """An upper confidence bound and its gradient"""
    from botorch.acquisition import UpperConfidenceBound
    from botorch.models import SingleTaskGP

    seen = torch.rand(10, 3, dtype=torch.float64)
    bound = UpperConfidenceBound(SingleTaskGP(seen, seen.prod(1, keepdim=True)).eval(), beta=2.0)
    inputs = [(torch.rand(n, 1, 3, dtype=torch.float64),) for n in (4, 9)]
    return Job(with_slope(lambda self, x: self.bound(x), bound=bound), inputs, [BATCH], 1e-6)


@job("kornia")
def registration_gradient():
    """The gradient of a structural similarity for an affine warp"""
    import kornia

    def mismatch(_, warp, image, target):
        moved = kornia.geometry.warp_affine(image, warp, target.shape[2:])
        return kornia.losses.ssim_loss(moved, target, 5)

    sizes = (2, 3, 10, 12), (3, 3, 15, 9)
    inputs = [(torch.eye(2, 3) + torch.rand(s[0], 2, 3) / 9, *torch.rand(2, *s)) for s in sizes]
    return Job(with_slope(mismatch), inputs, [BATCH, IMAGES, IMAGES])


def waves():
    return [tuple(torch.randn(2, n, samples)) for n, samples in ((2, 400), (3, 731))]


@job("torchaudio")
def cepstral_loss_gradient():
    """The gradient of a distance between two sounds' MFCCs"""
    from torchaudio.transforms import MFCC

    features = MFCC(8000, 6, melkwargs={"n_fft": 128, "hop_length": 32, "n_mels": 12})
    model = with_slope(lambda self, x, y: (self.mfcc(x) - self.mfcc(y)).square(), mfcc=features)
    return Job(model, waves(), [BATCH | {1: "samples"}] * 2)


@job("torchaudio")
def filter_gradient():
    """The gradient through a recursive low-pass filter"""
    from torchaudio.functional import lowpass_biquad

    model = with_slope(lambda _, x, y: lowpass_biquad(x / 9, 8000, 900.0) * y)
    return Job(model, waves(), [BATCH | {1: "samples"}] * 2)
