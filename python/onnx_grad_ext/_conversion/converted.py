"""What converted code calls. Without a dynamic number, each does just what Python would."""

from __future__ import annotations

import functools
import math
import re
from collections import deque
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from .. import _C
from .._base import session
from .._base.patches import Function, Patches
from .._control import sites
from .._heap.containers import CACHED
from .._numpy import crossings
from .._record.tensors import construct
from .._staging import partitions, runs, tables
from .._staging.absent import load
from .._staging.history import History
from .._staging.items import UNSET
from .._staging.loops import each, ended_by, loop
from .._staging.regions import region
from .._staging.steps import as_long_as, lazy, over_runs, steps_of
from .._values import functions, text
from .._values.numbers import Truth

__all__ = ["UNSET", "as_long_as", "each", "ended_by", "lazy", "load", "loop", "region"]

_LEGACY_TYPES = type(torch.FloatTensor)


def _uncached(function: Any, *args: Any, **kwargs: Any) -> Any:
    is_dynamic = tables.holds_number((args, tuple(kwargs.values())))
    return (function.__wrapped__ if is_dynamic else function)(*args, **kwargs)


def _join(separator: str, parts: Any, /) -> Any:
    return text.derive(str.join, separator, list(parts))


def _has_attribute(owner: Any, name: str, /) -> bool:
    return load(getattr(owner, name, UNSET)) is not UNSET


def _map(function: Any, *iterables: Any, **options: Any) -> Any:
    return map(callee(function), *iterables, **options)


_REPLACED: dict[int, Function] = {
    **{id(original): replacement for original, replacement in functions.REPLACED.items()},
    **{id(maker): functools.partial(text.derive, maker) for maker in (str, repr, format, ascii)},
    id(map): _map,
    id(hasattr): _has_attribute,
}


def callee(function: Any) -> Any:
    if session.is_open() and (on_runs := runs.replacement(function)):
        is_length = function is len
        return (lambda value: on_runs(_with_known_length(value))) if is_length else on_runs
    if session.is_open() and (on_runs := over_runs(function)):
        return on_runs
    if not _C.listening():
        return function
    if parts := partitions.replacement(function):
        return parts
    if id(function) in _REPLACED:
        return _REPLACED[id(function)]
    kind, draws = type(function), session.current().draws
    if drawing := draws.replacement(function):
        return drawing
    if function is torch.Tensor or kind is _LEGACY_TYPES:
        return functools.partial(construct, function)
    if kind is type and issubclass(function, np.number | np.bool_):
        return functools.partial(crossings.convert, function)
    if kind is CACHED:
        return functools.partial(_uncached, function)
    if kind is MethodType and type(function.__func__) is CACHED:
        return functools.partial(_uncached, function.__func__, function.__self__)
    owner: Any = function.__self__ if kind is BuiltinFunctionType else None
    if type(owner) is re.Pattern or (kind is FunctionType and function.__globals__ is vars(re)):
        return functools.partial(text.reading, function)
    # Not isinstance, which would call a `__getattribute__` that may be what is running.
    is_text = issubclass(type(owner), str)
    if is_text and function.__name__ == "join":
        return functools.partial(_join, owner)
    if is_text and function.__name__ in ("format", "format_map", "replace"):
        return functools.partial(text.derive, getattr(str, function.__name__), owner)
    if issubclass(type(owner), dict) and function.__name__ == "keys":
        _with_known_length(owner)
    if issubclass(type(owner), tables.KINDS) and function.__name__ in tables.METHODS:
        return functools.partial(tables.look_up, owner, function)
    return function


def test(value: Any) -> Any:
    return runs.length(value) > 0 if runs.has_run(value) else _with_known_length(value)


def iterated(items: Any) -> Any:
    return steps_of(items) if runs.has_run(items) else _with_known_length(items)


def table(container: Any) -> Any:
    if runs.has_run(container):
        return runs.Rows(container)
    is_table = issubclass(type(container), tables.KINDS) or type(container) in (list, tuple)
    return tables.Table(container) if is_table and _C.listening() else container


def truth(value: Any) -> Any:
    """For `value is True`, and `value is None`."""
    return bool(value) if type(value) is Truth else load(value)


def subject(value: Any) -> Any:
    """Of a `match`, whose `case True` is an `is`."""
    return (
        tuple(map(subject, value))
        if type(value) is tuple and not runs.has_run(value)
        else truth(value)
    )


def identical(a: Any, b: Any) -> bool:
    """For `a is b`. After `best = x if c else y`, only run time knows whether `best is x`."""
    for one, other in ((a, b), (b, a)) if _C.listening() and a is not b else ():
        _, twins, site = History.now().twins.get(id(one), (one, (), sites.ROOT))
        if any(other is each for each in twins):
            sites.fail(
                site, "`is` asks which of its paths has given a tensor", "Keep a flag beside it."
            )
    return truth(a) is truth(b)


def _with_known_length(value: Any) -> Any:
    """A dict or a deque holds a stand-in for what only some paths or calls put in it."""
    is_dict = issubclass(type(value), dict)
    if (is_dict or type(value) is deque) and session.is_open() and session.current().converts_all:
        for entry in dict.values(value) if is_dict else value:
            load(entry)
    return value


def template(value: Any) -> Any:
    return text.Text(value) if type(value) is str and _C.listening() else value


def field(value: Any, conversion: int, spec: str) -> Any:
    conversions: Mapping[int, Function] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}
    if conversion in conversions:
        value = text.derive(conversions[conversion], value)
    return text.derive(format, value, spec)


def join(*parts: str) -> Any:
    return _join("", parts)


class _StandIn(type):
    """Acts as the type that it derives from, except when it is called."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return callee(cls.__bases__[0])(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.__bases__[0])

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.__bases__[0])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[0]

    def __hash__(cls) -> int:
        return hash(cls.__bases__[0])


def _indirect(function: Function) -> Function:
    return lambda *args, **kwargs: callee(function)(*args, **kwargs)


def shadow(namespace: dict[str, Any], patches: Patches) -> None:
    """For code without source: `int`, `float` and `math` are replaced among its globals."""
    for kind in (int, float):
        if kind.__name__ not in namespace:
            namespace[kind.__name__] = _StandIn(kind.__name__, (kind,), {})
            patches.callback(namespace.pop, kind.__name__)
    members = {k: _indirect(v) if callable(v) else v for k, v in vars(math).items()}
    for name, value in list(namespace.items()):
        owner = value.__self__ if type(value) is BuiltinFunctionType else None
        if value is math or owner is math:
            patches.callback(namespace.__setitem__, name, value)
            is_module = type(value) is ModuleType
            namespace[name] = SimpleNamespace(**members) if is_module else _indirect(value)
