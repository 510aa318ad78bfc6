"""Python's operators, for numbers that only run time knows.

An integer that may leave int64 (see bounds.py) is computed twice: modulo 2**64, and as a float. A
use among floats needs no more. For a use as an integer, the file checks that the two agree.
"""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _C, _compat
from .._base import session
from .._base.patches import Function
from .._control import escapes
from .._control.doubts import Doubts
from .._control.handlers import would_catch
from . import bounds
from .bounds import Bounds, Interval
from .numbers import (
    DTYPES,
    Lenient,
    Number,
    Real,
    Whole,
    Wide,
    as_tensor,
    bounds_of,
    compute,
    example_of,
    is_number,
    keep_all,
    plain,
)

#: From here on, a power of ten is no float64 exactly.
_INEXACT_TENS = 23


def _wide(value: Any) -> Wide | None:
    return value.wide if type(value) is Whole else None


def _wrapped(value: Any) -> Tensor:
    if type(value) is Whole:
        return value.wrapped
    return as_tensor(value if is_number(value) else (value + 2**63) % 2**64 - 2**63, torch.int64)


def _estimate(value: Any) -> Tensor:
    wide = _wide(value)
    return wide.estimate if wide else as_tensor(value, torch.float64)


def _integer(example: int, wrapped: Tensor, known: Bounds, wide: Wide) -> Any:
    """It inherits what its operands may turn out to be."""
    wide.may_cancel = known.possible[0] < 0 and type(example_of(wide.operands[0])) is not float
    for each in filter(None, map(_wide, wide.operands)):
        wide.may_cancel |= each.may_cancel
        if wide.is_congruent is None or each.is_congruent is None:
            wide.is_congruent = (
                each.is_congruent if wide.is_congruent is None else wide.is_congruent
            )
        else:
            wide.is_congruent = wide.is_congruent & each.is_congruent
        wide.is_fractional = (
            wide.is_fractional[0] or each.is_fractional[0],
            wide.is_fractional[1] or each.is_fractional[1],
        )
    made = Whole(wrapped, example)
    made.bounds, made.wide = known, wide
    return made


def _growing(
    in_python: Function, in_torch: Function, interval: Callable[..., Interval], *values: Any
) -> Any:
    """An operation whose result is right modulo 2**64 if its operands are."""
    if not _C.listening() or not all(isinstance(x, int) for x in values):
        return compute(in_python, in_torch, *values, interval=interval)
    known = bounds.derive(interval, *map(bounds_of, values))
    if bounds.is_within(known.possible) and not any(map(_wide, values)):
        return compute(in_python, in_torch, *values, interval=interval)
    example = in_python(*map(example_of, values))
    if any(not is_number(x) and abs(x) >= 2**1023 for x in values):
        keep_all(values)
        return example
    with _compat.no_torch_function():
        wide = Wide(in_torch(*map(_estimate, values)), values)
        return _integer(example, in_torch(*map(_wrapped, values)), known, wide)


def unchecked(value: Any) -> Any:
    """For an integer that is known to fit, as one between the ends of a range does."""
    if _wide(value) is None:
        return value
    made = Whole(value.wrapped, value.example)
    made.bounds = value.bounds.in_int64()
    return made


def _multiply(a: Any, b: Any) -> Any:
    sizes = [x.wrapped for x in (a, b) if type(x) is Whole] if _C.listening() else []
    axes = [set(_C.axes_behind(x)) for x in sizes if _C.varies(x) == _C.WITH_SIZES]
    are_apart = len(axes) == 2 and all(axes) and axes[0].isdisjoint(axes[1])
    interval = bounds.product_of_axes if are_apart else bounds.product
    return _growing(operator.mul, torch.mul, interval, a, b)


def _power(base: Any, exponent: Any) -> Any:
    is_whole = isinstance(base, int) and isinstance(exponent, int) and example_of(exponent) >= 0
    if not _C.listening() or not is_whole:
        if _C.listening() and would_catch(ZeroDivisionError) and not Lenient.now().is_on:
            if isinstance(exponent, int | float) and (base == 0) & (exponent < 0):
                raise ZeroDivisionError("zero to a negative power")
        options: dict[str, Any] = {"raises": OverflowError, "interval": bounds.power}
        return compute(operator.pow, torch.pow, base, exponent, **options)
    if not is_number(exponent):
        return _growing(
            lambda x: x**exponent,
            lambda x: x ** int(exponent),
            lambda x: bounds.power(x, (exponent, exponent)),
            base,
        )
    known, signs = bounds.derive(bounds.power, bounds_of(base), exponent.bounds), exponent.bounds
    if bounds.is_within(known.possible) and signs.possible[0] >= 0 and not _wide(base):
        return compute(operator.pow, torch.pow, base, exponent, interval=bounds.power)
    with _compat.no_torch_function():
        count = as_tensor(exponent, torch.int64)
        wide = Wide(torch.pow(_estimate(base), count.double()), (base, exponent))
        if signs.possible[0] < 0:
            wide.is_congruent, wide.is_fractional = count >= 0, (True, signs.ordinary[0] < 0)
        example = example_of(base) ** exponent.example
        return _integer(example, torch.pow(_wrapped(base), count), known, wide)


def _low_bits(value: Any, modulus: Any) -> Any:
    """The value, or one that is the same modulo a power of two and needs no check."""
    wide = _wide(value)
    is_power = type(modulus) is int and 0 < modulus < 2**63 and modulus.bit_count() == 1
    if wide is None or wide.is_congruent is not None or not is_power or not _C.listening():
        return value
    made = Whole(value.wrapped, (value.example + 2**63) % 2**64 - 2**63)
    made.bounds = Bounds(bounds.INT64, bounds.INT64)
    return made


def _remainder(a: Any, b: Any) -> Any:
    options: dict[str, Any] = {"raises": ZeroDivisionError, "interval": bounds.remainder}
    if isinstance(a, int) and type(b) is int and b > 0:
        options["interval"] = lambda *_: (0, b - 1)
    return compute(operator.mod, torch.remainder, _low_bits(a, b), b, **options)


def _floor_divide(a: Any, b: Any) -> Any:
    options: dict[str, Any] = {"raises": ZeroDivisionError, "interval": bounds.floor_quotient}
    if _C.listening() and isinstance(a, int) and isinstance(b, int):
        low, high = bounds_of(b).possible
        if low <= -1 <= high and bounds_of(a).possible[0] <= bounds.INT64[0]:
            # The lowest int64 over -1 is too large.
            is_negation = b == -1
            sign, divisor = 1 - 2 * is_negation, unchecked(b + 2 * is_negation)
            return compute(operator.floordiv, torch.floor_divide, a, divisor, **options) * sign
    return compute(operator.floordiv, torch.floor_divide, a, b, **options)


def _and(a: Any, b: Any) -> Any:
    if not isinstance(a, int) or not isinstance(b, int):
        return NotImplemented
    a, b = (b, a) if is_number(b) else (a, b)
    a = _low_bits(a, 2 ** b.bit_length()) if type(b) is int and b >= 0 else a
    return compute(operator.and_, torch.bitwise_and, a, b, interval=bounds.masked)


def _bitwise(in_python: Function, in_torch: Function, a: Any, b: Any) -> Any:
    if not isinstance(a, int) or not isinstance(b, int):
        return NotImplemented
    return compute(in_python, in_torch, a, b, interval=bounds.bits)


def _shift(sign: Function, a: Any, b: Any) -> Any:
    if not isinstance(a, int) or not isinstance(b, int):
        return NotImplemented
    sign(example_of(a), example_of(b))  # For Python's own errors.
    if _C.listening() and bounds_of(b).ordinary[0] < 0:
        escapes.require(as_tensor(b >= 0, torch.bool), True, ValueError)
    count = extreme(b, 0, largest=True) if is_number(b) else b
    if sign is operator.lshift:
        return 2**count if type(a) is int and a == 1 else a * 2**count
    if not is_number(b) and b < 63:
        return a // 2**b
    # 2**63 is no int64.
    return a // 2 ** extreme(count, 62, largest=False) // (1 + (count > 62))


def extreme(a: Any, b: Any, *, largest: bool) -> Any:
    """As in Python's min and max, the first stays unless the second beats it."""

    def choose(x: Tensor, y: Tensor) -> Tensor:
        if not x.is_floating_point():
            return torch.maximum(x, y) if largest else torch.minimum(x, y)
        return torch.where(y > x if largest else y < x, y, x)

    def in_python(x: Any, y: Any) -> Any:
        best = y if (y > x if largest else y < x) else x
        kinds = {type(x), type(y)}
        return float(best) if float in kinds else int(best) if int in kinds else best

    interval = bounds.monotonic(lambda x, y: y if (y > x if largest else y < x) else x)
    result = compute(in_python, choose, a, b, interval=interval, by_order=True)
    if type(result) is Real and isinstance(a, int) != isinstance(b, int) and _C.listening():
        result.is_int = lambda: (b > a if largest else b < a) == isinstance(b, int)
        Doubts.now().asked_names.update(("isinstance", "type"))
    return result


def _compare(name: str, a: Any, b: Any) -> Any:
    in_python, in_torch = getattr(operator, name), getattr(torch, name)
    whole, real = (a, b) if isinstance(a, int) else (b, a)
    if _C.listening() and isinstance(whole, int) and isinstance(real, float) and not _wide(whole):
        # Python compares these exactly, also where no float holds the integer.
        if all(bounds.magnitude(bounds_of(x).possible) >= 2**53 for x in (a, b)):
            a, b = (_exact_order(a, b), 0) if whole is a else (0, _exact_order(b, a))
    return compute(in_python, in_torch, a, b, by_order=True)


def _exact_order(whole: Any, real: Any) -> Any:
    """A float that is to 0 as the integer is to the float."""
    if not is_number(whole) and not bounds.is_within(bounds.hull(whole)):
        return whole - real
    return (whole - (low := whole % 2**32)) - real + low


def _to_whole(in_python: Function, in_torch: Function, value: Number) -> Any:
    rest = value.wide if type(value) is Whole and _C.listening() else None
    if rest is not None and rest.is_fractional[0] and rest.is_congruent is not None:
        # As `2 ** -k`, which is a float for some inputs although the example's is an int.
        with _compat.no_torch_function():
            estimate = in_torch(value.inexact)
            whole = torch.where(rest.is_congruent, value.wrapped, estimate.long())
            wide = Wide(estimate, (value,), rest.is_congruent | (estimate.abs() < 2.0**31))
            known = bounds.derive(bounds.rounded, value.bounds)
            return _integer(value.example, whole, known, wide)
    if value.kind is not float:
        return +value if value.kind is not complex else in_python(value.example)
    known = bounds.derive(bounds.rounded, value.bounds)
    if not _C.listening() or bounds.is_within(known.possible):
        return compute(in_python, in_torch, value, interval=bounds.rounded)
    example = value.example
    with _compat.no_torch_function():
        if would_catch(ValueError, OverflowError):
            if not escapes.decide(value.tensor.isfinite(), math.isfinite(example)):
                is_nan = escapes.decide(value.tensor.isnan(), math.isnan(example))
                in_python(math.nan if is_nan else math.inf)
        if not math.isfinite(example) and session.current().depth:
            example = 0.0  # A branch takes a path that the example does not.
        estimate = in_torch(value.tensor)
        wide = Wide(estimate, (value,), (estimate >= -(2.0**63)) & (estimate < 2.0**63))
        return _integer(in_python(example), estimate.long(), known, wide)


def _halves(x: Any) -> tuple[Any, Any]:
    """Veltkamp's split of a float64 into two of 26 bits, whose products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _product_error(a: Tensor, b: float) -> Any:
    """What rounding takes from a * b, by Dekker's method."""
    (a1, a2), (b1, b2) = _halves(a), _halves(b)
    return ((a1 * b1 - a * b) + a1 * b2 + a2 * b1) + a2 * b2


def _round_float(x: Tensor, digits: int) -> Tensor:
    """Python rounds the exact value: 0.35 is below a half, although 0.35 * 10 gives 3.5."""
    scale = 10.0 ** abs(digits)
    shifted = x * scale if digits >= 0 else x / scale
    if digits >= 0:
        excess = _product_error(x, scale)
    else:
        excess = (x - shifted * scale) - _product_error(shifted, scale)
    is_half = (shifted - shifted.floor() == 0.5) & (excess != 0)
    whole = torch.where(is_half, shifted.floor() + (excess > 0), shifted.round())
    return torch.where(shifted.abs() < 2.0**53, whole / scale if digits >= 0 else whole * scale, x)


def _round(value: Any, digits: Any = None) -> Any:
    if digits is None:
        return _to_whole(round, torch.round, value)
    digits = operator.index(digits)
    if value.kind is float and abs(digits) < _INEXACT_TENS:
        return compute(lambda x: round(x, digits), lambda x: _round_float(x, digits), value)
    if value.kind is float or value.kind is complex or digits < -18:
        return round(value.plain(), digits)
    if digits >= 0:
        return +value
    count, rest = divmod(value, 10**-digits)
    return (count + (2 * rest + count % 2 > 10**-digits)) * 10**-digits


def _absolute(value: Any) -> Any:
    if not _C.listening() or value.kind is not int:
        return compute(abs, torch.abs, value, interval=bounds.absolute)
    if not value.wide and value.bounds.possible[0] > bounds.INT64[0]:
        return compute(abs, torch.abs, value, interval=bounds.absolute)
    made = value * (1 - 2 * (value < 0))
    made.bounds = bounds.derive(bounds.absolute, value.bounds)
    return made


def _linear(in_python: Function, in_torch: Function) -> Function:
    return functools.partial(_growing, in_python, in_torch, bounds.monotonic(in_python))


_BINARY: dict[str, Function] = {
    "add": _linear(operator.add, torch.add),
    "sub": _linear(operator.sub, torch.sub),
    "mul": _multiply,
    "truediv": functools.partial(
        compute, operator.truediv, torch.div, raises=ZeroDivisionError, interval=bounds.quotient
    ),
    "floordiv": _floor_divide,
    "mod": _remainder,
    "pow": _power,
    "lshift": functools.partial(_shift, operator.lshift),
    "rshift": functools.partial(_shift, operator.rshift),
    "and": _and,
    "or": functools.partial(_bitwise, operator.or_, torch.bitwise_or),
    "xor": functools.partial(_bitwise, operator.xor, torch.bitwise_xor),
}
_UNARY: dict[str, Function] = {
    "neg": _linear(operator.neg, torch.neg),
    "abs": _absolute,
    "round": _round,
    "floor": functools.partial(_to_whole, math.floor, torch.floor),
    "ceil": functools.partial(_to_whole, math.ceil, torch.ceil),
    "trunc": functools.partial(_to_whole, math.trunc, torch.trunc),
}


def _method(name: str, function: Function, reflected: bool) -> Function:
    def method(self: Number, other: Any, modulus: Any = None) -> Any:
        is_numpy = type(other) is np.float64 or any(
            type(x) is Real and x.is_numpy for x in (self, other)
        )
        is_lenient = _C.listening() and (is_numpy or type(other) is np.int64)
        if type(other) in (np.int64, np.float64, np.bool_):
            other = other.item()
        if issubclass(type(other), np.generic):
            if _C.listening():
                return NotImplemented  # NumPy's turn: it decides the dtype of the result.
            pair = (other, self.example) if reflected else (self.example, other)
            return getattr(operator, f"__{name}__")(*pair)
        if not is_number(other) and not issubclass(type(other), numbers.Number):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        if modulus is not None:
            return pow(plain(a), plain(b), plain(modulus))
        for kind in DTYPES:
            if isinstance(other, kind):
                other = other if is_number(other) else kind(other)
                a, b = (other, self) if reflected else (self, other)
                result = Lenient.now().call(function, a, b) if is_lenient else function(a, b)
                if type(result) is Real:
                    result.is_numpy = is_numpy
                return result
        return getattr(operator, f"__{name}__")(plain(a), plain(b))

    return method


for _name, _function in _UNARY.items():
    setattr(Number, f"__{_name}__", functools.partialmethod(_function))
for _name, _function in _BINARY.items():
    setattr(Number, f"__{_name}__", _method(_name, _function, reflected=False))
    setattr(Number, f"__r{_name}__", _method(_name, _function, reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _function = functools.partial(_compare, _name)
    setattr(Number, f"__{_name}__", _method(_name, _function, reflected=False))
