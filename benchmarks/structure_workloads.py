"""Programs whose plain derivative does far more work, or holds far more, than its result needs."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import functional, grad
from torch.func import functional_call, hessian, jacrev, vmap

from workloads import Derivative, InputGradient, Laplacian, Workload


class Program(Derivative):
    """`function(network, *inputs)`, with frozen weights."""

    def __init__(self, network: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__(network.requires_grad_(False))
        self.function = function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        result = self.function(self.score, *inputs)
        return (result,) if isinstance(result, Tensor) else tuple(result)


def mlp(*widths: int) -> nn.Sequential:
    layers = [m for pair in itertools.pairwise(widths) for m in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def stencil() -> nn.Sequential:
    wide = (nn.Conv1d(1, 32, 3, padding=1), nn.Conv1d(32, 32, 3, padding=1))
    return nn.Sequential(wide[0], nn.Tanh(), wide[1], nn.Tanh(), nn.Conv1d(32, 1, 1))


def _rows(model: Derivative, count: int, *shape: int) -> Workload:
    return Workload(model, (torch.randn(count, *shape),), (torch.randn(7, *shape),), [{0: "rows"}])


def _labelled(model: Derivative, count: int, width: int, classes: int) -> Workload:
    timed, other = ((torch.randn(n, width), torch.randint(classes, (n,))) for n in (count, 7))
    return Workload(model, timed, other, [{0: "rows"}, {0: "rows"}])


def tall_jacobian() -> Workload:
    return _rows(Program(mlp(4, 128, 256, 512), lambda net, z: vmap(jacrev(net))(z)), 32, 4)


def batch_blocks() -> Workload:
    def blocks(net: nn.Module, x: Tensor) -> Tensor:
        return functional.jacobian(net, x, vectorize=True).diagonal(0, 0, 2)

    return _rows(Program(mlp(8, 128, 128, 6), blocks), 64, 8)


def hessian_trace() -> Workload:
    def trace(net: nn.Module, x: Tensor) -> Tensor:
        return vmap(hessian(lambda p: net(p).sum()))(x).diagonal(0, 1, 2).sum(1)

    return _rows(Program(mlp(50, 128, 128, 128, 128, 1), trace), 256, 50)


class Particles(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.alone, self.together = mlp(3, 64, 64, 64), mlp(64, 64, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.together(self.alone(x.unflatten(1, (16, 3))).tanh().mean(1)).sum()


def particle_laplacian() -> Workload:
    return _rows(Laplacian(Particles()), 64, 48)


def banded_jacobian() -> Workload:
    return _rows(Program(stencil(), lambda net, u: jacrev(lambda v: v - net(v[None])[0])(u)), 512)


def banded_hessian() -> Workload:
    return _rows(Program(stencil(), lambda net, u: hessian(lambda v: net(v[None]).sum())(u)), 512)


def clipped_gradients() -> Workload:
    def clipped(net: nn.Module, x: Tensor, labels: Tensor) -> list[Tensor]:
        def loss(weights: dict[str, Tensor], row: Tensor, label: Tensor) -> Tensor:
            return F.cross_entropy(functional_call(net, weights, row[None]), label[None])

        weights = dict(net.named_parameters())
        each = vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, labels).values()
        norms = sum(g.flatten(1).square().sum(1) for g in each).sqrt()
        return [torch.einsum("b,b...->...", 1 / norms.clamp(min=1), g) for g in each]

    return _labelled(Program(mlp(784, 256, 256, 10), clipped), 128, 784, 10)


class Head(nn.Linear):
    def forward(self, h: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(super().forward(h), labels, reduction="sum")


def large_vocabulary() -> Workload:
    return _labelled(InputGradient(Head(128, 32000, bias=False)), 1024, 128, 32000)


def long_simulation() -> Workload:
    def misfit_gradient(_: nn.Module, speed: Tensor, u: Tensor, steps: Tensor) -> Any:
        speed, v = speed.detach().requires_grad_(), torch.zeros_like(u)
        with torch.enable_grad():
            for _ in range(steps):
                v = v + 0.1 * speed * (u.roll(1) + u.roll(-1) - 2 * u) - 0.001 * u.tanh()
                u = u + 0.1 * v
            return grad(u.square().sum(), speed)

    timed, other = (
        (1 + torch.rand(n) / 9, torch.linspace(0, 25, n).sin() / 9, torch.tensor(steps))
        for n, steps in ((2048, 10_000), (16, 7))
    )
    model = Program(nn.Identity(), misfit_gradient)
    return Workload(model, timed, other, [{0: "cells"}, {0: "cells"}, {}], tolerance=1e-2)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    each.__name__: each
    for each in (
        *(tall_jacobian, batch_blocks, hessian_trace, particle_laplacian, banded_jacobian),
        *(banded_hessian, clipped_gradients, large_vocabulary, long_simulation),
    )
}
