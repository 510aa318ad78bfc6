"""Holds the items of a list in tensors: one *column* for each tensor or number in an item.

    [(s0, 0.5), None, (s2, 2.0)]        mask    [True, False, True]
                                        first   stack([s0, zeros, s2])
                                        second  [0.5, 0.0, 2.0]

The *layout* is what the items share: here, that they are pairs. The mask tells them from None.
Items that are lists have two columns, of which the second is longer than the mask:

    [[4, 2], [], [7]]                   lengths [2, 0, 1]
                                        all     [4, 2, 7]
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _C, _compat
from .._base import session
from .._base.ledger import Reason
from .._control import sites
from .._control.sites import Site
from .._heap.containers import same
from .._values import bindings, numbers
from . import mixed
from .absent import UNEVEN, Lost, Records, Run, grouped, is_absent, pieces

_BY_VALUE = (str, bytes, torch.dtype, torch.device)


@dataclasses.dataclass(frozen=True)
class Layout:
    #: Tensor for a tensor or a number, the class of a tuple, or else that of `value`.
    kind: type
    parts: tuple[Layout, ...] = ()
    #: For an object that all items hold: the object, and what it is compared by.
    value: Any = dataclasses.field(default=None, compare=False)
    identity: Any = None

    @property
    def width(self) -> int:
        if self == LISTS:
            return 2
        return 1 if self.kind is Tensor else sum(part.width for part in self.parts)

    def leaves(self, item: Any) -> list[Any]:
        if self.kind is Tensor:
            return [item.item() if type(item) in (np.float64, np.int64) else item]
        pairs = zip(self.parts, item if self.parts else (), strict=True)
        return [leaf for part, inner in pairs for leaf in part.leaves(inner)]

    def built(self, leaves: Iterator[Any]) -> Any:
        if not self.parts:
            return next(leaves) if self.kind is Tensor else self.value
        parts = [part.built(leaves) for part in self.parts]
        return self.kind(*parts) if hasattr(self.kind, "_fields") else self.kind(parts)


LEAF = Layout(Tensor)
NOTHING = Layout(type(None), identity=id(None))
LISTS = Layout(list, identity="of leaves")


def is_scalar(value: Any) -> bool:
    return type(value) in numbers.DTYPES or numbers.is_number(value)


def layout_of(item: Any) -> Layout:
    """Of an item, or of the items of a run."""
    kind = type(item)
    if kind is Records:
        return item.layout  # type: ignore[no-any-return]
    if kind in (Run, np.float64, np.int64) or is_scalar(item) or issubclass(kind, Tensor):
        return LEAF
    is_tuple = kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    if is_tuple and item and not any(map(is_absent, item)):
        return Layout(kind, tuple(map(layout_of, item)))
    return Layout(kind, (), item, item if kind in _BY_VALUE else id(item))


def is_flat_list(item: Any) -> bool:
    if type(item) is not list:
        return False
    return all(type(x) is not Records and layout_of(x) == LEAF for x in grouped(item))


def shared_layout(parts: Iterable[Any], *, nests: bool = False) -> tuple[Layout, bool] | None:
    """That of all items but None, if they have one, and whether some may be None.

    Only with `nests` may it be LISTS. Otherwise a list is an object like any other.
    """
    parts = list(parts)
    if any(map(is_absent, parts)):
        return None
    found = {LISTS if nests and is_flat_list(x) else layout_of(x) for x in parts}
    if LISTS in found:
        return (LISTS, False) if nests and len(found) == 1 else None
    has_holes = NOTHING in found or any(type(x) is Records and x.has_holes for x in parts)
    found.discard(NOTHING)
    return None if len(found) > 1 else (next(iter(found), NOTHING), has_holes)


def can_nest() -> bool:
    return session.ledger().choice(sites.NESTING)


def allow_nesting() -> None:
    """Ends the recording, unless lists of lists are joined already."""
    if not can_nest():
        session.ledger().reject(sites.NESTING, None, Reason("a list of dynamic length holds lists"))


def freeze(items: list[Any], site: Site) -> None:
    """For a list that has been copied, or that is a copy."""
    before = list(items)
    session.current().frozen.append((lambda: not same(items, before), site))


def sizes_of(tensor: Tensor) -> list[Any]:
    """This and the next three also work where no torch function mode is on."""
    sizes = _C.sizes(tensor) if _C.listening() else tensor.shape
    return [x if type(x) is int else numbers.Whole(*x) for x in sizes]  # type: ignore[misc]


def _count(run: Run) -> Any:
    return sizes_of(run.tensor)[0]


def called(function: Any, *args: Any) -> Tensor:
    call = bindings.call if _C.listening() else bindings.call_with_examples
    result: Tensor = call(function, args, {})
    return result


def _filled(like: Tensor, sizes: list[Any], value: int) -> Tensor:
    return called(Tensor.new_full, like, sizes, value)


def _zeros_like(leaf: Any, count: Any, site: Site) -> Run:
    like = leaf if type(leaf) is Run else Run(as_rows(leaf), is_scalar(leaf), site, True, False)
    return dataclasses.replace(
        like, tensor=_filled(like.tensor, [count, *sizes_of(like.tensor)[1:]], 0)
    )


def _split_lists(parts: list[Any]) -> list[list[Any]]:
    found: list[list[Any]] = [[], [], []]
    for part in parts:
        cells: list[list[Any]]
        if type(part) is Records:
            cells = [[part.mask], *([each] for each in part.columns)]
        else:
            inner = grouped(part)
            cells = [[True], [sum(_count(x) if type(x) is Run else 1 for x in inner)], inner]
        for column, cell in zip(found, cells, strict=True):
            column += cell
    return found


def split(parts: list[Any], layout: Layout, site: Site) -> list[list[Any]]:
    """The mask and the columns, as lists of leaves and runs. If all items are None, only a mask."""

    if layout == LISTS:
        return _split_lists(parts)

    def leaves(part: Any) -> list[Any]:
        if type(part) not in (Run, Records):
            return [False] if part is None else [True, *layout.leaves(part)]
        runs = [part] if type(part) is Run else part.columns
        if type(part) is Records and part.mask:
            return [part.mask, *runs]
        ones = _filled(torch.tensor(True, device="cpu"), [_count(runs[0])], 1)
        return [Run(ones, True, part.site, True, False), *runs]

    rows = list(map(leaves, parts))
    full = max(rows, key=len, default=[])
    for row in (row for row in rows if len(row) < len(full)):
        count = _count(row[0]) if type(row[0]) is Run else 1
        row += [_zeros_like(leaf, count, site) for leaf in full[1:]]
    return [[row[i] for row in rows if i < len(row)] for i in range(layout.width + 1)]


def padded(column: Run, mask: Run) -> Run:
    """On a path where all items are None, a joined column is empty. This fills it with zeros."""
    rows = column.tensor
    count, *sizes = sizes_of(rows)
    with torch.enable_grad():
        full = torch.cat([rows, _filled(rows, [max(_count(mask) - count, 0), *sizes], 0)])
    return dataclasses.replace(column, tensor=full)


def as_rows(part: Any) -> Tensor:
    if type(part) is Run:
        return part.tensor
    if is_scalar(part):
        return numbers.as_tensor(part, numbers.DTYPES[type(numbers.example_of(part))])[None]
    return part[None]  # type: ignore[no-any-return]


def _holds_numbers(part: Any) -> bool:
    return bool(part.of_numbers) if type(part) is Run else is_scalar(part)


def joined(parts: list[Any], site: Site) -> Run:
    """One run of tensors, numbers and runs. If that is a copy, a write to either is noticed."""
    runs = [part for part in parts if type(part) is Run]
    for run in (run for run in runs if run.is_joined or not run.is_even):
        sites.fail(run.site, UNEVEN, for_good=run.is_joined)
    if len(parts) == len(runs) == 1:
        return runs[0]
    if all(type(part) is type(parts[0]) in numbers.DTYPES for part in parts):
        rows = torch.tensor(parts, dtype=numbers.DTYPES[type(parts[0])], device="cpu")
        return Run(rows, True, site, True, False)
    blocks = list(map(as_rows, parts))
    tensors = [x for x, part in zip(blocks, parts, strict=True) if not _holds_numbers(part)]
    is_mixed = any(x.is_mixed if type(x) is Run else mixed.is_mixed(x) for x in parts)
    if 0 < len(tensors) < len(blocks):
        mixed.allow()
        if not mixed.can_hold(tensors[0].dtype, blocks) or not mixed.is_on(site):
            sites.fail(site, UNEVEN)
        pairs = zip(blocks, parts, strict=True)
        blocks, is_mixed = [x.to(tensors[0]) if _holds_numbers(p) else x for x, p in pairs], True
    with _compat.no_torch_function():
        if len({(x.dtype if tensors else None, x.shape[1:]) for x in blocks}) > 1:
            sites.fail(site, UNEVEN)
    rows = torch.cat(blocks)
    for source in tensors if _C.listening() else ():
        _C.may_share(rows, source)
    return Run(rows, not tensors, site, True, False, is_mixed=is_mixed)


def records_of(items: Iterable[Any], site: Site | None = None) -> Records:
    """All the items of a list. Without a run among them, it needs a site."""
    parts = [x.trip() if type(x) is Lost else x for x in grouped(items)]
    site = next((x.site for x in parts if type(x) in (Run, Records)), site)
    assert site is not None
    found = shared_layout(parts) or shared_layout(parts, nests=can_nest())
    if found is None:
        sites.fail(site, "the items of a list of dynamic length are not alike")
    layout, has_holes = found
    for each in (x for x in parts if layout == LISTS and type(x) is list):
        freeze(each, site)
    if found == (LEAF, False) and not any(type(x) is Records for x in parts):
        return Records(layout, None, [joined(parts, site)], site, False)
    mask, *columns = (joined(each, site) for each in split(parts, layout, site))
    return Records(layout, mask, columns, site, has_holes)


def zipped(layout: Layout, runs: list[Run]) -> list[Any]:
    """The items of a list with these columns, and no None."""
    return pieces(Records(layout, None, runs, runs[0].site, False))


def as_items(records: Records) -> list[Any]:
    is_flat = records.layout == LEAF and not records.has_holes
    return pieces(records.columns[0] if is_flat else records)
