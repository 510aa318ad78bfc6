"""Tensor methods and factories whose binding hides work from the recorder."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from collections import deque
from typing import Any

import numpy as np
import torch
import torch.backends.opt_einsum
from torch import Tensor

from .. import _C, _compat
from .._base import origin, session
from .._base.patches import Function, Patches, paused, refuse, when_listening
from .._control import escapes, questions, sites
from .._control.doubts import Doubts
from .._staging import grads, listing
from .._staging.grads import GradNotes
from .._staging.history import History
from .._values import bindings
from .._values.numbers import as_tensor, is_number, typed_example


def _get_data(func: Function, tensor: Tensor) -> Any:
    alias = func(tensor)
    _C.bind_detached(alias, tensor)
    History.now().data_aliases.append(alias)
    return alias


def _set_data(_: Function, tensor: Tensor, data: Tensor) -> None:
    _C.watch(tensor)
    _C.set_data(tensor, data)
    History.now().data_aliases.append(tensor)


def _get_grad(func: Function, tensor: Tensor) -> Any:
    grads.check_not_lost(tensor)
    grad = func(tensor)
    if grad is None and not tensor.requires_grad:
        GradNotes.now().needless_grad_reads.append(tensor)
    return grads.read(tensor, grad)


def _of_history(name: str, func: Function, tensor: Tensor) -> Any:
    """After a branch the answer may differ by the path. PyTorch's own code gets the graph's."""
    entry = History.now().partly_tracked.get((id(tensor), name))
    if entry and not origin.is_framework(sites.line_at_hand()[0]):
        if questions.may_help():
            session.ledger().restart()
        problem = f"`{name}` is read of a tensor for which it differs by the path"
        sites.fail(entry[1], problem, for_good=False)
    return func(tensor)


def _set_grad(func: Function, tensor: Tensor, *grad: Tensor | None) -> None:
    _C.watch(tensor)
    GradNotes.now().lost_grads.pop(id(tensor), None)
    grads.note_replaced(tensor)
    func(tensor, *grad)


def is_assembled(data: Any) -> bool:
    """Whether data holds something that PyTorch would read as plain numbers."""
    if hasattr(data, "source_tensor"):
        return True
    return isinstance(data, list | tuple) and any(
        isinstance(item, Tensor) or is_assembled(item) for item in data
    )


def _assemble(data: Any, like: Tensor, depth: int = 0) -> Tensor:
    data = as_tensor(data, like.dtype) if is_number(data) else getattr(data, "source_tensor", data)
    if isinstance(data, Tensor):
        part = data.detach().to(like.device, like.dtype, copy=True)
        return part.reshape(()) if depth == like.dim() else part
    if is_assembled(data):
        return torch.stack([_assemble(item, like, depth + 1) for item in data])
    return torch.tensor(data, dtype=like.dtype, device=like.device)


def _examples(data: Any) -> Any:
    if is_number(data):
        return typed_example(data)
    if hasattr(data, "source_tensor"):
        return data.source_tensor.tolist() if issubclass(type(data), list) else np.asarray(data)[()]
    return [_examples(item) for item in data] if isinstance(data, list | tuple) else data


def from_data(func: Function, *args: Any, **kwargs: Any) -> Any:
    """For torch.tensor and its kin."""
    position = int(func is Tensor.new_tensor or func is Tensor.new)
    if len(args) == position and "data" in kwargs:
        args = (*args, kwargs.pop("data"))
    data = args[position] if len(args) > position else None
    if type(data) in (list, tuple, deque) and session.is_open() and session.current().has_runs:
        data = listing.as_data(data)
        args = (*args[:position], data, *args[position + 1 :])
    if not is_assembled(data):
        return func(*args, **kwargs)
    if func in (torch.as_tensor, torch.asarray) and isinstance(data, np.ndarray):
        return func(data.source_tensor, *args[1:], **kwargs)  # type: ignore[attr-defined]
    with paused():
        like = func(*args[:position], _examples(data), *args[position + 1 :], **kwargs)
    with _compat.no_torch_function():
        return _assemble(data, like).requires_grad_(like.requires_grad)


def _sizes_in(args: tuple[Any, ...]) -> Any:
    """The arguments of an older constructor, if they are sizes of which one is dynamic."""
    shape = args[0] if len(args) == 1 and isinstance(args[0], torch.Size) else args
    return shape if any(map(is_number, shape)) else None


def _new(func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if shape := _sizes_in(args):
        return bindings.call(Tensor.new_empty, (tensor, shape), kwargs)
    return from_data(func, tensor, *args, **kwargs)


def construct(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """For torch.Tensor(...) and torch.LongTensor(...), which no mode sees."""
    if shape := _sizes_in(args):
        return kind(**kwargs).new_empty(shape)
    return from_data(kind, *args, **kwargs)


def fresh_copy(tensor: Tensor) -> Tensor:
    """A leaf with memory of its own, which requires a gradient if the tensor does."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _deep_copy(_: Function, tensor: Tensor, memo: dict[int, Any]) -> Any:
    return memo.setdefault(id(tensor), fresh_copy(tensor))


def _refuse_raw_access(func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not escapes.is_fixed(tensor):
        refuse(
            f"Tensor.{func.__name__}",
            "code outside PyTorch gets the tensor's memory, and cannot be followed",
            "Write that step with PyTorch's operators.",
        )
    return func(tensor, *args, **kwargs)


def _show_memory(func: Function, tensor: Tensor) -> Any:
    if not escapes.is_fixed(tensor) or not _C.has_fixed_sizes(tensor):
        Doubts.now().has_shown_memory, Doubts.now().memory_line = True, origin.location()
    return func(tensor)


def _save(original: Function, value: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    """Nothing comes of a file unless the model reads it back, which the sandbox notices."""
    is_file = isinstance(f, str | os.PathLike | io.BufferedWriter)
    with paused() if is_file else contextlib.nullcontext():
        return original(value, f, *args, **kwargs)


def install(patches: Patches) -> None:
    patches.divert(torch.save, when_listening(_save))


def _einsum(_: Function, equation: str, *operands: Any) -> Any:
    """PyTorch searches for an order by the sizes. The example's will do, as no value changes."""
    tensors = list(operands[0] if isinstance(operands[0], list | tuple) else operands)
    search, path = torch.backends.opt_einsum, None
    if len(tensors) > 2 and search.enabled:
        with paused():
            pairs = search.get_opt_einsum().contract_path(
                equation, *tensors, optimize=search.strategy
            )[0]
        path = [i for pair in pairs for i in pair]
    return bindings.call(torch.ops.aten.einsum.default, (equation, tensors), {"path": path})


_data: Any = Tensor.data
_grad: Any = Tensor.grad
_OF_HISTORY = "requires_grad", "grad_fn", "is_leaf"

HANDLERS: dict[Any, Function] = {
    _data.__get__: _get_data,
    _data.__set__: _set_data,
    _grad.__get__: _get_grad,
    **{getattr(Tensor, name).__get__: functools.partial(_of_history, name) for name in _OF_HISTORY},
    _grad.__set__: _set_grad,
    _grad.__delete__: _set_grad,
    Tensor.new: _new,
    torch.einsum: _einsum,
    Tensor.data_ptr: _show_memory,
    **dict.fromkeys(_compat.BOOKKEEPING, functools.partial(_of_history, _compat.VERSION)),
    **dict.fromkeys((Tensor.is_conj, Tensor.is_neg), functools.partial(_of_history, "is_conj")),
    Tensor.storage_offset: _show_memory,
    Tensor.untyped_storage: _show_memory,
    Tensor.__deepcopy__: _deep_copy,
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor), from_data),
    **dict.fromkeys(
        (Tensor.__dlpack__, Tensor.apply_, Tensor.map_, Tensor.map2_), _refuse_raw_access
    ),
}
