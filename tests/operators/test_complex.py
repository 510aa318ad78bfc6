"""Operators on complex numbers: the value and two derivatives, in complex128."""

import cmath
import math

import pytest
import torch
import torch.nn.functional as F
from named_sizes import SIZES, check_row, complexes, inputs_for
from torch import linalg

from helpers import ExportError, check_gradients, check_values, export_values, run, session

FLAT, SQUARE = ("n", "w"), ("n", "c", "c")

FUNCTIONS = """abs acos acosh angle asin asinh atan atanh conj conj_physical cos cosh exp exp2 expm1
imag log log10 log1p log2 neg real reciprocal rsqrt sgn sigmoid sin sinc sinh sqrt square tan tanh
view_as_real""".split()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_one_number(name):
    check_row(lambda z: getattr(torch, name)(z * 1.5), FLAT, make=complexes, tolerance=1e-10)


@pytest.mark.parametrize("name", "acos acosh angle asin atanh log log1p sqrt".split())
def test_real_numbers_lie_on_the_upper_side_of_a_cut(name):
    x = torch.tensor([-3.0, -0.5, 0.25, 2.0])
    check_values(lambda x: getattr(torch, name)(x.cfloat()), [(x,)])


def regular(a):
    return a / 4 + 2j * torch.eye(a.shape[-1]).flip(0)


def definite(a):
    return a @ a.mH + torch.eye(a.shape[-1])


def with_lu(a, b):
    lu, pivots = linalg.lu_factor(regular(a))
    ways = [(left, adjoint) for left in (True, False) for adjoint in (True, False)]
    return [linalg.lu_solve(lu, pivots, b, left=left, adjoint=adjoint) for left, adjoint in ways]


def with_cholesky(a, b):
    low, up = linalg.cholesky(definite(a)), linalg.cholesky(definite(a), upper=True)
    return (
        up,
        torch.cholesky_solve(b, low),
        torch.cholesky_solve(b, up, True),
        low.cholesky_inverse(),
    )


def writes_to_parts(a, b):
    z = a.clone()
    z.real *= b.imag
    z.imag[:, 0] = 2
    z.conj()[0] += b[0]
    z.mH[1] *= 1j
    z.conj().imag[:, -1] += b.real[:, 0]
    torch.view_as_real(z)[:, 2, 0] = b.abs()[:, 1]
    pairs = torch.view_as_real(b).clone()
    torch.view_as_complex(pairs).mul_(z)
    return z, pairs


ROWS = {
    "arithmetic": (
        lambda a, b: (a * b, a / b, a - 2j * b, 3 / a, a * b.real, a.imag / b),
        FLAT,
        ("w",),
    ),
    "alpha": (
        lambda a, b: (a.add(b, alpha=1j), a.addcmul(a, b, value=2j), a.lerp(b, b)),
        FLAT,
        FLAT,
    ),
    "pow": (lambda a, b: (a**b, a**3, a**-2, a**0, a**1.3, 2**b, (1 + 1j) ** b.real), FLAT, FLAT),
    "making": (
        lambda a, b: (torch.complex(a.real, b.real), torch.polar(a.real, b.imag), a.isreal()),
        FLAT,
        ("w",),
    ),
    "aliases": (
        lambda z: (torch._conj(z), torch._conj_physical(z), torch._neg_view(z).resolve_neg()),
        FLAT,
    ),
    "bits": (lambda z: (z * 2, z.detach().view(torch.float64).view(z.dtype)), FLAT),
    "writes": (writes_to_parts, FLAT, FLAT),
    "movement": (
        lambda z: (
            torch.cat([z.flip(0), z.real]).roll(1, 1),
            F.pad(z, (1, 2), value=2),
            z.triu().T,
        ),
        FLAT,
    ),
    "indexing": (
        lambda z: (
            z[:, [0, 2, 2]],
            z[z.real > 0].sum(),
            z.where(z.imag > 0, 1j),
            z.masked_fill(z == 0, 3),
        ),
        FLAT,
    ),
    "reductions": (
        lambda z: (
            z.mean(0),
            z.prod(1),
            z.cumsum(1),
            z.cumprod(1),
            z.var(1),
            torch.std_mean(z),
            z.logsumexp(1),
        ),
        FLAT,
    ),
    "norms": (lambda z: [linalg.vector_norm(z, p, 1) for p in (1, 2, 3, math.inf)], FLAT),
    "products": (
        lambda a, b: (
            a @ b.mH,
            torch.vdot(a[0], b[0]),
            linalg.vecdot(a, b),
            torch.einsum("ij,ik->jk", a, b),
        ),
        FLAT,
        FLAT,
    ),
    "cov": (lambda z: (torch.cov(z), torch.corrcoef(z)), ("c", "w")),
    "convolution": (
        lambda x, w, b: (F.conv1d(x, w, b, padding=1), F.conv_transpose1d(x, w, b, stride=2)),
        ("n", 2, "w"),
        (2, 2, 3),
        (2,),
    ),
    "solve": (lambda a, b: (linalg.solve(regular(a), b), linalg.inv(regular(a))), SQUARE, SQUARE),
    "det": (lambda a: (regular(a).det(), regular(a).slogdet(), regular(a).logdet()), SQUARE),
    "lu": (with_lu, SQUARE, SQUARE),
    "cholesky": (with_cholesky, SQUARE, SQUARE),
    "qr": (linalg.qr, ("n", "d", 3)),
    "matrix_exp": (linalg.matrix_exp, SQUARE),
    "vander": (lambda z: linalg.vander(z, N=4), FLAT),
    "python": (
        lambda z: (
            z * (2j * math.pi / len(z)),
            z * cmath.exp(1j / z.shape[1]),
            z + complex(1, len(z)),
        ),
        FLAT,
    ),
    "item": (lambda z: z * z[0, 0].item().conjugate() + abs(z.sum().item()), FLAT),
}


@pytest.mark.parametrize("name", ROWS)
def test_row(name):
    check_row(*ROWS[name], make=complexes, tolerance=1e-9)


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_dtypes_promote_as_in_pytorch():
    def mixed(x, z, n):
        wide = z[0].cdouble()
        return (
            x * 1j,
            n * 1j,
            x * wide,
            x.double() * z,
            n + wide,
            z * 2.0,
            z.bool(),
            z.to(torch.float64),
        )

    check_values(mixed, [(torch.randn(3), torch.randn(3).cfloat() * 1j, torch.arange(3))])


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_sizes_whose_squares_are_out_of_range(size):
    z = torch.tensor([3 + 4j, -1j]) * size
    check_gradients(lambda z: z.abs() / (size or 1), [(z,)], order=1)
    check_values(lambda z: (z.sgn(), (z + size) / (z + (size or 1) * 2)), [(z,)])


def test_normal_numbers_have_variance_one():
    proto = export_values(lambda z: z + torch.randn_like(z), (torch.zeros(20_000).cfloat(),))
    (pairs,) = run(session(proto), (torch.zeros(20_000).cfloat(),))
    assert pairs.var(0) == pytest.approx([0.5, 0.5], rel=0.05)


def test_an_operator_without_a_complex_rule_is_refused():
    (args,), _ = inputs_for([FLAT], SIZES[:1], complexes)
    with pytest.raises(ExportError, match=r"(?s)logcumsumexp.*complex numbers.*test_complex.py"):
        export_values(lambda z: z.logcumsumexp(1), args)
