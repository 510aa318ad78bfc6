"""Operators that have no built-in rule: decompositions, gradients and symbolic functions."""

import io

import numpy as np
import pytest
import torch

from helpers import (
    ROUTES,
    ExportError,
    assert_close,
    check,
    check_gradients,
    export,
    leaf,
    run,
    script,
    session,
    tensors,
)
from onnx_grad_ext import register_decomposition, register_gradient, verify

torch.manual_seed(0)
INPUTS = [(torch.randn(2, 3),), (torch.randn(5, 3),)]
BATCH = {0: {0: "n"}}


def define(name, with_autograd=False):
    """scale * x^3, computed where no recorder can follow."""

    @torch.library.custom_op(f"user::{name}", mutates_args=())
    def op(x: torch.Tensor, scale: float) -> torch.Tensor:
        return torch.from_numpy(np.float32(scale) * x.numpy(force=True) ** 3)

    def setup(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.scale = inputs[1]

    def backward(ctx, grad):
        return 3 * ctx.scale * grad * ctx.saved_tensors[0] ** 2, None

    op.register_fake(lambda x, scale: torch.empty_like(x))
    if with_autograd:
        op.register_autograd(backward, setup_context=setup)
    return op


def cube(x, scale):
    return scale * x**3


def cube_symbolic(g, x, scale):
    scale = g.op("Cast", scale, to_i=1)
    return g.op("Mul", g.op("Mul", g.op("Mul", x, x), x), scale)


def slope_of(op):
    def forward(x):
        x = leaf(x)
        y = op(x.sin(), 2.0)
        return y, torch.autograd.grad(y.square().sum(), x)

    return forward


def check_against_cube(op, route="legacy", **options):
    """For operators that eager PyTorch cannot differentiate."""
    runtime = session(export(slope_of(op), INPUTS[0], BATCH, route, **options))
    for args in INPUTS:
        for got, want in zip(run(runtime, args), tensors(slope_of(cube)(*args)), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("route", ROUTES)
def test_a_decomposition_is_enough(route):
    op = define(f"decomposed_{route}")
    register_decomposition(op, cube)
    check_against_cube(op, route)


def test_verify_gives_the_model_the_registered_rules():
    op = define("verified")
    register_decomposition(op, cube)
    file = io.BytesIO(export(slope_of(op), INPUTS[0], BATCH).SerializeToString())
    assert len(verify(slope_of(op), file, *INPUTS).rows) == 4


def test_a_decomposition_has_higher_derivatives_and_dynamic_sizes():
    op = define("twice", with_autograd=True)
    register_decomposition("user::twice", lambda x, s: cube(x.flatten(), s).view(x.shape[0], -1))
    check_gradients(lambda x: op(x, 0.5), INPUTS, BATCH)


def test_a_decomposition_of_a_pytorch_operator_can_be_removed():
    def eigenvalues(a):
        middle, half = (a[0, 0] + a[1, 1]) / 2, (a[0, 0] - a[1, 1]) / 2
        radius = torch.hypot(half, (a[0, 1] + a[1, 0]) / 2)
        return middle + torch.stack([radius, -radius]) * half.sign() + 0j  # In LAPACK's order.

    def spectrum(x):
        return torch.linalg.eigvals(x @ x.T).real.sort().values

    register_decomposition(torch.ops.aten.linalg_eigvals, eigenvalues)
    try:
        check_gradients(spectrum, INPUTS[:1])
    finally:
        register_decomposition(torch.ops.aten.linalg_eigvals, None)
    with pytest.raises(ExportError, match="Hermitian"):
        check_gradients(spectrum, INPUTS[:1])


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x, scale: cube(x, scale) + 1, "differ"),
        (lambda x, scale: scale * x * x.detach() ** 2, "another gradient"),
        (lambda x, scale: cube(x, scale).sum(), "number, dtype or shape"),
        (lambda x, scale: x.missing, "failed with AttributeError"),
    ],
    ids=["value", "gradient", "shape", "error"],
)
def test_a_wrong_decomposition_is_refused(wrong, message, request):
    op = define(f"wrong_{request.node.callspec.id}", with_autograd=True)
    register_decomposition(op, wrong)
    with pytest.raises(ExportError, match=message):
        export(slope_of(op), INPUTS[0])


def test_a_gradient_replaces_that_of_the_decomposition():
    op = define("with_gradient")
    register_decomposition(op, lambda x, scale: cube(x.detach(), scale))
    register_gradient(op, lambda grad, y, x, scale: 3 * grad * y / x)
    check_against_cube(op)


def test_rules_serve_scripts():
    op = define("scripted", with_autograd=True)
    register_decomposition(op, cube)

    def forward(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad([torch.ops.user.scripted(x, 2.0).sum()], [x])[0]

    check(script(forward), INPUTS, BATCH)
    register_gradient(op, lambda grad, y, x, scale: 3 * scale * grad * x * x)
    check(script(forward), INPUTS, BATCH)


@pytest.mark.parametrize("route", ROUTES)
def test_an_autograd_formula_and_a_symbolic_are_enough(route):
    op = define(f"symbolic_{route}", with_autograd=True)
    torch.onnx.register_custom_op_symbolic(f"user::symbolic_{route}", cube_symbolic, 9)
    check(slope_of(op), INPUTS, BATCH, route)


def test_a_gradient_and_a_translation_table_are_enough():
    from onnxscript import opset18

    op = define("translated")
    register_gradient(op, lambda grad, y, x, scale: 3 * scale * grad * x * x)
    table = {torch.ops.user.translated.default: lambda x, scale: opset18.Mul(x * x * x, scale)}
    check_against_cube(op, "default", custom_translation_table=table)


def test_a_symbolic_may_use_a_domain_of_its_own():
    op = define("in_a_domain", with_autograd=True)
    torch.onnx.register_custom_op_symbolic(
        "user::in_a_domain", lambda g, x, scale: g.op("acme::Cube", x).setType(x.type()), 9
    )
    proto = export(slope_of(op), INPUTS[0], custom_opsets={"acme": 3})
    assert {entry.domain: entry.version for entry in proto.opset_import} == {"": 20, "acme": 3}
    assert [node.op_type for node in proto.graph.node if node.domain] == ["Cube"]


def test_a_wrong_symbolic_is_refused():
    op = define("mistranslated", with_autograd=True)
    torch.onnx.register_custom_op_symbolic("user::mistranslated", lambda g, x, _: g.op("Neg", x), 9)
    with pytest.raises(ExportError, match="other results than the operator"):
        export(slope_of(op), INPUTS[0])


def test_pytorch_operators_without_a_rule_may_compute_constants():
    def smoothed(x):
        return x * torch.linalg.eigvals(torch.eye(3) + 0.5).real * torch.kaiser_window(3)

    check_gradients(smoothed, INPUTS, BATCH)


def test_an_operator_without_a_rule_is_refused_by_name():
    op = define("unknown", with_autograd=True)
    with pytest.raises(ExportError, match=r"(?s)user::unknown.*register_decomposition"):
        export(slope_of(op), INPUTS[0])


@pytest.mark.parametrize(
    ("op", "function", "error"),
    [
        ("user::missing", cube, ValueError),
        ("no library", cube, ValueError),
        (torch.sin, cube, TypeError),
        (torch.ops.aten.sin, 3, TypeError),
        (torch.ops.aten.sin_, cube, ValueError),
    ],
)
def test_bad_registrations(op, function, error):
    with pytest.raises(error):
        register_decomposition(op, function)


@torch.library.custom_op("user::smooth_into", mutates_args=["out"])
def smooth_into(x: torch.Tensor, out: torch.Tensor) -> None:
    for t in range(len(x)):
        out.numpy()[t + 1] = x.numpy(force=True)[t] + 0.5 * out.numpy()[t]


def smooth_in_steps(x, out):
    for t, row in enumerate(x):
        out[t + 1] = row + 0.5 * out[t]


@pytest.mark.parametrize("op", [smooth_into, torch.ops.user.smooth_into])
def test_an_operator_that_writes_to_an_argument(op):
    def forward(x):
        x, out = leaf(x), x.new_zeros(len(x) + 1, 3)
        op(x.detach().sin(), out)
        return torch.autograd.grad((x * out[1:]).sin().sum(), x)

    with pytest.raises(ExportError, match=r"(?s)smooth_into.*register_decomposition"):
        export(forward, INPUTS[0], BATCH)
    try:
        register_decomposition(op, smooth_in_steps)
        for route in ROUTES:
            check(forward, INPUTS, BATCH, route)
        register_decomposition(op, lambda x, out: smooth_in_steps(2 * x, out))
        with pytest.raises(ExportError, match="output_0"):
            export(forward, INPUTS[0], BATCH)
    finally:
        register_decomposition(op, None)
