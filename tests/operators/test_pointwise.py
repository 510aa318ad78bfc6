"""Arithmetic, comparisons, trigonometry and special functions."""

import operator
from functools import partial

import numpy as np
import pytest
import torch
from domains import INF, MATRIX, NAN, all_pairs, between, each_of, with_slopes
from named_sizes import check_row
from torch import special

from helpers import check, check_values, export_values, run, script, session

ANY, POSITIVE, UNIT, SIGNED_UNIT = (-4, 4), (0.1, 6), (0.02, 0.98), (-0.95, 0.95)

# The functions of one row share an export. Those after the first are mostly its other names.
UNARY = {
    "neg": (ANY, torch.neg, torch.negative, torch.positive, torch.deg2rad, torch.rad2deg),
    "abs": (ANY, torch.abs, torch.absolute, torch.sign, torch.sgn, torch.angle, torch.square),
    "real": (ANY, torch.real, torch.conj_physical, torch.resolve_conj, torch.resolve_neg),
    "floor": (ANY, torch.floor, torch.ceil, torch.trunc, torch.fix, torch.frac),
    "round": (ANY, torch.round, special.round, partial(torch.round, decimals=2)),
    "roots": (POSITIVE, torch.sqrt, torch.rsqrt, torch.reciprocal),
    "exp": (ANY, torch.exp, torch.exp2, special.exp2, torch.expm1, special.expm1),
    "log": (POSITIVE, torch.log, torch.log2, torch.log10, torch.log1p, special.log1p),
    "pow": (POSITIVE, lambda x: x**2.5, lambda x: x**-2, lambda x: 3**x, lambda x: 2 / x),
    "frexp": (ANY, torch.frexp),
    "sin": (ANY, torch.sin, torch.cos, torch.atan, torch.arctan),
    "tan": ((-1.4, 1.4), torch.tan),
    "asin": (SIGNED_UNIT, torch.asin, torch.arcsin, torch.acos, torch.arccos),
    "sinh": (ANY, torch.sinh, torch.cosh, torch.tanh, torch.asinh, torch.arcsinh),
    "acosh": ((1.1, 9), torch.acosh, torch.arccosh),
    "atanh": (SIGNED_UNIT, torch.atanh, torch.arctanh),
    "sinc": (ANY, torch.sinc, special.sinc),
    "erf": (ANY, torch.erf, special.erf, torch.erfc, special.erfc, special.ndtr),
    "erfcx": ((-1, 9), special.erfcx, special.log_ndtr),
    "erfinv": (SIGNED_UNIT, torch.erfinv, special.erfinv),
    "ndtri": (UNIT, special.ndtri, special.entr),
    "logit": (UNIT, torch.logit, partial(special.logit, eps=0.2), lambda x: x.logit(0.6)),
    "polygamma": (POSITIVE, partial(torch.polygamma, 2)),
    "i0": (ANY, torch.i0, special.i0, special.i1, special.i0e, special.i1e),
    "clamp": (ANY, lambda x: x.clamp(-1, 2), lambda x: x.clip(max=1), lambda x: x.clamp_min(0)),
}
BINARY = {
    "add": (ANY, partial(torch.add, alpha=3), torch.sub, torch.subtract, torch.rsub),
    "mul": (POSITIVE, torch.mul, torch.multiply, torch.div, torch.divide, torch.true_divide),
    "mod": (ANY, torch.remainder, torch.fmod, partial(torch.div, rounding_mode="floor")),
    "pow": (POSITIVE, torch.pow, torch.float_power, torch.ldexp, torch.hypot),
    "logaddexp": (ANY, torch.logaddexp, torch.logaddexp2),
    "atan2": (ANY, torch.atan2, torch.arctan2, torch.copysign),
    "xlogy": (POSITIVE, torch.xlogy, special.xlogy, special.xlog1py),
    "maximum": (ANY, torch.maximum, torch.minimum, torch.fmax, torch.fmin, torch.clamp_max),
    "where": (ANY, lambda x, y: torch.where(x > y, x, y), lambda x, y: x.masked_fill(y > 0, 2)),
    "lerp": (ANY, lambda x, y: x.lerp(y, 0.8), lambda x, y: x.lerp(y, x.sigmoid())),
    "addcmul": (POSITIVE, lambda x, y: x.addcmul(x, y, value=2), lambda x, y: y.addcdiv(x, y)),
}


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    domain, *functions = UNARY[name]
    check_row(each_of(*functions), MATRIX, make=between(*domain), tolerance=1e-10)


@pytest.mark.parametrize("name", BINARY)
def test_binary_with_broadcasting(name):
    domain, *functions = BINARY[name]
    check_row(each_of(*functions), MATRIX, ("w",), make=between(*domain), tolerance=1e-10)


def test_log_gamma():
    # PyTorch's own trigamma, which is the second derivative, is good to about 1e-9.
    functions = (torch.lgamma, special.gammaln, special.digamma, special.psi)
    functions += (partial(special.polygamma, 1),)
    multivariate = (lambda x: torch.mvlgamma(x + 1, 3), lambda x: special.multigammaln(x + 1, 2))
    check_row(each_of(*functions, *multivariate), MATRIX, make=between(*POSITIVE), tolerance=1e-8)


def spread(low, high):
    return torch.logspace(low, high, 400, dtype=torch.float64)


def both_signs(x):
    return torch.cat([-x, x])


RANGES = {
    "asin": (torch.asin, both_signs(spread(-12, 0))),
    "acos": (torch.acos, both_signs(1 - spread(-6, 0))),
    "sinh": (torch.sinh, both_signs(spread(-12, 1.9))),
    "cosh": (torch.cosh, both_signs(spread(-12, 1.9))),
    "asinh": (torch.asinh, both_signs(spread(-12, 30))),
    "acosh": (torch.acosh, 1 + spread(-6, 30)),
    "atanh": (torch.atanh, both_signs(spread(-12, -1e-5))),
    "erfc": (torch.erfc, both_signs(spread(-6, 0.9))),
    "erfcx": (special.erfcx, spread(-6, 12)),
    "erfinv": (torch.erfinv, both_signs(spread(-12, -1e-3))),
    "ndtri": (special.ndtri, spread(-36, -1e-3)),
    "log_ndtr": (special.log_ndtr, torch.cat([-spread(-3, 6), spread(-3, 0.9)])),
    "lgamma": (torch.lgamma, torch.cat([-spread(-6, 1.01), spread(-12, 12)])),
    "digamma": (torch.digamma, torch.cat([-spread(-3, 1.01), spread(-12, 12)])),
    "polygamma": (partial(torch.polygamma, 3), torch.cat([-spread(-3, 1.01), spread(-3, 6)])),
    "i0e": (special.i0e, both_signs(spread(-6, 12))),
    "i1e": (special.i1e, both_signs(spread(-12, 12))),
    "modified_bessel_i0": (special.modified_bessel_i0, spread(-6, 1.9)),
    "modified_bessel_i1": (special.modified_bessel_i1, spread(-6, 1.9)),
}


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-5), (torch.float64, 1e-10)])
@pytest.mark.parametrize("name", RANGES)
def test_each_element_is_accurate_over_the_whole_range(name, dtype, error):
    function, x = RANGES[name]
    x = x.to(dtype)
    (got,) = run(session(export_values(function, (x,))), (x,))
    np.testing.assert_allclose(got, function(x.double()).numpy(), rtol=error)


EDGES = [-INF, -2, -1, -0.0, 0, 0.5, 1, 2, INF, NAN]
KINKS = [-2, -1, 0, 0.5, 1, 2]


def test_unary_values_at_the_edges_of_domains():
    functions = each_of(
        *(torch.asin, torch.acos, torch.sinh, torch.cosh, torch.asinh, torch.acosh, torch.atanh),
        *(torch.erfc, torch.erfinv, special.ndtri, special.log_ndtr, special.entr, torch.logit),
        *(torch.lgamma, torch.digamma, torch.log2, torch.log10, torch.rsqrt, torch.frexp),
        *(torch.isnan, torch.isinf, torch.isfinite, torch.isposinf, torch.isneginf, torch.isreal),
        *(torch.nan_to_num, partial(torch.nan_to_num, nan=1, posinf=2, neginf=3), torch.signbit),
    )
    check_values(functions, [(torch.tensor(EDGES),)])


def test_binary_values_at_the_edges_of_domains():
    functions = each_of(
        *(torch.atan2, torch.hypot, torch.logaddexp, torch.xlogy, special.xlog1py, torch.copysign),
        *(torch.fmax, torch.fmin, torch.heaviside, torch.isclose),
        partial(torch.isclose, rtol=0.5, equal_nan=True),
    )
    check_values(functions, [all_pairs(EDGES)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nextafter_and_frexp_are_exact(dtype):
    inputs = all_pairs([-INF, -4, -0.3, 0, 1, 1e30, 1024, INF], dtype)
    check_values(lambda x, y: (torch.nextafter(x, y), torch.frexp(x)), [inputs], tolerance=0)


def test_float64_constants_that_float32_takes_for_0_or_1():
    def shifted(x):
        x = -x
        return [y.abs() for y in (x + 1e-300, x - 1e-300, x * (1 + 1e-9), x / (1 - 1e-9))]

    check_values(shifted, [(torch.tensor([0, 3], dtype=torch.float64),)], tolerance=0)


def test_logarithms_of_powers_are_whole():
    steps = torch.arange(10.0)
    check_values(lambda x, y: (x.log2(), y.log10()), [(2 ** (3 * steps), 10**steps)], tolerance=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.clamp(0, 1) + y.clamp_min(0) + y.clamp_max(1),
        lambda x, y: x.clamp(min=y) + 2 * x.clamp(max=y),
        lambda x, y: x.clamp(y, y.abs()) + 2 * y.clamp(x, 1 - x),
        *(torch.fmax, torch.fmin, torch.copysign, torch.nextafter),
        lambda x, y: torch.xlogy(x, y.abs() + 1) + torch.atan2(x, y + 3),
    ],
)
def test_gradients_at_kinks_and_ties(function):
    if function is torch.nextafter:
        try:
            function(torch.ones(1, requires_grad=True), torch.ones(1)).backward()
        except NotImplementedError:
            pytest.skip("this release of PyTorch has no derivative to compare with")
    check(with_slopes(function), [all_pairs(KINKS)])


COMPARISONS = (
    *(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge, torch.not_equal, torch.less),
    *(torch.less_equal, torch.greater, torch.greater_equal, torch.logical_and, torch.logical_or),
    *(torch.logical_xor, lambda x, y: torch.logical_not(x)),
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_comparisons(dtype):
    check_values(each_of(*COMPARISONS), [all_pairs(KINKS, dtype)])


@pytest.mark.parametrize("opset", [14, 18])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_bits(dtype, opset):
    limits = torch.iinfo(dtype)
    functions = each_of(
        *(torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor, lambda x, y: x.bitwise_not()),
        *(operator.and_, operator.or_, operator.xor, lambda x, y: (x << 3, x >> 2, x & 6)),
        lambda x, y: (x.bitwise_left_shift(y & 7), x.bitwise_right_shift(y & 7)),
        lambda x, y: operator.ixor(x.clone(), y),
    )
    values = [limits.min, limits.min // 3, 0, 1, 6, 77, limits.max // 5, limits.max]
    check_values(functions, [all_pairs(values, dtype)], opset_version=opset)


def test_dtypes_promote_as_in_pytorch():
    def mixed(i, f, b):
        return (
            *(i / 2, i * 0.5, i // 2, torch.floor_divide(f, i), i.sqrt(), i.sinh(), b + b, b * 2),
            *(torch.add(f, i, alpha=0.5), i.clamp(0.5, 2), torch.where(b, 1.5, 0), i.square()),
            *(
                torch.where(b, i, 0.5),
                f + f[0].double(),
                torch.hypot(f, f.double()),
                f.half().tan(),
            ),
            *(torch.isin(i, i[:2] + 1), torch.where(torch.stack([b, ~b])), i.masked_fill(b, 2.5)),
        )

    i = torch.tensor([1, 2, 7], dtype=torch.int32)
    check_values(mixed, [(i, torch.tensor([0.5, -1, 2]), torch.tensor([True, False, True]))])


def test_isin_rounds_a_number_to_the_tensor():
    check_values(lambda x: (torch.isin(x, 0.1), torch.isin(0.1, x)), [(torch.tensor([0.1, 0.2]),)])


def test_in_place_and_out_forms():
    def forms(x, y):
        z = x.clone().mul_(y).add_(y, alpha=2).clamp_(-1, 1).lerp_(x, 0.3)
        with torch.no_grad():
            return z, torch.add(x, y, out=torch.empty(0)), torch.sum(x, 0, out=torch.empty(0))

    check_row(forms, MATRIX, MATRIX)


def test_scripts_compare_whole_tensors():
    def compare(x, y):
        return torch.equal(x, y), torch.allclose(x[:2], y[:2], atol=0.1)

    x = torch.tensor([1.0, 2, 3])
    dynamic = {0: {0: "m"}, 1: {0: "n"}}
    runtime = session(export_values(script(compare), (x, x + 1), dynamic))
    for y in (x, x + 0.05, x[:2], x + 1):
        assert [bool(each) for each in run(runtime, (x, y))] == list(compare(x, y))
