"""Seeded random Jacobians and Hessians, with the passes for better algorithms on and off.

Set RANDOM_DERIVATIVES=first:last to try other seeds.
"""

import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: F401 (the programs use it)
from torch import func  # noqa: F401
from torch.autograd import functional, grad  # noqa: F401

from helpers import assert_close, eager, export, leaf, run, session  # noqa: F401

SEEDS = range(*map(int, os.environ.get("RANDOM_DERIVATIVES", "0:48").split(":")))
CHANNELS = 4
#: (batch, cells). The first is the example.
SIZES = [(3, 40), (2, 23), (1, 8), (4, 5)]

# Each takes h [batch, channels, cells] to another such tensor. w and k are weights.
LAYERS = [
    "h.tanh()",
    "F.silu(h) + h",
    "F.gelu(h) * h.sin()",
    "h.relu().add(0.5).sqrt()",
    "torch.where(h > 0.2, h.square(), 0.5 * h)",
    "(h.mT @ w).mT",
    "(h.mT.flatten(0, 1) @ w).unflatten(0, (h.shape[0], -1)).mT",
    "torch.einsum('bcn,cd->bdn', h, w)",
    "h.softmax(1)",
    "h / (h.var(1, keepdim=True) + 0.1).sqrt()",
    "F.conv1d(h, k, padding=1)",
    "F.conv1d(h, k, padding=2, dilation=2)",
    "F.conv1d(h, k[:, :2], padding=1, groups=2)",
    "F.conv1d(F.pad(h, (2, 0)), k)",
    "F.conv1d(F.pad(h, (1, 1), 'circular'), k)",
    "F.conv1d(F.pad(h, (1, 1), 'reflect'), k)",
    "F.conv1d(F.pad(h, (2, 0), 'replicate'), k)",
    "F.conv_transpose1d(F.conv1d(h, k, stride=2, padding=1).tanh(), k, stride=2)[..., :n]",
    "F.avg_pool1d(h, 3, 1, 1)",
    "F.max_pool1d(h, 3, 1, 1)",
    "h.roll(1, 2) * h - h.roll(-2, 2)",
    "F.pad(h[..., 2:] - h[..., 1:-1] * h[..., :-2], (1, 1))",
    "torch.cat([h[..., :1], h.diff(dim=2)], 2)",
    "torch.cat([h[:, 2:], h[:, :2] * h[:, 1:3]], 1)",
]
MIXERS = [
    "h + h.mean(2, keepdim=True).sin()",
    "h * h.mean(0, keepdim=True).cos()",
    "h.cumsum(2) / 4",
    "h + h.flip(2).sin()",
    "(h.mT @ h / 8).softmax(2).matmul(h.mT).mT",
]
# Each takes h to y, with one axis for the batch and one more.
HEADS = ["h[:, 0]", "h.sum(1)", "h.sum(2)", "h.mean(2).tanh() @ w", "h[:, :2, 1:].flatten(1)"]

# f maps x [batch, cells] to y. Each gives J [batch, outputs, cells] or [outputs, cells].
JACOBIANS = [
    "func.vmap(func.jacrev(one))(x)",
    "func.vmap(func.jacfwd(one))(x)",
    "func.jacrev(one)(x[0])",
    "func.jacfwd(one)(x[0])",
    "functional.jacobian(f, x, create_graph=True, vectorize=True).diagonal(0, 0, 2).movedim(2, 0)",
    "torch.einsum('bibj->bij', func.jacfwd(f)(x))",
    "func.jacrev(f)(x).sum(0).transpose(0, 1)",
    "func.jacrev(f)(x).sum(2)",
    "by_rows(f, x)",
]
HESSIANS = [
    "func.vmap(func.hessian(energy))(x)",
    "func.hessian(energy)(x[0])",
    "func.vmap(func.jacrev(func.jacrev(energy)))(x)",
    "func.vmap(func.jacrev(func.grad(energy)))(x)",
    "functional.hessian(energy, x[0], create_graph=True, vectorize=True)",
    "func.hessian(lambda v: f(v).sin().sum())(x).diagonal(0, 0, 2).movedim(2, 0)",
    "func.jacfwd(func.jacrev(lambda v: one(v)[:2]))(x[0])",
    "by_rows(lambda v: grad(f(v).sin().sum(), v, create_graph=True)[0], x)",
]
USES = [
    "J",
    "J",
    "J.diagonal(0, -2, -1)",
    "J.diagonal(0, -2, -1).sum(-1)",
    "J.diagonal(1, -2, -1)",
    "(J * torch.eye(*J.shape[-2:], dtype=J.dtype)).sum((-2, -1))",
    "(J.diagonal(0, -2, -1).square()).sum()",
    "J @ x[0].cos()",
    "J.sum(-1).tanh().unsqueeze(-2) @ J",
    "J @ torch.stack([x[0], x[0].sin()], 1)",
    "J.square().sum((-2, -1))",
    "J.abs().sum(-1)",
    "J.sum(-2)",
    "J[..., 1, :]",
    "J[..., 1:3]",
    "(J.mT @ J).sum(-1)",
    "(J, J.diagonal(0, -2, -1).sum(-1))",
]


def by_rows(f, x):
    x = x if x.requires_grad else leaf(x)
    y = f(x)
    return torch.stack([grad(y[:, i].sum(), x, create_graph=True)[0] for i in range(4)], 1)


def source_of(seed):
    rng = random.Random(seed)
    layers = [
        rng.choice(MIXERS if rng.random() < 0.1 else LAYERS) for _ in range(rng.randint(2, 5))
    ]
    lines = [
        "def model(x, w, k):",
        "    w = leaf(w)",
        "    def f(v):",
        "        n = v.shape[1]",
        "        h = (v[:, None] * w[0, :, None] + w[1, :, None]).sin()",
        *(f"        h = {layer}" for layer in layers),
        f"        return {rng.choice(HEADS)}",
        "    one = lambda v: f(v[None])[0]",
        "    energy = lambda v: one(v).sin().sum()",
        f"    J = {rng.choice(HESSIANS if seed % 2 else JACOBIANS)}",
        f"    y = {rng.choice(USES)}",
    ]
    if rng.random() < 0.15:  # As training on a derivative does.
        lines.append("    y = y, grad((y[0] if type(y) is tuple else y).sin().sum(), w)")
    return "\n".join([*lines, "    return y"]), rng.random() < 0.6


@pytest.mark.parametrize("seed", SEEDS)
def test_the_passes_change_no_value(seed, monkeypatch):
    source, is_dynamic = source_of(seed)
    print(source)
    scope = dict(globals())
    exec(source, scope)
    model = scope["model"]
    torch.manual_seed(seed)
    weights = (
        torch.randn(CHANNELS, CHANNELS).double(),
        torch.randn(CHANNELS, CHANNELS, 3).double() / 2,
    )
    sizes = SIZES if is_dynamic else SIZES[:1] * 2
    inputs = [(torch.randn(size).double(), *weights) for size in sizes]
    dynamic = {0: {0: "batch", 1: "cells"}} if is_dynamic else None
    on = session(export(model, inputs[0], dynamic))
    monkeypatch.setenv("ONNX_GRAD_EXT_SKIP", "all")
    off = session(export(model, inputs[0], dynamic))
    for args in inputs:
        for got, plain, want in zip(run(on, args), run(off, args), eager(model, args), strict=True):
            assert_close(got, plain, 1e-9)
            assert_close(got, want, 1e-5)

    # Only what is not finite in the plain file may differ.
    inputs[1][0][0, 3] = torch.nan
    for got, plain in zip(run(on, inputs[1]), run(off, inputs[1]), strict=True):
        assert_close(got[np.isfinite(plain)], plain[np.isfinite(plain)], 1e-9)
