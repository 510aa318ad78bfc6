"""Where a runtime's own way to compute something differs from PyTorch's."""

import itertools
import math

import numpy as np
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_grad_ext
from helpers import (
    Fn,
    assert_close,
    check,
    check_gradients,
    check_values,
    eager,
    export,
    export_values,
    in_new_process,
    leaf,
    run,
    session,
    with_derivatives,
)

ROWS = {0: {0: "rows"}}


def seeded_run(proto, args, seed):
    ort.set_seed(seed)
    return run(session(proto), args)


@pytest.mark.parametrize("seed", [0, 1, 987654321])
@pytest.mark.parametrize("draw", [torch.rand_like, lambda x: torch.randn_like(x).erf()])
def test_draws_of_separate_calls_are_independent(draw, seed):
    args = (torch.ones(64_000),)
    draws = seeded_run(export_values(lambda x: [draw(x) for _ in range(5)], args), args, seed)
    quarters = [np.argsort(np.argsort(x)) * 4 // len(x) for x in draws]
    for a, b, c in itertools.combinations(quarters, 3):
        counts = np.bincount(16 * a + 4 * b + c, minlength=64)
        assert ((counts - 1000) ** 2 / 1000).sum() < 130  # Chi-squared, of 54 degrees of freedom.


@pytest.mark.parametrize("seed", [0, 1, 5])
def test_the_first_draws_are_spread_out(seed):
    args = (torch.ones(()),)
    proto = export_values(lambda x: torch.stack([torch.rand_like(x) for _ in range(40)]), args)
    assert 0.2 < seeded_run(proto, args, seed)[0].std() < 0.37


GROUPS = torch.arange(96).reshape(12, 8) % 3
WINNERS = {
    "scatter_reduce": lambda x: x.new_zeros(3, 8).scatter_reduce(
        0, GROUPS, x, "amin", include_self=False
    ),
    "median": lambda x: x.median(),
    "amax": lambda x: x.amax(1),
    "max": lambda x: x.max(),
    "norm": lambda x: x.norm(math.inf, 1),
    "max_pool": lambda x: F.max_pool2d(x[None], 2),
}


@pytest.mark.parametrize("name", WINNERS)
def test_float16_gradients_find_their_winner(name):
    torch.manual_seed(0)
    inputs = [(torch.randn(12, 8).half(),) for _ in range(2)]
    check_gradients(lambda x: WINNERS[name](x * 1.3), inputs, order=1, tolerance=4e-3)


def half_encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).half().eval()
    inputs = [(torch.randn(n, 5, 32).half(),) for n in (2, 3)]
    check_gradients(layer, inputs, ROWS, order=1, tolerance=2e-2)


def test_a_float16_encoder_with_a_dynamic_batch_loads():
    in_new_process(half_encoder)


@pytest.mark.parametrize("opset", [13, 15, 16])
def test_bfloat16_passes_through_a_loop(opset):
    layer = nn.RNN(3, 4).bfloat16()
    inputs = [(torch.randn(n, 2, 3),) for n in (3, 5)]
    steps = lambda x: layer(x.bfloat16())[0].float()
    check_gradients(steps, inputs, ROWS, order=1, tolerance=5e-2, opset_version=opset)


LONG_SUMS = {
    "cumsum": (lambda x: x.cumsum(0), ()),
    "sum": (lambda x: x.sum(), ()),
    "mean of rows": (lambda x: x.mean(0), (3,)),
    "variance": (lambda x: (x * torch.arange(len(x))[:, None].remainder(2)).var(0), (3,)),
    "norm": (lambda x: x.norm(dim=0), (2,)),
    "logsumexp": (lambda x: x.logsumexp(0).exp(), (2,)),
    "softmax": (lambda x: (x + torch.arange(len(x)) % 2).softmax(0) * len(x), ()),
    "batch norm": (lambda x: F.batch_norm(x, None, None, training=True, eps=1e-3) + 1, (2,)),
    "layer norm": (lambda x: F.layer_norm(x + torch.arange(len(x)) % 2, x.shape), ()),
    "average pooling": (lambda x: F.adaptive_avg_pool1d(x[None], 1), ()),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_long_sums_do_not_drift(name):
    function, rest = LONG_SUMS[name]
    runtime = session(export_values(function, (torch.rand(6, *rest),), ROWS))
    x = torch.full((1_000_000, *rest), 0.3)
    exact = function(x.double()).float()
    # Eager's own softmax is off by 3e-4 here.
    eagers_error = ((function(x) - exact).abs().max() / exact.abs().max()).item()
    assert_close(run(runtime, (x,))[0], exact, min(max(1e-4, 1.1 * eagers_error), 4e-4))


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_integer_powers_and_products_are_exact(dtype, portable):
    def function(base, exponent):
        return base**exponent, base**13, 7 ** exponent.abs(), (base + 99).prod(dtype=dtype)

    rows = [([31, -3, 1, -1], [12, 39, -2, -3]), ([0, 2, 5] * 4, [0, 62, 27] * 4), ([], [])]
    inputs = [tuple(torch.tensor(x, dtype=dtype) for x in row) for row in rows]
    with onnx_grad_ext.options(portable=portable):
        check_values(function, inputs, {0: {0: "n"}, 1: {0: "n"}})


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_pass_on_what_is_not_finite(kind, value):
    torch.manual_seed(0)
    layer, clean = kind(3, 4, bidirectional=True), torch.randn(5, 2, 3)
    spoilt = clean.clone()
    spoilt[2, 1, 0] = value
    check_gradients(lambda x: layer(x)[0], [(clean,), (spoilt,)], ROWS, order=1)


@pytest.mark.parametrize("rows", [2, 4096])
def test_a_mask_keeps_nan_out_of_the_gradient(rows):
    def slope(self, x, y):
        x, target = leaf(x), self.net(y)
        loss = (x.masked_fill(target.isnan(), 0) * target).nansum()
        return torch.autograd.grad(loss, x)[0]

    x, y = torch.randn(2, rows, 4)
    holed = y.clone()
    holed[1, 2] = math.nan
    check(Fn(slope, net=nn.Linear(4, 4)), [(x, y), (x, holed)])


@pytest.mark.parametrize("value", [math.nan, -math.inf, math.inf])
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (5, 1, 2)])
@pytest.mark.parametrize("channels", [1, 16])
def test_max_pooling_of_what_is_not_finite(channels, window, value):
    clean = torch.randn(1, channels, 8, 7)
    spoilt = clean.clone()
    spoilt[:, :, 3:, 2:] = value
    check_gradients(lambda x: F.max_pool2d(x, *window), [(clean,), (spoilt,)], order=1)


#: Each takes a 3 by 4 matrix and three indices, and is given one that eager PyTorch rejects.
OUT_OF_RANGE = {
    "second index": (lambda x, i: x[i * 0, i], 4),
    "second index, negative": (lambda x, i: x[i * 0 + 1, i], -5),
    "index_select": (lambda x, i: x.index_select(1, i), -1),
    "gather": (lambda x, i: x.gather(1, i[:, None]), -1),
    "scatter": (lambda x, i: x.scatter(1, i[:, None], 1.0), -1),
    "index_add": (lambda x, i: x.index_add(0, i, x), 3),
    "index_put": (lambda x, i: x.index_put((i * 0, i), x[0, :3], accumulate=True), 4),
    "embedding": (lambda x, i: F.embedding(i, x), -1),
    "one_hot": (lambda x, i: F.one_hot(i, 4) * x, 4),
    "class": (F.cross_entropy, 4),
    "negative class": (F.nll_loss, -1),
    "margin": (F.multi_margin_loss, 4),
    "select": (lambda x, i: x[:, i[1].item()], 4),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_the_file_fails_for_an_index_out_of_range(name):
    function, index = OUT_OF_RANGE[name]
    model, x = with_derivatives(function, 1), torch.randn(3, 4)
    proto = check(model, [(x, torch.tensor([2, 0, 1]))])
    bad = (x, torch.tensor([0, index, 1]))
    with pytest.raises((IndexError, RuntimeError)):
        eager(model, bad)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(session(proto), bad)


def test_the_file_holds_only_the_summary_of_an_attribute():
    rows = torch.randn(500, 3)
    model = Fn(lambda self, x: (x - self.rows.mean(0)) / self.rows.std(0), rows=rows)
    file = check_gradients(model, [(torch.randn(3),)]).SerializeToString()
    assert not any(row.numpy().tobytes() in file for row in rows)


def test_the_file_holds_no_path():
    function = with_derivatives(lambda x, i: F.cross_entropy(x.squeeze(), i), 1)
    proto = export(function, (torch.ones(2, 3), torch.tensor([0, 1])), {0: {0: "n"}, 1: {0: "n"}})
    file = proto.SerializeToString()
    assert b"test_exactness.py:" in file
    assert __file__.removesuffix("test_exactness.py").encode() not in file
