"""The programs that run.py tries in each runtime. Their first input's first axis is dynamic."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.nn.utils import rnn

from helpers import Fn, leaf

PROGRAMS = {}


@dataclasses.dataclass
class Program:
    model: nn.Module
    inputs: list
    # Inputs on which eager raises, and so the file must fail.
    invalid: tuple = ()


def program(build):
    PROGRAMS[build.__name__] = build
    return build


def batches(*sizes, dtype=torch.float):
    return [(torch.randn(n, *sizes, dtype=dtype),) for n in (3, 5)]


def slopes(function, *sizes, dtype=torch.float, **members):
    """The value, and the gradients for the input and all weights."""

    def run(self, x):
        x = leaf(x)
        y = function(self, x)
        return y, *grad(y.sin().sum(), [x, *self.parameters()])

    return Program(Fn(run, unused=None, **members).to(dtype), batches(*sizes, dtype=dtype))


def layers(*modules, sizes, dtype=torch.float):
    return slopes(lambda self, x: self.net(x), *sizes, dtype=dtype, net=nn.Sequential(*modules))


@program
def perceptron():
    return layers(nn.Linear(4, 4), nn.Softplus(), nn.Linear(4, 4), nn.GELU(), sizes=[4])


@program
def float64():
    return layers(nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 2), sizes=[4], dtype=torch.double)


@program
def transformer():
    return layers(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), sizes=[5, 8])


@program
def convolutions():
    first = nn.Conv2d(3, 18, 3, 2, 1), nn.BatchNorm2d(18), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return layers(*first, nn.Conv2d(18, 8, 3, 2), nn.GroupNorm(2, 8), sizes=[3, 20, 20])


@program
def depthwise():
    return layers(nn.Conv2d(16, 16, 5, 2, 2, groups=16), nn.SiLU(), sizes=[16, 9, 10])


@program
def volumes():
    return layers(nn.Conv3d(2, 3, 3, 2, 1), nn.Tanh(), nn.AvgPool3d(2), sizes=[2, 6, 7, 8])


@program
def resizing():
    up = nn.Upsample(scale_factor=2), nn.Upsample((7, 9), mode="bilinear")
    return layers(*up, nn.ReflectionPad2d(1), nn.ConvTranspose2d(2, 2, 2, 2), sizes=[2, 3, 3])


@program
def classifier():
    def loss(self, x):
        return F.cross_entropy(self.net(x), x.argmax(1), label_smoothing=0.1)

    return slopes(loss, 4, net=nn.Linear(4, 4))


@program
def forces():
    def energy(self, x):
        first = torch.arange(len(x))
        apart = x[first] - x[first.roll(1)]
        angles = torch.atan2(apart[:, 0], apart[:, 1])
        return torch.zeros_like(angles).index_add(0, first // 2, apart.norm(dim=1) * angles.cos())

    return slopes(energy, 3)


@program
def laplacian():
    def run(self, x):
        x = leaf(x)
        (slope,) = grad(self.net(x).sum(), x, create_graph=True)
        return sum(grad(slope[:, i].sum(), x, retain_graph=True)[0][:, i] for i in range(2))

    return Program(
        Fn(run, net=nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))), batches(2)
    )


@program
def hessians():
    return Program(Fn(torch.func.vmap(torch.func.hessian(lambda x: x.logsumexp(0)))), batches(3))


@program
def sorting():
    return slopes(lambda _, x: x.sort(1)[0].cumsum(1) * x.amax(1, True), 6)


@program
def spectrum():
    return slopes(lambda _, x: torch.fft.irfft(torch.fft.rfft(x).square(), 12) / 8, 12)


@program
def cholesky():
    def run(_, x):
        return torch.cholesky_solve(x, torch.linalg.cholesky(x @ x.mT + torch.eye(3)))

    return slopes(run, 3, 3)


@program
def eigenvalues():
    return slopes(lambda _, x: torch.linalg.eigvalsh(x + x.mT), 3, 3)


@program
def branch():
    return slopes(lambda _, x: x.exp() if len(x) > 4 else x.cos(), 2)


@program
def descent():
    def run(x):
        while x.abs().max() > 0.1:
            x = leaf(x)
            x = x.detach() - 0.2 * grad(x.cosh().sum(), x)[0]
        return x

    return Program(Fn(run), batches(2))


@program
def masked():
    return slopes(lambda _, x: x[x > x.mean()].cumsum(0), 2, 3)


@program
def recurrent_gradient():
    return slopes(lambda self, x: self.net(x)[0], 2, 3, net=nn.GRU(3, 4))


def packed(kind):
    def run(self, x, lengths):
        y, last = self.net(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return rnn.pad_packed_sequence(y, total_length=4)[0], last

    inputs = [
        (torch.randn(n, 3, 2), torch.tensor(lengths))
        for n, lengths in [(4, [2, 4, 1]), (6, [3, 1, 2]), (6, [6, 1, 2])]
    ]
    return Program(Fn(run, net=kind(2, 3, 2, bidirectional=True)), inputs[:2], inputs[2:])


@program
def packed_lstm():
    return packed(nn.LSTM)


@program
def packed_gru():
    return packed(nn.GRU)


@program
def independent_draws():
    def run(x):
        x = leaf(x.sum(1, True).expand(-1, 4000) * 0 + 1)
        first, second, third = (grad(F.dropout(x).sum(), x)[0] - 1 for _ in range(3))
        products = first, first * second, second * third, first * second * third
        return torch.stack([each.mean().abs() < 0.06 for each in products])

    return Program(Fn(run), batches(2))


def training(make_optimizer):
    def step(self, x):
        self.optimizer.zero_grad()
        (loss := (self.net(x) - 1).square().mean()).backward()
        self.optimizer.step()
        self.schedule.step()
        return loss.detach()

    net = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = make_optimizer(net.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model = Fn(step, net=net, optimizer=optimizer, schedule=schedule).train()
    return Program(model, batches(4) + batches(4))


@program
def training_with_adam():
    return training(lambda weights: torch.optim.Adam(weights, 0.05))


@program
def training_with_momentum():
    return training(lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9))


@program
def growing_cache():
    def attend(self, x):
        self.keys = torch.cat([self.keys, x])
        x = leaf(x)
        return grad((x @ self.keys.t()).logsumexp(1).sum(), x)[0]

    return Program(Fn(attend, keys=torch.randn(2, 4)), batches(4) + batches(4))
