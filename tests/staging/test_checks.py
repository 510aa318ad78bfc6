"""An error that the model raises for some inputs is a run-time check of the file."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_grad_ext
from helpers import BesideAGradient, Fn, check_values, export_values, operator_types, run, session

ROWS = {0: {0: "n"}}
VALID, NEGATIVE = (torch.tensor([0.2, 0.7, 0.1]),), (torch.tensor([0.2, -0.7]),)


def asserts(x):
    assert (x >= 0).all(), f"the least mass is {x.min():.2f}"
    return x


def raises(x):
    if len(x) > 100 or x.min().item() < 0:
        message = "a mass is negative"
        raise ValueError(message)
    return x


def raises_on_two_conditions(x):
    if x.min() < 0 and len(x) < 3:
        raise ValueError("a short input has a negative mass")
    return x


def raises_through_a_flag(x):
    is_valid = bool(x.min() >= 0)
    if not is_valid:
        raise ValueError("a mass is negative")
    return x


def raises_in_a_loop(x):
    for mass in x:
        if mass < 0:
            raise ValueError("a mass is negative")
    return x


CHECKS = {
    **{f.__name__: f for f in (asserts, raises, raises_on_two_conditions)},
    **{f.__name__: f for f in (raises_through_a_flag, raises_in_a_loop)},
    "_check": lambda x: (torch._check(x.min().item() >= 0), x)[1],
    "_assert_async": lambda x: (torch._assert_async(x.min() >= 0), x)[1],
    "a target": lambda x: F.binary_cross_entropy(torch.full_like(x, 0.5), x),
    # It validates on request: once anything has been compiled, PyTorch no longer does by default.
    "a distribution": lambda x: torch.distributions.Exponential(x, True).log_prob(x.abs()),
    "a norm": lambda x: nn.utils.get_total_norm([x.sqrt()], error_if_nonfinite=True),
}


@pytest.mark.parametrize("name", CHECKS)
def test_the_file_fails_where_eager_raises(name):
    def model(x):
        return CHECKS[name](x) * 2

    with pytest.raises((AssertionError, ValueError, RuntimeError)):
        model(*NEGATIVE)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        proto = check_values(model, [VALID, (torch.rand(7) + 1e-3,)], ROWS)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(session(proto), NEGATIVE)


def test_one_of_two_conditions_is_no_error():
    check_values(raises_on_two_conditions, [VALID, (-torch.ones(5),), (torch.ones(2),)], ROWS)


def test_a_check_on_a_side_counts_only_there():
    def model(x):
        if len(x) > 2:
            return x + 1
        assert x.sum() < 0
        return x - 1

    proto = check_values(model, [VALID, NEGATIVE], ROWS)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(session(proto), (torch.ones(2),))


def test_settled_checks_and_logs_cost_nothing():
    def model(x):
        assert len(x) <= 64
        if x.max() > 5:
            print("large:", x.max().item())
        return x.sin()

    shapes = {"args": ({0: torch.export.Dim("n", max=64)},)}
    program = torch.onnx.export(BesideAGradient(model), VALID, dynamic_shapes=shapes)
    assert operator_types(program.model_proto) == ["Sin"]


class Windows:
    def __init__(self, x):
        self.x = x

    def __getitem__(self, index):
        if index > 0 and self.x.min() >= 0:
            raise IndexError(index)
        return self.x * [1, 2][index]


def suppressed(x, is_lenient=True):
    with contextlib.suppress(ValueError) if is_lenient else contextlib.nullcontext():
        x = 2 * raises(x)
    return x


def caught_further_out(x):
    try:
        return 2 * asserts(x)
    except AssertionError:
        return x


@pytest.mark.parametrize("model", [suppressed, caught_further_out, lambda x: sum(Windows(x))])
def test_an_error_that_is_caught_is_a_branch(model):
    check_values(model, [VALID, NEGATIVE], ROWS)


def test_a_loop_that_would_not_end_on_the_other_side():
    def model(x):
        if x.abs().max() > 0:
            while x.abs().max() < 1:
                x = 2 * x
        return x

    check_values(model, [(torch.zeros(3),), VALID], ROWS)


def test_a_batch_of_one_row_fails_in_training():
    model = Fn(lambda self, x: self.norm(x), norm=nn.BatchNorm1d(2)).train()
    with onnx_grad_ext.options(state="drop"), pytest.warns(UserWarning, match="drops that update"):
        proto = export_values(model, (torch.rand(3, 2),), ROWS, "default")
    with pytest.raises(Exception, match="raises no ValueError"):
        run(session(proto), (torch.ones(1, 2),))
