from functools import partial

import pytest
import torch
import torch.nn.functional as F
from named_sizes import IMAGES, SIGNALS, SIZES, VOLUMES, WITH_PIXELS, check_row, doubles, inputs_for

from helpers import check, leaf

WIDE = ("n", 8, "h", "w")


def kernel_for_each_image(x, w):
    """A modulated convolution: the number of groups is the batch size."""
    y = F.conv2d(x.flatten(0, 1)[None], w.flatten(0, 1), padding=1, groups=x.shape[0])
    return y.reshape(x.shape[0], 2, x.shape[2], x.shape[3])


def gradients_by_hand(x, w):
    g = F.conv2d(x, w, stride=2, padding=1).sin()
    return (
        torch.nn.grad.conv2d_input(x.shape, w, g, stride=2, padding=1),
        torch.nn.grad.conv2d_weight(x, w.shape, g, stride=2, padding=1),
    )


def folded_again(x):
    window = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": 1, "stride": (1, 2)}
    return F.fold(F.unfold(x, **window).sin(), x.shape[2:], **window)


ROWS = {
    "1d": (partial(F.conv1d, stride=3, padding=2), SIGNALS, (5, 4, 4), (5,)),
    "2d": (partial(F.conv2d, padding=1), WIDE, (8, 8, 3, 3), (8,)),
    "3d": (partial(F.conv3d, stride=(1, 2, 3), padding=(0, 1, 1)), VOLUMES, (3, 2, 2, 3, 2)),
    "few_channels": (partial(F.conv2d, padding=(1, 0)), IMAGES, (8, 4, 3, 2)),
    "strided": (partial(F.conv2d, stride=2, padding=1), WIDE, (8, 8, 3, 3)),
    "strided_pointwise": (partial(F.conv2d, stride=2), WIDE, (8, 8, 1, 1)),
    "dilated_groups": (partial(F.conv2d, dilation=2, groups=2), IMAGES, (6, 2, 2, 3), (6,)),
    "wide_groups": (partial(F.conv1d, groups=2, padding=1), ("n", 16, "w"), (4, 8, 2)),
    "depthwise": (partial(F.conv2d, stride=(2, 1), padding=1, groups=4), IMAGES, (4, 1, 3, 3)),
    "padding_beyond_kernel": (partial(F.conv2d, padding=3), WIDE, (2, 8, 2, 2)),
    "same": (partial(F.conv2d, padding="same", dilation=(1, 3)), WIDE, (3, 8, 4, 2)),
    "valid_unbatched": (partial(F.conv2d, padding="valid"), (4, "h", "w"), (3, 4, 3, 3), (3,)),
    "dynamic_kernel": (partial(F.conv1d, padding="same"), SIGNALS, (2, 4, "c")),
    "dynamic_channels": (partial(F.conv1d, stride=2), ("n", "c", "w"), ("d", "c", 3)),
    "dynamic_groups": (kernel_for_each_image, IMAGES, ("n", 2, 4, 3, 3)),
    "dynamic_padding": (
        lambda x, w: F.conv_transpose1d(x, w, None, 2, w.size(2) // 2, 1),
        SIGNALS,
        (4, 2, "d"),
    ),
    "transposed": (
        partial(F.conv_transpose2d, stride=2, padding=1, output_padding=(1, 0)),
        IMAGES,
        (4, 3, 3, 3),
        (3,),
    ),
    "transposed_beyond_stride": (
        partial(F.conv_transpose1d, dilation=3, output_padding=2, padding=1, groups=2),
        SIGNALS,
        (4, 3, 2),
        (6,),
    ),
    "transposed_3d": (partial(F.conv_transpose3d, stride=2), VOLUMES, (2, 1, 2, 1, 3)),
    "time_first": (partial(F.conv_tbc, pad=1), ("w", "n", 4), (3, 4, 2), (2,)),
    "gradients_by_hand": (gradients_by_hand, IMAGES, (2, 4, 3, 3)),
    "unfold_fold": (folded_again, IMAGES),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", ROWS)
def test_convolution(name):
    check_row(*ROWS[name], least=WITH_PIXELS)


@pytest.mark.parametrize("name", ["strided", "dilated_groups", "transposed"])
def test_float64(name):
    check_row(*ROWS[name], make=doubles, least=WITH_PIXELS)


@pytest.mark.parametrize("name", ["2d", "few_channels", "strided"])
def test_empty_batch(name):
    check_row(*ROWS[name], sizes=(SIZES[0], SIZES[1] | {"n": 0}), order=1, least=WITH_PIXELS)


def test_opset_9():
    def slopes(x, w):
        x, w = leaf(x), leaf(w)
        return torch.autograd.grad(F.conv2d(x, w, stride=2).sin().sum(), (x, w))

    inputs, dynamic = inputs_for([WIDE, (4, 8, 3, 3)])
    check(slopes, inputs, dynamic, opset_version=9)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("groups", [1, 2])
def test_scale_after_convolution(stride, groups):
    scale = torch.linspace(-1, 2, 16).view(16, 1, 1)
    weight = torch.linspace(0, 90, 16 * 16 * 9 // groups).sin().view(16, -1, 3, 3)
    check_row(
        lambda x: (F.conv2d(x, weight, None, stride, 1, 1, groups) * scale).relu(),
        ("n", 16, "h", "w"),
    )
