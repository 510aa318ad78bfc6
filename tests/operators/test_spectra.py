"""Eigenvalues, singular values, and what rests on them."""

import math
import warnings

import numpy as np
import pytest
import torch
from named_sizes import check_row, complexes, doubles
from torch import linalg

import onnx_grad_ext
from helpers import (
    BesideAGradient,
    ExportError,
    check_gradients,
    check_values,
    export_values,
    run,
    session,
)

SQUARE, ANY = ("n", "c", "c"), ("n", "c", "d")


def functions_of_eigh(a):
    values, vectors = linalg.eigh(a + a.mH)
    return values, vectors.abs(), vectors * values.tanh()[..., None, :] @ vectors.mH


def functions_of_svd(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    old = torch.svd(a, some=False)
    return s, u * s.sqrt()[..., None, :] @ vh, old.U[..., 0].abs(), (old.V @ old.V.mH).detach()


def of_rank_two(a):
    return a[..., :2] @ a[..., :2, :].sin()


ROWS = {
    "eigh": (functions_of_eigh, SQUARE),
    "eigvalsh": (lambda a: (linalg.eigvalsh(a), linalg.eigvalsh(a, "U")), SQUARE),
    "unrolled": (functions_of_eigh, ("n", 3, 3)),
    "svd": (functions_of_svd, ANY),
    "svdvals": (lambda a: (linalg.svdvals(a), linalg.svdvals(a[0, :2].mT)), ANY),
    "pinv": (
        lambda a: (linalg.pinv(a), torch.pinverse(a), linalg.pinv(of_rank_two(a), rtol=1e-9)),
        ANY,
    ),
    "pinv_hermitian": (lambda a: linalg.pinv(a + a.mH, hermitian=True), SQUARE),
    "lstsq": (lambda a, b: linalg.lstsq(a, b), ANY, ("n", "c", 2)),
    "lstsq_residuals": (lambda a, b: linalg.lstsq(a, b, driver="gelsd"), ("d", 3), ("d",)),
    "matrix_rank": (
        lambda a: (linalg.matrix_rank(of_rank_two(a)), linalg.matrix_rank(a, atol=1.5), a.sin()),
        ANY,
    ),
    "nuclear_norm": (
        lambda a: (
            torch.nuclear_norm(a[0]),
            *(linalg.matrix_norm(a, p, (2, 0)) for p in ("nuc", 2, -2)),
        ),
        ANY,
    ),
    "cond": (lambda a: (linalg.cond(a), linalg.cond(a, -2), linalg.cond(a, "nuc")), SQUARE),
}
if hasattr(linalg, "polar"):
    ROWS["polar"] = (linalg.polar, ("n", "d", 3))
if hasattr(linalg, "matrix_sqrth"):
    ROWS["sqrth"] = (lambda a: linalg.matrix_sqrth(a @ a.mH + torch.eye(a.shape[-1])), SQUARE)


@pytest.mark.parametrize("make", [doubles, complexes])
@pytest.mark.parametrize("name", ROWS)
def test_row(name, make):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "onnx_grad_ext")
        check_row(*ROWS[name], make=make, tolerance=1e-8)


def hard_matrices(n):
    torch.manual_seed(n)
    q, noise = linalg.qr(torch.randn(n, n))[0], torch.randn(n, n)
    graded, ones = torch.logspace(0, -12, n), torch.ones(n, n)
    flat = torch.cat([noise[1:], torch.zeros(1, n)])
    return [
        noise,
        ones,
        0 * ones,
        torch.eye(n),
        q,
        q * graded @ q.T,
        flat,
        flat.T,
        noise * 1e30,
        noise * 1e-30,
    ]


@pytest.mark.filterwarnings("ignore:onnx_grad_ext. an output depends on the signs")
@pytest.mark.parametrize("n", [1, 2, 3, 10, 64])
def test_factors_of_hard_matrices(n):
    def factors(a):
        return *linalg.eigh(a + a.T), *linalg.svd(a)

    runtime = session(export_values(factors, (torch.randn(4, 4),), {0: {0: "n", 1: "n"}}))
    for a in hard_matrices(n):
        values, v, u, s, vh = (torch.from_numpy(x).double() for x in run(runtime, (a,)))
        a, eye, tolerance = a.double(), torch.eye(n), 1e-6 * (2 + math.sqrt(n))
        for unitary in (v, u, vh):
            assert (unitary @ unitary.T - eye).abs().max() <= tolerance
        assert (v * values @ v.T - a - a.T).abs().max() <= 2 * tolerance * s[0]
        assert (u * s @ vh - a).abs().max() <= tolerance * s[0]
        assert (values.diff() >= 0).all() and (s.diff() <= 0).all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("n", [1, 4])
def test_what_is_not_finite_spoils_its_own_matrix(bad, n):
    def results(a):
        return (
            linalg.eigvalsh(a),
            linalg.eigh(a)[1].abs(),
            linalg.svdvals(a),
            linalg.svd(a)[0].abs(),
            linalg.pinv(a),
        )

    a = torch.randn(2, n, n)
    runtime, ranks = (session(export_values(f, (a,))) for f in (results, linalg.matrix_rank))
    a[0, -1, 0] = bad
    for y in run(runtime, (a,)):
        assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()
    with pytest.raises(Exception, match="not finite"):
        run(ranks, (a,))


def test_gradients_at_repeated_values():
    def smooth(a):
        top = linalg.eigh(a + a.T)[1][:, -1]
        return (
            (linalg.eigvalsh(a) ** 2).sum(),
            linalg.svdvals(a).sum(),
            linalg.pinv(a),
            top.square(),
        )

    proto = check_gradients(smooth, [(torch.randn(3, 3).double(),)], order=1)
    *_, gradient = run(session(proto), (torch.diag(torch.tensor([1.0, 1, 2])).double(),))
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("make", [doubles, complexes])
def test_signs_follow_the_convention_with_one_warning(make, tmp_path):
    model, a = BesideAGradient(lambda a: (linalg.eigh(a[:3])[1], *linalg.svd(a))), make((5, 3))
    with pytest.warns(UserWarning, match="^onnx_grad_ext.*signs") as said:
        torch.onnx.export(model, (a,), tmp_path / "m.onnx")
    assert sum("onnx_grad_ext" in str(each.message) for each in said) == 1
    onnx_grad_ext.verify(model, tmp_path / "m.onnx", (a,), (make((5, 3)),))


def test_the_leading_element_is_positive():
    a = torch.tensor([[0.0, 1], [1, 0]])
    with pytest.warns(UserWarning, match="signs"):
        (vectors,) = run(session(export_values(lambda a: linalg.eigh(a)[1], (a,))), (a,))
    assert vectors * math.sqrt(2) == pytest.approx(np.array([[1, 1], [-1, 1]]))


def test_empty_batches_and_matrices():
    inputs = [(torch.randn(n, k, k),) for n, k in ((2, 3), (0, 3), (2, 0))]
    axes = {0: {0: "n", 1: "k", 2: "k"}}
    check_values(lambda a: (linalg.eigvalsh(a), linalg.svdvals(a), linalg.pinv(a)), inputs, axes)


def test_general_eigenvalues_are_refused():
    with pytest.raises(ExportError, match="linalg_eigvals.*Hermitian"):
        export_values(lambda a: linalg.eigvals(a).abs(), (torch.randn(3, 3),))
