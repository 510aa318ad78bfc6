"""What a job is, and what several of them use. A job imports its package when it is built."""

import itertools
from dataclasses import dataclass

import torch
from torch import nn

#: By name: the function that builds the job, and the package as PyPI calls it.
JOBS = {}

BATCH = {0: "batch"}
IMAGES = {0: "batch", 2: "height", 3: "width"}


@dataclass
class Job:
    model: nn.Module
    #: The first set is the example.
    inputs: list[tuple[torch.Tensor, ...]]
    #: For each input, the names of its dynamic axes.
    dynamic: list[dict[int, str]]
    #: The allowed error, as a share of the largest magnitude.
    tolerance: float = 1e-3
    #: So many outputs come first. The rest are gradients of weights, and share a scale.
    leading: int | None = None
    #: If not, it is exported with `always=True`.
    takes_gradients: bool = True


def job(package):
    """The first line of the function's docstring describes it, and any further ones its limit."""

    def register(build):
        JOBS[build.__name__] = build, package
        return build

    return register


class Model(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def with_slope(function, **members):
    """A model that gives the function's value, and its sum's gradient for the first input."""

    def run(self, first, *others):
        first = first.detach().requires_grad_()
        value = function(self, first, *others)
        return value, torch.autograd.grad(value.sum(), first)[0]

    return Model(run, **members)


def mlp(*widths):
    layers = [x for a, b in itertools.pairwise(widths) for x in (nn.Tanh(), nn.Linear(a, b))]
    return nn.Sequential(*layers[1:])


def classifier():
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 8, 3, stride=2), nn.SiLU()
    return nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)).eval()


def labelled_images():
    sizes = (2, 12, 12), (3, 10, 17)
    return [(torch.rand(n, 3, h, w), torch.randint(4, (n,))) for n, h, w in sizes]


def atoms(count, dtype=torch.float32):
    """Positions along a shaken helix, about a bond's length apart."""
    turn = 1.7 * torch.arange(count)
    helix = torch.stack([0.8 * turn.cos(), 0.8 * turn.sin(), 0.4 * turn], 1)
    return (helix + 0.1 * torch.rand(count, 3)).to(dtype)


def restore_torchscript():
    """Some packages compile functions on import, by names that newer PyTorch has made private."""
    from torch.jit import _async, _script, _serialization, _trace

    compilers = _script.script, _script.interface, _trace.trace, _async.fork, _async.wait
    for function in (*compilers, _serialization.save, _serialization.load):
        if not hasattr(torch.jit, function.__name__):
            setattr(torch.jit, function.__name__, function)
