"""Reads and changes a list whose length, or an index into which, only run time knows.

Such a list, tuple or deque is Python's own, and holds pieces of a *run* among its other items
(absent.py). Converted code comes here for each use of it. Each function joins all the items into
columns (columns.py), and works on the rows of those.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._base import session
from .._base.patches import paused
from .._control import sites
from .._control.sites import Site
from .._values import numbers
from .._values.numbers import example_of
from . import lists, mixed
from .absent import UNEVEN, Lost, Piece, Records, Run, grouped, is_absent, load, pieces, trip
from .columns import LEAF, LISTS, NOTHING, as_items, as_rows, freeze, is_scalar, records_of


def has_run(value: Any) -> bool:
    if type(value) not in (list, tuple, deque) or not session.is_open():
        return False
    return session.current().has_runs and any(type(each) in (Piece, Lost) for each in value)


def like(items: Any, new: list[Any]) -> Any:
    """A container of the same class."""
    return deque(new, items.maxlen) if type(items) is deque else type(items)(new)


def replace(items: Any, new: list[Any]) -> None:
    items.clear()
    items.extend(new)


def stacked(items: Any) -> Tensor:
    """The items as one tensor, which may be the list's own."""
    records = records_of(items)
    if records.layout != LEAF or records.has_holes:
        trip(items)
    return records.columns[0].tensor


def stack(items: Any) -> Tensor:
    """For a use that eager PyTorch allows only for items of one shape. They need not be even."""
    parts = grouped(items)
    if not all(type(x) is Run or issubclass(type(x), Tensor) for x in parts):
        return stacked(items).clone()
    for run in (x for x in parts if type(x) is Run and x.is_joined):
        sites.fail(run.site, UNEVEN)
    return torch.cat(list(map(as_rows, parts)))


def indexed(items: Any, site: Site | None = None) -> Records:
    """For a use that may leave some items unread, which then get no gradient."""
    records = records_of(items, site)
    is_view = len(grouped(items)) == 1 and records.site.kind == "run"
    if _C.listening() and not is_view and not all(x.of_numbers for x in records.columns):
        _C.note_read_by_index()
    return records


def mapped(records: Records, function: Callable[[Tensor], Tensor]) -> Records:
    """With other rows in each column. If those are copies, a write to either is noticed."""

    def changed(run: Run) -> Run:
        rows = function(run.tensor)
        if _C.listening() and not run.of_numbers:
            _C.may_share(rows, run.tensor)
        return dataclasses.replace(run, tensor=rows)

    if records.layout == LISTS:
        sites.fail(records.site, "a list of lists of dynamic length is sliced, sorted or changed")
    mask = records.mask and changed(records.mask)
    return dataclasses.replace(records, mask=mask, columns=list(map(changed, records.columns)))


def _with_row(rows: Tensor, index: Any) -> Tensor:
    """In a trial, the example's list may lack an item that the path has at run time."""
    if not _C.listening() or not session.current().depth:
        return rows
    with paused(), _compat.no_torch_function():
        needed = max(example_of(index) + 1, -example_of(index))
        if needed <= rows.shape[0]:
            return rows
        longer = torch.cat([rows, rows.new_ones(needed - rows.shape[0], *rows.shape[1:])])
    _C.bind_like(longer, rows)
    _C.may_share(longer, rows)
    return longer


def value_of(row: Tensor, run: Run) -> Any:
    """What Python gets for a row of this run, or for a result that is computed from its rows."""
    if run.of_numbers:
        return numbers.item(row) if _C.listening() else row.item()
    return mixed.note(row, run.site) if run.is_mixed else row


def element(records: Records, index: Any) -> Any:
    def read(run: Run) -> Any:
        return value_of(_with_row(run.tensor, index)[index], run)

    if records.layout == LISTS:
        lengths, pool = records.columns
        end = read(dataclasses.replace(lengths, tensor=lengths.tensor.cumsum(0)))
        items = pieces(dataclasses.replace(pool, tensor=pool.tensor[end - read(lengths) : end]))
        freeze(items, records.site)
        return items
    if records.mask and not records.columns and _C.listening():
        is_there = (index >= -records.count) & (index < records.count)
        if numbers.is_number(is_there):
            _C.assume(is_there.tensor, True, "the list has that index", False)
    if records.layout == NOTHING or (records.mask and records.has_holes and not read(records.mask)):
        return None
    return records.layout.built(map(read, records.columns))


def split_of(items: Any) -> Run | None:
    """If the items are just the parts of one split."""
    first, *others = grouped(items)
    return first if type(first) is Run and first.split and not others else None


def part_of(run: Run, index: Any) -> Tensor:
    size, axis = run.split or (0, 0)
    return run.tensor.narrow(axis, index * size, min(size, run.tensor.shape[axis] - index * size))


def length(items: Any) -> Any:
    if (run := split_of(items)) and run.split:
        return max(-(-run.tensor.shape[run.split[1]] // run.split[0]), 1)
    parts = grouped(items)
    if lost := [i for i, each in enumerate(parts) if type(each) is Lost]:
        return lists.recall(items, "length") + _count(parts[lost[-1] + 1 :])
    return _count(parts)


def _count(parts: list[Any]) -> Any:
    for run in (x for x in parts if type(x) is Run and x.is_joined):
        sites.fail(run.site, UNEVEN)
    return sum(each.count if type(each) in (Run, Records) else 1 for each in parts)


def as_index(index: Any) -> Any:
    """A tensor or an array with one integer gives that."""
    tensor = index if numbers.is_number(index) else getattr(index, "source_tensor", index)
    if not issubclass(type(tensor), Tensor) or tensor.is_floating_point():
        return index
    return tensor.item()


def sliced(records: Records, index: slice) -> list[Any]:
    start, stop, step = map(as_index, (index.start, index.stop, index.step))
    step = 1 if step is None else numbers.plain(step)
    if step > 0:
        return as_items(mapped(records, lambda rows: rows[start:stop:step]))
    # Position i of a list is position -1 - i of the reversed one.
    start, stop = (None if end is None else -1 - end for end in (start, stop))
    return as_items(mapped(records, lambda rows: rows.flip(0)[start:stop:-step]))


def _from_start(index: Any, count: Any) -> Any:
    return index + count * (index < 0)


def with_item(items: Any, index: Any, value: Any, site: Site | None = None) -> list[Any]:
    """The items after `items[index] = value`."""
    records = indexed([*items, value], site)
    count = records.count - 1
    places = _with_row(torch.arange(count, device="cpu"), index)
    order = torch.where(places == places[index], count, places)
    return as_items(mapped(records, lambda rows: rows[order.to(rows.device)]))


def inserted(items: Any, index: Any, value: Any) -> list[Any]:
    records = indexed(items)
    return [*sliced(records, slice(index)), value, *sliced(records, slice(index, None))]


def without(records: Records, index: Any) -> list[Any]:
    if type(index) is int and index in (0, -1):
        return sliced(records, slice(1, None) if index == 0 else slice(-1))
    at = _from_start(index, records.count)
    return as_items(mapped(records, lambda rows: torch.cat([rows[:at], rows[at + 1 :]])))


def _known_end(items: Any) -> list[Any]:
    return list(itertools.takewhile(lambda x: not is_absent(x), items))


def matches(items: Any, value: Any) -> Tensor:
    """For each item, whether it equals a number or a tensor without axes."""
    rows = stacked(items)
    if rows.dim() != 1 or not (is_scalar(value) or (isinstance(value, Tensor) and not value.dim())):
        trip(items)
    rows = rows.double() if isinstance(value, float) and rows.dtype == torch.int64 else rows
    return rows.eq(value)


class Rows:
    """Stands for the list in one subscript, or in one `in`."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def _is_known(self, index: Any) -> bool:
        """The items before and after all that is unknown can be used as they are."""
        items = self._items
        if type(index) is not int:
            return False
        return -len(_known_end(reversed(items))) <= index < len(_known_end(items))

    def __getitem__(self, index: Any) -> Any:
        items, index = self._items, as_index(index)
        if self._is_known(index):
            return items[index]
        if type(index) is slice:
            start, stop = index.start, index.stop
            if index.step is None and stop is None and self._is_known(start) and start < 0:
                return items[index]
            return like(items, sliced(indexed(items), index))
        if type(index) is int and index == -len(_known_end(reversed(items))) - 1:
            if type(items[index]) is Lost:
                return lists.recall(items, "last")
        if (run := split_of(items)) and isinstance(index, int):
            count = length(items)
            return part_of(run, torch.arange(count, device="cpu")[index].item())
        if not isinstance(index, int):
            trip(items)
        return element(indexed(items), index)

    def __setitem__(self, index: Any, value: Any) -> None:
        items, index = self._items, as_index(index)
        if self._is_known(index):
            items[index] = value
        elif type(index) is not slice:
            replace(items, with_item(items, index, value))
        elif index.step is not None:
            trip(items)
        elif index.start is None and index.stop is None:
            items[:] = value
        else:
            records = indexed(items)
            head = sliced(records, slice(0 if index.start is None else index.start))
            kept = (
                records.count if index.stop is None else length(sliced(records, slice(index.stop)))
            )
            items[:] = [*head, *value, *sliced(records, slice(max(kept, length(head)), None))]

    def __delitem__(self, index: Any) -> None:
        if type(index) is slice:
            self[index] = []
        else:
            self.pop(index)

    def pop(self, index: Any = -1, /) -> Any:
        items, index = self._items, as_index(index)
        if self._is_known(index):
            value = items[index]
            del items[index]
            return value
        records = indexed(items)
        value = element(records, index)
        replace(items, without(records, index))
        return value

    def __contains__(self, value: Any) -> bool:
        return bool(matches(self._items, load(value)).any())
