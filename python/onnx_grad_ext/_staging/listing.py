"""What converted code calls in place of the functions and methods that take a list.

Each gives what Python's or PyTorch's own does, for a list of dynamic length (runs.py).
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
import math
from collections import deque
from types import BuiltinMethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _C
from .._base import session
from .._base.patches import Function
from .._control import sites
from .._control.handlers import would_catch
from .._values.elements import Elements
from .._values.functions import position_of_extreme
from .._values.numbers import is_number
from . import loops, runs, steps, tables
from .absent import UNEVEN, Records, Run, grouped, load, trip
from .columns import LEAF, LISTS, as_items, called, is_scalar, records_of, sizes_of
from .runs import Rows, has_run, indexed, length, mapped, replace, stacked


def _cat(tensors: Any, dim: int = 0) -> Tensor:
    def joined(run: Run) -> Tensor:
        if run.split:
            is_along = (dim - run.split[1]) % run.tensor.dim() == 0
            return run.tensor if is_along else sites.fail(run.site, UNEVEN)
        along = session.ledger().choice(sites.JOIN_AXIS, run.site)
        if run.is_joined and run.is_even and (dim - (along or 0)) % run.tensor.dim() == 0:
            return run.tensor.movedim(0, dim)
        if run.is_joined or not run.is_even:
            if along is None:
                session.ledger().take(sites.JOIN_AXIS, run.site, dim)
            sites.try_with(sites.JOINED, run.site, UNEVEN)
        axis = dim % (run.tensor.dim() - 1)
        return run.tensor.movedim(0, axis).flatten(axis, axis + 1)

    parts = grouped(tensors)
    if any(type(x) is Records for x in parts):
        trip(tensors)
    return torch.cat([joined(x) if type(x) is Run else load(x) for x in parts], dim)


def _stack(tensors: Any, dim: int = 0) -> Tensor:
    return runs.stack(tensors).movedim(0, dim).contiguous()


def _rank(items: Any) -> int:
    run = next((x for x in grouped(items) if type(x) is Run), None) or trip(items)
    return run.tensor.dim() - (not run.is_joined)


def _column_stack(tensors: Any) -> Tensor:
    rank = _rank(tensors)
    return _cat(tensors, 1) if rank > 1 else _stack(tensors, -1).view(-1, length(tensors))


def _vstack(tensors: Any) -> Tensor:
    rank = _rank(tensors)
    return _cat(tensors) if rank > 1 else _stack(tensors) if rank else _stack(tensors)[:, None]


def _hstack(tensors: Any) -> Tensor:
    rank = _rank(tensors)
    return _cat(tensors, int(rank > 1)) if rank else _stack(tensors)


def _table(lengths: Tensor, numbers: Tensor) -> Tensor:
    """For a list of lists. PyTorch raises unless their lengths are equal."""
    count = sizes_of(lengths)[0]
    if _C.listening():
        _C.assume((lengths == lengths[:1]).all(), True, "the lists have one length", False)
        if is_number(count):
            _C.assume((count > 0).tensor, True, "a list of lists is not empty", True)
    width = sizes_of(numbers)[0] // max(count, 1)
    return called(Tensor.reshape, called(Tensor.narrow, numbers, 0, 0, count * width), count, width)


def as_data(data: Any) -> Any:
    """For torch.tensor, an index and their kin: with Elements for each list of dynamic length."""
    if not has_run(data):
        is_nested = type(data) in (list, tuple) and session.current().has_runs
        return type(data)(map(as_data, data)) if is_nested else data
    records = records_of(data)
    if records.layout == LISTS and records.columns[1].of_numbers:
        rows = _table(*(run.tensor for run in records.columns))
        return Elements(rows) if _C.listening() else rows.tolist()
    if records.has_holes or any(part != LEAF for part in records.layout.parts or [records.layout]):
        trip(data)
    columns = [run.tensor.detach() for run in records.columns]
    rows = columns[0] if records.layout == LEAF else torch.stack(columns, 1)
    if not all(run.of_numbers for run in records.columns):
        # PyTorch takes each tensor for the one number in it.
        return called(Tensor.reshape, rows, sizes_of(rows)[: 1 + bool(records.layout.parts)])
    return Elements(rows) if _C.listening() else rows.tolist()


def _reduced(reduce: Function, items: Any) -> Any:
    stacked(items)
    (run,) = records_of(items).columns
    return runs.value_of(reduce(run.tensor), run)


def _sum(items: Any, start: Any = 0) -> Any:
    return start + _reduced(lambda rows: rows.sum(0), items)


def _product(items: Any, *, start: Any = 1) -> Any:
    is_real = stacked(items).is_floating_point()  # Integers may pass 64 bits.
    return start * _reduced(lambda rows: rows.prod(0), items) if is_real else trip(items)


def _keys(items: Any, key: Function | None) -> list[Tensor]:
    """A row of numbers for each field of the keys."""
    records = records_of(items if key is None else loops.collected(items, key))
    if records.has_holes or records.layout.width != len(records.layout.parts or [LEAF]):
        trip(items)
    return [run.tensor.detach().reshape(records.count) for run in records.columns]


def _order(keys: list[Tensor], *, reverse: bool) -> Tensor:
    """Python's sort is stable, also in reverse. A NaN would make its result depend on its steps."""
    order = torch.arange(keys[0].shape[0], device=keys[0].device)
    for each in reversed(keys):
        if each.is_floating_point() and _C.listening():
            _C.assume(each.isnan().any(), False, "no key of a sort is NaN", False)
        values = each.int() if each.dtype == torch.bool else each
        order = order[values[order].argsort(descending=bool(reverse), stable=True)]
    return order


def _position(keys: list[Tensor], *, largest: bool) -> Any:
    if len(keys) > 1:
        return _order(keys, reverse=largest)[0].item()
    return position_of_extreme(keys[0], largest=largest).item()


def _sorted(items: Any, /, *, key: Function | None = None, reverse: Any = False) -> list[Any]:
    order = _order(_keys(items, key), reverse=reverse)
    return as_items(mapped(indexed(items), lambda rows: rows[order.to(rows.device)]))


def _extreme(items: Any, /, *, largest: bool, key: Function | None = None, **given: Any) -> Any:
    if "default" in given and not length(items) > 0:
        return given["default"]
    if would_catch(ValueError) and not length(items) > 0:
        raise ValueError("there is no largest or smallest of no items")
    return runs.element(indexed(items), _position(_keys(items, key), largest=largest))


def _dynamic_keys(keys: list[Any]) -> list[Tensor] | None:
    """For a list of fixed length: as `_keys`, if comparing those would be a branch."""
    rows = [key if type(key) is tuple else (key,) for key in keys]
    if len(rows) < 2 or len(set(map(len, rows))) > 1:
        return None
    leaves = [leaf for row in rows for leaf in row]
    tensors = [x for x in leaves if type(x) is Tensor and x.dim() == 0]
    if sum(map(is_scalar, leaves)) + len(tensors) < len(leaves):
        return None
    if not any(map(is_number, leaves)) and not any(map(_C.varies, tensors)):
        return None
    columns = [
        [x.item() if type(x) is Tensor else x for x in each] for each in zip(*rows, strict=True)
    ]
    return [records_of(each, sites.ROOT).columns[0].tensor for each in columns]


def _by_key(function: Function, *args: Any, key: Function | None = None, **options: Any) -> Any:
    """min, max and sorted of a fixed number of items, with one index and not a branch a pair."""
    items = list(args[0] if len(args) == 1 else args)
    keys = items if key is None else list(map(key, items))
    rows = _dynamic_keys(keys)
    if rows is None:
        if not items:
            return function(items, **options)
        found = function(range(len(items)), key=keys.__getitem__, **options)
        return [items[i] for i in found] if function is sorted else items[found]
    if function is not sorted:
        return tables.Table(items)[_position(rows, largest=function is builtins.max)]
    order = _order(rows, reverse=options.get("reverse", False))
    return tables.picked(items, [order[i].item() for i in range(len(items))])


def _sort(items: list[Any], **options: Any) -> None:
    items[:] = _sorted(items, **options) if has_run(items) else _by_key(sorted, items, **options)


def _next(items: list[Any], *default: Any) -> Any:
    """A staged generator expression gives a list."""
    if not has_run(items):
        return items.pop(0) if items else next(iter(()), *default)
    return Rows(items).pop(0) if not default or length(items) > 0 else default[0]


def _index(items: Any, value: Any) -> Any:
    found = runs.matches(items, value)
    if not found.any():
        raise ValueError(f"the item is not in the {type(items).__name__}")
    return found.int().argmax().item()


def _bounded(items: list[Any], most: int | None, *, keeps_end: bool = True) -> list[Any]:
    if most is None:
        return items
    if not has_run(items):
        return list(deque(items, most)) if keeps_end else items[:most]
    return runs.sliced(indexed(items), slice(-most, None) if keeps_end and most else slice(most))


def _extend(queue: deque[Any], more: Any) -> None:
    replace(queue, _bounded([*queue, *more], queue.maxlen))


def _extend_left(queue: deque[Any], more: Any) -> None:
    more = Rows(list(more))[::-1] if has_run(more) else list(more)[::-1]
    replace(queue, _bounded([*more, *queue], queue.maxlen, keeps_end=False))


def _deque(iterable: Any, maxlen: int | None = None) -> deque[Any]:
    return deque(_bounded(list(iterable), maxlen), maxlen)


def _rotate(queue: deque[Any], count: Any = 1) -> None:
    replace(queue, as_items(mapped(indexed(queue), lambda rows: rows.roll(count, 0))))


def _insert(items: Any, index: Any, value: Any) -> None:
    is_bounded = getattr(items, "maxlen", None) is not None
    replace(items, trip(items) if is_bounded else runs.inserted(items, index, value))


def _unzip(*items: Any, strict: bool = False) -> list[Any]:
    """`zip(*pairs)`. Without a pair, Python gives no column at all."""
    records = records_of(items)
    if records.has_holes or not records.layout.parts:
        trip(items)
    if not records.count > 0:
        return []
    columns = iter(records.columns)
    fields = (
        dataclasses.replace(records, layout=x, columns=[next(columns) for _ in range(x.width)])
        for x in records.layout.parts
    )
    return [tuple(as_items(each)) for each in fields]


def _differentiate(function: Function, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Without seeds, each output is one number, whose seed is 1."""
    seeds = [
        *args[function is torch.autograd.grad :][:1],
        *map(kwargs.get, ("grad_outputs", "grad_tensors")),
    ]
    if any(each is not None for each in seeds):
        trip(outputs)
    indexed(outputs)
    return function(stacked(outputs).sum(), *args, **kwargs)


def _through_numpy(function: Function, items: Any, *args: Any, **kwargs: Any) -> Any:
    if not all(run.of_numbers for run in records_of(items).columns):
        trip(items)
    return function(
        torch.tensor(as_data(items), dtype=stacked(items).dtype).numpy(), *args, **kwargs
    )


#: Those that need no more than the list's own items.
_BLIND = frozenset(("append", "extend", "clear", "copy"))
_METHODS: dict[str, Function] = {
    "pop": lambda items, *index: Rows(items).pop(*index),
    "popleft": lambda items: Rows(items).pop(0),
    "insert": _insert,
    "remove": lambda items, value: Rows(items).__delitem__(_index(items, value)),
    "reverse": lambda items: replace(items, runs.sliced(indexed(items), slice(None, None, -1))),
    "sort": _sort,
    "index": _index,
    "count": lambda items, value: runs.matches(items, value).sum().item(),
    "rotate": _rotate,
    "__getitem__": lambda items, index: Rows(items)[index],
}
_GROWTH: dict[str, Function] = {
    "append": lambda queue, item: _extend(queue, [item]),
    "appendleft": lambda queue, item: _extend_left(queue, [item]),
    "extend": _extend,
    "extendleft": _extend_left,
}
_ON_RUNS: dict[int, Function] = {
    **{
        id(f): functools.partial(_differentiate, f)
        for f in (torch.autograd.grad, torch.autograd.backward)
    },
    **dict.fromkeys(map(id, (torch.cat, torch.concat, torch.concatenate)), _cat),
    **dict.fromkeys(map(id, (torch.vstack, torch.row_stack)), _vstack),
    id(torch.stack): _stack,
    id(torch.hstack): _hstack,
    id(torch.column_stack): _column_stack,
    id(sum): _sum,
    id(math.prod): _product,
    id(sorted): _sorted,
    id(deque): _deque,
    id(bool): lambda items: length(items) > 0,
    id(all): lambda items: stacked(items).all().item(),
    id(any): lambda items: stacked(items).any().item(),
}
#: A recording has replaced these, so they are known by name.
_BUILTINS: dict[str, Function] = {
    "len": length,
    "max": functools.partial(_extreme, largest=True),
    "min": functools.partial(_extreme, largest=False),
}
_NUMPY = ("array", "asarray", "argmax", "argmin", "argsort", "max", "mean", "min", "sum")


def _method(method: Any) -> Function | None:
    items, name = method.__self__, method.__name__
    if type(items) is deque and name in _GROWTH and session.current().has_runs:
        grow = _GROWTH[name]
        return lambda x: grow(items, x) if has_run(items) or has_run(x) else method(x)
    if not has_run(items):
        if type(items) is list and name == "sort" and _C.listening():
            return functools.partial(_sort, items)
        return tables.method(method) if type(items) is list and _C.listening() else None
    if name in _BLIND:
        return None
    return functools.partial(_METHODS.get(name, lambda *_: trip(items)), items)


def _on_runs(function: Any) -> Function | None:
    for name, each in _BUILTINS.items():
        if function is vars(builtins)[name]:
            return each
    if session.current().has_runs and any(function is getattr(np, name) for name in _NUMPY):
        return functools.partial(_through_numpy, function)
    return _ON_RUNS.get(id(function))


def replacement(function: Any) -> Function | None:
    if type(function) is BuiltinMethodType and type(function.__self__) in (list, tuple, deque):
        return _method(function)
    if function is next:
        return lambda items, *rest: (_next if type(items) is list else next)(items, *rest)
    if function is zip:
        return lambda *a, **k: (_unzip if has_run(a) else steps.over_runs(zip))(*a, **k)
    on_runs = _on_runs(function)
    if on_runs is None:
        return None
    compares = any(function is x for x in (sorted, builtins.min, builtins.max))

    def call(*args: Any, **kwargs: Any) -> Any:
        first = next((key for key in ("outputs", "tensors", "iterable") if key in kwargs), None)
        if first and not args and has_run(kwargs[first]):
            args = (kwargs.pop(first),)
        if compares and has_run(args):
            args = (args,)
        if args and (function is deque or compares or function is sum):
            args = (steps.gathered(args[0]), *args[1:])
        if args and has_run(args[0]):
            return on_runs(*args, **kwargs)
        items = args[0] if len(args) == 1 else args
        are_tensors = type(items) in (list, tuple) and all(type(x) is Tensor for x in items)
        if compares and _C.listening() and (function is sorted or kwargs.get("key") or are_tensors):
            return _by_key(function, *args, **kwargs)
        return function(*args, **kwargs)

    return call


def equal(a: Any, b: Any) -> Any:
    """`a == b`, where one of the two has a run."""
    if type(a) is not type(b):
        return False
    a, b = (b, a) if has_run(b) else (a, b)
    if has_run(b):
        return torch.equal(stacked(a), stacked(b))
    if not b or not length(a) == len(b):
        return length(a) == len(b)
    return all(Rows(a)[i] == item for i, item in enumerate(b))


class Compared:
    """Stands for the list in one comparison."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __eq__(self, other: object) -> Any:
        return equal(self.items, other.items if type(other) is Compared else other)

    def __ne__(self, other: object) -> Any:
        return (self == other) == False  # noqa: E712 (`not` would decide)

    __hash__ = None  # type: ignore[assignment]
