from functools import partial

import pytest
import torch
import torch.nn.functional as F
from named_sizes import IMAGES, SIGNALS, SIZES, VOLUMES, check_row, doubles

RESIZINGS = {
    "nearest_twice": (IMAGES, {"scale_factor": 2}),
    "nearest_thrice_3d": (VOLUMES, {"scale_factor": (1, 3, 2)}),
    "nearest_size": (IMAGES, {"size": (9, 3)}),
    "nearest_factor": (IMAGES, {"scale_factor": (1.1, 0.6)}),
    "nearest_factor_1d": (SIGNALS, {"scale_factor": 2.15}),
    "nearest_exact": (IMAGES, {"scale_factor": 1.7, "mode": "nearest-exact"}),
    "linear": (SIGNALS, {"scale_factor": 1.15, "mode": "linear"}),
    "bilinear": (IMAGES, {"size": (9, 4), "mode": "bilinear"}),
    "bilinear_twice": (IMAGES, {"scale_factor": 2, "mode": "bilinear", "align_corners": True}),
    "bilinear_to_one": (IMAGES, {"size": 1, "mode": "bilinear", "align_corners": True}),
    "bilinear_factor": (IMAGES, {"scale_factor": 0.6, "mode": "bilinear"}),
    "trilinear": (VOLUMES, {"size": (3, 8, 5), "mode": "trilinear"}),
    "bicubic": (IMAGES, {"scale_factor": 1.7, "mode": "bicubic"}),
    "bicubic_corners": (IMAGES, {"size": (4, 9), "mode": "bicubic", "align_corners": True}),
    "bilinear_antialias": (IMAGES, {"size": (3, 11), "mode": "bilinear", "antialias": True}),
    "bicubic_antialias": (IMAGES, {"scale_factor": 0.45, "mode": "bicubic", "antialias": True}),
    "area": (IMAGES, {"scale_factor": 0.6, "mode": "area"}),
}


@pytest.mark.parametrize("name", RESIZINGS)
def test_interpolate(name):
    shape, options = RESIZINGS[name]
    check_row(partial(F.interpolate, **options), shape)


@pytest.mark.parametrize("name", ["nearest_twice", "bilinear", "bicubic"])
def test_float64(name):
    shape, options = RESIZINGS[name]
    check_row(partial(F.interpolate, **options), shape, make=doubles)


def test_to_the_size_of_another_tensor():
    check_row(
        lambda x, like: F.interpolate(x, like.shape[2:], mode="bilinear") * like,
        IMAGES,
        ("n", 4, "d", "c"),
    )


def test_long_signal():
    sizes = [SIZES[0] | {"w": 1100}, SIZES[1]]
    check_row(partial(F.interpolate, scale_factor=2, mode="linear"), SIGNALS, sizes=sizes)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample(mode, padding):
    corners = (mode == "bilinear") != (padding == "border")
    sample = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=corners)
    check_row(sample, IMAGES, ("n", "d", 3, 2), order=1)


@pytest.mark.parametrize("corners", [False, True])
def test_spatial_transformer_3d(corners):
    def warp(x, theta):
        grid = F.affine_grid(theta / 2, x.shape, align_corners=corners)
        return F.grid_sample(x, grid, align_corners=corners)

    check_row(warp, VOLUMES, ("n", 3, 4), order=1)


def test_affine_grid():
    check_row(
        lambda theta, x: F.affine_grid(theta, x.shape, align_corners=False) * torch.sum(x),
        ("n", 2, 3),
        IMAGES,
    )
