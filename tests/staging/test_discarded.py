"""No gradient goes back through a value that a branch or a loop has thrown away, even a NaN."""

import pytest
import torch
from torch.autograd import grad

import onnx_grad_ext
from helpers import ROUTES, check, check_gradients, leaf, run, script, session

torch.manual_seed(0)
ROWS = {0: {0: "n"}}
# No probe comes near the second and the third, where the roots below are NaN.
INPUTS = [(torch.rand(n, 3, dtype=torch.float64) + k,) for n, k in ((4, 20), (5, 0.1), (1, 0.01))]


def fallback(x):
    y = (x - 1).sqrt()
    if not y.isfinite().all():
        y = x.square()
    return y.sin()


def backtracking(x):
    step = 1.0
    y = (x - step).sqrt()
    while bool(y.isnan().any()):
        step *= 0.5
        y = (x - step).sqrt()
    return y


def skipped_rows(x):
    total = x.sum()
    for row in x:
        term = (row - 0.5).sqrt().sum()
        if term.isfinite():
            total = total + term
    return total


def no_step(x):
    root = (x - 1).sqrt()
    for _ in range(int(x.min() / 9)):
        x = x + root.sin()
    return x * x


def last_step_unused(x):
    y, root = x, x
    for _ in range(len(x)):
        y = y + root.sin()
        root = (x - 1).sqrt() if len(x) == 1 else x.cos()
    return y


def last_of_a_list(x):
    roots = []
    for k in range(len(x)):
        roots.append((x - (len(x) - 1 - k)).sqrt())
    return roots[-1]


def finite_items(x):
    terms = [(x - k / 4).sqrt().sum() for k in range(len(x))]
    return x.sum() + sum(term for term in terms if term.isfinite())


def start_of_a_list(x):
    roots = [(x - k).sqrt() for k in range(4)]
    return torch.stack(roots[: 1 + 3 * int(x.min() > 15)])


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, g):
        return g / (2 * ctx.saved_tensors[0].sqrt())


def through_a_function(x):
    y = Root.apply(x - 1)
    return y if y.isfinite().all() else x.square()


def through_a_hook(x):
    y = x.sin()
    y.register_hook(lambda g: g + 1)
    return y * y if x.min() > 1 else x.square()


def through_complex_numbers(x):
    z = torch.complex(x, (x - 1).sqrt()).square()
    return z.abs() if z.isfinite().all() else x.square()


def through_two_results(x):
    values, _ = (x - 1).sqrt().sort(1)
    low, high = values.split([1, 2], 1)
    x = x * low if x.min() > 1 else x.sin()
    return x * high.sum() if values.isfinite().all() else x


@pytest.mark.parametrize(
    "function",
    [
        *(fallback, backtracking, skipped_rows, no_step, last_step_unused, through_a_function),
        *(through_a_hook, through_complex_numbers, through_two_results),
    ],
)
def test_values_and_two_derivatives(function):
    with onnx_grad_ext.options(strict=True):
        check_gradients(function, INPUTS, ROWS, dense=True, tolerance=1e-9)


@pytest.mark.parametrize("function", [last_of_a_list, finite_items, start_of_a_list])
def test_roots_in_an_indexed_list(function):
    with onnx_grad_ext.options(strict=True):
        check_gradients(function, INPUTS, ROWS, order=1, dense=True, tolerance=1e-9)
    with pytest.warns(UserWarning, match="run time unless a second derivative"):
        check_gradients(function, INPUTS, ROWS, dense=True, tolerance=1e-9)


def test_an_unread_root_of_zero_fails_a_second_derivative():
    def curvature(x):
        x = leaf(x)
        roots = [row.sqrt() for row in x]
        (slope,) = grad(roots[0].pow(3).sum(), x, create_graph=True)
        return grad(slope.sum(), x)[0]

    with pytest.warns(UserWarning, match="run time"):
        runtime = session(check(curvature, INPUTS, ROWS))
    with pytest.raises(Exception, match="an item that is not read"):
        run(runtime, (torch.tensor([[1.0] * 3, [0.0] * 3], dtype=torch.float64),))


@pytest.mark.parametrize("function", [backtracking, last_of_a_list])
@pytest.mark.parametrize("route", ROUTES)
def test_in_a_script(function, route):
    scripted = script(function)

    def slope(x):
        x = leaf(x)
        return grad(scripted(x).sum(), x)

    check(slope, INPUTS, ROWS, route, 1e-9)


def test_in_a_jacobian():
    def jacobian(x):
        return torch.autograd.functional.jacobian(fallback, x, vectorize=True)

    with onnx_grad_ext.options(strict=True):
        check(jacobian, INPUTS, ROWS, tolerance=1e-9)


def test_a_nan_that_is_used_stays():
    def slope(x):
        x = leaf(x)
        y = (x - 1).sqrt()
        return grad((y if len(x) > 1 else x).nan_to_num().sum(), x)

    assert slope(*INPUTS[1])[0].isnan().any()
    check(slope, INPUTS, ROWS, tolerance=1e-9)


def test_a_stacked_list_passes_its_zeros_on():
    def slope(x):
        x = leaf(x)
        return grad(torch.stack([(x - k).sqrt() for k in range(len(x))])[0].sum(), x)

    assert slope(*INPUTS[1])[0].isnan().any()
    check(slope, INPUTS, ROWS, tolerance=1e-9)


@pytest.mark.parametrize("slope", [torch.func.grad, lambda f: lambda x: grad(f(x := leaf(x)), x)])
def test_an_unread_item_whose_slope_alone_is_infinite(slope):
    def last_root(x):
        roots = [(x - x.min() + k).sqrt() for k in range(len(x))]
        return roots[-1].sum()

    inputs = [(torch.arange(n, dtype=torch.float64),) for n in (3, 5)]
    assert slope(last_root)(*inputs[0])[0].isfinite().all()
    check(slope(last_root), inputs, ROWS, tolerance=1e-9)


def test_a_second_derivative_passes_an_item_whose_cotangent_is_zero():
    def curvature(x):
        x = leaf(x)
        waves = [(k * x).sin() for k in range(len(x))]
        (slope,) = grad(((waves[-1] - waves[-1].detach()) ** 2).sum(), x, create_graph=True)
        return grad(slope.sum(), x)

    assert curvature(*INPUTS[0])[0].any()
    check(curvature, INPUTS, ROWS, tolerance=1e-9)
