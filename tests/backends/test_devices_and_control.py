"""Branches, loops, checks and draws in files for OpenVINO and for ONNX Runtime's CUDA provider."""

import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from test_runtimes import BATCH, in_openvino
from torch import linalg, nn
from torch.autograd import grad
from torch.nn.utils import rnn

import onnx_grad_ext
from helpers import (
    ExportError,
    Fn,
    assert_close,
    check,
    check_values,
    eager,
    export,
    export_values,
    leaf,
    needs_runtime,
    operator_types,
    script,
)


def check_in_openvino(model, inputs, dynamic, monkeypatch, tolerance=1e-4):
    compiled = in_openvino(check_values(model, inputs, dynamic, tolerance=tolerance), monkeypatch)
    for args in inputs:
        got = compiled([x.numpy() for x in args]).to_tuple()
        for each, want in zip(got, eager(model, args), strict=True):
            assert_close(each, want, tolerance)


def after_a_branch(x):
    y = x.sin() if x.sum() > 0 else x.cos()
    return torch.cat([y, y.new_zeros(1, 3)]).softmax(1).softmax(0)


def packed_lstm(self, x, lengths):
    packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    return rnn.pad_packed_sequence(self.lstm(packed)[0], total_length=4)[0]


@pytest.mark.parametrize("portable", [False, True])
def test_openvino_keeps_the_outputs_of_an_if(portable, monkeypatch):
    torch.manual_seed(0)
    sequences = [(torch.randn(n, 3, 2), torch.tensor([2, 4, 1])) for n in (4, 9)]
    with onnx_grad_ext.options(portable=portable):
        check_in_openvino(
            after_a_branch, [(torch.randn(n, 3),) for n in (2, 9, 300)], BATCH, monkeypatch
        )
        check_in_openvino(Fn(packed_lstm, lstm=nn.LSTM(2, 3, 2)), sequences, BATCH, monkeypatch)


def trajectory(x, steps):
    last, rows = x * 2, [x]
    for step in range(steps):
        last = x + step
        rows.append(last.sin())
    return last, torch.stack(rows)


def through_a_loop(x, steps):
    y = x = leaf(x)
    for _ in range(steps):
        y = y.sin() * x
    return grad(y.sum(), x)[0], x[x > 0].detach()


@pytest.mark.parametrize("dynamic", [None, BATCH])
@pytest.mark.parametrize("function", [trajectory, through_a_loop])
def test_portable_loops_and_masks_run_in_openvino(function, dynamic, monkeypatch):
    inputs = [(torch.randn(4), torch.tensor(steps)) for steps in (3, 0, 5, 0, 1)]
    with onnx_grad_ext.options(portable=True):
        check_in_openvino(function, inputs, dynamic, monkeypatch)


@pytest.mark.parametrize("size", [20, 40])
def test_factorisations_run_in_openvino(size, monkeypatch):
    def run(a):
        return linalg.svdvals(a), linalg.eigvalsh(a), linalg.inv(a), linalg.qr(a)

    torch.manual_seed(0)
    inputs = [(torch.randn(size, size) + 2 * size**0.5 * torch.eye(size),)]
    with onnx_grad_ext.options(portable=True):
        check_in_openvino(run, inputs, None, monkeypatch)


def test_openvino_draws_anew_at_a_fixed_size(monkeypatch):
    def run(x):
        return F.dropout(x), x - torch.randn_like(x), x / (1 + torch.rand_like(x))

    compiled = in_openvino(export_values(run, (x := torch.ones(4000),)), monkeypatch)
    first, second = ([y.copy() for y in compiled([x.numpy()]).to_tuple()] for _ in range(2))
    np.testing.assert_allclose([y.mean() for y in first], [1, 1, np.log(2)], atol=0.1)
    assert all(abs(np.corrcoef(a, b)[0, 1]) < 0.1 for a, b in zip(first, second, strict=True))


class Gather(OpRun):
    """As the CUDA provider's kernel, it reads 0 outside the tensor."""

    op_domain = ""

    def _run(self, x, indices, axis=0):
        size = x.shape[axis]
        padded = np.pad(x, [(0, int(i == axis % x.ndim)) for i in range(x.ndim)])
        is_inside = (-size <= indices) & (indices < size)
        return (np.asarray(padded.take(np.where(is_inside, indices % size, size), axis)),)


def looked_up(table, i, _):
    return table[i]


def in_a_branch(table, i, steps):
    return table[i] if steps > 1 else table[:2]


def in_a_loop(table, i, steps):
    total = table[:2]
    for step in range(steps):
        total = total + table[i - step].sum()
    return total


def as_integers(table, i, _):
    return table[i].argmax()


@pytest.mark.parametrize("function", [looked_up, in_a_branch, in_a_loop, as_integers])
@pytest.mark.parametrize("options", [{"portable": True}, {"target": "gpu"}])
def test_a_failed_check_shows_where_gather_does_not_fail(function, options, monkeypatch):
    good, bad = ((torch.rand(3), torch.tensor([1, i]), torch.tensor(2)) for i in (2, 3))
    with onnx_grad_ext.options(**options):
        proto = check(function, [good])

    def call(args):
        feeds = {f"in{i}": x.numpy() for i, x in enumerate(args)}
        if "portable" in options:
            compiled = in_openvino(proto, monkeypatch)  # Some versions drop an unused input.
            return compiled({x.any_name: feeds[x.any_name] for x in compiled.inputs})[0]
        with np.errstate(invalid="ignore"):
            return ReferenceEvaluator(proto, new_ops=[Gather]).run(None, feeds)[0]

    assert_close(np.asarray(call(good)), function(*good))
    if function is as_integers:
        with pytest.raises(Exception, match="(?i)reshape"):
            call(bad)
    else:
        assert np.isnan(call(bad)).all()


class MatMul(OpRun):
    """In TensorFloat-32, operands keep 10 bits after the point."""

    op_domain = ""

    def _run(self, a, b):
        bits = [(np.ascontiguousarray(x).view(np.uint32) + 0x1000) & 0xFFFFE000 for x in (a, b)]
        return (np.matmul(*(x.view(np.float32) for x in bits)),)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.view_as_real(torch.fft.rfft(x.flatten())),
        lambda x: grad(torch.fft.fft2(x := leaf(x)).abs().sum(), x)[0],
        lambda x: linalg.matrix_exp(x / 16),
    ],
)
def test_tensorfloat_spares_what_is_no_product_of_the_model(function):
    torch.manual_seed(0)
    with onnx_grad_ext.options(target="gpu"):
        proto = check(function, [(x := torch.randn(48, 48),)])
    (got,) = ReferenceEvaluator(proto, new_ops=[MatMul]).run(None, {"in0": x.numpy()})
    assert_close(got, function(x), 2e-5)


def test_the_models_own_products_stay_one():
    with onnx_grad_ext.options(target="gpu"):
        proto = check(
            Fn(lambda self, x: self.net(x) @ x, net=nn.Linear(4, 4)), [(torch.ones(4, 4),)]
        )
    assert operator_types(proto).count("MatMul") == 2


@pytest.mark.parametrize("options", [{"portable": True}, {"target": "gpu"}])
def test_no_branch_stands_where_the_model_has_none(options):
    def run(self, x, rows):
        x = leaf(x)
        y = F.interpolate(F.max_pool2d(x, 3, 2, 1), (5, 4), mode="bilinear").flatten(1)
        y = y[rows].relu() + torch.fft.rfft(y, dim=0).abs().sum(0) + self.net(y)[0].detach().sum(0)
        return grad(y.sin().sum(), x)[0]

    model = Fn(run, net=nn.GRU(40, 40))
    inputs = [(torch.randn(n, 2, 6, 6), torch.randint(n, (4 * n,))) for n in (3, 7)]
    with onnx_grad_ext.options(**options):
        proto = check(model, inputs, {0: {0: "n"}, 1: {0: "m"}}, tolerance=1e-3)
    assert not {"If", "Loop", "Scan", "NonZero"} & set(operator_types(proto))


def chain_of(count, keyword, folder):
    sides = [f"if bool(mode == {i}):\n        y = (y * {i + 2}).sin()\n" for i in range(count)]
    source = "def model(y, mode):\n    " + f"    {keyword}".join(sides) + "    return y\n"
    (path := folder / f"{keyword}if{count}.py").write_text(source, encoding="utf-8")
    return script(runpy.run_path(str(path))["model"])


@needs_runtime(1, 30, fault="takes too long to load 30 levels")
def test_branches_nest_only_as_deep_as_protobuf_reads(tmp_path):
    inputs = [(torch.ones(2), torch.tensor(mode)) for mode in (0, 29, 50)]
    with onnx_grad_ext.options(always=True):
        check(chain_of(30, "el", tmp_path), inputs, BATCH)
        with pytest.raises(ExportError, match="(?s)more than 30 deep.*separate `if`"):
            export(chain_of(31, "el", tmp_path), inputs[0], BATCH)
        check(chain_of(40, "", tmp_path), inputs, BATCH)
