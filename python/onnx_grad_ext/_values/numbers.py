"""Python numbers that only run time knows: dynamic sizes, and what `.item()` gives.

Each has the example's value, and a scalar tensor that the recorder follows. arithmetic.py works on
both. Whatever needs the plain value goes through _control/escapes.py.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from .. import _C, _compat
from .._base import origin, session, source
from .._base.patches import Function, paused, refuse
from .._control import escapes, fresh
from .._control.escapes import is_fixed
from .._control.handlers import would_catch
from . import bounds, text
from .bounds import Bounds, Interval

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_WHOLE = torch.bool, torch.int64
#: What the file checks of an integer that may leave int64.
FITS = "Python's integer fits in 64 bits"
#: Up to here, float64 holds each integer.
_EXACT_IN_FLOAT: Interval = -(2**53), 2**53


def _is_picking_a_module() -> bool:
    """If so, the code that gives the index is converted for the next recording."""
    frame = next(origin.frames(), None)
    is_list = frame is not None and frame.f_code.co_filename == torch.nn.modules.container.__file__
    return is_list and escapes.ask_for_conversion(past_pytorch=True)


@dataclasses.dataclass
class Lenient(session.Part):
    #: An operand of the running operation is NumPy's, which gives infinity or NaN for an error.
    is_on: bool = False

    def call(self, function: Function, *args: Any) -> Any:
        before, self.is_on = self.is_on, True
        try:
            return function(*args)
        finally:
            self.is_on = before


class Number:
    kind: ClassVar[type]
    #: These are given by mode.py and _numpy/crossings.py.
    __torch_function__: ClassVar[Any]
    __array_ufunc__: ClassVar[Any]
    __array_function__: ClassVar[Any]

    def __init__(self, tensor: torch.Tensor, example: Any) -> None:
        self._tensor, self.example = tensor, example

    @functools.cached_property
    def bounds(self) -> Bounds:
        return bounds.of_float(self.example)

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

    def keep(self) -> None:
        """Makes the example's value the only one."""
        escapes.keep(self.tensor, self.example)

    def plain(self) -> Any:
        is_needed = not text.note(self._tensor, self.example) and escapes.matters(self._tensor)
        if is_needed and not _is_picking_a_module() and not escapes.ask_for_conversion():
            if not (source.is_in_subscript() and fresh.ask_for_traced_arrays()):
                self.keep()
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
                session.ledger().restart()  # At once, or a cache would keep this number.
            self.keep()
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

    def __pos__(self) -> Any:
        return self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def conjugate(self) -> Any:
        return +self

    real = property(conjugate)
    imag = property(lambda self: self.kind(0) + 0)


class _Integer(Number):
    def __index__(self) -> int:
        return int(self.plain())

    def __invert__(self) -> Any:
        return -1 - self  # type: ignore[operator]

    def bit_length(self) -> Any:
        def count(x: torch.Tensor) -> torch.Tensor:
            # Only the negative side of int64 holds every magnitude.
            powers = torch.tensor([-(2**k) for k in range(64)], device="cpu")
            return (torch.where(x > 0, -x, x) <= powers).sum()

        def interval(x: Interval) -> Interval:
            return 0, int(bounds.hull(bounds.magnitude(x), 2**63)[0]).bit_length()

        return compute(int.bit_length, count, self, interval=interval)


@dataclasses.dataclass
class Wide:
    """The rest of an integer that may leave int64, whose own tensor then wraps around."""

    #: Its value, but for rounding.
    estimate: torch.Tensor
    operands: tuple[Any, ...]
    #: Unless this holds, the wrapped value is no use either. None if it always does.
    is_congruent: torch.Tensor | None = None
    #: It is a float for some inputs, as `2 ** -k` is. Second: for ordinary ones too.
    is_fractional: tuple[bool, bool] = (False, False)
    #: The estimate comes from a difference, and may have lost digits that the integer has.
    may_cancel: bool = False


class Whole(_Integer, torch.SymInt):
    """It is a SymInt so that a torch.Size can hold it, and a binding's parser lets it pass."""

    kind = int
    # With one, the parser would take the first size in `x.view(n, 3)` for the whole list.
    __torch_function__ = _compat.NO_TORCH_FUNCTION
    wide: Wide | None = None

    def __repr__(self) -> str:
        return self.__format__("")

    def __format__(self, spec: str) -> str:
        content = super().__format__(spec)
        return text.spelled(content, self) if spec in ("", "d") and not self.wide else content

    @functools.cached_property
    def bounds(self) -> Bounds:
        return bounds.of_integer(_C.integer_kind(self._tensor), self.example)

    @property
    def wrapped(self) -> torch.Tensor:
        """Its value modulo 2**64."""
        return self._tensor

    @property
    def is_risky(self) -> bool:
        """Whether ordinary inputs may take it out of int64."""
        wide = self.wide
        return bool(wide and (wide.is_fractional[1] or not bounds.is_within(self.bounds.ordinary)))

    def _fits(self, wide: Wide) -> torch.Tensor:
        is_close = (wide.estimate - self._tensor.double()).abs() < 2.0**62
        return is_close if wide.is_congruent is None else is_close & wide.is_congruent

    @property
    def tensor(self) -> torch.Tensor:
        if self.wide is None or not _C.listening():
            return self._tensor
        if not bounds.is_within(bounds.hull(self.example)):
            advice = "Compute with floats, as in 2.0 ** n."
            refuse("a Python integer", "it does not fit in 64 bits", advice)
        if self.is_risky:
            _C.note_guard(f"{FITS}, and is no fraction" if self.wide.is_fractional[1] else FITS)
        with _compat.no_torch_function():
            return _C.checked(self._tensor, self._fits(self.wide), FITS)

    @property
    def inexact(self) -> torch.Tensor:
        if self.wide is None or not _C.listening():
            return self._tensor
        if not self.wide.may_cancel:
            return self.wide.estimate
        with _compat.no_torch_function():
            return torch.where(self._fits(self.wide), self._tensor.double(), self.wide.estimate)

    def as_argument(self, *, among_floats: bool) -> Any:
        """For PyTorch, which itself raises for an integer beyond 64 bits."""
        wide = self.wide
        if wide is None:
            return self
        if among_floats:
            return Real(self.inexact, float(self.example))
        if wide.is_fractional[1]:
            return self
        if self.is_risky or _C.varies(self._tensor) != _C.WITH_SIZES:
            # Unlike `tensor`, this leaves equal sizes provably equal.
            with _compat.no_torch_function():
                _C.assume(self._fits(wide), True, "an integer argument fits in 64 bits", False)
        return Whole(self._tensor, self.example)

    def keep(self) -> None:
        if self.wide is None or bounds.is_within(bounds.hull(self.example)):
            super().keep()
        else:
            keep_all(self.wide.operands)

    @property
    def node(self) -> Any:  # type: ignore[override]
        if not session.is_open():
            raise TypeError("this size is left over from an export: pass int(size)")
        if escapes.ask_for_conversion():
            session.ledger().restart()
        refuse(
            "this call",
            "compiled code is given a dynamic size, where it cannot be followed",
            "Pass operator.index(size), or do not declare that axis dynamic.",
        )

    def __bool__(self) -> bool:
        return super().__bool__() if self.wide is None else bool(self != 0)


class Truth(_Integer):
    kind = bool
    bounds = Bounds((0, 1), (0, 1))

    def __pos__(self) -> Any:
        return compute(int, torch.clone, self, interval=lambda x: x)

    def plain(self) -> Any:
        return self.example if text.note(self._tensor, self.example) else bool(self)


class Real(Number):
    kind = float
    #: In eager it is a NumPy float64, which decides the dtype of a tensor or an array made with it.
    is_numpy = False
    #: For `max(n, 0.5)` and the like: gives the condition under which Python has an int.
    is_int: Function | None = None

    def __getattr__(self, name: str) -> Any:
        if self.is_numpy and not name.startswith("_") and hasattr(np.float64, name):
            return getattr(np.asarray(self)[()], name)
        return super().__getattr__(name)

    def is_integer(self) -> Any:
        return compute(float.is_integer, lambda x: x - x.floor() == 0, self)


class Complex(Number):
    kind = complex

    def conjugate(self) -> Any:
        return compute(complex.conjugate, torch.conj_physical, self)

    real = property(lambda self: compute(lambda z: z.real, lambda z: z.real.clone(), self))
    imag = property(lambda self: compute(lambda z: z.imag, lambda z: z.imag.clone(), self))


_CLASSES = {bool: Truth, int: Whole, float: Real, complex: Complex}
TYPES = frozenset((Truth, Whole, Real, Complex))


def is_number(value: object) -> bool:
    return type(value) in TYPES


def example_of(value: Any) -> Any:
    """The plain number that a value is in the example. Only for what does not reach the graph."""
    return value.example if type(value) in TYPES else value


def typed_example(value: Number) -> Any:
    return np.float64(value.example) if type(value) is Real and value.is_numpy else value.example


def plain(value: Any) -> Any:
    return value.plain() if type(value) in TYPES else value


def bounds_of(value: Any) -> Bounds:
    found: Bounds = value.bounds if type(value) in TYPES else bounds.exactly(value)
    return found


def number(tensor: torch.Tensor, example: Any) -> Any:
    """For a scalar of dtype bool, int64, float64 or complex128 that nothing will write to."""
    if type(example) is bool and not is_fixed(tensor):
        escapes.note_truth()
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
    tensor: torch.Tensor = value.tensor if dtype in _WHOLE else value.inexact
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def keep_all(values: tuple[Any, ...]) -> None:
    for value in filter(is_number, values):
        if escapes.matters(value.inexact):
            value.keep()


def _operand_type(examples: list[Any], result: Any) -> torch.dtype:
    if complex in map(type, examples):
        return torch.complex128
    kinds = {type(each) for each in (*examples, result)}
    return torch.float64 if float in kinds else torch.int64


def _is_defined(in_torch: Function, values: Sequence[Any], error: type, example: bool) -> bool:
    """Whether Python gives a result. It raises where finite operands would give none that is."""
    is_division, last = error is ZeroDivisionError, values[-1]
    if (is_division and not is_number(last)) or Lenient.now().is_on:
        return example
    is_caught = would_catch(error)
    if example and not is_caught and not _needs_check(values, is_division):
        return True
    reals = [as_tensor(x, _operand_type(list(map(example_of, values)), 0.0)) for x in values]
    if is_division:
        holds = reals[-1] != 0
    else:
        holds = in_torch(*reals).isfinite() | ~torch.stack(reals).isfinite().all()
    if is_caught:
        return escapes.decide(holds, example)
    if example or session.current().depth:
        escapes.require(holds, True, error)
        return True
    return False


def _needs_check(values: Sequence[Any], is_division: bool) -> bool:
    """PyTorch's own code, such as an optimizer's, keeps within the domains."""
    frame = next(origin.frames(), None)
    if frame is None or origin.is_framework(frame.f_code.co_filename):
        return False
    low, high = bounds_of(values[-1]).ordinary
    if is_division:
        return bool(low <= 0 <= high)
    return any(is_number(x) and _C.varies(x.inexact) & _C.WITH_DATA for x in values)


def compute(
    in_python: Function,
    in_torch: Function,
    *values: Any,
    raises: type | None = None,
    interval: Callable[..., Interval] | None = None,
    by_order: bool = False,
) -> Any:
    """One operation, in both forms. An integer result must fit int64 if the operands do.

    Args:
        raises: What Python raises where the real result is not finite.
        interval: The rule of bounds.py for the result.
        by_order: It only compares its operands, so it needs no digits of one that is huge.
    """
    examples = [example_of(value) for value in values]
    if not _C.listening():
        return in_python(*examples)
    with _compat.no_torch_function():
        try:
            result, error = in_python(*examples), None
        except (ArithmeticError, ValueError) as raised:
            if raises is None:
                keep_all(values)
                raise
            result, error = None, raised
        if raises is not None and not _is_defined(in_torch, values, raises, error is None):
            raise error or raises()
        if error is not None:  # A branch takes a path that the example does not.
            result = in_python(*(type(each)(1) for each in examples))
        dtype = _operand_type(examples, result)
        known = bounds.derive(interval, *map(bounds_of, values)) if interval else None
        if by_order and dtype == torch.int64 and _is_decided_by_floats(values, known):
            dtype = torch.float64
        integers = [x for x in (*examples, result) if type(x) is int and dtype == torch.int64]
        # A root of a negative float is complex, and that of another is not.
        is_by_luck = type(result) is complex and not dtype.is_complex
        if (
            type(result) not in DTYPES
            or is_by_luck
            or not bounds.is_within(bounds.hull(0, *integers))
        ):
            keep_all(values)
            return result
        tensor = in_torch(*(as_tensor(value, dtype) for value in values))
        wanted = DTYPES[type(result)]
        made = number(tensor if tensor.dtype == wanted else tensor.to(wanted), result)
        if known is not None and is_number(made):
            made.bounds = known.in_int64() if wanted in _WHOLE else known.in_floats()
        return made


def _is_decided_by_floats(values: tuple[Any, ...], result: Bounds | None) -> bool:
    """As for `min(2**k, 100)`, which then needs no check that the power fits."""
    wide = [x.wide for x in values if type(x) is Whole and x.wide]
    if result is not None and any(x.is_fractional[0] for x in wide):
        return False
    sides = [result] if result else map(bounds_of, values)
    return bool(wide) and any(bounds.is_within(x.possible, _EXACT_IN_FLOAT) for x in sides)
