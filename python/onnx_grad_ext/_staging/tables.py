"""Looks for a dynamic number in a dict, a set or a list. Python's own way asks only for a hash."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import torch

from .. import _C
from .._base import session
from .._base.patches import Function
from .._values.numbers import Whole, compute, example_of, is_number
from .._values.text import Text
from . import memos, partitions
from .absent import load

KINDS = (dict, set, frozenset)
#: Those whose first argument is a key.
METHODS = ("get", "setdefault", "pop", "add", "discard", "remove")
#: In a table with more keys that might match, a look-up keeps the example's key.
_MOST_COMPARISONS = 64
_MOST_ITEMS = 8


@dataclasses.dataclass
class Tables(session.Part):
    #: The dicts and sets that have been given a dynamic number for a key, by their ids.
    dynamic: dict[int, Any] = dataclasses.field(default_factory=dict)
    #: The ids of those in which a dynamic number has been looked for.
    searched: set[int] = dataclasses.field(default_factory=set)


def holds_number(key: Any) -> bool:
    return any(map(holds_number, tuple.__iter__(key))) if isinstance(key, tuple) else is_number(key)


def _equal(a: Any, b: Any) -> Any:
    """A bool, or a dynamic one. Unlike `==` on tuples, it decides nothing."""
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        parts = [_equal(*pair) for pair in zip(a, b, strict=True)]
        if any(part is False for part in parts):
            return False
        return functools.reduce(operator.and_, filter(is_number, parts), True)
    if is_number(a) or is_number(b):
        return isinstance(a, int | float) and isinstance(b, int | float) and a == b
    return not holds_number((a, b)) and (a is b or (hash(a) == hash(b) and bool(a == b)))


def look_up(table: Any, method: Function, *args: Any) -> Any:
    """Calls a method of the table, once it is decided which key that finds, if any."""
    present, tables = session.current(), Tables.now()
    if not args or not (holds_number(args[0]) or id(table) in tables.dynamic):
        return method(*args)
    if getattr(method, "func", None) is not operator.setitem:
        tables.searched.add(id(table))
    matches = [(match, key) for key in list(table) if (match := _equal(args[0], key)) is not False]
    if len(matches) > _MOST_COMPARISONS:
        return method(*args)
    # The example's own comes first, so that a guard need only ask for that.
    for match, key in sorted(matches, key=lambda pair: not example_of(pair[0])):
        if match:
            args = (key, *args[1:])
            break
    count = len(table)
    present.is_looking_up = True
    try:
        return method(*args)
    finally:
        present.is_looking_up = False
        if len(table) > count and holds_number(args[0]):
            tables.dynamic[id(table)] = table


def _position(index: Any, count: int) -> Any:
    """In a short list, a branch for each item. A loop is better unrolled than branched so."""
    in_loop = any(each.site.is_loop for each in session.current().active)
    if in_loop or count > _MOST_ITEMS or not -count <= index.example < count:
        return index
    if session.current().optional_axes.intersection(_C.axes_behind(index.tensor)):
        return index  # The list has no item for most sizes, so the axis is better fixed.
    if is_number(is_valid := (index >= -count) & (index < count)):
        _C.assume(is_valid.tensor, True, "the list has that index", False)
    *others, last = sorted(range(count), key=lambda i: i != index.example % count)
    return next((i for i in others if index % count == i), last)


class Table:
    """Stands for a container in one subscript, or in one `in`."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def _call(self, function: Function, *args: Any) -> Any:
        if (memo := memos.stand_in(self._container, args[0])) is not None:
            return function(memo, *args)
        method = functools.partial(function, self._container)
        if isinstance(self._container, KINDS):
            return look_up(self._container, method, *args)
        if type(args[0]) is Whole and function is not operator.contains:
            return method(_position(args[0], len(self._container)), *args[1:])
        return method(*args)

    def __getitem__(self, key: Any) -> Any:
        items = self._container
        if type(key) is Whole and not isinstance(items, KINDS):
            kinds = {type(item) for item in items}
            if kinds in ({int}, {float}) and -len(items) <= key.example < len(items):
                dtype = torch.int64 if int in kinds else torch.float64
                values = torch.tensor(items, dtype=dtype, device="cpu")
                return compute(items.__getitem__, lambda i: values[i.long()[None]][0], key)
        if type(key) is slice and not isinstance(items, KINDS):
            return partitions.sliced(items, key) or items[key]
        return self._call(operator.getitem, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._call(operator.setitem, key, value)

    def __delitem__(self, key: Any) -> None:
        self._call(operator.delitem, key)

    def __contains__(self, key: Any) -> bool:
        found = bool(self._call(operator.contains, key))
        if (
            found
            and isinstance(self._container, dict)
            and not holds_number(key)
            and type(key) is not Text
        ):
            load(dict.get(self._container, key))  # Only some paths may have the entry.
        return found
