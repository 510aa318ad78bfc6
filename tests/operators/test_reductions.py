"""Reductions, norms, distances and finite differences."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from domains import CUBE, INF, MATRIX, NAN, each_of, with_slopes
from named_sizes import check_row, check_row_values, doubles, with_ties
from torch import linalg

from helpers import check, check_gradients, check_values

aten = torch.ops.aten


def over_axes(*functions):
    return lambda x: [(f(x), f(x, 1), f(x, dim=(0, -1), keepdim=True)) for f in functions]


def along_axis(*functions):
    return lambda x: [(f(x, 1), f(x, -1), f(x.sum(), 0)) for f in functions]


def with_nans(x):
    return x.masked_fill(x > 1.2, NAN)


def norms(function, *orders, **options):
    return lambda *args: [function(*args, order, **options) for order in orders]


def increasing(x):
    return x.exp().cumsum(0)


ROWS = {
    "sum": (over_axes(torch.sum, torch.mean), CUBE),
    "prod": (each_of(torch.prod, along_axis(torch.prod)), ("n", "c")),
    "sum_to_size": (lambda x: x.sum_to_size(x.shape[1], 1), CUBE),
    "amax": (over_axes(torch.amax, torch.amin), CUBE),
    "max": (each_of(torch.max, torch.min, along_axis(torch.max, torch.min)), CUBE),
    "binary_max": (each_of(torch.max, torch.min), MATRIX, MATRIX),
    "nansum": (lambda x: (with_nans(x).nansum(1), with_nans(x).nanmean()), MATRIX),
    "logsumexp": (along_axis(torch.logsumexp, torch.special.logsumexp), CUBE),
    "var": (over_axes(torch.var, torch.std), CUBE),
    "var_mean": (lambda x: (torch.var_mean(x, 1, False), torch.std_mean(x, correction=2)), MATRIX),
    "cumsum": (along_axis(torch.cumsum), CUBE),
    "cumprod": (along_axis(torch.cumprod), CUBE),
    "logcumsumexp": (along_axis(torch.logcumsumexp), CUBE),
    "cummax": (along_axis(torch.cummax, torch.cummin), CUBE),
    "vector_norm": (norms(linalg.vector_norm, 2, 1, 0.5, 1.5, 3, -1, INF, -INF, dim=1), MATRIX),
    "matrix_norm": (norms(linalg.matrix_norm, "fro", 1, -1, INF, -INF, dim=(2, 0)), CUBE),
    "norm": (each_of(linalg.norm, norms(linalg.norm, 1), norms(aten.norm, 3)), MATRIX),
    "median_of_all": (lambda x: (x.median(), x.nanmedian()), MATRIX),
    "frobenius_norm": (lambda x: aten.frobenius_norm(x, [1]), MATRIX),
    "renorm": (lambda x: x.renorm(2, 0, 2.5), MATRIX),
    "_weight_norm": (lambda v, g: torch._weight_norm(v, g.expand(v.shape[0], 1)), MATRIX, (1, 1)),
    "norm_except_dim": (lambda v: torch.norm_except_dim(v, 2, 1), CUBE),
    "dist": (norms(torch.dist, 2, 1, 3), MATRIX, ("w",)),
    "pairwise_distance": (norms(F.pairwise_distance, 2, 1.5), MATRIX, MATRIX),
    "cosine_similarity": (F.cosine_similarity, MATRIX, (1, "w")),
    "diff": (lambda x, y: (x.diff(), x.diff(2, prepend=y)), MATRIX, ("n", 2)),
    "trapezoid": (
        lambda y, x: (
            torch.trapezoid(y, x),
            torch.trapz(y, dx=2),
            torch.trapezoid(y, y.sin(), dim=0),
        ),
        *(MATRIX, ("w",)),
    ),
    "cumulative_trapezoid": (torch.cumulative_trapezoid, MATRIX, ("w",)),
    "gradient": (lambda f: torch.gradient(f, spacing=0.5), ("h", "w")),
    "gradient_at_points": (
        lambda f, x: torch.gradient(f, spacing=[increasing(x)], dim=[1], edge_order=2),
        *(MATRIX, ("w",)),
    ),
    "cov": (lambda x, a: (x.cov(), x.cov(aweights=a.exp()), x[0].cov()), ("c", "w"), ("w",)),
}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", ROWS)
def test_reduction(name):
    crashes = name == "_weight_norm" and torch.__version__ < "2.10"  # Without elements, in eager.
    least = dict.fromkeys("ncdhw", 1) if crashes else {}
    check_row(*ROWS[name], make=doubles, tolerance=1e-10, least=least)


@pytest.mark.parametrize(
    "row",
    [
        (norms(torch.cdist, 2, 1, 3, INF), ("n", "h", 3), ("w", 3)),
        (torch.cdist, (30, "c"), ("w", "c")),
        (norms(F.pdist, 2, 1.5), ("h", "c")),
        (lambda x: torch.corrcoef(x).triu(1), ("c", "w")),
    ],
)
def test_first_derivatives(row):
    check_row(*row, order=1, least={"h": 1})  # PyTorch's pdist crashes without points.


def test_aminmax():
    """Older releases of PyTorch have no derivative to compare with."""
    lowest = torch.zeros(1, requires_grad=True).aminmax().min
    extremes = lambda x: (x.aminmax(), x.aminmax(dim=1))
    if lowest.grad_fn.name().endswith("NotImplemented"):
        check_row_values(extremes, MATRIX)
    else:
        check_row(extremes, MATRIX, order=1)


@pytest.mark.parametrize(
    "function",
    [
        *(torch.max, partial(torch.amax, dim=1), lambda x: x.max(1)[0], lambda x: x.cummin(1)[0]),
        *(partial(torch.cumprod, dim=1), partial(torch.prod, dim=1), partial(torch.std, dim=1)),
        lambda x: sum(norms(linalg.vector_norm, 2, 1, 0.5, 1.5, 3, INF, dim=1)(x)),
        lambda x: sum(norms(torch.cdist, 2, 1, INF)(x, x)),
        lambda x: F.cosine_similarity(x, x.flip(0), eps=0.5),
    ],
)
def test_gradients_at_ties_and_zeros(function):
    torch.manual_seed(0)
    check(with_slopes(function), [(with_ties((40, 3)),)])


def test_running_forms_at_a_fixed_size():
    torch.manual_seed(0)
    check_gradients(along_axis(torch.cumprod, torch.logcumsumexp), [(torch.randn(2, 5, 1),)])


def test_masked_elements_do_not_spoil_others():
    x = torch.tensor([[1, -INF, -INF, 2], [0, 3, -INF, -INF]])
    check(with_slopes(lambda x: x.logcumsumexp(1) + x.logsumexp(1, True)), [(x,)])


def test_integers_and_bools():
    def reduce(i, b):
        return (
            *(i.sum(), i.prod(1), b.sum(0), b.cumsum(1), i.cumprod(0), i.sum(dtype=torch.float64)),
            *(i.cummax(1), i.max(0), i.argmax(), i.argmin(1, True), i.count_nonzero(0), b.diff()),
            *(b.any(), b.all(1), i.any((0, 1), True), b.byte().all(), i.logsumexp(0)),
            *(torch._is_all_true(b), torch._is_any_true(b), linalg.vector_norm(i.float(), 0)),
        )

    i = torch.tensor([[2, 0, 2], [-1, 3, 3]], dtype=torch.int32)
    check_values(reduce, [(i, i > 0), (-i, i > 5)])
