"""The table as a whole, and the operators that other tests reach only by another name."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from named_sizes import IMAGES, SIGNALS, VOLUMES, check_row, check_row_values

from helpers import check_values
from onnx_grad_ext import _C

aten = torch.ops.aten
TESTS = Path(__file__).resolve().parents[1]
MATRIX = ("h", "w")


def rows(x):
    return torch.arange(x.shape[0]).flip(0)


def joined(x):
    names = ("concat", "column_stack", "row_stack", "vstack")
    return [getattr(aten, name)([x, x.sin()]) for name in names], aten._stack([x.detach()] * 2)


def unchanged(x):
    names = ("alias", "conj", "_lazy_clone", "_to_copy", "to_dense")
    return [getattr(aten, name)(x) * 2 for name in names], aten.lift_fresh(torch.ones(1)) * x


def rearranged(x):
    names = ("adjoint", "mH", "matrix_H", "numpy_T", "fliplr", "flipud", "atleast_1d", "atleast_3d")
    swaps = ("moveaxis", "swapaxes", "swapdims")
    return (
        [getattr(aten, name)(x) for name in (*names, "fft_fftshift", "fft_ifftshift", "msort")],
        [getattr(aten, name)(x, 0, 1) for name in swaps],
        (x.reshape_as(x.T), aten._unsafe_view(x, [-1]), x[0].broadcast_to(x.shape), x.type_as(x)),
    )


def split(x):
    return (
        *(x.vsplit(2), x.hsplit([1]), x.dsplit(2), x.unsafe_chunk(2), x.unsafe_split(3)),
        *(x.split_with_sizes([1, 3]), x.unsafe_split_with_sizes([3, 1])),
        aten._reshape_alias(x, [4, 8], [8, 1]),
        x.as_strided_scatter(x[0, 0].detach(), [4], [2]).detach(),
        (torch.combinations(x[0, 0]), x[0, 0].diagflat(), x[0].diagonal_scatter(x[1, 0, :2])),
    )


def indexed(x):
    keep = x[:, :1] > 0
    return (
        *(x.index_select(0, rows(x)), x.index_copy(0, rows(x), x.sin()), x.masked_select(x > 0)),
        *(x.select_scatter(x[1], 0, 0), x.index_reduce(0, rows(x) // 2, x.sin(), "mean")),
        aten._unsafe_index(x, [rows(x)]),
        aten._unsafe_index_put(x, [rows(x)], x.sin()),
        aten._index_put_impl_(x.clone(), [rows(x) // 2], x.sin(), True),
        aten._unsafe_masked_index(x, keep, [rows(x)], 2),
        aten._unsafe_masked_index_put_accumulate(x, keep, [rows(x)], x.sin()),
    )


def resized(names, *options):
    return lambda x: [getattr(aten, name)(x, [5, 3, 4][: x.ndim - 2], *options) for name in names]


def padded(*names):
    return lambda x: [getattr(aten, name)(x, [1, 2] * (x.ndim - 2)) for name in names]


def convolved(x, w):
    layout = ([1, 1], [0, 1], [1, 1], False, [0, 0], 1)
    y = aten._convolution(x, w, None, *layout, False, False, False, False)
    return (
        aten._convolution_mode(x, w, None, [1, 1], "same", [1, 1], 1),
        aten.convolution_backward(y, x, w, [2], *layout, [True, True, True]),
        aten.col2im(aten.im2col(x, [2, 2], [1, 1], [0, 0], [1, 1]), [5, 6], [2, 2], 1, 0, 1),
    )


def normalised(x, w):
    mean, variance = w.detach().sin(), w.detach().exp()
    return [
        results[0]
        for results in (
            aten.native_batch_norm(x, w, w, None, None, True, 0.1, 1e-3),
            aten._native_batch_norm_legit(x, w, w, True, 0.1, 1e-3),
            aten._native_batch_norm_legit_no_training(x, w, w, mean, variance, 0.1, 1e-3),
            aten._batch_norm_no_update(x, w, w, mean, variance, 0.1, 1e-3),
            aten._batch_norm_with_update(x, w, w, mean.clone(), variance.clone(), 0.1, 1e-3),
            aten.native_group_norm(x, w, w, 3, 4, 4, 2, 1e-3),
            aten.native_layer_norm(x, [4], w, w, 1e-3),
            aten._weight_norm_interface(x, w[:3].reshape(3, 1, 1)),
        )
    ]


def sampled(theta, image, volume):
    grid = aten.affine_grid_generator(theta, [1, 2, 3, 3], False)
    points = torch.cat([grid, grid[..., :1]], -1)[None]
    return (
        aten.grid_sampler(image, grid, 0, 0, False),
        aten.grid_sampler_2d(image, grid, 0, 1, True),
        aten.grid_sampler_3d(volume, points, 0, 0, False),
    )


def pooled_volumes(x):
    y, indices = aten.max_pool3d_with_indices(x, [2, 2, 2])
    draws = torch.full((1, 2, 3), 0.3)
    return (
        aten.max_unpool3d(y, indices, [4, 4, 4], [2, 2, 2], [0, 0, 0]),
        aten.fractional_max_pool3d(x, [2, 2, 2], [2, 2, 2], draws),
        aten._adaptive_avg_pool3d(x, [3, 2, 1]),
    )


def cells(x, h, w):
    def stacked(count):
        return [torch.cat([w * (k + 1) for k in range(count)])] * 2

    flags = (False, 1, 0.0, False, False, False)
    return (
        *(aten.rnn_tanh_cell(x, h, w, w), aten.rnn_relu_cell(x, h, w, w)),
        *(aten.gru_cell(x, h, *stacked(3)), aten.lstm_cell(x, [h, h], *stacked(4))),
        aten.rnn_tanh(x[None], h[None], [w, w], *flags),
        aten.rnn_relu(x[None], h[None], [w, w], *flags),
    )


def bags(w):
    indices, offsets = torch.tensor([0, 2, 2, 1]), torch.tensor([0, 3])
    return (
        aten._embedding_bag(w, indices, offsets)[0],
        aten._embedding_bag_forward_only(w.detach(), indices, offsets)[0],
        aten.embedding_renorm_(w.detach().clone(), indices, 1.0, 2.0),
    )


def packed(x):
    data, sizes = aten._pack_padded_sequence(x, torch.tensor([3, 1]), False)
    return data, aten._pad_packed_sequence(data.sin(), sizes, False, 0, 3)


ROWS = {
    "joined": (joined, MATRIX),
    "unchanged": (unchanged, MATRIX),
    "rearranged": (rearranged, MATRIX),
    "split": (split, (4, 2, 4)),
    "indexed": (indexed, MATRIX),
    "medians": (lambda x: (x.nanmedian(1), x.nanquantile(0.3, 1)), MATRIX),
    "padded_1d": (padded("reflection_pad1d", "replication_pad1d", "constant_pad_nd"), SIGNALS),
    "padded_2d": (padded("reflection_pad2d", "replication_pad2d", "_pad_circular"), IMAGES),
    "padded_3d": (padded("reflection_pad3d", "replication_pad3d"), VOLUMES),
    "nearest_1d": (resized(["upsample_nearest1d", "_upsample_nearest_exact1d"]), SIGNALS),
    "nearest_2d": (resized(["upsample_nearest2d", "_upsample_nearest_exact2d"]), IMAGES),
    "nearest_3d": (resized(["upsample_nearest3d", "_upsample_nearest_exact3d"]), VOLUMES),
    "linear_1d": (resized(["upsample_linear1d"], True), SIGNALS),
    "linear_2d": (resized(["upsample_bilinear2d", "upsample_bicubic2d"], False), IMAGES),
    "linear_3d": (resized(["upsample_trilinear3d"], False), VOLUMES),
    "antialiased": (resized(["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"], False), IMAGES),
    "pooled_1d": (resized(["adaptive_avg_pool1d", "max_pool1d_with_indices"]), SIGNALS),
    "pooled_2d": (resized(["_adaptive_avg_pool2d", "max_pool2d_with_indices"]), IMAGES),
    "pooled_3d": (pooled_volumes, (1, 2, 4, 4, 4)),
    "shuffled": (
        lambda x: (aten.channel_shuffle(x, 2), aten.native_channel_shuffle(x.detach(), 2)),
        IMAGES,
    ),
    "convolved": (convolved, (1, 3, 5, 6), (2, 3, 3, 3)),
    "normalised": (normalised, (3, 4, 4), (4,)),
    "sampled": (sampled, (1, 2, 3), (1, 2, 4, 4), (1, 2, 3, 3, 3)),
    "cells": (cells, ("n", 3), ("n", 3), (3, 3)),
    "bags": (bags, (3, "w")),
    "packed": (packed, (3, 2, "w")),
    "not_dropped": (
        lambda x: (aten.feature_dropout(x, 0.5, False), aten.native_dropout(x, 0.5, False)),
        SIGNALS,
    ),
    "likelihoods": (
        lambda x: (
            aten.cross_entropy_loss(x, x.argmin(1)),
            aten.nll_loss_nd(aten.log_sigmoid(x), x.argmin(1)),
        ),
        MATRIX,
    ),
}
#: Only newer releases have these.
RECENT = {
    "_upsample_lanczos2d_aa": (resized(["_upsample_lanczos2d_aa"], False), IMAGES),
    "_fused_rms_norm": (lambda x, w: aten._fused_rms_norm(x, [4], w, 1e-3)[0], ("n", 4), (4,)),
    "linalg__powsum": (lambda x: aten.linalg__powsum(x.detach(), 3) * x, MATRIX),
}
ROWS |= {name: row for name, row in RECENT.items() if hasattr(aten, name)}


@pytest.mark.filterwarnings("ignore:.*beta")
@pytest.mark.parametrize("name", ROWS)
def test_operators_by_their_own_names(name):
    check_row(*ROWS[name], order=1)


def test_factories_by_their_own_names():
    def made(x):
        count = x.shape[0]
        windows = ("bartlett_window", "blackman_window", "hamming_window", "hann_window")
        blank = (
            *(x.new_empty(count), x.new_empty_strided([2], [1]), torch.empty_strided([2], [1])),
            torch.empty_permuted([2, 3], [1, 0]),
        )
        return (
            [getattr(torch, name)(count) for name in windows],
            [each.fill_(2) for each in blank],
            (aten._dim_arange(x, 1), aten._shape_as_tensor(x), aten._efficientzerotensor([2]) + 1),
            (torch.full_like(x, 3), torch.scalar_tensor(2.5), torch.tril_indices(3, 4)),
            (torch.randint_like(x, 4, 5), aten.normal_functional(x, 2.0, 0.0)),
        )

    check_row_values(made, MATRIX)


def test_searches_by_their_own_names():
    def found(x):
        return (
            *(x.argwhere(), aten.nonzero_numpy(x), x.nonzero_static(size=5)),
            *(aten._unique(x, True, True), aten._unique2(x, True, True, True)),
            *(
                aten.unique_dim(x, 0, True, True, True),
                aten.unique_dim_consecutive(x, 0, True, True),
            ),
            *(aten.__and__(x, 2), aten.__or__(x, x), aten.__xor__(x, 1)),
            *(aten.__lshift__(x, 1), aten.__rshift__(x, 1)),
        )

    check_values(
        found, [(torch.tensor(x),) for x in ([[1, 0], [1, 0], [0, 3]], [[2, 2], [0, 1], [2, 2]])]
    )


#: They need a GPU, or run only inside PyTorch's own tracers.
OUT_OF_REACH = {"cuda", "pin_memory", "_pin_memory", "lift"}


def test_every_rule_is_named_by_a_test():
    source = " ".join(path.read_text(encoding="utf-8") for path in TESTS.rglob("*.py"))
    words = set(re.findall(r"\w+", source))
    names = {re.split(r"::|\.", name)[1] for name in _C.operator_names()} - OUT_OF_REACH
    # As `special.erf` names special_erf, and `x.zero_()` names zero.
    spellings = {name: {name, re.sub("^(special|linalg)_", "", name), f"{name}_"} for name in names}
    assert sorted(name for name in names if not spellings[name] & words) == []


def test_the_list_of_operators_is_current():
    script = runpy.run_path(str(TESTS.parent / "scripts" / "list_operators.py"))
    current = script["PAGE"].read_text(encoding="utf-8")
    assert current == script["page"](), "run scripts/list_operators.py"
