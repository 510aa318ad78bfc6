"""Factorisations on both sides of their block size, and on matrices that are hard for them."""

import numpy as np
import pytest
import torch
from torch import linalg

from helpers import check_gradients, export_values, run, session

DTYPES = [torch.float32, torch.float64, torch.complex128]
SIZES = [1, 2, 12, 32, 33, 70]
SQUARE = {0: {1: "n", 2: "n"}}


def with_spectrum(values, dtype, hermitian):
    n = len(values)
    left, right = (linalg.qr(torch.randn(n, n, dtype=dtype))[0] for _ in range(2))
    return (left * values.to(dtype)) @ (left if hermitian else right).mH


def hard_matrices(n, dtype, hermitian=False):
    """One batch, whose members take different numbers of steps."""
    torch.manual_seed(n)
    digits = -np.log10(torch.finfo(dtype).eps)
    spectra = [
        torch.randn(n),
        torch.logspace(0, 1 - digits, n, dtype=torch.float64),
        1 + torch.arange(n) % 3,
        1 + 1e-5 * torch.arange(n, dtype=torch.float64),
        (torch.arange(n) < 2) * 1e12,
    ]
    one = torch.eye(n, dtype=dtype)
    chain = 2 * one - one.roll(1, 0).tril() - one.roll(1, 1).triu() if n > 1 else one
    plain = [chain, one.flip(0), one, one * 0, one * 0 + 1]
    return torch.stack([with_spectrum(each, dtype, hermitian) for each in spectra] + plain)


def results_of(function, dtype, dynamic=SQUARE):
    """The file, as a function of tensors."""
    example = torch.eye(3, dtype=dtype) + torch.rand(10, 3, 3, dtype=dtype).tril() / 4
    runtime = session(export_values(function, (example,), dynamic))

    def call(a):
        found = [torch.from_numpy(y) for y in run(runtime, (a,))]
        is_complex = [y.is_complex() for y in function(example)]
        return [
            torch.view_as_complex(y) if c else y for y, c in zip(found, is_complex, strict=True)
        ]

    return call


def assert_rounding(error, scale, roundings=60):
    """Each matrix of `error` is within a few roundings of that of `scale`."""
    bound = roundings * torch.finfo(error.dtype).eps * linalg.matrix_norm(scale)
    assert (linalg.matrix_norm(error) <= bound).all(), linalg.matrix_norm(error) / bound


def assert_orthonormal(q):
    one = torch.eye(q.shape[-1], dtype=q.dtype)
    assert_rounding(q.mH @ q - one, one)


@pytest.mark.parametrize("dtype", DTYPES)
def test_eigenvectors_are_exact_for_a_nearby_matrix(dtype):
    eigh = results_of(linalg.eigh, dtype)
    for n in SIZES:
        values, vectors = eigh(a := hard_matrices(n, dtype, hermitian=True))
        assert_orthonormal(vectors)
        assert_rounding(vectors * values[:, None] @ vectors.mH - a, a)


@pytest.mark.parametrize("dtype", DTYPES)
def test_singular_vectors_are_exact_for_a_nearby_matrix(dtype):
    svd = results_of(lambda a: linalg.svd(a, False), dtype, {0: {1: "m", 2: "n"}})
    for n in SIZES:
        whole = hard_matrices(n, dtype)
        # Alone, a well-conditioned matrix takes the short way.
        for a in (whole, whole[:, : n // 2 + 1], whole[2].expand_as(whole)):
            left, values, right = svd(a)
            assert_orthonormal(left)
            assert_orthonormal(right.mH)
            assert_rounding(left * values[:, None] @ right - a, a, 100)


@pytest.mark.parametrize("dtype", DTYPES)
def test_qr_is_exact_for_a_nearby_matrix(dtype):
    qr = results_of(linalg.qr, dtype, {0: {1: "m", 2: "n"}})
    for n in SIZES:
        whole = hard_matrices(n, dtype)
        for a in (whole, whole[:, : n // 2 + 1], whole[:, :, : n // 2 + 1]):
            q, r = qr(a)
            assert_orthonormal(q)
            assert_rounding(q @ r - a, a)
            torch.testing.assert_close(r[2], linalg.qr(a[2])[1], rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_solve_leaves_only_rounding_as_its_residual(dtype):
    def solved(a):
        x, info = linalg.solve_ex(a, a.sum(2, True) + 1)
        return x, info, *linalg.slogdet(a)

    solve = results_of(solved, dtype)
    for n in SIZES:
        x, info, sign, logarithm = solve(a := hard_matrices(n, dtype))
        regular, tame = [0, 1, 2, 3, 5, 6, 7], [2, 3, 5, 6, 7, 8]
        residual = a @ x - (a.sum(2, True) + 1)
        assert_rounding(residual[regular], (a.abs() @ x.abs())[regular])
        want = solved(a)
        assert info[5:].tolist() == want[1][5:].tolist()
        torch.testing.assert_close(sign[tame], want[2][tame])
        torch.testing.assert_close(logarithm[tame], want[3][tame], rtol=0, atol=1e-3)


GRADIENTS = {
    "solve": lambda a: (linalg.solve(a, a[..., :2].sin()), linalg.slogdet(a)[1], linalg.inv(a)),
    "qr": lambda a: (*linalg.qr(a), *linalg.qr(a[:, 3:]), *linalg.qr(a[..., 3:])),
    "spectra": lambda a: (linalg.eigvalsh(a + a.mT), linalg.svdvals(a)),
}


@pytest.mark.parametrize("dynamic", [SQUARE, None])
@pytest.mark.parametrize("name", GRADIENTS)
def test_derivatives_above_the_block_size(name, dynamic):
    torch.manual_seed(0)
    inputs = [
        (torch.randn(2, n, n, dtype=torch.float64),) for n in ((40, 70) if dynamic else (40,))
    ]
    check_gradients(GRADIENTS[name], inputs, dynamic, tolerance=1e-7)


def test_a_nan_stays_in_its_own_matrix():
    def all_of(a):
        return linalg.eigvalsh(a), linalg.svdvals(a), linalg.inv(a), linalg.qr(a)[1][:, -1, -1:]

    call = results_of(all_of, torch.float64)
    for n in (5, 40):
        a = torch.randn(10, n, n, dtype=torch.float64)
        want = all_of(a[1:])
        a[0, 3, 1] = torch.nan
        for got, expected in zip(call(a), want, strict=True):
            assert got[0].isnan().any()
            torch.testing.assert_close(got[1:], expected)
