"""Python numbers that only run time knows: dynamic sizes, and what `.item()` gives.

Each has the example's value, and a scalar tensor that the recorder follows. Arithmetic is done on
both. Whatever needs the plain value goes through _control/escapes.py.
"""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch

from .. import _C, _compat
from .._control import escapes
from .._control.escapes import is_fixed
from .._control.handlers import would_catch
from . import session, text
from .patches import Function, paused, refuse

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_LARGEST = 2**63 - 1
#: A factor from here on is no size, and a product with it may well pass int64.
_LARGE_FACTOR = 2**31


class Number:
    kind: ClassVar[type]
    #: These are given by mode.py and _numpy/crossings.py.
    __torch_function__: ClassVar[Any]
    __array_ufunc__: ClassVar[Any]
    __array_function__: ClassVar[Any]

    def __init__(self, tensor: torch.Tensor, example: Any) -> None:
        self._tensor, self.example = tensor, example
        #: It comes from a logarithm, so a power of two with it as the exponent fits int64.
        self.is_small = False

    @property
    def tensor(self) -> torch.Tensor:
        return self._tensor

    @property
    def inexact(self) -> torch.Tensor:
        """The tensor, for a use among floats."""
        return self._tensor

    @property
    def source_tensor(self) -> torch.Tensor:
        return self.tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes isinstance(size, int) hold, as it does in eager."""
        return self.kind

    def plain(self) -> Any:
        is_needed = not text.note(self._tensor, self.example) and escapes.matters(self._tensor)
        if is_needed and not escapes.ask_for_conversion():
            escapes.keep(self.tensor, self.example)
        return self.example

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.kind, name):
            raise AttributeError(f"'{self.kind.__name__}' object has no attribute '{name}'")
        return getattr(self.plain(), name)

    def __bool__(self) -> bool:
        return escapes.decide(self._tensor, bool(self.example))

    def __int__(self) -> int:
        return int(plain(math.trunc(self)))

    def __float__(self) -> float:
        return float(self.plain())

    def __complex__(self) -> complex:
        return complex(self.plain())

    def __hash__(self) -> int:
        looks_up = _C.listening() and session.current().is_looking_up
        if not looks_up and escapes.matters(self._tensor):
            if escapes.ask_for_conversion():
                raise session.RecordAgain  # At once, or a cache would keep this number.
            escapes.keep(self.tensor, self.example)
        return hash(self.example)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.plain(), dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.kind, (self.plain(),)

    def __repr__(self) -> str:
        return text.show(repr(self.example), self._tensor, self.example)

    def __format__(self, spec: str) -> str:
        return text.show(format(self.example, spec), self._tensor, self.example)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __round__(self, digits: Any = None) -> Any:
        if digits is None:
            return _to_whole(round, torch.round, self)
        digits = plain(digits)
        if self.kind is not float and digits >= 0:
            return +self
        return compute(
            lambda x: round(x, digits), lambda x: x.double().round(decimals=digits), self
        )

    def __floor__(self) -> Any:
        return _to_whole(math.floor, torch.floor, self)

    def __ceil__(self) -> Any:
        return _to_whole(math.ceil, torch.ceil, self)

    def __trunc__(self) -> Any:
        return _to_whole(math.trunc, torch.trunc, self)

    def __neg__(self) -> Any:
        return compute(operator.neg, torch.neg, self)

    def __pos__(self) -> Any:
        return compute(operator.pos, torch.clone, self) if self.kind is bool else self

    def __abs__(self) -> Any:
        return compute(abs, torch.abs, self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def conjugate(self) -> Any:
        return +self

    real = property(__pos__)
    imag = property(lambda self: self.kind(0) + 0)


class _Integer(Number):
    def __index__(self) -> int:
        return int(self.plain())

    def __invert__(self) -> Any:
        return -self - 1

    def bit_length(self) -> Any:
        def count(x: torch.Tensor) -> torch.Tensor:
            return (x.abs() >= torch.tensor([2**k for k in range(63)], device="cpu")).sum()

        return small(compute(int.bit_length, count, self))


class Whole(_Integer, torch.SymInt):
    """It is a SymInt so that a torch.Size can hold it, and a binding's parser lets it pass."""

    kind = int
    # With one, the parser would take the first size in `x.view(n, 3)` for the whole list.
    __torch_function__ = _compat.NO_TORCH_FUNCTION

    @property
    def node(self) -> Any:  # type: ignore[override]
        if not session.is_open():
            raise TypeError("this size is left over from an export: pass int(size)")
        if escapes.ask_for_conversion():
            raise session.RecordAgain
        refuse(
            "this call",
            "compiled code is given a dynamic size, where it cannot be followed",
            "Pass operator.index(size), or do not declare that axis dynamic.",
        )


class Truth(_Integer):
    kind = bool

    def plain(self) -> Any:
        return self.example if text.note(self._tensor, self.example) else bool(self)


class Real(Number):
    kind = float

    def is_integer(self) -> Any:
        return compute(float.is_integer, lambda x: x == x.floor(), self)


class Complex(Number):
    kind = complex

    def conjugate(self) -> Any:
        return compute(complex.conjugate, torch.conj_physical, self)

    real = property(lambda self: compute(lambda z: z.real, lambda z: z.real.clone(), self))
    imag = property(lambda self: compute(lambda z: z.imag, lambda z: z.imag.clone(), self))


class Power(Whole):
    """An int in the example, as `10 ** -k` is for k = 0. Elsewhere it may be a float, or too large.

    Among floats it is computed as one. Only a use as an int needs a run-time check.
    """

    def __init__(self, real: torch.Tensor, example: int, exact: Callable[[], Any]) -> None:
        super().__init__(real, example)
        self._exact = exact

    @functools.cached_property
    def tensor(self) -> torch.Tensor:
        if not _C.listening():
            return self._tensor
        with _compat.no_torch_function():
            _require((self._tensor == self._tensor.floor()) & (self._tensor.abs() < 2.0**63))
            exact: torch.Tensor = self._exact()
        return exact


_CLASSES = {bool: Truth, int: Whole, float: Real, complex: Complex}
TYPES = frozenset((Truth, Whole, Real, Complex, Power))


def is_number(value: object) -> bool:
    return type(value) in TYPES


def example_of(value: Any) -> Any:
    """The plain number that a value is in the example. Only for what does not reach the graph."""
    return value.example if type(value) in TYPES else value


def plain(value: Any) -> Any:
    return value.plain() if type(value) in TYPES else value


def small(value: Any) -> Any:
    if is_number(value):
        value.is_small = True
    return value


def number(tensor: torch.Tensor, example: Any) -> Any:
    """For a scalar of dtype bool, int64, float64 or complex128 that nothing will write to."""
    return example if is_fixed(tensor) else _CLASSES[type(example)](tensor, example)


def item(tensor: torch.Tensor) -> Any:
    """What `tensor.item()` gives while recording."""
    with _compat.no_torch_function():
        with paused():
            example = tensor.detach().item()
        if is_fixed(tensor):
            return example
        scalar = tensor.detach().reshape(()).to("cpu", DTYPES[type(example)], copy=True)
        return number(scalar, example)


def as_tensor(value: Any, dtype: torch.dtype) -> torch.Tensor:
    if not is_number(value):
        return torch.scalar_tensor(
            float(value) if dtype.is_floating_point else value, dtype=dtype, device="cpu"
        )
    tensor: torch.Tensor = value.tensor if dtype in (torch.bool, torch.int64) else value.inexact
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _require(holds: torch.Tensor) -> None:
    escapes.assume(holds, True, "Python's integer fits in 64 bits")


def _keep_all(values: tuple[Any, ...]) -> None:
    for value in filter(is_number, values):
        if escapes.matters(value.tensor):
            escapes.keep(value.tensor, value.example)


def _operand_type(examples: list[Any], result: Any) -> torch.dtype:
    if complex in map(type, examples):
        return torch.complex128
    kinds = {type(each) for each in (*examples, result)}
    return torch.float64 if float in kinds else torch.int64


def compute(
    in_python: Function, in_torch: Function, *values: Any, raises: type | None = None
) -> Any:
    """One operation, in both forms. Python `raises` where the real result is not finite."""
    examples = [example_of(value) for value in values]
    if not _C.listening():
        return in_python(*examples)
    with _compat.no_torch_function():

        def reals() -> Any:
            wide = _operand_type(examples, 0.0)
            return in_torch(*(as_tensor(value, wide) for value in values))

        try:
            result = in_python(*examples)
        except (ArithmeticError, ValueError):
            if raises is None:
                _keep_all(values)
            else:
                escapes.assume(reals().isfinite(), False, "Python raises, as in the example")
            raise
        if raises is not None and would_catch(raises):
            escapes.assume(reals().isfinite(), True, f"Python raises no {raises.__name__}")
        dtype = _operand_type(examples, result)
        sizes = [abs(x) for x in (*examples, result) if type(x) is int and dtype == torch.int64]
        # A root of a negative float is complex, and that of another is not.
        is_by_luck = type(result) is complex and not dtype.is_complex
        if type(result) not in DTYPES or is_by_luck or max(sizes, default=0) > _LARGEST:
            _keep_all(values)
            return result
        tensor = in_torch(*(as_tensor(value, dtype) for value in values))
        wanted = DTYPES[type(result)]
        return number(tensor if tensor.dtype == wanted else tensor.to(wanted), result)


def _to_whole(in_python: Function, in_torch: Function, value: Number) -> Any:
    if value.kind is not float:
        return +value
    result = compute(in_python, in_torch, value)
    return small(result) if value.is_small else result


def _multiply(a: Any, b: Any) -> Any:
    result = compute(operator.mul, torch.mul, a, b)
    if type(result) is Whole and max(abs(example_of(a)), abs(example_of(b))) >= _LARGE_FACTOR:
        with _compat.no_torch_function():
            _require((as_tensor(a, torch.float64) * as_tensor(b, torch.float64)).abs() < 2.0**63)
    return result


def _power(base: Any, exponent: Any) -> Any:
    example = example_of(base) ** example_of(exponent)
    is_safe = exponent.is_small if is_number(exponent) else exponent <= 3
    if type(example) is not int or is_safe or not _C.listening():
        return compute(operator.pow, torch.pow, base, exponent, raises=ArithmeticError)

    def exact() -> Any:
        if abs(example) > _LARGEST:
            advice = "Compute with floats, as in 2.0 ** n."
            refuse("a Python power", "its result does not fit in 64 bits", advice)
        return torch.pow(as_tensor(base, torch.int64), as_tensor(exponent, torch.int64))

    with _compat.no_torch_function():
        real = torch.pow(as_tensor(base, torch.float64), as_tensor(exponent, torch.float64))
    return Power(real, example, exact)


def _shift(sign: Function, a: Any, b: Any) -> Any:
    if not isinstance(a, int) or not isinstance(b, int):
        return NotImplemented
    sign(example_of(a), example_of(b))  # For Python's own errors.
    if sign is operator.rshift:
        return a // 2 ** small(min(b, 62) + 0) if is_number(b) or b < 63 else -(a < 0)
    return 2**b if type(a) is int and a == 1 else a * 2**b


def _add(in_python: Function, in_torch: Function, a: Any, b: Any) -> Any:
    result = compute(in_python, in_torch, a, b)
    stays_small = all(x.is_small if is_number(x) else abs(x) < 8 for x in (a, b))
    return small(result) if stays_small else result


def _of(in_python: Function, in_torch: Function, raises: type | None = None) -> Function:
    return functools.partial(compute, in_python, in_torch, raises=raises)


_ARITHMETIC: dict[str, Function] = {
    "add": functools.partial(_add, operator.add, torch.add),
    "sub": functools.partial(_add, operator.sub, torch.sub),
    "mul": _multiply,
    "truediv": _of(operator.truediv, torch.div, ZeroDivisionError),
    "floordiv": _of(operator.floordiv, torch.floor_divide, ZeroDivisionError),
    "mod": _of(operator.mod, torch.remainder, ZeroDivisionError),
    "pow": _power,
    "lshift": functools.partial(_shift, operator.lshift),
    "rshift": functools.partial(_shift, operator.rshift),
    "and": _of(operator.and_, torch.bitwise_and),
    "or": _of(operator.or_, torch.bitwise_or),
    "xor": _of(operator.xor, torch.bitwise_xor),
}


def _method(name: str, function: Function, reflected: bool) -> Function:
    def method(self: Number, other: Any, modulus: Any = None) -> Any:
        if issubclass(type(other), np.number | np.bool_):
            other = other.item()
        if not is_number(other) and not issubclass(type(other), numbers.Number):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        if modulus is not None:
            return pow(plain(a), plain(b), plain(modulus))
        for kind in DTYPES:
            if isinstance(other, kind):
                other = other if is_number(other) else kind(other)
                return function(other, self) if reflected else function(self, other)
        return getattr(operator, f"__{name}__")(plain(a), plain(b))

    return method


for _name, _function in _ARITHMETIC.items():
    setattr(Number, f"__{_name}__", _method(_name, _function, reflected=False))
    setattr(Number, f"__r{_name}__", _method(_name, _function, reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _function = _of(getattr(operator, _name), getattr(torch, _name))
    setattr(Number, f"__{_name}__", _method(_name, _function, reflected=False))
