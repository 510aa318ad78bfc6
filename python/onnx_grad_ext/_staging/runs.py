"""What converted code can do with a list whose length only run time knows."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import itertools
from types import BuiltinMethodType
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._base import session
from .._base.patches import Function
from .._control import sites
from .._values.functions import extreme_of
from .._values.numbers import item
from . import lists
from .absent import UNEVEN, Lost, Piece, Run, grouped, is_absent, load


def has_run(value: Any) -> bool:
    if type(value) not in (list, tuple) or not session.is_open() or not session.current().has_runs:
        return False
    return any(type(each) in (Piece, Lost) for each in value)


def _parts(items: Any, *, must_be_even: bool = True) -> list[Any]:
    """For a use that eager PyTorch allows only for items of one shape, they need not be even."""
    parts = [each.trip() if type(each) is Lost else each for each in grouped(items)]
    for each in parts:
        if type(each) is Run and (each.is_joined or (must_be_even and not each.is_even)):
            sites.fail(each.site, UNEVEN, for_good=each.is_joined)
    return parts


def stacked(items: Any, *, must_be_even: bool = True) -> Tensor:
    parts = _parts(items, must_be_even=must_be_even)
    run = next(each for each in parts if type(each) is Run)
    like = run.tensor
    wide = like.dtype if like.is_floating_point() else torch.float64
    rows = [
        each.tensor
        if type(each) is Run
        else each[None]
        if isinstance(each, Tensor)
        else like.new_tensor([each], dtype=wide if isinstance(each, float) else None)
        for each in parts
    ]
    with _compat.no_torch_function():
        if must_be_even and len({(each.dtype, each.shape[1:]) for each in rows}) > 1:
            sites.fail(run.site, UNEVEN)
    return rows[0].clone() if len(rows) == 1 else torch.cat(rows)


def _are_numbers(items: Any) -> bool:
    return any(type(each) is Piece and each.run.of_numbers for each in items)


def element(rows: Tensor, items: Any) -> Any:
    if not _are_numbers(items):
        return rows
    return item(rows) if _C.listening() else rows.item()


def rows_of(items: Any) -> Tensor:
    """As `stacked`, but a write to a row reaches the item."""
    first, *others = _parts(items)
    if _C.listening() and (others or (first.site.kind != "run" and not first.of_numbers)):
        _C.note_read_by_index()
    return stacked(items) if others else first.tensor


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
    if lost := [i for i, each in enumerate(items) if type(each) is Lost]:
        added = items[lost[-1] + 1 :]
        return load(lists.known_of(items[lost[-1]]).length) + (length(added) if added else 0)
    return sum(each.tensor.shape[0] if type(each) is Run else 1 for each in _parts(items))


def _like(items: Any, rows: Tensor) -> list[Any]:
    """A list of other rows."""
    run = dataclasses.replace(next(x.run for x in items if type(x) is Piece), tensor=rows)
    with _compat.no_torch_function():
        return [Piece(run.site, run)] * max(rows.shape[0], 1)


def _method(method: Any, *args: Any, **kwargs: Any) -> Any:
    items = method.__self__
    if method.__name__ != "pop" or args not in ((), (0,), (-1,)):
        next(filter(is_absent, items)).trip()
    if args != (0,) and not is_absent(items[-1]):
        return method()
    rows = rows_of(items).clone()
    items[:] = _like(items, rows[1:] if args == (0,) else rows[:-1])
    return element(rows[0 if args == (0,) else -1], items)


class Rows:
    """Stands for the list in one subscript."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __getitem__(self, index: Any) -> Any:
        # What has been appended after all that is unknown can still be read from the end.
        known = list(itertools.takewhile(lambda x: not is_absent(x), reversed(self._items)))
        if type(index) is int and -len(known) <= index < 0:
            return self._items[index]
        if type(index) is int and index == -len(known) - 1 and type(self._items[index]) is Lost:
            return load(lists.known_of(self._items[index]).last)
        if type(index) is slice and index.step is None:
            return _like(self._items, rows_of(self._items)[index])
        if type(index) is slice and index.start is index.stop is None and index.step == -1:
            return _like(self._items, stacked(self._items).flip(0))
        if not isinstance(index, int) and not (isinstance(index, Tensor) and index.dim() == 0):
            self._refuse()
        return element(rows_of(self._items)[index], self._items)

    def _refuse(self, *_: Any) -> None:
        next(filter(is_absent, self._items)).trip()

    __setitem__ = __delitem__ = __contains__ = _refuse


def _stack(tensors: Any, dim: int = 0) -> Tensor:
    return stacked(tensors, must_be_even=False).movedim(0, dim).contiguous()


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

    return torch.cat([joined(x) if type(x) is Run else load(x) for x in grouped(tensors)], dim)


def _tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    rows = stacked(data).detach()
    if dtype is None and rows.is_floating_point() and _are_numbers(data):
        dtype = torch.get_default_dtype()
    return rows.to(device, dtype)


def _sum(items: Any, start: Any = 0) -> Any:
    return start + element(stacked(items).sum(0), items)


def _extreme(items: Any, *, largest: bool) -> Any:
    return element(extreme_of(stacked(items), largest=largest), items)


def _differentiate(function: Function, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Without seeds, each output is one number, whose seed is 1."""
    seeds = [
        *args[function is torch.autograd.grad :][:1],
        *map(kwargs.get, ("grad_outputs", "grad_tensors")),
    ]
    if any(each is not None for each in seeds):
        next(filter(is_absent, outputs)).trip()
    return function(rows_of(outputs).sum(), *args, **kwargs)


_ON_RUNS: dict[int, Function] = {
    **{
        id(f): functools.partial(_differentiate, f)
        for f in (torch.autograd.grad, torch.autograd.backward)
    },
    id(torch.stack): _stack,
    **dict.fromkeys(map(id, (torch.cat, torch.concat, torch.concatenate)), _cat),
    **dict.fromkeys(map(id, (torch.tensor, torch.as_tensor)), _tensor),
    id(sum): _sum,
    id(all): lambda items: stacked(items).all().item(),
    id(any): lambda items: stacked(items).any().item(),
}
#: A recording has replaced these, so they are known by name.
_BUILTINS: dict[str, Function] = {
    "len": length,
    "max": functools.partial(_extreme, largest=True),
    "min": functools.partial(_extreme, largest=False),
}


def replacement(function: Any) -> Function | None:
    if type(function) is BuiltinMethodType and has_run(function.__self__):
        is_blind = function.__name__ in ("append", "extend", "clear", "copy")
        return None if is_blind else functools.partial(_method, function)
    on_runs = _ON_RUNS.get(id(function))
    for name, each in _BUILTINS.items():
        on_runs = each if function is vars(builtins)[name] else on_runs
    if on_runs is None:
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        first = next((key for key in ("outputs", "tensors", "data") if key in kwargs), None)
        if first and not args and has_run(kwargs[first]):
            args = (kwargs.pop(first),)
        return (on_runs if args and has_run(args[0]) else function)(*args, **kwargs)

    return call
