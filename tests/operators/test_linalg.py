from functools import partial

import pytest
import torch
from domains import each_of, with_slopes
from named_sizes import check_row, doubles
from torch import linalg

from helpers import ExportError, check_values, export

SQUARE, SIDES = ("n", "c", "c"), ("c", 4)


def regular(a):
    """Well conditioned, but only with pivoting."""
    return a / 4 + 2 * torch.eye(a.shape[-1], dtype=a.dtype).flip(0)


def definite(a):
    return a @ a.mT + torch.eye(a.shape[-1], dtype=a.dtype)


def lower(a):
    return regular(a).flip(-2)


def of_regular(*functions):
    return lambda a, *rest: each_of(*functions)(regular(a), *rest)


def with_lu(a, b):
    lu, pivots = linalg.lu_factor(regular(a))
    return (
        linalg.lu_solve(lu, pivots, b),
        linalg.lu_solve(lu, pivots, b.mT, left=False),
        torch.lu_solve(b, lu, pivots),
        torch.lu_unpack(lu, pivots),
    )


def with_reflectors(a, tau, b):
    return linalg.householder_product(a, tau), torch.orgqr(a, tau), torch.ormqr(a, tau, b)


ROWS = {
    "inv": (of_regular(linalg.inv, torch.inverse, linalg.inv_ex), SQUARE),
    "det": (of_regular(linalg.det, torch.det), SQUARE),
    "det_2": (linalg.det, ("n", 2, 2)),
    "det_3": (linalg.det, ("n", 3, 3)),
    "unrolled": (of_regular(linalg.det, linalg.inv), ("n", 4, 4)),
    "slogdet": (of_regular(linalg.slogdet, torch.slogdet), SQUARE),
    "logdet": (lambda a: definite(a).logdet(), SQUARE),
    "solve": (of_regular(linalg.solve, linalg.solve_ex), ("c", "c"), ("n", *SIDES)),
    "solve_vectors": (of_regular(linalg.solve), SQUARE, ("n", "c")),
    "solve_right": (of_regular(partial(linalg.solve, left=False)), SQUARE, ("n", 2, "c")),
    "solve_triangular": (
        lambda a, b: (
            linalg.solve_triangular(lower(a), b, upper=False),
            linalg.solve_triangular(lower(a), b.mT, upper=True, left=False, unitriangular=True),
            torch.triangular_solve(b, lower(a), transpose=True)[0],
        ),
        *(SQUARE, SIDES),
    ),
    "cholesky": (
        lambda a: (linalg.cholesky(definite(a)), linalg.cholesky_ex(definite(a), upper=True)),
        SQUARE,
    ),
    "cholesky_solve": (lambda a, b: b.cholesky_solve(lower(a).tril()), SQUARE, SIDES),
    "cholesky_inverse": (lambda a: lower(a).triu().cholesky_inverse(upper=True), SQUARE),
    "lu": (each_of(linalg.lu, linalg.lu_factor_ex, torch._lu_with_info), (3, 2)),
    "lu_solve": (with_lu, (3, 3), (3, "w")),
    "qr": (linalg.qr, ("n", 3, 2)),
    "reflectors": (with_reflectors, (3, 2), (2,), (3, "w")),
    "matrix_power": (
        of_regular(
            *(partial(linalg.matrix_power, n=n) for n in (0, 5)), lambda a: a.matrix_power(-2)
        ),
        ("n", 3, 3),
    ),
    "matrix_exp": (each_of(linalg.matrix_exp, torch.matrix_exp), SQUARE),
    "vander": (each_of(linalg.vander, partial(linalg.vander, N=3)), ("w",)),
    "cond": (lambda a: [linalg.cond(regular(a).detach(), p) * a for p in (1, "fro")], (3, 3)),
    "tensorinv": (lambda a: linalg.tensorinv(regular(a).reshape(2, 2, 4)), (4, 4)),
    "tensorsolve": (lambda a, b: linalg.tensorsolve(regular(a).reshape(4, 2, 2), b), (4, 4), (4,)),
}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", ROWS)
def test_linalg(name):
    check_row(*ROWS[name], make=doubles, tolerance=1e-10)


def test_factorisations_of_dynamic_size():
    check_row(each_of(linalg.lu, linalg.qr), ("h", "w"), make=doubles, order=1, tolerance=1e-10)


def test_failures_are_reported_in_info():
    def infos(a):
        return linalg.cholesky_ex(a).info, linalg.inv_ex(a).info, a.det(), a.slogdet().sign

    matrices = torch.tensor([[[2.0, 0], [0, 1]], [[1, 2], [2, 4]], [[-1, 0], [0, 0]]])
    check_values(infos, [(matrices,)])


def test_vander_of_integers():
    check_values(lambda x: torch.vander(x, 4), [(torch.tensor([0, -2, 3]),)])


def test_the_eigenvalues_of_a_general_matrix_are_refused():
    with pytest.raises(ExportError, match="(?s)linalg_eig.*Hermitian.*test_linalg.py"):
        export(with_slopes(lambda a: linalg.eigvals(a).real), (torch.eye(3),))


def test_a_probe_that_cholesky_ex_cannot_factorise_is_skipped():
    check_values(lambda a: linalg.cholesky_ex(a).L, [(torch.ones(6, 6) + torch.eye(6) / 100,)])
