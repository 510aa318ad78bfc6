"""Fake quantisation. A value on the wrong side of a tie would be off by a whole level."""

import pytest
import torch
from named_sizes import check_row
from torch.ao import quantization

from helpers import Fn, check_calls

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
aten = torch.ops.aten
SCALES, ZEROS = torch.tensor([0.1, 0.3, 0.07]), torch.tensor([0, -3, 2], dtype=torch.int32)


def on_ties(shape):
    return torch.randint(-40, 40, shape) * 0.05


def learnt_per_tensor(x, scale, zero):
    return aten._fake_quantize_learnable_per_tensor_affine(
        x, scale.abs() + 0.1, zero * 3, -8, 7, 0.5
    )


def learnt_per_channel(x, scale, zero):
    zero = zero.clamp(-2, 2) * 3
    return aten._fake_quantize_learnable_per_channel_affine(x, scale.abs() + 0.1, zero, 1, -8, 7, 2)


ROWS = {
    "per_tensor": lambda x: (
        torch.fake_quantize_per_tensor_affine(x, 0.1, 1, -8, 7),
        torch.fake_quantize_per_tensor_affine(x, SCALES[1], ZEROS[1], -4, 3),
        aten.fake_quantize_per_tensor_affine_cachemask(x, 0.3, 2, 0, 7),
    ),
    "per_channel": lambda x: (
        torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS, 1, -8, 7),
        torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS + 0.3, 1, -8, 7),
        aten.fake_quantize_per_channel_affine_cachemask(x, SCALES, ZEROS, 1, -8, 7),
    ),
}


@pytest.mark.parametrize("make", [torch.randn, on_ties])
@pytest.mark.parametrize("name", ROWS)
def test_a_fixed_grid(name, make):
    check_row(ROWS[name], ("h", 3, "w"), make=make)


@pytest.mark.parametrize(("function", "count"), [(learnt_per_tensor, 1), (learnt_per_channel, 3)])
def test_a_learnt_grid(function, count):
    check_row(function, ("h", 3, "w"), (count,), (count,), order=1, least={"h": 1, "w": 1})


PER_CHANNEL = {"observer": quantization.MovingAveragePerChannelMinMaxObserver, "ch_axis": 0}
SIGNED = {"quant_min": -128, "quant_max": 127, "dtype": torch.qint8}


@pytest.mark.parametrize(
    "kind", [quantization.FusedMovingAvgObsFakeQuantize, quantization.FakeQuantize]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"qscheme": torch.per_tensor_symmetric},
        {**SIGNED, "qscheme": torch.per_tensor_symmetric},
        {**SIGNED, **PER_CHANNEL, "qscheme": torch.per_channel_symmetric},
        {**PER_CHANNEL, "qscheme": torch.per_channel_affine},
    ],
)
def test_an_observer_moves_the_grid(kind, options):
    """fused_moving_avg_obs_fake_quant is _fused_moving_avg_obs_fq_helper without its mask."""

    def step(self, x):
        y = self.quantise(x.requires_grad_())
        return y, torch.autograd.grad(y.square().sum(), x)[0], self.quantise.scale.clone()

    torch.manual_seed(0)
    model = Fn(step, quantise=kind(**options))
    calls = [(torch.randn(3, n) * n + shift,) for n, shift in ((4, 0), (7, 9), (2, -1), (5, 0))]
    if "ch_axis" in options:
        model.quantise(calls[0][0])
    check_calls(model, calls, {0: {1: "n"}}, tolerance=1e-5)
