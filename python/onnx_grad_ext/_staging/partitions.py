"""Calls that give as many tensors as only run time knows. In converted code they give a run.

    x.unbind(0)      x.split(4, dim=1)      pointers[:n]      range(n)      [x] * n      x.tolist()

Where the model then does what a run cannot, the next recording guards their number instead.
"""

from __future__ import annotations

import functools
import operator
from types import BuiltinMethodType, MethodType
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._base import session
from .._base.patches import Function, paused
from .._control import sites
from .._values import bridges
from .._values.numbers import DTYPES, example_of, is_number
from . import columns, runs, steps
from .absent import Run, grouped, pieces


def _pieces(run: Run, count: Any) -> list[Any]:
    return pieces(run, example_of(count))


def _unbind(input: Tensor, dim: int = 0) -> Any:  # noqa: A002 (PyTorch's keyword)
    site = sites.for_run() if input.dim() and is_number(input.shape[dim]) else None
    if site is None:
        return input.unbind(dim)
    return tuple(_pieces(Run(input.movedim(dim, 0), False, site, True, False), input.shape[dim]))


def _parts(tensor: Tensor, size: Any, dim: int) -> Any:
    """None if their number is fixed."""
    count = -(-tensor.shape[dim] // size)
    site = sites.for_run() if is_number(count) else None
    return site and tuple(_pieces(Run(tensor, False, site, False, True, (size, dim)), count))


def _split(tensor: Tensor, size: Any, dim: int = 0) -> Any:
    is_dynamic = type(size) is int and size > 0 and tensor.dim() and is_number(tensor.shape[dim])
    return (is_dynamic and _parts(tensor, size, dim)) or tensor.split(size, dim)


def _chunk(input: Tensor, chunks: Any, dim: int = 0) -> Any:  # noqa: A002
    if not is_number(chunks) or not input.dim() or not example_of(input.shape[dim]):
        return input.chunk(chunks, dim)
    size = -(-input.shape[dim] // chunks)
    return _parts(input, size, dim) or input.chunk(chunks, dim)


def _to_list(tensor: Tensor) -> Any:
    """At first it gives Elements, which PyTorch's functions can take, and which needs less."""
    site = sites.Site(*sites.line_at_hand(), 0, "run")
    is_asked = session.ledger().choice(sites.LISTED, site) and tensor.dim() == 1
    if not is_asked or not is_number(tensor.shape[0]) or sites.for_run() is None:
        return tensor.tolist()
    with paused():
        dtype = DTYPES[type(tensor.new_zeros(()).item())]
    return pieces(Run(tensor.detach().to("cpu", dtype, copy=True), True, site, True, False))


def _range(*arguments: Any) -> Any:
    site = sites.for_run() if any(is_number(runs.as_index(x)) for x in arguments) else None
    if site is None:
        return range(*arguments)
    found = steps.counted(*arguments)
    rows = found.item(0) + (found.item(1) - found.item(0)) * torch.arange(found.count, device="cpu")
    return tuple(pieces(Run(rows, True, site, True, False)))


def repeated(items: Any, count: Any) -> Any:
    """`items * count`."""
    site = sites.for_run() if items and _C.listening() else None
    if site is None or columns.shared_layout(grouped(items)) is None:
        return items * operator.index(count)
    records = runs.indexed(items, site)
    order = torch.arange(records.count * max(count, 0), device="cpu") % max(records.count, 1)
    made = runs.mapped(records, lambda rows: rows[order.to(rows.device)])
    _freeze([run.tensor for run in made.columns], site)  # In eager, its items are one object.
    return type(items)(columns.as_items(made))


def _freeze(tensors: list[Tensor], site: sites.Site) -> None:
    counts = list(map(_C.write_count, tensors))
    session.current().frozen.append((lambda: list(map(_C.write_count, tensors)) != counts, site))


def _with_keywords(function: Function, *args: Any, **kwargs: Any) -> Any:
    sizes = [
        kwargs.pop(name) for name in ("split_size", "split_size_or_sections") if name in kwargs
    ]
    return function(*args, *sizes, **kwargs)


_BY_NAME: dict[str, Function] = {
    "unbind": _unbind,
    "tolist": _to_list,
    "chunk": _chunk,
    "split": functools.partial(_with_keywords, _split),
}


def replacement(function: Any) -> Function | None:
    if function is range:
        return _range
    if any(function is each for each in (torch.unbind, torch.split, torch.chunk)):
        return _BY_NAME[function.__name__]
    is_method = (
        type(function) in (BuiltinMethodType, MethodType) and type(function.__self__) is Tensor
    )
    found = _BY_NAME.get(getattr(function, "__name__", "")) if is_method else None
    return found and functools.partial(found, function.__self__)


def sliced(items: Any, index: slice) -> Any:
    """None unless the slice's ends are dynamic, and the items are numbers or alike tensors."""
    ends = [
        x.item() if type(x) is Tensor and x.dim() == 0 else x for x in (index.start, index.stop)
    ]
    kinds = {type(example_of(x)) for x in items}
    if index.step is not None or not any(map(is_number, ends)):
        return None
    if kinds in ({int}, {float}) and (site := sites.for_run()):
        return type(items)(runs.sliced(columns.records_of(items, site), slice(*ends)))
    if kinds != {Tensor}:
        return None
    types = {(x.dtype, x.requires_grad, *_C.Item.of_tensor(x).size_identities()) for x in items}
    site = sites.for_run() if len(types) == 1 else None
    if site is None:
        return None
    with bridges.unseen():
        rows = torch.stack(items)
    _C.Item.of_parts(list(map(_C.Item.of_tensor, items)), None).as_run().bind(rows)
    _C.note_read_by_index()
    rows = rows[ends[0] : ends[1]]
    # The rows are copies, so neither they nor the items may be written to.
    _freeze([rows, *items], site)
    return type(items)(_pieces(Run(rows, False, site, True, False), rows.shape[0]))
