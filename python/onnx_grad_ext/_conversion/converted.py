"""What converted code calls. Without a dynamic number, each does just what Python would."""

from __future__ import annotations

import functools
import io
import math
import re
import sys
from collections.abc import Mapping
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

from .. import _C
from .._base import session
from .._base.patches import Function, Patches, refuse
from .._control import sites
from .._control.logs import is_only_logged
from .._heap.containers import CACHED
from .._numpy import crossings
from .._record.tensors import construct
from .._staging import displays, likeness, listing, memos, mixed, partitions, runs, tables
from .._staging.absent import UNSET, Unsure, load
from .._staging.loops import collected, each, emit, emit_all, ended_by, loop
from .._staging.producers import Producer
from .._staging.regions import region
from .._staging.steps import Steps, as_long_as, gathered, lazy, over_runs, steps_of
from .._values import functions, text
from .._values.numbers import Truth, Whole

__all__ = ["UNSET", "Producer", "as_long_as", "each", "emit", "emit_all", "ended_by", "lazy"]
__all__ += ["load", "loop", "region"]

#: Python's compiled functions that do not look at text, or that look at their caller.
_BLIND = frozenset("_getframe callable dir exec globals id locals print setattr vars warn".split())
#: These read the text that they are given, or make plain text of it.
_TEXT_MODULES = frozenset(
    "ast html json json.encoder posixpath pprint reprlib shlex string textwrap urllib.parse".split()
)
#: `max` and `min` do too, but a recording replaces those, so their ids change.
_GOING_THROUGH = frozenset(map(id, (all, any, iter, list, next, sorted, sum, tuple)))
_LEGACY_TYPES = type(torch.FloatTensor)


def _uncached(function: Any, *args: Any, **kwargs: Any) -> Any:
    is_dynamic = tables.holds_number((args, tuple(kwargs.values())))
    if not is_dynamic or not (site := sites.for_cache()):
        return function(*args, **kwargs)
    memos.forbid_writes(result := function.__wrapped__(*args, **kwargs), site)
    return result


def _join(separator: str, parts: Any, /) -> Any:
    return text.derive(str.join, separator, list(parts))


def _has_attribute(owner: Any, name: str, /) -> bool:
    return load(getattr(owner, name, UNSET)) is not UNSET


def _map(function: Any, *iterables: Any, **options: Any) -> Any:
    if len(iterables) == 1 and runs.has_run(iterables[0]):
        return collected(iterables[0], callee(function))
    return over_runs(map)(callee(function), *iterables, **options)


def _gathering(kind: type, *args: Any) -> Any:
    """For `list` and `tuple`."""
    items = [gathered(each) for each in args]
    is_lazy = len(items) == 1 and type(items[0]) is Steps
    return kind(*([collected(items[0], lambda x: x)] if is_lazy else items))


_REPLACED: dict[int, Function] = {
    **{id(original): replacement for original, replacement in functions.REPLACED.items()},
    **{id(maker): functools.partial(text.derive, maker) for maker in (str, repr, format, ascii)},
    id(hasattr): _has_attribute,
}


def callee(function: Any) -> Any:
    found = _replacement(function)
    if _C.listening():
        found = likeness.checking(function, found)
        if id(function) in _GOING_THROUGH or function is max or function is min:
            return functools.partial(_going_through, found)
        if function is np.array or function is np.asarray:
            return functools.partial(text.reading, found)
    is_about_class = function is isinstance or function is type
    return functools.partial(_of_decided, found) if is_about_class and session.is_open() else found


def _going_through(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if args:
        _note_read(args[0])
    return function(*args, **kwargs)


def _note_read(items: Any) -> None:
    tables.note_read(items)
    if type(items) is io.StringIO and _C.listening():
        text.settle_all()


def _evaluate(code: Any, /, *scopes: Any, **named: Any) -> Any:
    caller = sys._getframe(1)
    scopes = scopes if scopes or named else (caller.f_globals, caller.f_locals)
    return text.reading(eval, code, *scopes, **named)


def _cache_info(function: Function) -> Any:
    if not is_only_logged():
        refuse("cache_info", "it counts earlier calls", "Count them in an attribute.")
    return function()


def _of_decided(function: Function, *args: Any, **kwargs: Any) -> Any:
    return function(*(load(x) if type(x) is Unsure else x for x in args), **kwargs)


def _replacement(function: Any) -> Any:
    if session.is_open() and (on_runs := listing.replacement(function)):
        is_length = function is len
        return (lambda value: on_runs(_with_known_length(value))) if is_length else on_runs
    if session.is_open() and (function is list or function is tuple or function is map):
        return _map if function is map else functools.partial(_gathering, function)
    if session.is_open() and (found := over_runs(function) or displays.replacement(function)):
        return found
    if not _C.listening():
        return function
    if parts := partitions.replacement(function):
        return parts
    if asking := mixed.replacement(function, _REPLACED.get(id(function), function)):
        return asking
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
    if function is eval:
        return _evaluate
    if type(owner) is CACHED and function.__name__ == "cache_info":
        return functools.partial(_cache_info, function)
    if type(owner) is io.StringIO and function.__name__.startswith(("getvalue", "read", "tell")):
        return functools.partial(text.from_stream, function)
    if kind in (FunctionType, MethodType, type) and function.__module__ in _TEXT_MODULES:
        return functools.partial(text.passing, function)
    # Not isinstance, which would call a `__getattribute__` that may be what is running.
    is_text = issubclass(type(owner), str)
    if is_text and function.__name__ == "join":
        return functools.partial(_join, owner)
    if is_text and function.__name__ in ("format", "format_map", "replace"):
        return functools.partial(text.derive, getattr(str, function.__name__), owner)
    is_pythons = type(owner) is ModuleType and owner.__name__ in sys.stdlib_module_names
    is_text |= function is bytes or (kind is MethodDescriptorType and function.__objclass__ is str)
    if (is_text or is_pythons) and function.__name__ not in _BLIND:
        return functools.partial(text.reading, function)
    if issubclass(type(owner), dict) and function.__name__ == "keys":
        _with_known_length(owner)
    if issubclass(type(owner), tables.KINDS) and function.__name__ in tables.METHODS:
        return functools.partial(tables.look_up, owner, function)
    return function


def test(value: Any) -> Any:
    return runs.length(value) > 0 if runs.has_run(value) else _with_known_length(value)


def operand(value: Any) -> Any:
    """Of `and` or `or`, which ask for its truth."""
    return runs.like(value, []) if runs.has_run(value) and not runs.length(value) > 0 else value


def compared(value: Any) -> Any:
    return listing.Compared(value) if runs.has_run(value) else value


class _Repeated:
    def __init__(self, items: Any) -> None:
        self._items = items

    def __mul__(self, count: Any) -> Any:
        count = runs.as_index(count)
        is_dynamic = type(count) is Whole
        return partitions.repeated(self._items, count) if is_dynamic else self._items * count

    __rmul__ = __mul__


def repeated(items: Any) -> Any:
    return _Repeated(items) if _C.listening() else items


def iterated(items: Any) -> Any:
    items = items.items if type(items) is displays.Display else items
    return steps_of(items) if runs.has_run(items) else _with_known_length(items)


def table(container: Any) -> Any:
    if type(container) is str and _C.listening() and text.exists():
        return text.Text(container)
    if runs.has_run(container):
        return runs.Rows(container)
    is_table = issubclass(type(container), tables.KINDS) or tables.is_sequence(container)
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
    if _C.listening():
        likeness.check_identical(a, b)
    return truth(a) is truth(b)


def _with_known_length(value: Any) -> Any:
    """A dict holds a stand-in for what only some paths or calls put in it."""
    _note_read(value)
    if issubclass(type(value), dict) and session.is_open() and session.current().converts_all:
        for entry in (x for x in dict.values(value) if type(x) is not Unsure):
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
    return text.joined(list(parts))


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
