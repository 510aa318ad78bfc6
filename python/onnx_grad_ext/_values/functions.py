"""Python's functions of numbers, for numbers that only run time knows."""

from __future__ import annotations

import builtins
import cmath
import functools
import math
import numbers
import sys
from collections import deque
from types import FunctionType
from typing import Any

import torch

from .. import _C, _compat
from .._base import session
from .._base.patches import Function, Patches
from .._control.handlers import would_catch
from . import bounds
from .arithmetic import extreme
from .numbers import Real, Whole, compute, is_number, item
from .text import Text


def _scalar(value: Any) -> Any:
    """The number in a tensor or an array with one element. Any other value is left alone."""
    if is_number(value):
        return value
    tensor = value if isinstance(value, torch.Tensor) else getattr(type(value), "source_tensor", 0)
    if isinstance(tensor, property) and not isinstance(value, list):
        tensor = value.source_tensor
    with _compat.no_torch_function():
        return item(tensor) if isinstance(tensor, torch.Tensor) and tensor.numel() == 1 else value


def _on_numbers(original: Function, function: Function, *counts: int) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        values = [_scalar(each) for each in args] if len(args) in counts and not kwargs else []
        if any(map(is_number, values)) and all(isinstance(x, numbers.Real) for x in values):
            return function(*values)
        return original(*args, **kwargs)

    return call


def _to_int(*args: Any, **kwargs: Any) -> Any:
    spelling = args[0].spelling if len(args) == 1 and type(args[0]) is Text else None
    is_bare = spelling and not spelling[0] and not spelling[2] and not kwargs
    return spelling[1] if spelling and is_bare else int(*args, **kwargs)


def to_float(x: Any) -> Any:
    if not is_number(x):
        return float(x)
    return x if x.kind is float else compute(float, torch.clone, x, interval=lambda x: x)


def _log(x: Any, base: Any = None) -> Any:
    if base is not None:
        return _log(x) / _log(base)
    interval = bounds.of_positive(math.log)
    return (
        compute(math.log, torch.log, x, raises=ValueError, interval=interval)
        if is_number(x)
        else math.log(x)
    )


def _isqrt(n: torch.Tensor) -> torch.Tensor:
    root = n.double().sqrt().long()
    return root - (root * root > n).long()


def _remainder(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """To the nearest multiple of y, or to the even one of two. Each step is exact."""
    size = y.abs()
    below = x.abs().fmod(size)
    above = size - below
    is_odd = x.abs().fmod(2 * size) >= size
    rest = torch.where((below > above) | ((below == above) & is_odd), -above, below)
    return torch.where(x.signbit(), -rest, rest)


def _is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    a, b = _scalar(a), _scalar(b)
    if not is_number(a) and not is_number(b):
        return math.isclose(a, b, rel_tol=rel_tol, abs_tol=abs_tol)
    a, b = to_float(a), to_float(b)
    allowed = max(rel_tol * max(abs(a), abs(b)), abs_tol)
    return (a == b) | ((abs(a - b) <= allowed) & (abs(a - b) < math.inf))


def _of_complex(original: Function, function: Function, *counts: int) -> tuple[Function, Function]:
    def call(*args: Any, **kwargs: Any) -> Any:
        values = [_scalar(each) for each in args] if len(args) in counts and not kwargs else []
        if any(map(is_number, values)) and all(isinstance(x, numbers.Complex) for x in values):
            return compute(original, function, *(x + 0j for x in values))
        return original(*args, **kwargs)

    return original, call


def _type(value: Any, /, *more: Any, **options: Any) -> Any:
    if type(value) is Real and value.is_int and value.is_int():
        return int
    return value.kind if is_number(value) else type(value, *more, **options)


def _is_instance(value: Any, kinds: Any, /) -> bool:
    if type(value) is Real and value.is_int and isinstance(0, kinds) != isinstance(0.0, kinds):
        return issubclass(_type(value), kinds)
    return isinstance(value.example if type(value) is Whole else value, kinds)


_INTERVALS: dict[str, Function] = {
    **{x: bounds.of_positive(getattr(math, x)) for x in ("isqrt", "log10", "log2", "sqrt")},
    **dict.fromkeys(("cos", "erf", "sin", "tanh"), lambda _: (-1, 1)),
    "exp": bounds.monotonic(math.exp),
    "fabs": bounds.absolute,
    "pow": bounds.power,
}


def _in_torch(name: str, function: Function, count: int = 1) -> tuple[Function, Function]:
    original = getattr(math, name)
    raises = OverflowError if name in ("exp", "expm1", "sinh", "cosh") else ValueError
    errors = None if name.startswith("is") else raises

    interval = _INTERVALS.get(name)
    call = functools.partial(compute, original, function, raises=errors, interval=interval)
    return original, _on_numbers(original, call, count)


_SAME_NAME = """acos acosh asin asinh atan atanh cos cosh erf erfc exp expm1 isfinite isinf isnan
lgamma log10 log1p log2 sin sinh sqrt tan tanh""".split()

#: What converted code calls instead.
REPLACED: dict[Any, Function] = {
    **dict(_in_torch(name, getattr(torch, name)) for name in _SAME_NAME),
    **dict(
        _in_torch(name, getattr(torch, name), 2)
        for name in ("atan2", "copysign", "fmod", "hypot", "pow")
    ),
    **dict(
        _in_torch(name, function)
        for name, function in (
            ("fabs", torch.abs),
            ("degrees", torch.rad2deg),
            ("radians", torch.deg2rad),
            ("isqrt", _isqrt),
        )
    ),
    **{each: _on_numbers(each, each, 1) for each in (math.floor, math.ceil, math.trunc)},
    **dict(
        _of_complex(getattr(cmath, name), getattr(torch, name), 1)
        for name in "exp log sqrt sin cos tan sinh cosh tanh".split()
    ),
    **dict(
        [
            _of_complex(cmath.phase, torch.angle, 1),
            _of_complex(complex, lambda x, y=0: x + 1j * y, 1, 2),
        ]
    ),
    **dict([_in_torch("remainder", _remainder, 2)]),
    math.log: _on_numbers(math.log, _log, 1, 2),
    math.isclose: _is_close,
    int: _on_numbers(_to_int, math.trunc, 1),
    float: _on_numbers(float, to_float, 1),
    bool: _on_numbers(bool, lambda x: x != 0, 1),
    type: _type,
    isinstance: _is_instance,
}


def position_of_extreme(rows: torch.Tensor, *, largest: bool) -> torch.Tensor:
    """As Python's min or max finds it among one-element rows. A NaN wins only as the first."""
    values = rows.detach().flatten()
    if values.is_floating_point():
        values = torch.where(values.isnan(), values[0], values)
    keys = values.int() if values.dtype == torch.bool else values
    return keys.argmax(0, keepdim=True) if largest else keys.argmin(0, keepdim=True)


def _extreme(largest: bool) -> Function:
    def choose(original: Function, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not args:
            return original(*args, **kwargs)
        source = getattr(args[0], "source_tensor", None) if len(args) == 1 else None
        if source is not None and source.dim() == 1:
            if would_catch(ValueError) and len(args[0]) == 0:
                return original(())
            return item(source[position_of_extreme(source, largest=largest)][0])
        values = args if len(args) > 1 else tuple(args[0])
        if any(map(is_number, values)):
            values = tuple(x if isinstance(x, torch.Tensor) else _scalar(x) for x in values)
            if all(isinstance(x, numbers.Real) for x in values):
                return functools.reduce(functools.partial(extreme, largest=largest), values)
        return original(values)

    return choose


def _length(original: Function) -> Function:
    def length(value: Any, /) -> Any:
        method = getattr(type(value), "__len__", None)
        if type(method) is FunctionType and _C.listening():
            count = method(value)
            return count if type(count) is Whole else original(range(count))
        if type(value) in (list, deque) and _C.listening() and session.current().has_runs:
            # Python's own code, such as that of a queue, is not converted.
            if sys._getframe(1).f_globals.get("__name__") in sys.stdlib_module_names:
                for stand_in in (x for x in value if hasattr(type(x), "trip")):
                    stand_in.trip()
        return original(value)

    return length


def install(patches: Patches) -> None:
    """These are too common to record twice for, and `max` would be a branch."""
    patches.wrap(builtins, "len", _length)
    patches.while_listening(builtins, "max", _extreme(largest=True))
    patches.while_listening(builtins, "min", _extreme(largest=False))
