"""Temporary changes to PyTorch, and what all hooks share."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib.machinery
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from .. import _C
from . import caches
from .origin import is_framework

Function = Callable[..., Any]
Make = Callable[[Any], Function]

_MISSING = object()
_IMMUTABLE_TYPE = 1 << 8


@caches.per_export
def _importers(functions: frozenset[int], _module_count: int) -> list[tuple[Any, str]]:
    """The modules' names for the functions with these ids."""
    found = []
    for module in list(sys.modules.values()):
        namespace = vars(module) if type(module) is types.ModuleType else {}
        file = namespace.get("__file__") or "<frozen"
        is_compiled = file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
        if is_compiled or (is_framework(file) and module is not sys.modules.get("__main__")):
            continue
        if not functions.isdisjoint(map(id, list(namespace.values()))):
            found += [(module, name) for name, x in list(namespace.items()) if id(x) in functions]
    return found


class Patches(contextlib.ExitStack):
    """Undoes its changes on exit. All threads see them, so each checks that it is meant."""

    def __init__(self) -> None:
        super().__init__()
        #: What stands in for the built-in functions of modules, by the id of each.
        self._builtins: dict[int, tuple[Any, str]] = {}

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _MISSING)
        is_builtin = isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE
        put: Function = _C.set_in_builtin_type if is_builtin else setattr
        put(owner, name, value)
        if before is _MISSING:
            self.callback(delattr, owner, name)
        else:
            self.callback(put, owner, name, before)

    def wrap(self, owner: Any, name: str, make: Make) -> None:
        """Replaces a function or a method with `make(original)`."""
        original = getattr(owner, name)
        replacement = make(original)
        if inspect.isfunction(replacement):
            functools.update_wrapper(replacement, original, updated=())
        if inspect.ismodule(owner) and owner is not builtins:
            self._builtins[id(original)] = (owner, name)
        self.set(owner, name, replacement)

    def follow_imports(self) -> None:
        """Extends the changes so far to names such as that of `from numpy import asarray`."""
        for module, name in _importers(frozenset(self._builtins), len(sys.modules)):
            if (key := id(vars(module).get(name))) in self._builtins:
                self.set(module, name, getattr(*self._builtins[key]))

    def divert(self, function: Any, make: Make) -> None:
        """The same for a Python function under every name that it has been imported by."""
        original = types.FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        original.__kwdefaults__ = function.__kwdefaults__
        self.callback(setattr, function, "__kwdefaults__", function.__kwdefaults__)
        self.callback(setattr, function, "__code__", function.__code__)
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_diverted": make(original)}
        function.__code__ = _trampoline(len(function.__closure__ or ()))

    def while_listening(self, owner: Any, name: str, replacement: Function) -> None:
        """Calls `replacement(original, ...)` instead while this thread's recorder listens."""
        self.wrap(owner, name, when_listening(replacement))


def when_listening(replacement: Function) -> Make:
    """The same, for `divert`."""

    def make(original: Function) -> Function:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if _C.listening():
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        return dispatch

    return make


@functools.cache
def _trampoline(cells: int) -> types.CodeType:
    """Code that calls its `_diverted` argument. It needs as many cells as the code it replaces."""
    names = "".join(f"cell{i}, " for i in range(cells))
    source = (
        f"def outer({names}):\n"
        "    def diverted(*args, _diverted, **kwargs):\n"
        f"        ({names})\n"
        "        return _diverted(*args, **kwargs)\n"
        "    return diverted\n"
    )
    scope: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), scope)
    code: types.CodeType = scope["outer"](*[None] * cells).__code__
    return code


class paused(contextlib.ContextDecorator):  # noqa: N801 (it is used as a function)
    """The recorder does not see what runs inside."""

    def __enter__(self) -> None:
        self._was_listening = _C.listening()
        if self._was_listening:
            _C.stop()

    def __exit__(self, *_: object) -> None:
        if self._was_listening:
            _C.start()


def unrecorded(original: Function, *args: Any, **kwargs: Any) -> Any:
    """For `while_listening`: the function itself, out of the recorder's sight."""
    with paused():
        return original(*args, **kwargs)


def refuse(operator: str, problem: str, advice: str) -> NoReturn:
    """Ends the recording at the user's present line, even if the model catches the error."""
    raise _C.ExportError(_C.refusal(operator, problem, advice))


def problem_and_advice(refusal: BaseException) -> tuple[str, str]:
    """The first line of a refusal and its last. Those between show the user's source."""
    first, *rest = str(refusal).splitlines() or [""]
    advice = rest[-1] if rest and not rest[-1].startswith(" ") else ""
    return first.removeprefix("cannot export ").removeprefix("this model: ").rstrip("."), advice
