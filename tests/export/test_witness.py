"""The graph is compared with plain runs of the model."""

import functools
import os
import time

import pytest
import torch
from torch.autograd import grad

import onnx_grad_ext
from helpers import (
    ROUTES,
    BesideAGradient,
    ExportError,
    check,
    check_values,
    export,
    export_values,
    leaf,
    script,
)

ROWS = {0: {0: "n"}}


def rows_unseen(x):
    return x.untyped_storage().nbytes() // 8


def averaged(x):
    y = x.sin()
    y = y / rows_unseen(x)
    return y.cos()


@pytest.mark.parametrize("route", ROUTES)
def test_a_size_that_leaks_is_found_with_its_line(route, tmp_path):
    with pytest.raises(ExportError, match=r"(?s)sizes \[4, 2\].*'output_0'.*y = y / rows_unseen"):
        torch.onnx.export(
            BesideAGradient(averaged),
            (torch.randn(3, 2),),
            tmp_path / "model.onnx",
            dynamo=route == "default",
            input_names=["x"],
            dynamic_axes={"x": {0: "n"}},
        )
    assert not os.listdir(tmp_path)


def test_check_false_skips_it():
    by_the_clock = lambda x: x * (time.perf_counter_ns() % 2**20)
    with pytest.raises(ExportError, match="differs from eager"):
        export_values(by_the_clock, (torch.randn(3, 2),), ROWS)
    with onnx_grad_ext.options(check=False):
        assert export_values(by_the_clock, (torch.randn(3, 2),), ROWS).graph.node
        with pytest.raises(ExportError, match="differs from eager"):  # It has seen the memory.
            export_values(averaged, (torch.randn(3, 2),), ROWS)


def test_an_output_with_noise_is_checked_too():
    with pytest.raises(ExportError, match="differs from eager"):
        export_values(lambda x: averaged(x) + torch.randn_like(x), (torch.randn(3, 2),), ROWS)


def test_the_users_examples_are_checked():
    def stepped(x):
        return x * (1 + rows_unseen(x) // 100)

    example = (torch.randn(3, 2),)
    with onnx_grad_ext.options(examples=[(torch.randn(9, 2),)]):
        export_values(stepped, example, ROWS)
    with (
        onnx_grad_ext.options(examples=[(torch.randn(9, 2),), (torch.randn(200, 2),)]),
        pytest.raises(ExportError, match=r"examples\[1\]"),
    ):
        export_values(stepped, example, ROWS)


@pytest.mark.parametrize("other", [(), (torch.ones(3, 5),), (torch.ones(3, 2).double(),), (1,)])
def test_an_example_that_does_not_fit_the_file(other):
    with onnx_grad_ext.options(examples=[other]), pytest.raises(ExportError, match="Give argum"):
        export_values(torch.sin, (torch.ones(3, 2),), ROWS)


def test_examples_are_tuples():
    with pytest.raises(TypeError, match="tuple"):
        onnx_grad_ext.options(examples=[torch.ones(2)])


def spins_unless_whole(x):
    total = 0
    while total != rows_unseen(x):
        total += 3
    return x + 1


def halves(x: torch.Tensor) -> torch.Tensor:
    while bool((x != 1).any()):
        x = x - 1
    return x


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda x: x.view(-1, 4), torch.ones(2, 2)),
        (torch.linalg.cholesky, torch.eye(2)),
        (lambda x: (x - 0.999).log(), torch.ones(3, 2)),
        (spins_unless_whole, torch.ones(3, 2)),
    ],
    ids=["sizes", "raises", "not finite", "does not end"],
)
def test_a_probe_that_is_no_valid_input_is_skipped(function, example):
    check_values(function, [(example,)], ROWS)


def test_a_script_that_does_not_end_on_a_probe():
    compiled = script(halves)
    check_values(lambda x: compiled(x), [(torch.full((2,), 3.0),)])


def test_verify_runs_the_file_in_onnx_runtime(monkeypatch):
    model, args = BesideAGradient(lambda x: (x.sin(), torch.rand_like(x))), (torch.ones(2),)
    assert torch.onnx.export(model, args, verify=True)(*args)[0].allclose(args[0].sin())
    monkeypatch.setattr(torch.onnx.ONNXProgram, "__call__", lambda _, x: (x, x))
    with pytest.raises(ExportError, match="in ONNX Runtime, output 'output_0'"):
        torch.onnx.export(model, args, verify=True)


@pytest.mark.parametrize("route", ROUTES)
def test_libraries_see_an_export_and_no_tracer(route):
    def asks(x):
        assert torch.onnx.is_in_onnx_export() and not torch.jit.is_tracing()
        return x + 1

    export_values(asks, (torch.ones(2),), route=route)


def test_a_write_through_data_to_what_backward_needs():
    def clipped(x):
        x = leaf(x)
        y = x.tanh()
        y.data.clamp_(-5, 5)
        return grad(y.sum(), x)

    with pytest.raises(ExportError, match=r"TanhBackward0.*\.data"):
        export(clipped, (torch.zeros(3),))


def test_forward_mode_through_no_grad_on_an_example_that_hides_it():
    def cube(x):
        with torch.no_grad():
            square = x * x
        return x * square

    with pytest.raises(ExportError, match="no_grad"):
        export(lambda x: torch.func.jvp(cube, (x,), (torch.ones(3),))[1], (torch.zeros(3),))


def test_an_error_of_the_model_is_raised_as_it_is():
    def fails(x):
        raise KeyError(len(x))

    with pytest.raises(KeyError, match="3"):
        export_values(fails, (torch.ones(3),), ROWS)


def test_the_examples_layout_is_not_the_files():
    def written(x):
        y = x * 2
        y.flatten(1)[:, 0] = 0
        return y

    x = torch.randn(2, 3, 2, 2)
    proto = export_values(written, (x.contiguous(memory_format=torch.channels_last),))
    assert proto.graph == check_values(written, [(x,)]).graph


def test_a_jacobian_past_the_limit_is_refused_at_once():
    jacobian = functools.partial(torch.autograd.functional.jacobian, torch.sin)
    with pytest.raises(ExportError, match="20,000 rows"):
        export(jacobian, (torch.ones(20_000),))
    check(jacobian, [(torch.randn(n),) for n in (3, 50)], ROWS)
