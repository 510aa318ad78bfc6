"""Python numbers that only run time knows: dynamic sizes, and what `.item()` gives."""

from __future__ import annotations

import builtins
import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch

from .. import _C, _compat
from .._hooks.lookups import might_find_a_number
from . import origin
from .patches import Function, Patches, paused, refuse, when_listening


class Number(torch.Tensor):
    """A scalar tensor that behaves as the int, float or bool that eager code would have here.

    PyTorch's functions accept it for a number, and the recorder learns that they were given it.
    """

    __torch_function__ = _compat.NO_TORCH_FUNCTION

    def __hash__(self) -> int:
        """A dict or a set that holds the example's value then compares, which is a branch."""
        if _C.listening() and might_find_a_number(origin.caller()):
            refuse(
                "a Python branch",
                "it looks for a dynamic number in a dict or a set, and the graph would keep the "
                "example's answer",
                "Remove the branch, script the function, or do not declare that axis dynamic.",
            )
        return hash(example_of(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes isinstance(size, int) hold, as it does in eager."""
        return float if self.dtype.is_floating_point else bool if self.dtype == torch.bool else int

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(example_of(self))

    def __format__(self, spec: str) -> str:
        return format(example_of(self), spec)

    def __copy__(self) -> Number:
        return self

    def __deepcopy__(self, memo: Any) -> Number:
        return self

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            scaled: Any = self * 10.0**digits
            return round(scaled) / 10.0**digits
        return _to_integer(torch.round, self)

    def __floor__(self) -> Any:
        return _to_integer(torch.floor, self)

    def __ceil__(self) -> Any:
        return _to_integer(torch.ceil, self)

    def __trunc__(self) -> Any:
        return _to_integer(torch.trunc, self)

    def __neg__(self) -> Any:
        return 0 - self

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return _compute(torch.abs, self)


def is_number(value: object) -> bool:
    return type(value) is Number


def is_fixed(tensor: torch.Tensor) -> bool:
    """Whether a tensor's elements are the same at every run of the graph."""
    return not _C.varies(tensor) & ~_C.WITH_WEIGHTS


def example_of(value: Any) -> Any:
    """The plain number that a scalar is in the example. Only for what does not reach the graph."""
    if not isinstance(value, torch.Tensor):
        return value
    with paused():
        return torch.Tensor.item(value)


def as_number(scalar: torch.Tensor) -> Any:
    """A new scalar of dtype bool, int64 or float64 as a Number, or a plain one if it is fixed."""
    if not _C.listening() or is_fixed(scalar):
        return example_of(scalar)
    return make_number(scalar)


def make_number(scalar: torch.Tensor) -> torch.Tensor:
    if not is_number(scalar):
        _C.mark_as_number(scalar)
        scalar.__class__ = Number
    return scalar


def item(tensor: torch.Tensor) -> Any:
    """What `tensor.item()` gives while recording."""
    if is_fixed(tensor):
        return example_of(tensor)
    dtype = torch.float64 if tensor.is_floating_point() else torch.int64
    dtype = torch.bool if tensor.dtype == torch.bool else dtype
    return as_number(tensor.detach().reshape(()).to("cpu", dtype, copy=True))


def _to_integer(rounding: Function, value: Number) -> Any:
    if not isinstance(value, float):
        return value
    return as_number(rounding(_operand(value, torch.float64)).to(torch.int64))


def _operand(value: Any, dtype: torch.dtype) -> torch.Tensor:
    if not is_number(value):
        return torch.scalar_tensor(value, dtype=dtype, device="cpu")
    # A copy is no longer marked as a number, and so keeps its precision.
    copy: torch.Tensor = value.to(dtype, copy=dtype.is_floating_point)
    return copy


def _compute(function: Function, *values: Any, real: bool = False) -> Any:
    if real or not all(isinstance(value, numbers.Integral) for value in values):
        dtype = torch.float64
    elif function in _LOGICAL and all(isinstance(value, bool) for value in values):
        dtype = torch.bool
    else:
        dtype = torch.int64
    return as_number(function(*(_operand(value, dtype) for value in values)))


_LOGICAL = (torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor)
_ARITHMETIC: dict[str, Function] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "truediv": torch.div,
    "floordiv": torch.floor_divide,
    "mod": torch.remainder,
    "pow": torch.pow,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _binary(name: str, function: Function, reflected: bool) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        a, b = (other, self) if reflected else (self, other)
        if isinstance(other, torch.Tensor) and not is_number(other):
            return function(a, b)
        if not isinstance(other, numbers.Real):
            return NotImplemented
        if not _C.listening():
            return getattr(operator, f"__{name}__")(example_of(a), example_of(b))
        real = name == "truediv" or (name == "pow" and example_of(b) < 0)
        return _compute(function, a, b, real=real)

    return method


for _name, _function in _ARITHMETIC.items():
    setattr(Number, f"__{_name}__", _binary(_name, _function, reflected=False))
    setattr(Number, f"__i{_name}__", _binary(_name, _function, reflected=False))
    setattr(Number, f"__r{_name}__", _binary(_name, _function, reflected=True))
for _name in _COMPARISONS:
    setattr(Number, f"__{_name}__", _binary(_name, getattr(torch, _name), reflected=False))
Number.__divmod__ = lambda a, b: (a // b, a % b)  # type: ignore[operator]


def _extreme(pairwise: Function) -> Function:
    def choose(original: Function, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not args:
            return original(*args, **kwargs)
        if len(args) == 1 and (source := getattr(args[0], "source_tensor", None)) is not None:
            return item(source.max() if pairwise is torch.maximum else source.min())
        values = args if len(args) > 1 else tuple(args[0])
        if any(map(is_number, values)) and all(isinstance(v, numbers.Real) for v in values):
            return functools.reduce(functools.partial(_compute, pairwise), values)
        return original(values)

    return choose


def _real_function(function: Function, arity: int) -> Function:
    def call(original: Function, *args: Any) -> Any:
        if len(args) == arity and any(map(is_number, args)):
            return _compute(function, *args, real=True)
        return original(*args)

    return call


def install(patches: Patches) -> None:
    patches.while_listening(builtins, "max", _extreme(torch.maximum))
    patches.while_listening(builtins, "min", _extreme(torch.minimum))
    for name in ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tanh"):
        patches.while_listening(math, name, _real_function(getattr(torch, name), 1))
    patches.while_listening(math, "pow", _real_function(torch.pow, 2))
    # Code that asks for the tracer's state, as interpolate does, expects all sizes to be tensors.
    patches.while_listening(*_compat.TRACING_STATE, lambda _: None)
    patches.divert(
        torch.sym_int, when_listening(lambda _, a: math.trunc(a) if is_number(a) else int(a))
    )
