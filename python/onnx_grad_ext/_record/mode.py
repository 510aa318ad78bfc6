"""The torch function mode of a recording, which sees each call that Python makes to PyTorch.

There are three kinds of call. Those that tell Python about a tensor, or hide work from the
recorder, have a handler. A function that is written in Python is entered, so that its own calls
are seen. All others are bindings: see bindings.py.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from .. import _C, _compat
from .._base import session
from .._base.patches import Function, refuse
from .._control import sites
from .._control.long_loops import look_for_long_loops
from .._numpy import crossings
from .._sparse import calls as sparse
from .._staging import mixed
from .._staging.absent import Piece
from .._values import bindings, numbers
from . import composites, indexing, sizes, strides, tensors

#: Some ten minutes of recording.
_MOST_CALLS = 2_000_000
_HANDLERS: dict[Any, Function] = {
    **sizes.HANDLERS,
    **strides.HANDLERS,
    **tensors.HANDLERS,
    **indexing.HANDLERS,
    **crossings.HANDLERS,
}
#: The decompositions of operators that write to an argument, which run in the operator's place.
REPLACEMENTS: dict[Any, Function] = {}
_KNOWN_TYPES = numbers.TYPES | {torch.Tensor, Piece}
_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class _Entered(dict[str, Any]):
    """The globals of a module, as seen by copies of its functions that defer to no mode."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self.update(dict.fromkeys(_TESTS, lambda *_: False))
        self._real = real
        self._copies: dict[Any, Any] = {}

    def __missing__(self, name: str) -> Any:
        return self.copy_of(self._real[name])

    def copy_of(self, function: Any) -> Any:
        if type(function) is not types.FunctionType or function in _HANDLERS:
            return function
        if function not in self._copies:
            self._copies[function] = function  # For one that refers to itself.
            self._copies[function] = self._copy(function)
        return self._copies[function]

    def _copy(self, function: types.FunctionType) -> Any:
        is_own = function.__globals__ is self._real
        # A wrapper, such as the one that picks max_pool2d's form, may be another module's.
        if not is_own and function.__module__ != self["__name__"]:
            return function
        cells = []
        for cell in function.__closure__ or ():
            inner = cell.cell_contents
            cells.append(types.CellType(self.copy_of(inner)) if callable(inner) else cell)
        copy = types.FunctionType(
            function.__code__,
            self if is_own else function.__globals__,
            function.__name__,
            function.__defaults__,
            tuple(cells),
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy


class Mode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._modules: dict[int, _Entered] = {}
        self._entering: Any = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not _C.listening():
            if func in indexing.HANDLERS:
                args = args[0], indexing.of_example(args[1]), *args[2:]
            return bindings.call_with_examples(func, args, kwargs)
        if not _KNOWN_TYPES.issuperset(types) and _compat.any_overrides(set(types) - _KNOWN_TYPES):
            return NotImplemented  # A subclass goes first, and its own calls come here.
        caller = sys._getframe(1)
        entering, self._entering = self._entering, None
        is_python = caller.f_code is handle_torch_function.__code__ and func is not entering
        if sparse.takes_part(func, args, kwargs) and (not is_python or sparse.has_rule(func)):
            with self:
                return sparse.call(func, args, kwargs)
        if (handler := _HANDLERS.get(func)) is not None:
            return handler(func, *args, **kwargs)
        if (replacement := REPLACEMENTS.get(func)) is not None:
            with self, torch.no_grad():
                return replacement(*args, **kwargs)
        if func is torch.Tensor.split or func is torch.split:
            sizes.note_split(*args, **kwargs)
        if func is torch.Tensor.chunk or func is torch.chunk:
            sizes.note_chunk(*args, **kwargs)
        if is_python:
            assert caller.f_back is not None
            return self._enter(func, caller.f_back.f_globals, args, kwargs)
        if isinstance(func, _compat.HigherOrderOperator):
            refuse(
                f"torch.{func.name()}",
                "it runs its functions through the compiler, where they cannot be followed",
                "Write it in Python, with PyTorch's ordinary operators.",
            )
        _count_call()
        if (composite := composites.find(func, args, kwargs)) is not None:
            with self:
                return composites.call(composite, args, kwargs)
        result = mixed.follow(func, args, bindings.call(func, args, kwargs))
        return strides.follow(func, args, result)

    def _enter(self, func: Any, namespace: dict[str, Any], args: Any, kwargs: Any) -> Any:
        if id(namespace) not in self._modules:
            is_copy = isinstance(namespace, _Entered)
            self._modules[id(namespace)] = namespace if is_copy else _Entered(namespace)  # type: ignore[assignment]
        self._entering = func
        try:
            with self:
                return self._modules[id(namespace)].copy_of(func)(*args, **kwargs)
        finally:
            self._entering = None


def _count_call() -> None:
    present = session.current()
    present.calls += 1
    if present.unroll is not None and not present.maps and sites.is_on():
        look_for_long_loops(present.unroll)
    if present.calls % 1024 == 0 and not present.is_void:
        _C.raise_failure()
        if present.calls > _MOST_CALLS:
            refuse(
                "this model",
                f"it makes more than {_MOST_CALLS:,} calls to PyTorch",
                "Write its longest loop over range(), which then stays a loop in the file.",
            )


def _outside_the_mode(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """A number is given to PyTorch by a handler, by unrecorded code, or after the recording."""
    if not _C.listening():
        return bindings.call_with_examples(func, args, kwargs or {})
    if (handler := _HANDLERS.get(func)) is not None:
        return handler(func, *args, **(kwargs or {}))
    with _compat.no_subclasses():
        return bindings.call(func, args, kwargs or {})


numbers.Number.__torch_function__ = classmethod(_outside_the_mode)


@contextlib.contextmanager
def following() -> Iterator[None]:
    """For the model, and for users' rules, which C++ calls while the mode is put aside."""
    with Mode() if _C.listening() and session.is_open() else contextlib.nullcontext():
        yield
