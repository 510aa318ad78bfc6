from functools import partial

import pytest
import torch
import torch.nn.functional as F
from named_sizes import (
    IMAGES,
    SIGNALS,
    VOLUMES,
    WITH_PIXELS,
    check_row,
    doubles,
    inputs_for,
    with_ties,
)

from helpers import check, operator_types

aten = torch.ops.aten
WIDE = ("n", 8, "h", "w")


def unpooled(x):
    values, indices = F.max_pool2d(x, 2, return_indices=True)
    return F.max_unpool2d(values, indices, 2, output_size=x.shape[2:])


def spread_by_hand(x, pool, backward):
    values, indices = pool(x, 3, 2, return_indices=True)
    return backward(values.sin(), x, [3], [2], [0], [1], False, indices)


def fractional(x):
    samples = torch.linspace(0.05, 0.95, 8).view(1, 4, 2).expand(x.shape[0], 4, 2)
    return F.fractional_max_pool2d(x, (2, 3), output_size=3, _random_samples=samples)


MAXIMA = {
    "1d": (lambda x: F.max_pool1d(x, 3, 2, 1), SIGNALS),
    "tiles": (lambda x: F.max_pool2d(x, 2), WIDE),
    "overlapping": (lambda x: F.max_pool2d(x, 3, 2, 1), WIDE),
    "ceil": (lambda x: F.max_pool2d(x, (3, 2), (2, 3), 1, ceil_mode=True), IMAGES),
    "dilated": (lambda x: F.max_pool2d(x, 2, 3, 1, 2, ceil_mode=True), IMAGES),
    "large": (lambda x: F.max_pool2d(x, 5, 1, 2), IMAGES),
    "3d": (lambda x: F.max_pool3d(x, (2, 3, 2), 2, (1, 0, 1)), VOLUMES),
    "unbatched": (lambda x: F.max_pool2d(x, (1, 3)), ("c", "h", "w")),
    "after_zero_padding": (lambda x: F.max_pool2d(F.pad(x - 1, (1, 1, 1, 0)), 3, 2), WIDE),
    "adaptive": (lambda x: F.adaptive_max_pool2d(x, (3, 6)), IMAGES),
    "adaptive_tiles": (lambda x: F.adaptive_max_pool1d(x, 3), ("n", 2, 9)),
    "global": (lambda x: F.adaptive_max_pool3d(x, 1), VOLUMES),
    "over_time": (lambda x: F.max_pool1d(x, x.size(2)), SIGNALS),
    "dynamic_kernel": (lambda x: F.max_pool2d(x, (x.size(2) // 2, 2)), IMAGES),
    "fractional": (fractional, IMAGES),
    "spread_2d": (
        lambda x: spread_by_hand(x, F.max_pool2d, aten.max_pool2d_with_indices_backward),
        IMAGES,
    ),
    "spread_3d": (
        lambda x: spread_by_hand(x, F.max_pool3d, aten.max_pool3d_with_indices_backward),
        VOLUMES,
    ),
    "unpool": (unpooled, IMAGES),
}
AVERAGES = {
    "1d": (lambda x: F.avg_pool1d(x, 3, 2, 1), SIGNALS),
    "tiles": (lambda x: F.avg_pool2d(x, (2, 3)), WIDE),
    "ceil": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), WIDE),
    "padding_not_counted": (lambda x: F.avg_pool2d(x, (3, 2), 2, 1, True, False), IMAGES),
    "divisor": (lambda x: F.avg_pool3d(x, 2, ceil_mode=True, divisor_override=3), VOLUMES),
    "dynamic_channels": (lambda x: F.avg_pool2d(x, 3, 1), ("c", "h", "w")),
    "after_zero_padding": (
        lambda x: F.avg_pool2d(F.pad(x, (1, 0, 1, 1)), 3, 1, 1, count_include_pad=False),
        WIDE,
    ),
    "adaptive": (lambda x: F.adaptive_avg_pool2d(x, (4, 11)), IMAGES),
    "adaptive_partly": (lambda x: F.adaptive_avg_pool3d(x, (1, None, 2)), VOLUMES),
    "global": (lambda x: F.adaptive_avg_pool2d(x, 1), IMAGES),
    "dynamic_kernel": (lambda x: F.avg_pool2d(x, x.size(3) // 2, stride=2), IMAGES),
    "whole_image": (lambda x: F.avg_pool2d(x, x.shape[2:]), IMAGES),
    "dynamic_output": (lambda x: F.adaptive_avg_pool1d(x, x.size(2) - 2), SIGNALS),
    "lp": (lambda x: F.lp_pool2d(x, 2, 2), IMAGES),
}


@pytest.mark.parametrize("name", MAXIMA)
def test_maximum_with_ties(name):
    # Where a dilated window misses the image, PyTorch's gradient writes outside its memory.
    check_row(*MAXIMA[name], make=with_ties, least={"h": 2, "w": 2} if name == "dilated" else ())


@pytest.mark.parametrize("name", AVERAGES)
def test_average(name):
    check_row(*AVERAGES[name], least=WITH_PIXELS)


@pytest.mark.parametrize("row", [MAXIMA["ceil"], AVERAGES["ceil"], AVERAGES["tiles"]])
def test_float64(row):
    check_row(*row, make=doubles)


def test_tiles_need_no_scatter():
    def slope(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(F.max_pool2d(x, 2).sin().sum(), x)[0]

    inputs, dynamic = inputs_for([WIDE], make=with_ties)
    assert "Loop" not in operator_types(check(slope, inputs, dynamic, opset_version=11))


def test_indices():
    inputs, dynamic = inputs_for([IMAGES], make=with_ties)
    pool = partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, return_indices=True)

    def indices(x):
        x = x.detach().requires_grad_()
        values, found = pool(x)
        return found, torch.autograd.grad(values.sum(), x)[0]

    check(indices, inputs, dynamic=dynamic)


def test_padding_never_wins_against_minus_infinity():
    def slope(x):
        x = x.detach().requires_grad_()
        y = F.max_pool2d(x, 3, 2, 1)
        return torch.autograd.grad(y, x, torch.ones_like(y))[0]

    inputs, dynamic = inputs_for([WIDE], make=lambda shape: torch.full(shape, -torch.inf))
    check(slope, inputs, dynamic=dynamic)
