"""A library's operator that is a composite of PyTorch's, and calls that take only constants."""

import pytest
import torch

import onnx_grad_ext
from helpers import ROUTES, check_gradients, check_guarded, check_values, operator_types

ROWS = {0: {0: "n"}}
INPUTS = [(torch.randn(n, 3),) for n in (4, 7, 1)]

library = torch.library.Library("composites", "DEF")
library.define("scaled(Tensor x, float by=2.0) -> Tensor")
library.define("scaled.by_rows(Tensor x, Tensor rows) -> Tensor[]")
library.define("halve_(Tensor(a!) x) -> Tensor(a!)")
for name, kernel in {
    "scaled": lambda x, by=2.0: x.sin().reshape(len(x) * 3) * by / x.shape[0],
    "scaled.by_rows": lambda x, rows: [x * rows, x if x.sum() > 0 else -x],
    "halve_": lambda x: x.div_(2),
}.items():
    library.impl(name, kernel, "CompositeImplicitAutograd")
ops = torch.ops.composites


@pytest.mark.parametrize("route", ROUTES)
def test_it_is_followed_inside(route):
    def model(x):
        return ops.scaled(x), ops.scaled.default(x, by=3), ops.scaled(x, x), ops.halve_(x.cos())

    with onnx_grad_ext.options(strict=True):
        check_gradients(model, [*INPUTS, (-INPUTS[0][0],)], ROWS, route=route)


def test_a_registered_rule_goes_first():
    onnx_grad_ext.register_gradient(ops.scaled.default, lambda g, y, x, by: torch.ones_like(x))
    onnx_grad_ext.register_decomposition(
        ops.scaled.default, lambda x, by=2.0: x.sin().flatten() * by / len(x)
    )
    try:
        proto = check_values(
            lambda x: torch.autograd.grad(ops.scaled(x.requires_grad_()).sum(), x)[0] * 0,
            INPUTS,
            ROWS,
        )
    finally:
        onnx_grad_ext.register_gradient(ops.scaled.default, None)
        onnx_grad_ext.register_decomposition(ops.scaled.default, None)
    assert "Cos" not in operator_types(proto)


def test_what_depends_only_on_constants_is_a_constant():
    def model(x):
        shells = {1: [0], 8: [0, 1]}
        numbers = torch.tensor([8, 1, 1])
        order = [shell for kind in numbers.unique() for shell in shells[kind.item()]]
        light = [i.item() for i in (numbers < 2).nonzero()]
        return x * torch.tensor(order) + sum(light) * len(numbers[numbers > 2])

    with onnx_grad_ext.options(strict=True):
        assert set(operator_types(check_values(model, INPUTS, ROWS))) <= {"Cast", "Mul", "Add"}


def test_a_compiled_composite_has_its_sizes_guarded():
    model = torch.ops._test.leaky_relu
    check_gradients(lambda x: model(x), INPUTS[:1])
    check_guarded(lambda x: model(x), INPUTS, ROWS, "n == 4")
