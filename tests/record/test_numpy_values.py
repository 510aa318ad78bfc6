"""Each rule for NumPy against NumPy itself, in each dtype and at its ends.

`scripts/test numpy` runs this with older releases, whose rules of promotion differ.
"""

import math
import warnings

import numpy as np
import pytest
import torch

from helpers import Fn, check, check_values, export_values, run, session
from onnx_grad_ext._numpy import rules

ROWS = {0: {0: "n"}, 1: {0: "n"}}
DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float32", "float64"]
HELD = [*DTYPES, "int16", "float16"]
#: At the ends of a dtype these overflow on the way, or give what the machine happens to.
NOT_AT_THE_ENDS = "power shift cbrt matmul vecdot matvec vecmat reciprocal logaddexp".split()

EXACT = """a == -1; a != 255; a < 300; a >= -129; a > 0.1; a == n; a < 40 * n; a > b.astype("int8");
a + 1; a * 2.5; 1 / (a + 0.5); a * np.float32(2); a + np.int64(1); a + n % 3; a * np.sqrt(n);
a[0, 0] + b; a[0, 0] * 2; a[0, 0] / 2; a.max() > 0; n * np.float32(0.1); n / np.sqrt(2);
np.int8(100) + n % 2; a.astype(bool); a.astype("float32"); a.max(); a.min(0); np.amax(a, 1);
np.amin(a); a.argmax(); a.argmin(0); a.all(0); a.any(); np.ptp(a, 1); np.count_nonzero(a, axis=0);
np.median(a); np.median(a, 0, keepdims=True); np.percentile(a, 70); np.percentile(a, [10, 35], 0);
np.quantile(a, 0.3, 0); np.quantile(a, 0.7, method="lower"); np.percentile(a, 50, method="nearest");
np.quantile(a, [0.1, 1], 0, method="higher"); np.quantile(a, 0.45, method="midpoint");
np.clip(a, 1, 5); np.clip(a, -5, 300); np.clip(a, b, None); np.diff(a, axis=0); np.nan_to_num(a);
np.real(a); np.round(a); np.around(a, 1); np.where(a > b, a, 0); np.where(a, 1.5, b);
np.atleast_1d(a[0, 0]); np.atleast_2d(a[0]); np.broadcast_to(a[0], (n, 3)); np.expand_dims(a, 1);
np.flip(a); np.fliplr(a); np.flipud(a); np.moveaxis(a, 0, 1); np.pad(a, 1); np.pad(a, 2, "reflect");
a.ravel(); np.repeat(a, 2); a.reshape(3, n); np.roll(a, n + 1); np.squeeze(a[None], 0);
np.swapaxes(a, 0, 1); np.tile(a, 2); np.transpose(a); np.append(a, b); np.array_split(a, 2, 1)[1];
np.column_stack([a, b]); np.concatenate([a, b > 0]); np.dstack([a, b]); np.hstack([a, b]);
np.split(a, [1], 1)[1]; np.stack([a, b]); np.vstack([a, b[0]]); np.argsort(a, 0, kind="stable");
np.argwhere(a); np.diag(a[0], 1); np.diagonal(a); np.flatnonzero(a); np.nonzero(a)[1]; np.sort(a);
np.take(a, [0, -1]); np.take_along_axis(a, b.argmax(1)[:, None], 1); np.tril(a); np.triu(a, 1);
np.array([a[0, 0], b[0, 1]]); np.asanyarray(a); np.asarray(a, "float64"); np.ascontiguousarray(a.T);
np.copy(a); np.empty_like(a).shape[0] + np.ones_like(a); np.full_like(a, 1); np.zeros_like(a);
np.bincount(a[:, 0] > 0, minlength=n); np.matrix_transpose(a); a.mT; np.permute_dims(a);
np.concat([a, b]); np.astype(a, bool); np.sort(a, stable=True); np.argsort(a, stable=True);
np.unstack(a, axis=1)[1]; np.clip(a, min=1, max=5); np.reshape(a, -1, copy=True);
np.linalg.diagonal(a); np.linalg.matrix_transpose(a); np.zeros_like(a, device=a.device);
a.__array_namespace__().abs(a)"""
ROUNDED = """a.sum(0); a.mean(); a.prod(1); a.std(); a.var(0); a.cumsum(); a.cumprod(1);
np.nansum(a); np.nanmean(a, 0); np.average(a, 1, [1, 2, 3]); np.linalg.norm(a); np.sinc(a);
np.round(a, -1); np.cross(a, b); np.dot(a, b.T); np.einsum("ij,ij->j", a, b); np.inner(a, b);
np.linalg.det(np.eye(3) * 9 + a[0]); np.linalg.inv(np.eye(3) * 99 + a[0]); np.outer(a, b);
np.tensordot(a, b); np.trace(a); np.bincount(b[:, 0] > 0, a[:, 0]); np.var(a, correction=1);
np.cumulative_sum(a, axis=0, include_initial=True); np.cumulative_prod(a[0], include_initial=True);
np.linalg.vector_norm(a, axis=0, ord=1); np.linalg.matrix_norm(a); np.linalg.vecdot(a, b, axis=0);
np.linalg.matmul(a, b.T); np.linalg.trace(a); np.linalg.cross(a, b); np.linalg.outer(a[0], b[0]);
np.linalg.tensordot(a, b)"""
OF_SIZES = """np.linspace(0, n - 1, 16); np.linspace(0, 1, n);
np.linspace(-1, 0.3, n, endpoint=False);
np.linspace(-n, 7, 12, dtype=int); np.linspace(a[0], a[-1], n); np.linspace(0, 1, n, dtype="f");
np.arange(n); np.arange(3, n); np.arange(n, 0, -2); np.arange(0, n, 0.1); np.arange(1, n / 3, 0.3);
np.arange(n, dtype="f"); np.eye(n, 2); np.full(n, 0.5); np.ones((n, 2), int); np.zeros(n);
np.empty(n).shape[0] + np.ones(1); np.ones(n, device="cpu")"""


def split(texts):
    return [text.strip() for text in texts.split(";")]


def of_ufuncs(at_the_ends):
    for name in rules.UFUNCS:
        ufunc = getattr(np, name, None)
        if ufunc and not (at_the_ends and any(part in name for part in NOT_AT_THE_ENDS)):
            second = {"matmul": "b.T", "matvec": "b[0]", "vecmat": "b[:1].repeat(3, 0)"}
            other = "abs(b) % 5" if "power" in name or "shift" in name else second.get(name, "b")
            yield f"np.{name}(a{f', {other}' * (ufunc.nin - 1)}){'[1]' * (ufunc.nout - 1)}"


def samples(dtype, sizes, at_the_ends):
    draw, kind = np.random.default_rng(0), np.dtype(dtype).kind
    pool = [0, 0, 1, 1, 2, 3, 5, 14, -1, -2, -7, *([0.1, 0.5, -0.35, 2.5] if kind == "f" else [])]
    pool = np.array(pool).astype(dtype)
    if at_the_ends and kind != "b":
        ends = [math.nan, math.inf, -math.inf, 1e-30]
        ends = ends if kind == "f" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
        yield from (tuple(draw.choice([*pool, *np.array(ends, dtype)], (2, n, 3))) for n in sizes)
    yield from (tuple(draw.choice(pool, (2, n, 3))) for n in sizes)


def value_of(text, a, b):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return eval(text, {"np": np, "a": a, "b": b, "n": len(a)})


def is_valid(text, arrays):
    """Some calls are not for this dtype or this release, and a graph has no wide unsigned dtype."""
    try:
        dtypes = {value_of(text, *each).dtype.name for each in arrays}
    except (AttributeError, TypeError, OverflowError):
        return False
    return len(dtypes) == 1 and dtypes <= set(HELD)  # In NumPy 1, a NaN can change a dtype.


def difference(got, want, exact):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    is_same = got == want
    if want.dtype.kind == "f":
        slack = 0 if exact else np.finfo(want.dtype).eps ** 0.7
        is_same = np.isclose(got, want, slack, slack, equal_nan=True)
    return None if is_same.all() else f"{got[~is_same][0]}, not {want[~is_same][0]}"


def compare(texts, dtype, *, sizes=(4, 2, 7), at_the_ends=False, exact=False):
    arrays = list(samples(dtype, sizes, at_the_ends))[::-1]
    texts = [text for text in texts if is_valid(text, arrays)]

    def model(a, b):
        a, b = a.clone().numpy(), b.clone().numpy()
        return [torch.as_tensor(value_of(text, a, b).copy()) for text in texts]

    inputs = [tuple(map(torch.from_numpy, each)) for each in arrays]
    runtime, wrong = session(export_values(model, inputs[0], ROWS)), {}
    for pair, tensors in zip(arrays, inputs, strict=True):
        for text, got in zip(texts, run(runtime, tensors), strict=True):
            if problem := difference(got, np.asarray(value_of(text, *pair)), exact):
                wrong[text] = problem
    assert not wrong, "\n".join(map(str, wrong.items()))


@pytest.mark.parametrize("dtype", DTYPES)
def test_what_must_be_exact(dtype):
    compare(split(EXACT), dtype, at_the_ends=True, exact=True)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_what_is_rounded(dtype):
    compare([*split(ROUNDED), *of_ufuncs(at_the_ends=False)], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_ufuncs_at_the_ends(dtype):
    compare(list(of_ufuncs(at_the_ends=True)), dtype, at_the_ends=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_last_digit_at_many_sizes(dtype):
    order = [text for text in split(EXACT) if "tile(a, 0" in text or "percentile" in text]
    compare(split(OF_SIZES) + order, dtype, sizes=range(1, 80), exact=True)


def test_every_rule_has_a_row():
    rows = ";".join([EXACT, ROUNDED, OF_SIZES])
    assert [name for name in rules.FUNCTIONS if f".{name}(" not in rows] == []


def test_a_scalar_keeps_its_dtype_on_its_way_back():
    def model(x):
        a = (x * 1).numpy()
        scalars = a.mean(), a.astype("f").max(), (a > 0).any(), a.astype("int8").max()
        made = [way(y) for y in scalars for way in (torch.tensor, torch.as_tensor)]
        return *made, torch.tensor(scalars[:1]), x.float() * scalars[0], x * round(scalars[0], 1)

    check(model, [(torch.randn(n, dtype=torch.float64) * 9,) for n in (3, 5)], {0: {0: "n"}})


def test_a_size_that_outgrows_a_byte_gives_no_wrong_sum():
    def model(x):
        return torch.from_numpy(x.clone().numpy() + len(x))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fits NumPy's uint8")
        proto = check_values(model, [(torch.ones(3, dtype=torch.uint8),)], {0: {0: "n"}})
    with pytest.raises(Exception, match="fits NumPy's uint8"):
        run(session(proto), [torch.ones(300, dtype=torch.uint8)])


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.Philox, np.random.SFC64])
def test_a_random_state_on_another_bit_generator(bits):
    noise = np.random.RandomState(bits(0))
    model = Fn(lambda self, x: x + torch.from_numpy(self.noise.standard_normal(4000)), noise=noise)
    args = (torch.zeros((), dtype=torch.float64),)
    assert 0.9 < run(session(export_values(model, args)), args)[0].std() < 1.1
    assert noise.rand() == np.random.RandomState(bits(0)).rand()
