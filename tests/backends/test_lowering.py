"""The primitives in ONNX Runtime: at every opset, in every dtype, and at sizes of 0 and 1."""

import math

import numpy as np
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

from helpers import (
    RUNTIME,
    ExportError,
    Fn,
    assert_close,
    check,
    check_gradients,
    check_values,
    export,
    export_values,
    leaf,
    needs_runtime,
    operator_types,
    run,
    session,
)

OPSETS = [9, 10, 11, 12, 13, 14, 16, 17, 18, 20, 23] + [26] * (RUNTIME >= (1, 29))
MATRIX = {0: {0: "n", 1: "m"}}
SPECIAL = [-math.inf, -2.5, -1.0, -0.5, 0.0, 0.5, 1.5, 2.5, math.inf, math.nan]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def matrices(*sizes):
    return [(torch.randn(each),) for each in sizes]


def pointwise(x):
    y = x.flip(0)
    return [
        *(x * y / (1 + y * y), x.abs().sqrt(), x.exp().log1p(), x.expm1(), x.sin() * y.cos()),
        *(x.atan(), x.erf(), x.sigmoid(), x.relu(), F.softplus(x), F.gelu(x), x.tanh()),
        *(x.clamp(-0.5, 0.5), torch.maximum(x, y), x**3, y.abs() ** x, x.round(), x.sign()),
        *(torch.where(x <= y, x, -y), x.ceil(), x == y),
    ]


def moved(x):
    n, m = x.shape
    return [
        *(x.reshape(m, n), x.reshape(n, 1, m).permute(2, 1, 0), x.flatten(), x.flip(1)),
        *(x[None].expand(2, n, m), x[:, :, None].expand(n, m, n).reshape(n, n, m)),
        *(x[1:], x[:, ::2], x[1:, :-1], torch.cat([x, x * x], 1), F.pad(x, (1, 2, 0, 1), value=3)),
    ]


def reduced(x):
    return [
        *(x.sum(), x.sum(0), x.sum(1, keepdim=True), x.prod(1), x.softmax(0), x.log_softmax(1)),
        *(x @ x.T, x.T @ x, (x > 0).any(0), (x > 0).all(1)),
    ]


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("function", [pointwise, moved, reduced])
def test_values_and_gradients_at_every_opset(function, opset):
    inputs = matrices((3, 4), (5, 2), (1, 1), (0, 3), (2, 0), (0, 0))

    def with_gradient(x):
        values = function(x := leaf(x))
        return values, grad(sum(y.sin().sum() for y in values), x)

    proto = check(with_gradient, inputs, MATRIX, opset_version=opset)
    assert [(each.domain, each.version) for each in proto.opset_import] == [("", opset)]


@pytest.mark.parametrize("opset", [10, 11, 13, 16, 18])
@pytest.mark.parametrize("width", [2, 16])
def test_repeated_indices(opset, width):
    def function(x, index):
        rows, spread = x[index], torch.stack([index, index.flip(0)], 1) % x.shape[0]
        return [
            *(rows, x.index_put((index,), rows * rows, accumulate=True), x.gather(0, spread)),
            *(x.scatter_reduce(0, spread, rows[:, :2] * 2, how) for how in ("sum", "amax", "amin")),
        ]

    indices = [[0, 2, 2, -1, 0, 2, 1], [1] * 19 + [0, 3], [2], []]
    inputs = [(torch.randn(4, width), torch.tensor(each, dtype=torch.int64)) for each in indices]
    check_gradients(function, inputs, {0: {0: "n"}, 1: {0: "k"}}, order=1, opset_version=opset)


def test_scatter_add_is_the_same_on_several_threads():
    x, index = torch.randn(50, 64), torch.randint(50, (4000,)).clamp(max=30)
    proto = export(lambda x, i: grad((x := leaf(x))[i].square().sum(), x)[0], (x, index))
    assert "ScatterND" not in operator_types(proto)
    want = 2 * x * torch.bincount(index, minlength=50)[:, None]
    runtime = session(proto, threads=4)
    for _ in range(3):
        assert_close(run(runtime, (x, index))[0], want)


@pytest.mark.parametrize("opset", [9, 13, 20])
@needs_runtime(1, 29, fault="gives no NaN for erf of NaN")
def test_infinities_and_nans(opset):
    def function(x):
        rows = torch.stack([x, x.nan_to_num(7), x.flip(0)])
        return [
            *(x.relu(), x.clamp(min=-1), x.clamp(-1, 1), torch.maximum(x, x.flip(0)), x.sign()),
            *(x.log1p(), x.expm1(), F.softplus(x), x.erf(), x.atan(), x.isinf(), x <= x, x == x),
            *(x.round(), x.trunc(), rows.amax(1), rows.amin(1), rows.argmax(1), rows.argmin(1)),
            *(x**0.5, x**-0.5, x**-2, x**2.5),
            *(x.sort(stable=True)[1], x.sort(descending=True, stable=True)[1]),
        ]

    for dtype in (torch.float32, torch.float64):
        check_values(function, [(torch.tensor(SPECIAL, dtype=dtype),)], opset_version=opset)


@pytest.mark.parametrize("opset", [11, 13, 20])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers(dtype, opset):
    def function(a, b):
        return [
            *(a + b, a - b, a * b, -a, a.abs(), a.sign(), a // b, a % b, a.fmod(b), a / b, a**2),
            *(torch.maximum(a, b), torch.where(a < b, a, b), a == b, a >= b, a.sum(), a.amax()),
            *(a.argmin(), a.cumsum(0), F.pad(a, (1, 1)), a.sort(stable=True)[1]),
        ]

    a, b = torch.tensor([-100, -7, 0, 7, 100, 7]), torch.tensor([3, -2, 5, -3, 90, 7])
    check_values(function, [(a.to(dtype), b.to(dtype))], opset_version=opset)


def test_integer_sums_are_exact_and_wrap_around():
    def function(x):
        return x.sum(), x.sum(0), x.sum(1, keepdim=True), x.int().sum(dtype=torch.int32)

    x = torch.tensor([[2**62 + 1, 2**31 - 1, 5], [2**53 + 1, 2**31 - 1, -7]])
    check_values(function, [(x,), (x[:0],), (x[:1, :0],)], MATRIX)


@pytest.mark.parametrize("opset", [9, 13, 20])
def test_bool(opset):
    def function(a, b):
        return [
            *(a + b, a * b, a ^ b, a == b, a < b, torch.where(a, b, ~b), a.amax(), a.sum()),
            *(F.pad(a, (1, 0)), torch.cat([a, b]), a.float().mul(3).bool().long()),
        ]

    a, b = torch.tensor([True, True, False, False]), torch.tensor([True, False, True, False])
    check_values(function, [(a, b)], opset_version=opset)


def test_broadcasting_that_only_run_time_decides():
    sizes = [((3, 4), (3, 4)), ((1, 4), (3, 1)), ((3, 1), (1, 1)), ((0, 2), (1, 2))]
    inputs = [(torch.randn(a), torch.randn(b)) for a, b in sizes]
    dynamic = {0: {0: "a", 1: "b"}, 1: {0: "c", 1: "d"}}
    for opset in (13, 20):
        check_gradients(lambda a, b: (a * b).sin(), inputs, dynamic, opset_version=opset)


def test_a_large_sum_that_may_have_nothing_to_do_is_skipped():
    inputs = [
        (torch.randn(a, 128, 64), torch.randn(b, 128, 1)) for a, b in ((2, 2), (1, 3), (1, 0))
    ]
    proto = check_gradients(lambda a, b: a * b, inputs, {0: {0: "a"}, 1: {0: "b"}}, order=1)
    assert "If" in operator_types(proto)


def test_batched_products_with_empty_axes():
    sizes = [(2, 3, 4), (0, 3, 4), (2, 0, 4), (2, 3, 0), (1, 1, 1)]
    inputs = [(torch.randn(each),) for each in sizes]

    def function(x):
        return x @ x.mT, x @ x.sum(0).T, x.sum(0) @ x.mT, x[:, None] @ x.mT

    check_gradients(function, inputs, {0: {0: "b", 1: "n", 2: "m"}}, order=1)


def test_size_arithmetic_rounds_as_python_does():
    def function(x):
        n = x.shape[0]
        return x.sum() + (n - 5) // 2, x.sum() + (n - 5) % 3, x.sum() + 7 // (n - 9)

    for opset in (9, 20):
        check_values(function, matrices((6,), (2,), (0,)), {0: {0: "n"}}, opset_version=opset)


def test_an_old_opset_names_the_one_that_is_needed():
    with pytest.raises(ExportError, match=r"(?s)cumsum.*needs opset 11.*opset_version=11"):
        export_values(lambda x: x.cumsum(0), (torch.randn(3),), opset_version=10)


def test_float64_functions_keep_their_precision():
    inputs = [(torch.randn(4, 50, dtype=torch.float64) * scale,) for scale in (1, 1e-3, 4)]
    for function in (pointwise, reduced, lambda x: (F.silu(x), x * x.sigmoid())):
        check_gradients(function, inputs[:2], order=1, tolerance=1e-12)
    check_gradients(lambda x: (x.erf(), x.atan(), x.cos()), inputs, tolerance=1e-12)


def test_float64_scales_are_not_rounded_into_products():
    def function(self, x):
        h = self.layer(x / 3).relu() * 0.1
        return (h @ h.T) * 0.7, (0.3 * h).T @ h / 7, (h @ h.T).T / 3, F.layer_norm(h, (6,))

    model = Fn(function, layer=nn.Linear(5, 6)).double()
    check_values(model, [(torch.randn(4, 5).double(),)], tolerance=1e-13)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize("opset", [13, 20])
def test_reduced_precision(dtype, tolerance, opset):
    def function(self, x, index):
        h = F.gelu(self.layer((x := leaf(x)).to(dtype)))
        y = (h[index].softmax(1).cumsum(1) + F.softplus(h).mean(0) + F.pad(h, (1, 0)).amax()).sum(1)
        return y.float(), grad(y.square().sum(), x)[0]

    model = Fn(function, layer=nn.Linear(5, 6).to(dtype))
    inputs = [(torch.randn(n, 5), torch.tensor([0, 1, 1])) for n in (4, 2)]
    check(model, inputs, {0: {0: "n"}}, tolerance=tolerance, opset_version=opset)


def test_half_precision_is_scaled_by_numbers_that_it_cannot_hold():
    check_values(
        lambda x: (x / 1e5, x * 1e-6, x.mean()), [(torch.full((9,), 3e4).half(),)], tolerance=1e-3
    )


def test_small_results_are_accurate_relative_to_themselves():
    x = torch.linspace(-40, -0.01, 200)

    def function(x):
        x = leaf(x)
        logs = x.sigmoid().log() + F.softplus(x).log()
        return F.softplus(x), x.exp().log1p(), x.exp().expm1(), logs, grad(logs.sum(), x)[0]

    for got, want in zip(run(session(export(function, (x,))), (x,)), function(x), strict=True):
        np.testing.assert_allclose(got, want.detach(), rtol=2e-6)


def test_random_numbers_are_drawn_afresh_and_apart():
    # The seed is the process's, and the 0 that other tests leave correlates separate nodes.
    ort.set_seed(987_654_321)
    x = torch.zeros(4000)
    runtime = session(export_values(lambda x: (torch.rand_like(x), torch.rand_like(x)), (x,)))
    (a, b), (c, _) = run(runtime, (x,)), run(runtime, (x,))
    assert abs(a.mean() - 0.5) < 0.05
    assert max(abs(np.corrcoef(a, b)[0, 1]), abs(np.corrcoef(a, c)[0, 1])) < 0.1


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(40, 40), nn.Tanh())

    def forward(self, x):
        x = leaf(x)
        slope = grad(self.encoder(self.encoder(x)).sum(), x)[0]
        return slope, slope, x, self.encoder[0].bias


def test_names_and_storage():
    proto = check(Named(), matrices((3, 40), (1, 40)), {0: {0: "batch"}}, output_names=list("abcd"))
    names = [node.name for node in proto.graph.node]
    assert len(set(names)) == len(names)
    assert any(name.startswith("encoder.1/Tanh") for name in names)
    assert any(name.startswith("encoder.0/grad/MatMul") for name in names)
    assert [each.name for each in proto.graph.output] == list("abcd")
    assert proto.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    large = [each.name for each in proto.graph.initializer if math.prod(each.dims) >= 1600]
    assert large == ["encoder.0.weight"]


def test_static_sizes_need_no_arithmetic():
    proto = check_gradients(moved, matrices((3, 4)), order=1)
    assert "Shape" not in operator_types(proto)


def test_the_log_shows_each_pass(monkeypatch, capfd):
    monkeypatch.setenv("ONNX_GRAD_EXT_LOG", "1")
    export(Named(), (torch.randn(2, 40),))
    log = capfd.readouterr().err
    assert all(f"after {name}" in log for name in ("record", "simplify", "legalise"))
    assert "tanh" in log
