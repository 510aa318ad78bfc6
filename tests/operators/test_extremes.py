"""Operators at the ends of each dtype. Each element is compared, so a huge one hides no other."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import special

from helpers import as_in_file, check, check_values, export_values, leaf, run, session, tensors

INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
FLOATS = [torch.float32, torch.float64]


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def along_rows(names):
    return {name: lambda x, f=f: f(x, dim=1) for name, f in named(torch, names).items()}


def ends_of(dtype):
    if dtype.is_floating_point:
        high, low = torch.finfo(dtype).max, torch.finfo(dtype).tiny
        sizes = [high, high**0.6, high**0.4, 100, 1.5, low**0.4, low**0.6, 4 * low]
        return torch.tensor(sizes + [-size for size in sizes], dtype=dtype)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    ends = [low, low + 1, low // 2 - 1, -3, -1, 1, 2, 100, high // 2 + 2, high - 1, high]
    return torch.tensor([end for end in ends if end != 0 and end >= low], dtype=dtype)


def pairs_of(dtype):
    return tuple(torch.cartesian_prod(ends_of(dtype), ends_of(dtype)).T.contiguous())


def with_gradients(function):
    def both(*args):
        args = [leaf(x) for x in args]
        y = tensors(function(*args))[0]
        weights = torch.ones_like(y).cumsum(1) if y.dim() > 1 else torch.ones_like(y)
        return y, torch.autograd.grad(y, args, weights, materialize_grads=True)

    return both


def check_elements(functions, args, one_by_one=False, atol=1e-5):
    """Exports on tame values. Where eager PyTorch has overflowed there is nothing to compare."""

    def model(*args):
        return [function(*args) for function in functions.values()]

    torch.manual_seed(0)
    tame = [torch.rand_like(x) / 2 + 0.3 if x.is_floating_point() else x * 0 + 2 for x in args]
    runtime = session(export_values(model, tuple(x[0] if one_by_one else x for x in tame)))
    for given in zip(*args, strict=True) if one_by_one else [args]:
        wanted = [(name, y) for name, f in functions.items() for y in tensors(f(*given))]
        for got, (name, want) in zip(run(runtime, given), wanted, strict=True):
            want, label = as_in_file(want), f"{name} of {given}"
            if want.dtype.kind != "f":
                np.testing.assert_array_equal(got, want, label)
            else:
                finite = np.isfinite(want)
                np.testing.assert_allclose(got[finite], want[finite], 1e-3, atol, err_msg=label)


def without_trap(divide):
    """PyTorch's own truncating division crashes for the lowest number and -1. In 2.9, all do."""
    return lambda a, b: divide(a, b.masked_fill((a == torch.iinfo(a.dtype).min) & (b == -1), 1))


def floored(divide):
    return without_trap(divide) if torch.__version__ < "2.10" else divide


def by_negatives(x):
    safe = x.clamp(min=-torch.iinfo(x.dtype).max) if torch.__version__ < "2.10" else x
    return x // -3, x % -3, safe // -1, safe % -1


INTEGER_PAIRS = named(torch, "add sub mul maximum minimum lt le eq") | {
    "floor_divide": floored(torch.floor_divide),
    "remainder": floored(torch.remainder),
    "fmod": without_trap(torch.fmod),
    "truncated": without_trap(lambda a, b: a.div(b, rounding_mode="trunc")),
    "clamp": lambda a, b: a.clamp(b, b.abs()),
}
INTEGER_ALONE = named(torch, "neg abs sign square relu bitwise_not") | {
    "by_numbers": lambda x: (x // 100, x % 100, x**3, x >> 1, x.float(), x.bool()),
    "bounded": lambda x: (x.clamp(min=1), x.clamp(min=0), x.clamp(max=1), (-x).clamp(min=0)),
    "ordered": lambda x: (x < torch.iinfo(x.dtype).max, x <= torch.iinfo(x.dtype).max - 1),
    "by_negatives": lambda x: by_negatives(x) if x.dtype.is_signed else (),
}


@pytest.mark.parametrize(
    ("dtype", "one_by_one"), [*((dtype, False) for dtype in INTEGERS), (torch.int64, True)]
)
def test_integers(dtype, one_by_one):
    # An int64 scalar takes the way of sizes through the builder.
    check_elements(INTEGER_ALONE, (ends_of(dtype),), one_by_one)
    check_elements(INTEGER_PAIRS, pairs_of(dtype), one_by_one)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_reductions_of_integers(dtype):
    ends = ends_of(dtype)
    mixed = torch.stack([ends, ends.roll(1), ends.roll(3), ends.flip(0)], 1)
    names = "sum prod amax amin argmax argmin cumsum cumprod cummax cummin median sort any all"
    check_elements(along_rows(names), (torch.cat([ends[:, None].expand(-1, 4), mixed]),))


ALONE = (
    named(torch, "abs floor ceil trunc frac round sqrt rsqrt reciprocal square exp exp2 expm1 log")
    | named(torch, "log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh")
    | named(torch, "sinc erf erfc erfinv logit i0 sigmoid relu deg2rad nan_to_num")
    | named(special, "erfcx ndtr ndtri entr i0e i1 i1e")
    | named(F, "relu6 hardtanh hardsigmoid hardswish leaky_relu elu selu celu gelu silu mish")
    | named(F, "softplus softsign logsigmoid tanhshrink softshrink hardshrink")
    | {"tanh_gelu": lambda x: F.gelu(x, approximate="tanh")}
)
PAIRS = named(torch, "add mul div remainder fmod pow maximum fmin hypot atan2 logaddexp xlogy") | {
    "magnitude": lambda a, b: torch.complex(a, b).abs(),
    "huber": lambda a, b: F.huber_loss(a, b, reduction="none"),
}
ROWS = along_rows("sum mean prod amax std var logsumexp cumprod softmax log_softmax norm") | {
    "normalize": F.normalize,
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "cosine": lambda x: F.cosine_similarity(x, x.flip(1)),
}


def rows_of(dtype):
    shares = torch.tensor([[1, 0.5, 0.75, 0.25], [1, -0.5, 0.75, -0.25]], dtype=dtype)
    return (ends_of(dtype)[:, None, None] * shares).flatten(0, 1)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["alone", "pairs", "rows"])
def test_floats_and_their_gradients(kind, dtype):
    functions, args = {
        "alone": (ALONE, (ends_of(dtype),)),
        "pairs": (PAIRS, pairs_of(dtype)),
        "rows": (ROWS, (rows_of(dtype),)),
    }[kind]
    check_elements({name: with_gradients(f) for name, f in functions.items()}, args)


def test_a_spread_keeps_its_digits_at_every_scale():
    rows = torch.logspace(-30, 37, 68)[:, None] * torch.tensor([1, -0.5, 0.7, 0.2])
    functions = {"std": with_gradients(lambda x: x.std(1)), "both": lambda x: torch.std_mean(x, 1)}
    check_elements(functions, (rows,), atol=0)


def test_derivatives_of_tanh_gelu_far_out():
    def derivatives(x):
        found = [F.gelu(x := leaf(x), approximate="tanh")]
        for _ in range(3):
            found += torch.autograd.grad(found[-1].sum(), x, create_graph=True)
        return found

    # From about 13 on, PyTorch's third derivative is NaN.
    check(
        derivatives, [(torch.linspace(-3, 3, 7),), (torch.tensor([-20, -12, -6, 0.5, 6, 12, 20]),)]
    )


@pytest.mark.parametrize("modulus", [2**32, 10**13, 2**61 - 1])
def test_a_remainder_by_a_large_number_is_a_size(modulus):
    def counted(x, k):
        return x + torch.ones(k.item() % modulus).sum()

    check_values(counted, [(torch.zeros(2), torch.tensor(k)) for k in (2, modulus + 5, -modulus)])


def test_an_expanded_tensor_is_stored_without_its_repeats():
    rows = torch.arange(1000.0).expand(10**9, -1)
    check_values(lambda x: x * rows[5, :3], [(torch.ones(3),)])
