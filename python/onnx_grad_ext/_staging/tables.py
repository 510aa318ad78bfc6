"""Looks for a dynamic number in a dict or a set, and picks a list's item by a dynamic index."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import deque
from typing import Any

import torch

from .. import _C, _compat
from .._base import session
from .._base.ledger import whether
from .._base.patches import Function
from .._control import sites
from .._control.handlers import would_catch
from .._control.logs import is_only_logged
from .._values.numbers import Whole, compute, example_of, is_number
from .._values.text import Text
from . import columns, memos, partitions, runs
from .absent import Lost, grouped, is_absent

KINDS = (dict, set, frozenset)
#: Those whose first argument is a key.
METHODS = ("get", "setdefault", "pop", "add", "discard", "remove")
#: In a table with more keys that might match, a look-up keeps the example's key.
_MOST_COMPARISONS = 64
#: Up to so many items, an index is a branch for each. Like tensors are gathered from fewer on.
_MOST_ITEMS, _FEW_ITEMS = 64, 8
_MODULE_LISTS = (torch.nn.ModuleList, torch.nn.Sequential, torch.nn.ParameterList)
PLAIN_KEYS = whether("guarding the numbers in keys that are text")


@dataclasses.dataclass
class Tables(session.Part):
    #: The dicts and sets that have been given a dynamic number for a key, by their ids.
    dynamic: dict[int, Any] = dataclasses.field(default_factory=dict)
    #: The ids of those in which a dynamic number has been looked for.
    searched: set[int] = dataclasses.field(default_factory=set)
    #: The ids of the sets that have been counted, gone through or asked for a fixed key.
    read: set[int] = dataclasses.field(default_factory=set)


def note_read(value: Any) -> None:
    if issubclass(type(value), set) and _C.listening() and not is_only_logged():
        Tables.now().read.add(id(value))


def holds_number(key: Any) -> bool:
    return any(map(holds_number, tuple.__iter__(key))) if isinstance(key, tuple) else is_number(key)


def _is_spelled(key: Any, table: Any) -> bool:
    """Whether it is text that can be compared with each key of the table, whatever its number."""
    if type(key) is not Text or key.spelling is None or session.ledger().choice(PLAIN_KEYS):
        return False
    return all(key.equals(each) is not None for each in table if isinstance(each, str))


def _equal(a: Any, b: Any) -> Any:
    """A bool, or a dynamic one. Unlike `==` on tuples, it decides nothing."""
    if type(a) is Text and a.spelling:
        return isinstance(b, str) and a == b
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
    is_dynamic = bool(args) and (holds_number(args[0]) or _is_spelled(args[0], table))
    if not args or not (is_dynamic or id(table) in tables.dynamic):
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
        if len(table) > count and is_dynamic:
            tables.dynamic[id(table)] = table


def is_sequence(container: Any) -> bool:
    kind = type(container)
    getter = getattr(kind, "__getitem__", None)
    return kind in (list, tuple, deque) or any(getter is x.__getitem__ for x in _MODULE_LISTS)


def _is_in_loop() -> bool:
    return any(each.site.is_loop for each in session.current().active)


def _position(index: Any, count: int) -> Any:
    """A branch for each item. A short loop is better unrolled than branched so."""
    present = session.current()
    for loop in reversed(present.active):
        if getattr(loop, "can_unroll", False):
            sites.try_with(sites.UNROLLED, loop.site, "a loop's index picks an object")
    if not 0 < count <= _MOST_ITEMS or not (present.depth or -count <= index.example < count):
        return index
    if present.optional_axes.intersection(_C.axes_behind(index.tensor)):
        return index  # The list has no item for most sizes, so the axis is better fixed.
    if is_number(is_valid := (index >= -count) & (index < count)):
        _C.assume(is_valid.tensor, True, "the list has that index", False)
    first, end, index = 0, count, index % count
    while end - first > 1:
        middle = (first + end) // 2
        first, end = (first, middle) if index < middle else (middle, end)
    return first


def _are_alike(items: list[Any]) -> bool:
    """Whether columns can hold them. Autograd knows a leaf by its identity, which a row has not."""
    found = columns.shared_layout(grouped(items))
    if found is None or not found[0].width or not sites.is_on():
        return False
    for column in zip(*(found[0].leaves(x) for x in items if x is not None), strict=True):
        tensors = [x for x in column if not columns.is_scalar(x)]
        with _compat.no_torch_function():
            if any(x.is_leaf and x.requires_grad for x in tensors):
                return False
        types = {(x.dtype, x.device, *_C.Item.of_tensor(x).size_identities()) for x in tensors}
        kinds = {type(example_of(x)) for x in column if columns.is_scalar(x)}
        if (
            len(types) > 1
            or (kinds and tensors and tensors[0].dim())
            or len(kinds) > 1 + bool(kinds <= {int, float})
        ):
            return False
    return True


def _site_to_gather(items: list[Any], *, must: bool = False) -> sites.Site | None:
    is_better = must or len(items) > _FEW_ITEMS or _is_in_loop()
    if not is_better or any(map(is_absent, items)) or not _are_alike(items):
        return None
    return sites.for_run()


def picked(items: list[Any], indices: list[Any]) -> list[Any]:
    if site := _site_to_gather(items, must=True):
        records = runs.indexed(items, site)
        return [runs.element(records, index) for index in indices]
    return [Table(items)[index] for index in indices]


def method(function: Any) -> Function | None:
    """For those of a list of fixed length that take an index."""
    items = function.__self__
    if function.__name__ == "__getitem__":
        return Table(items).__getitem__

    def call(*args: Any) -> Any:
        index = runs.as_index(args[0]) if args else None
        return function(_position(index, len(items))) if type(index) is Whole else function(*args)

    return call if function.__name__ == "pop" else None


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
        if function is not operator.contains and type(index := runs.as_index(args[0])) is Whole:
            return method(_position(index, len(self._container)), *args[1:])
        return method(*args)

    def __getitem__(self, key: Any) -> Any:
        items = self._container
        if not isinstance(items, KINDS) and type(key := runs.as_index(key)) is Whole:
            if would_catch(IndexError) and not (key >= -len(items)) & (key < len(items)):
                raise IndexError(f"{type(items).__name__} index out of range")
            kinds = {type(item) for item in items}
            if kinds in ({int}, {float}) and -len(items) <= key.example < len(items):
                dtype = torch.int64 if int in kinds else torch.float64
                values = torch.tensor(items, dtype=dtype, device="cpu")
                return compute(items.__getitem__, lambda i: values[i.long()[None]][0], key)
            if site := _site_to_gather(list(items)):
                return runs.element(runs.indexed(items, site), key)
        if type(key) is slice and type(items) in (list, tuple):
            return partitions.sliced(items, key) or items[key]
        return self._call(operator.getitem, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        items = self._container
        if type(items) in (list, deque) and type(key := runs.as_index(key)) is Whole:
            if site := _site_to_gather([*items, value]):
                changed = runs.with_item(items, key, value, site)
                if len(items) <= _FEW_ITEMS and all(x is not None for x in (*items, value)):
                    changed = [runs.Rows(changed)[i] for i in range(len(items))]
                runs.replace(items, changed)
                return
        self._call(operator.setitem, key, value)

    def __delitem__(self, key: Any) -> None:
        self._call(operator.delitem, key)

    def __contains__(self, key: Any) -> bool:
        if isinstance(self._container, set) and not holds_number(key) and type(key) is not Text:
            note_read(self._container)
        found = bool(self._call(operator.contains, key))
        if (
            found
            and isinstance(self._container, dict)
            and not holds_number(key)
            and type(key) is not Text
        ):
            entry = dict.get(self._container, key)
            if type(entry) is Lost:
                entry.trip()  # Only some paths may have it.
        return found
