"""Tensor methods whose C++ binding hides work from the recorder, or uses the example's sizes."""

from __future__ import annotations

import threading
from typing import Any

import torch

from .. import _C, _compat
from .numbers import example_of, is_number
from .patches import Function, Patches, paused, refuse, unrecorded

_real_data: Any = _compat.TensorBase.data
_real_grad: Any = _compat.TensorBase.grad


class _Reads(threading.local):
    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []


#: The tensors that require no gradient, and whose `.grad` the present recording has read.
needless_grad_reads = _Reads()


def _get_data(tensor: torch.Tensor) -> Any:
    alias = _real_data.__get__(tensor)
    if _C.listening():
        _C.bind_detached(alias, tensor)
    return alias


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    if _C.listening():
        _C.set_data(tensor, data)
    else:
        _real_data.__set__(tensor, data)


def _get_grad(tensor: torch.Tensor) -> Any:
    grad = _real_grad.__get__(tensor)
    if grad is None and not tensor.requires_grad and _C.listening():
        needless_grad_reads.tensors.append(tensor)
    return grad


def _set_grad(tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
    if _C.listening():
        _C.watch(tensor)
    _real_grad.__set__(tensor, grad)


def _contiguous(original: Function, tensor: torch.Tensor, **kwargs: Any) -> Any:
    # Where nothing is to be done, the binding talks to the tracer itself.
    if not tensor.is_contiguous(**kwargs):
        return original(tensor, **kwargs)
    # A dynamic size of 1 may be the only reason, which reshape takes into account.
    lucky = any(is_number(size) and example_of(size) == 1 for size in tensor.shape)
    return tensor.reshape(tensor.shape) if lucky and not tensor.is_leaf else tensor


def _holds_tensors(data: Any) -> bool:
    if hasattr(data, "source_tensor"):
        return True
    return isinstance(data, list | tuple) and any(
        isinstance(item, torch.Tensor) or _holds_tensors(item) for item in data
    )


def _assemble(data: Any, like: torch.Tensor, depth: int = 0) -> torch.Tensor:
    data = getattr(data, "source_tensor", data)
    if isinstance(data, torch.Tensor):
        part = data.detach().to(like.device, like.dtype, copy=True)
        return part.reshape(()) if depth == like.dim() else part
    if _holds_tensors(data):
        return torch.stack([_assemble(item, like, depth + 1) for item in data])
    return torch.tensor(data, dtype=like.dtype, device=like.device)


def _plain(data: Any) -> Any:
    if is_number(data):
        return torch.Tensor.item(data)
    return [_plain(item) for item in data] if isinstance(data, list | tuple) else data


def _from_data(position: int) -> Function:
    """For torch.tensor and its kin, which read the tensors within a list as plain numbers."""

    def make(original: Function, *args: Any, **kwargs: Any) -> Any:
        data = args[position] if len(args) > position else None
        if not is_number(data) and not _holds_tensors(data):
            return original(*args, **kwargs)
        with paused():
            like = original(*args[:position], _plain(data), *args[position + 1 :], **kwargs)
        return _assemble(data, like).requires_grad_(like.requires_grad)

    return make


def _with_tensor_indices(index: Any) -> Any:
    def convert(part: Any) -> Any:
        flat = isinstance(part, list) and (
            hasattr(part, "source_tensor") or any(map(is_number, part))
        )
        return torch.tensor(part) if flat else part

    return tuple(map(convert, index)) if isinstance(index, tuple) else convert(index)


def _get_item(original: Function, tensor: torch.Tensor, index: Any) -> Any:
    return original(tensor, _with_tensor_indices(index))


def _is_basic(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.dim() == 0 and part.dtype not in (torch.bool, torch.uint8)
    if part is None or part is Ellipsis or isinstance(part, slice):
        return True
    return (
        not isinstance(part, bool) and hasattr(part, "__index__") and not hasattr(part, "__len__")
    )


def _split_index(tensor: torch.Tensor, parts: tuple[Any, ...]) -> tuple[Any, list[Any]]:
    """The view that the basic parts of an index select, and the tensors that index into that."""
    parts = tuple(p if _is_basic(p) else torch.as_tensor(p, device=tensor.device) for p in parts)

    def width(part: Any) -> int:
        if part is None or part is Ellipsis:
            return 0
        is_mask = not _is_basic(part) and part.dtype in (torch.bool, torch.uint8)
        return int(part.dim()) if is_mask else 1

    basic: list[Any] = []
    indices: list[Any] = []
    for part in parts:
        if not _is_basic(part):
            basic += [slice(None)] * width(part) or [None]
            indices.append(part if part.dim() > 0 else part.unsqueeze(0))
            continue
        basic.append(part)
        if part is Ellipsis:
            indices += [None] * (tensor.dim() - sum(map(width, parts)))
        elif part is None or isinstance(part, slice):
            indices.append(None)
    return tensor[tuple(basic)], indices


def _set_item(original: Function, tensor: torch.Tensor, index: Any, value: Any) -> None:
    index = _with_tensor_indices(index)
    parts = index if isinstance(index, tuple) else (index,)
    if is_number(value):
        value = value.to(tensor.dtype, copy=True)
    if not isinstance(value, torch.Tensor):
        original(tensor, index, value)
    elif all(map(_is_basic, parts)):
        view = tensor[index]
        while value.dim() > view.dim():
            value = value.squeeze(0)
        view.copy_(value)
    elif _C.has_fixed_sizes(value):
        original(tensor, index, value)
    else:
        view, indices = _split_index(tensor, parts)
        torch.ops.aten.index_put_.default(view, indices, value)


def fresh_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A leaf with memory of its own, which requires a gradient if the tensor does."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _deep_copy(_: Function, tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
    return memo.setdefault(id(tensor), fresh_copy(tensor))


def _refuse_raw_access(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if _C.varies(tensor) & ~_C.WITH_WEIGHTS:
        refuse(
            f"Tensor.{original.__name__}",
            "code outside PyTorch gets the tensor's memory, and cannot be followed",
            "Write that step with PyTorch's operators.",
        )
    return original(tensor, *args, **kwargs)


def keep_from_being_a_sequence(kind: type = torch.Tensor) -> None:
    """Replacing __getitem__ makes tensors sequences to C code, also once it is put back.

    torch.tensor would then fail on a list of scalar tensors.
    """
    _C.clear_item_slots(kind)
    subclass: type
    for subclass in kind.__subclasses__():
        if not {"__getitem__", "__setitem__"} & vars(subclass).keys():
            keep_from_being_a_sequence(subclass)


def install(patches: Patches) -> None:
    needless_grad_reads.tensors = []
    patches.callback(setattr, needless_grad_reads, "tensors", [])
    patches.set(torch.Tensor, "data", property(_get_data, _set_data))
    patches.set(torch.Tensor, "grad", property(_get_grad, _set_grad, _real_grad.__delete__))
    patches.while_listening(torch.Tensor, "contiguous", _contiguous)
    patches.while_listening(torch.Tensor, "__getitem__", _get_item)
    patches.while_listening(torch.Tensor, "__setitem__", _set_item)
    patches.while_listening(torch.Tensor, "__deepcopy__", _deep_copy)
    patches.while_listening(torch.Tensor, "new_tensor", _from_data(1))
    for name in ("tensor", "as_tensor", "asarray"):
        patches.while_listening(torch, name, _from_data(0))
    for name in ("__repr__", "__format__"):
        patches.while_listening(torch.Tensor, name, unrecorded)
    for name in ("__dlpack__", "apply_", "map_", "map2_"):
        patches.while_listening(torch.Tensor, name, _refuse_raw_access)
