"""What a tensor tells Python: fixed sizes and values as plain numbers, the others as Numbers."""

from __future__ import annotations

import builtins
import math
from collections.abc import Iterator
from typing import Any

import torch

from .. import _C, _compat
from .numbers import is_fixed, is_number, item, make_number
from .patches import Function, Patches, paused, refuse, unrecorded

_real_shape: Any = _compat.TensorBase.shape


def shape_of(tensor: torch.Tensor) -> torch.Size:
    if not _C.listening():
        shape: torch.Size = _real_shape.__get__(tensor)
        return shape
    return _as_size(_C.sizes(tensor))


def _as_size(sizes: list[Any]) -> torch.Size:
    items: list[Any] = [size if type(size) is int else make_number(size) for size in sizes]
    return torch.Size(items)


def _size(_: Function, tensor: torch.Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return shape_of(tensor)
    with paused():
        tensor.size(dim)  # Raises PyTorch's own error for an axis that is out of range.
    return shape_of(tensor)[dim]


def _numel(_: Function, input: torch.Tensor) -> Any:  # noqa: A002 (torch.numel's keyword)
    return math.prod(shape_of(input))


def _stride(original: Function, tensor: torch.Tensor, dim: int | None = None) -> Any:
    if _C.has_fixed_sizes(tensor):
        return original(tensor) if dim is None else original(tensor, dim)
    shape, strides = shape_of(tensor), list(original(tensor))
    for axis, stride in enumerate(strides):
        if tensor.is_contiguous():
            strides[axis] = math.prod(shape[axis + 1 :])
        elif stride > 1:
            with paused():
                strides[axis] = make_number(torch.tensor(stride, device="cpu"))
            problem = "the stride of a view with dynamic sizes is not followed"
            _C.poison(strides[axis], "Tensor.stride", problem, "Call contiguous() first.")
    return tuple(strides) if dim is None else strides[dim]


def _size_numel(size: torch.Size) -> Any:
    return math.prod(size)


def _new(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    sizes = args[0] if len(args) == 1 and isinstance(args[0], torch.Size) else args
    if any(map(is_number, sizes)):
        return tensor.new_empty(sizes, **kwargs)
    return original(tensor, *args, **kwargs)


def _len(original: Function, value: Any, /) -> Any:
    if isinstance(value, torch.Tensor) and value.dim() > 0:
        return shape_of(value)[0]
    return shape_of(value.source_tensor)[0] if type(value) is Elements else original(value)


def _refuse_iteration() -> None:
    refuse(
        "a Python loop over a tensor",
        "its first axis is declared dynamic, and the graph would keep the example's length",
        "Compute on the whole tensor or with torch.func.vmap, script the loop, or do not declare "
        "that axis dynamic.",
    )


def _iterate(original: Function, tensor: torch.Tensor) -> Any:
    if tensor.dim() == 0:
        return original(tensor)
    if is_number(shape_of(tensor)[0]):
        _refuse_iteration()
    return iter(tensor.unbind(0))


def _tensor_len(original: Function, tensor: torch.Tensor) -> Any:
    return shape_of(tensor)[0] if tensor.dim() > 0 else original(tensor)


class Elements(list[Any]):
    """What `.tolist()` gives for a vector of dynamic length. Functions may take its tensor."""

    source_tensor: torch.Tensor

    def __iter__(self) -> Iterator[Any]:
        if _C.listening():
            _refuse_iteration()
        return super().__iter__()

    def __len__(self) -> int:
        return shape_of(self.source_tensor)[0] if _C.listening() else super().__len__()

    def __getitem__(self, index: Any) -> Any:
        return self.source_tensor[index].tolist()


def _tolist(original: Function, tensor: torch.Tensor) -> Any:
    if is_fixed(tensor) and _C.has_fixed_sizes(tensor):
        with paused():
            return original(tensor)
    if tensor.dim() == 0:
        return item(tensor)
    if not is_number(shape_of(tensor)[0]):
        return [_tolist(original, row) for row in tensor.unbind(0)]
    # C code reads a list's items unseen, and would keep the example's count of them.
    with paused():
        dtype = torch.float64 if tensor.is_floating_point() else torch.int64
        rows = [row.to("cpu", dtype, copy=True) for row in tensor.detach().unbind(0)]
    for row in rows:
        _C.poison(
            row,
            "Tensor.tolist",
            "the list's length is dynamic, and the graph would keep the example's",
            "Keep the values in a tensor, or do not declare that axis dynamic.",
        )
    elements = Elements(make_number(row) if row.dim() == 0 else row for row in rows)
    elements.source_tensor = tensor.detach().clone()
    return elements


def _item(original: Function, tensor: torch.Tensor) -> Any:
    with paused():
        original(tensor)  # Raises PyTorch's own error unless there is one element.
    return item(tensor)


def _broadcasting(original: Function) -> Function:
    """PyTorch returns a tensor itself if it has the full size, which only the example may have."""

    def broadcast(*tensors: Any) -> Any:
        if not _C.listening() or not all(isinstance(x, torch.Tensor) for x in tensors):
            return original(*tensors)
        shape = _as_size(_C.broadcast_sizes(list(tensors)))
        return tuple(x.expand(shape) for x in tensors)

    return broadcast


def _broadcast_shapes(_: Function, *shapes: Any) -> torch.Size:
    scalar = torch.zeros(())
    return shape_of(torch.broadcast_tensors(scalar, *(scalar.expand(s) for s in shapes))[0])


def install(patches: Patches) -> None:
    patches.set(torch.Tensor, "shape", property(shape_of))
    patches.while_listening(torch.Tensor, "size", _size)
    for owner, name in ((torch.Tensor, "numel"), (torch.Tensor, "nelement"), (torch, "numel")):
        patches.while_listening(owner, name, _numel)
    patches.while_listening(torch.Tensor, "stride", _stride)
    patches.while_listening(torch.Tensor, "new", _new)
    patches.set(torch.Tensor, "nbytes", property(lambda x: x.numel() * x.element_size()))
    patches.callback(_C.set_in_builtin_type, torch.Size, "numel", vars(torch.Size)["numel"])
    _C.set_in_builtin_type(torch.Size, "numel", _size_numel)
    patches.while_listening(builtins, "len", _len)
    patches.while_listening(torch.Tensor, "__len__", _tensor_len)
    patches.while_listening(torch.Tensor, "__iter__", _iterate)
    patches.while_listening(torch.Tensor, "item", _item)
    patches.while_listening(torch.Tensor, "tolist", _tolist)
    patches.while_listening(torch, "broadcast_shapes", _broadcast_shapes)
    for target in _compat.INFER_SIZE:
        patches.while_listening(*target, _broadcast_shapes)
    patches.divert(torch.functional.broadcast_tensors, _broadcasting)
    for name in ("print", "repr"):
        patches.while_listening(builtins, name, unrecorded)
