"""Subscripts of tensors. PyTorch's binding leaves out a slice that spans the example's axis."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._base.patches import Function
from .._staging import listing, runs
from .._staging.absent import Unsure, as_in_example, load
from .._values import bindings
from .._values.numbers import Truth, as_tensor, is_number, item
from .sizes import shape_of
from .tensors import from_data, is_assembled

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)


def _apply(op: Any, *args: Any) -> Any:
    return bindings.call(op, args, {})


def _scalar(value: Any) -> Any:
    value = value if is_number(value) else getattr(value, "source_tensor", value)
    value = item(value) if isinstance(value, Tensor) else value
    if value is None or is_number(value):
        return +value if type(value) is Truth else value
    return operator.index(value)


def _part(part: Any, device: torch.device) -> Any:
    """None, an ellipsis, a slice, an int, or a tensor that indexes."""
    if part is None or part is Ellipsis:
        return part
    part = listing.as_data(part)
    if isinstance(part, slice):
        start, stop = (x if type(x) is Unsure else _scalar(x) for x in (part.start, part.stop))
        return slice(start, stop, _scalar(load(part.step)))
    if isinstance(part, bool):
        return torch.tensor(bool(part), device=device)
    if is_number(part) or isinstance(part, int):
        return part
    if not isinstance(part, Tensor):
        if hasattr(part, "source_tensor") or not is_assembled(part):
            part = torch.as_tensor(getattr(part, "source_tensor", part))
        else:
            part = from_data(torch.tensor, part)
        part = part.long() if part.numel() == 0 and part.is_floating_point() else part
    return item(part) if part.dim() == 0 and part.dtype not in _MASKS else part


def _parts(tensor: Tensor, index: Any) -> list[Any]:
    # PyTorch reads a short list that holds more than numbers as a tuple.
    nested = (Tensor, slice, list, tuple)
    is_tuple = isinstance(index, tuple) or (
        type(index) is list
        and len(index) < 32
        and not runs.has_run(index)
        and any(x is None or x is Ellipsis or isinstance(x, nested) for x in index)
    )
    return [_part(part, tensor.device) for part in (index if is_tuple else (index,))]


def _width(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return part.dim() if isinstance(part, Tensor) and part.dtype in _MASKS else 1


def _end(end: Any, tensor: Tensor, axis: int | None) -> Any:
    """A slice's start, or with an axis its stop. After a branch it may be None on some paths."""
    if type(end) is not Unsure:
        return end
    otherwise = 0 if axis is None else shape_of(tensor)[axis]
    return _scalar(end.maybe.value) * end.maybe.present + otherwise * (1 - end.maybe.present)


def of_example(index: Any) -> Any:
    """For a run that is not recorded: an index with no such ends."""
    if type(index) is slice:
        return slice(*map(as_in_example, (index.start, index.stop, index.step)))
    return tuple(map(of_example, index)) if type(index) is tuple else index


def _split(tensor: Tensor, index: Any) -> tuple[Tensor, list[Tensor | None]]:
    """The view that the basic parts of an index select, and the tensors that index into that."""
    parts = _parts(tensor, index)
    spare = tensor.dim() - sum(map(_width, parts))
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {tensor.dim()}")
    view, axis = tensor, 0
    indices: list[Tensor | None] = []
    for part in parts:
        if part is Ellipsis:
            indices += [None] * spare
            axis, spare = axis + spare, 0
        elif part is None or isinstance(part, slice):
            if part is None:
                view = view.unsqueeze(axis)
            elif not (part.start is part.stop is part.step is None):
                step = 1 if part.step is None else part.step
                ends = _end(part.start, view, None), _end(part.stop, view, axis)
                view = _apply(aten.slice.Tensor, view, axis, *ends, step)
            indices.append(None)
            axis += 1
        elif isinstance(part, Tensor):
            view = view if part.dim() else view.unsqueeze(axis)
            indices.append(part if part.dim() else part.unsqueeze(0))
            axis += _width(part) or 1
        else:
            view = _apply(aten.select.int, view, axis, part)
    while indices and indices[-1] is None:
        indices.pop()
    return view, indices


def _is_simple(tensor: Tensor, index: Any) -> bool:
    """Whether nothing about a subscript can differ from the example."""
    parts = index if type(index) is tuple else (index,)
    ends = [(x.start, x.stop, x.step) if type(x) is slice else (x,) for x in parts]
    plain = all(x is None or x is Ellipsis or type(x) is int for each in ends for x in each)
    return plain and _C.has_fixed_sizes(tensor)


def _get_item(func: Function, tensor: Tensor, index: Any) -> Any:
    if _is_simple(tensor, index):
        return func(tensor, index)
    view, indices = _split(tensor, index)
    if indices:
        return _apply(aten.index.Tensor, view, indices)
    return aten.alias.default(view) if view is tensor else view


def _set_item(func: Function, tensor: Tensor, index: Any, value: Any) -> None:
    view, indices = _split(tensor, index)
    if is_number(value):
        value = as_tensor(value, tensor.dtype)
    value = getattr(value, "source_tensor", value)
    if not indices and isinstance(value, Tensor):
        while value.dim() > view.dim():
            value = value.squeeze(0)
        view.copy_(value)
    elif not isinstance(value, Tensor) or _C.has_fixed_sizes(value):
        func(view, tuple(slice(None) if x is None else x for x in indices) or ..., value)
    else:
        _apply(aten.index_put_.default, view, indices, value)


HANDLERS: dict[Any, Function] = {Tensor.__getitem__: _get_item, Tensor.__setitem__: _set_item}
