"""torch.while_loop and scan, against what PyTorch's own give through its compiler."""

import inspect

import pytest
import torch
from torch._higher_order_ops import scan, while_loop

import onnx_grad_ext
from helpers import check, check_values, leaf, operator_types

ROWS = {0: {0: "n"}}


def inputs(*counts):
    torch.manual_seed(0)
    return [(torch.randn(n, 3, dtype=torch.float64) * n,) for n in counts]


def start(x):
    return torch.ones(3, dtype=x.dtype)


def along_the_last_axis(x):
    def step(carry, column):
        return carry / 2 + column, torch.stack([carry, column.sin()], -1)

    return scan(step, x[:, 0] * 2, x, dim=-1, reverse=True)


def trees(x):
    def step(carry, rows):
        return {"h": (carry["h"] + rows[0]).tanh()}, [carry["h"] * rows[1], rows[0].sum()]

    return scan(step, {"h": start(x)}, (x, x.cos()))


def written_after_no_step(x):
    first = x / 9
    (y,) = while_loop(lambda y: y.norm() > 1, lambda y: (y / 2,), (first,))
    return y.mul_(3) - first


def counts_in_an_int(x):
    count, y = while_loop(lambda i, y: y.norm() > 1, lambda i, y: (i + 1, y / 2), (0, x))
    return y * count


PROGRAMS = {
    "rows": lambda x: scan(lambda h, row: ((h + row).tanh(), h * row), start(x), x),
    "no results": lambda x: scan(lambda h, row: (h.sin() + row, None), start(x), x)[0],
    **{f.__name__: f for f in (trees, written_after_no_step, counts_in_an_int)},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values(name):
    if name == "no results" and torch.__version__ < "2.12":
        pytest.skip("PyTorch's own scan raises for a result of None")
    with onnx_grad_ext.options(strict=True):
        proto = check_values(PROGRAMS[name], inputs(5, 1), ROWS, tolerance=1e-9)
    assert "Loop" in operator_types(proto)


def test_another_axis():
    check_values(along_the_last_axis, inputs(2, 4), ROWS, tolerance=1e-9)


@pytest.mark.skipif("length" not in inspect.signature(scan).parameters, reason="a later feature")
@pytest.mark.parametrize(("counts", "dynamic"), [((2, 0), ROWS), ((0, 2), ROWS), ((0,), None)])
def test_no_rows_and_a_length(counts, dynamic):
    def both(x):
        last, rows = PROGRAMS["rows"](x)
        return rows, scan(lambda h, _: (h.sin(), h.cos()), last, None, length=4)

    check_values(both, inputs(*counts), dynamic, tolerance=1e-9)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="PyTorch's own scan gives zeros here")
def test_a_gradient_reaches_what_the_step_closes_over():
    def slope(x):
        weight = leaf(x[0])
        _, rows = scan(lambda h, row: ((h * weight + row).tanh(), h * row), start(x), x)
        return torch.autograd.grad(rows.sum(), weight)

    check(slope, inputs(3, 5), ROWS, tolerance=1e-9)
