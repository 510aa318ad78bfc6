"""How large a number that only run time knows can be.

Python's integers have no limit, and the graph's have 64 bits. Each dynamic number has two
intervals. Where the first passes int64, the file checks the number. Where the second does too,
ordinary inputs may fail that check, so the export warns of it.

    n * m, n * n // 2, count + 1      no check, for sizes n and m and a loop's variable
    n**3 // 6, x.item() + 1           a check
    n**4 // 24, 2**k // 3             a check and a warning
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

from .. import _C

#: The ends belong to it. They are exact integers as far as that matters, and may be infinite.
Interval = tuple[Any, Any]

INT64: Interval = -(2**63), 2**63 - 1
ANY: Interval = -math.inf, math.inf
#: What an axis is taken to stay below, and also a product of different axes: see `product`.
_LARGEST_SIZE = 2**30
_ORDINARY = 2**16
#: A loop does not make so many steps that a count gets from here to the end of int64.
_LARGEST_COUNT = 2**63 - 2**40
_BY_KIND = {
    _C.IntegerKind.SIZE: (0, _LARGEST_SIZE),
    _C.IntegerKind.NARROW: (-(2**31), 2**31 - 1),
    _C.IntegerKind.CARRIED: (-_LARGEST_COUNT, _LARGEST_COUNT),
    _C.IntegerKind.ANY: INT64,
}


@dataclasses.dataclass(frozen=True)
class Bounds:
    possible: Interval
    ordinary: Interval

    def in_floats(self) -> Bounds:
        """Only an integer has ends that are integers."""
        return Bounds(*((float(low), float(high)) for low, high in (self.possible, self.ordinary)))

    def in_int64(self) -> Bounds:
        """For a number that is known to fit."""
        ends = (sorted((*each, *INT64))[1:3] for each in (self.possible, self.ordinary))
        return Bounds(*map(tuple, ends))


def is_within(inner: Interval, outer: Interval = INT64) -> bool:
    return bool(outer[0] <= inner[0] and inner[1] <= outer[1])


def hull(*values: Any) -> Interval:
    if any(type(x) is complex or x != x for x in values):
        return ANY
    # Builtin min and max are replaced during a recording.
    ends = sorted(x if abs(x) < 2**200 else math.inf if x > 0 else -math.inf for x in values)
    return ends[0], ends[-1]


def exactly(value: Any) -> Bounds:
    return Bounds(hull(value), hull(value))


def of_integer(kind: _C.IntegerKind, example: int) -> Bounds:
    ordinary = 1 if kind == _C.IntegerKind.SIZE else -_ORDINARY, _ORDINARY
    return Bounds(hull(*_BY_KIND[kind], example), hull(*ordinary, example))


def of_float(example: Any) -> Bounds:
    return Bounds(
        ANY, hull(-_ORDINARY, _ORDINARY, example if abs(example) < math.inf else 0)
    ).in_floats()


def derive(rule: Callable[..., Interval], *operands: Bounds) -> Bounds:
    return Bounds(rule(*(x.possible for x in operands)), rule(*(x.ordinary for x in operands)))


# The rules. Each gives the interval of a result from those of the operands.


def monotonic(function: Callable[..., Any]) -> Callable[..., Interval]:
    """For a function that only rises or only falls with each operand."""

    def rule(*operands: Interval) -> Interval:
        try:
            return hull(*itertools.starmap(function, itertools.product(*operands)))
        except (ArithmeticError, ValueError):
            return ANY

    return rule


def magnitude(x: Interval) -> Any:
    return hull(*map(abs, x))[1]


def absolute(x: Interval) -> Interval:
    return (0, magnitude(x)) if x[0] < 0 < x[1] else hull(*map(abs, x))


def rounded(x: Interval) -> Interval:
    """To a whole number, in any way."""
    low, high = x
    return low if low == -math.inf else math.floor(low), high if high == math.inf else math.ceil(
        high
    )


def product(a: Interval, b: Interval) -> Interval:
    return hull(*(x and y and x * y for x in a for y in b))


def product_of_axes(a: Interval, b: Interval) -> Interval:
    """Different axes are taken to count the elements of one tensor."""
    low, high = product(a, b)
    if magnitude(a) < _LARGEST_SIZE or magnitude(b) < _LARGEST_SIZE or high - low == math.inf:
        return low, high
    return low // _LARGEST_SIZE, -(-high // _LARGEST_SIZE)


def quotient(a: Interval, b: Interval) -> Interval:
    if type(b[0]) is int and type(b[1]) is int and b[0] <= 0 <= b[1]:
        # An integer that Python divides by is at least 1 in magnitude.
        return hull(*a, 0, *(-x for x in a if b[0] < 0))
    return ANY if b[0] <= 0 <= b[1] else monotonic(lambda x, y: x / y)(a, b)


def floor_quotient(a: Interval, b: Interval) -> Interval:
    is_exact = all(type(x) is int for x in (*a, *b)) and not b[0] <= 0 <= b[1]
    return monotonic(int.__floordiv__)(a, b) if is_exact else rounded(quotient(a, b))


def remainder(_: Interval, b: Interval) -> Interval:
    return hull(*b, 0)


def power(base: Interval, exponent: Interval) -> Interval:
    def one(x: Any, y: Any) -> Any:
        try:
            estimate = math.pow(x, y)
        except (OverflowError, ValueError):
            return math.inf
        return x**y if estimate < 2**200 and abs(y) < 200 else estimate

    low, high = hull(*(one(x, y) for x in absolute(base) for y in exponent))
    return (low, high) if base[0] >= 0 else (-high, high)


def bits(a: Interval, b: Interval) -> Interval:
    """For & | and ^."""
    limit = 2 ** int(magnitude(hull(*a, *b))).bit_length() if is_within(hull(*a, *b)) else math.inf
    return 0 if a[0] >= 0 and b[0] >= 0 else -limit, limit - 1


def masked(a: Interval, b: Interval) -> Interval:
    """For &."""
    highs = [high for low, high in (a, b) if low >= 0]
    return (0, hull(*highs)[0]) if highs else bits(a, b)


def of_positive(function: Callable[[Any], Any]) -> Callable[[Interval], Interval]:
    """For a logarithm or a root. These rise, and Python takes none of a negative number."""

    def rule(x: Interval) -> Interval:
        least = 1 if type(x[0]) is int else math.ulp(0)
        low, high = monotonic(function)((hull(x[0], least)[1], hull(x[1], least)[1]))
        return hull(low, high, 0)

    return rule
