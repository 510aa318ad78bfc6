"""The passes that change where elements lie give the same values, on random programs too."""

import random

import pytest
import torch
from torch.func import jacrev

from helpers import check, check_gradients, check_values, export, operator_types, with_derivatives

STEPS = [
    lambda a, b: a * b.sum(-1, True).sin(),
    lambda a, b: a @ b.mT / 3,
    lambda a, b: (a[..., :1, :] - b[..., 1:2]).tanh(),
    lambda a, b: torch.cat([a[..., 1:], b[..., :1]], -1),
    lambda a, b: torch.where(a > b.amax(-2, True) - 0.77, a, b.flip(-1)),
    lambda a, b: a.flatten(-2).roll(1, -1).unflatten(-1, (3, 3)) + b.mean(0),
    lambda a, b: torch.nn.functional.pad(a[..., :2, :], (0, 0, 1, 0), value=2.0) * b,
    lambda a, b: a.transpose(0, 1).sum(0, True).transpose(0, 1) / 9 + b,
]


def changed_by(name, monkeypatch, proto, *args):
    """Whether the file is another one without this pass."""
    monkeypatch.setenv("ONNX_GRAD_EXT_SKIP", name)
    return operator_types(export(*args)) != operator_types(proto)


@pytest.mark.parametrize("seed", range(4))
def test_short_axes_go_first(seed, monkeypatch):
    chosen = random.Random(seed).sample(STEPS, 6)

    def program(a, b):
        for step in chosen:
            a, b = step(a, b), a
        return a, b.sum((0, 2))

    torch.manual_seed(seed)
    dtype = torch.float64 if seed == 3 else torch.float32
    sizes = (40, 20), (3, 1), (1, 5)
    inputs = [tuple(torch.randn(2, *each, 3, 3, dtype=dtype)) for each in sizes]
    axes = {i: {0: "n", 1: "m"} for i in (0, 1)}
    model = with_derivatives(program, 1)
    proto = check(model, inputs, axes)
    assert changed_by("short axes", monkeypatch, proto, model, inputs[0], axes)


def test_distances_of_pairs_with_no_points():
    inputs = [(torch.randn(n, 3),) for n in (50, 0, 1)]
    check_gradients(lambda x: (x[:, None] - x).square().sum(2).neg().exp(), inputs, {0: {0: "n"}})


FORMULAS = [
    lambda a, b, c: a * b - c,
    lambda a, b, c: -(a + b) * c.cos(),
    lambda a, b, c: a / (2 + b.sin()) - 0.3 * c,
    lambda a, b, c: a - (b - c) + (-a * 0.5),
    lambda a, b, c: (a * a + 1).sqrt() * b.tanh(),
    lambda a, b, c: torch.stack([a, b, c]).square().sum() / 4,
]


@pytest.mark.parametrize("seed", range(4))
def test_formulas_on_scalars_are_joined(seed, monkeypatch):
    def step(x):
        rng = random.Random(seed)
        for _ in range(2):
            formulas = rng.choices(FORMULAS, k=len(x))
            x = x + torch.stack([f(*rng.sample(list(x), 3)) for f in formulas]) / 4
            x = x.clamp(-1, 1) if seed == 0 else x  # This parts the region in two.
        return x

    torch.manual_seed(seed)
    dtype = torch.float64 if seed == 3 else torch.float32
    inputs = [(torch.randn(16, dtype=dtype),) for _ in range(3)]
    inputs[2][0][3] = torch.nan

    def model(x):
        return step(x), jacrev(step)(x)

    proto = check(model, inputs)
    assert changed_by("small tensors", monkeypatch, proto, model, inputs[0])


def test_joined_sums_round_as_they_are_written():
    def lost_digits(x):
        return torch.stack([((a + b) - a) - b for a, b in zip(x[:40], x[40:], strict=True)])

    x = torch.cat([torch.randn(40) * 1e4, torch.randn(40)])
    assert operator_types(check_values(lost_digits, [(x,)], tolerance=0)).count("Sub") == 0
