"""Real tensors for the results of a branch or a loop.

The real autograd graph has only the example's path. A bridge adds edges to the tensors that other
paths use, so that the engine visits them too. It passes them zeros: the graph has the true values.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._base.patches import paused


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """The recorder sees neither what runs inside, nor its backward."""
    first = _C.next_node_number()
    try:
        with paused():
            yield
    finally:
        _C.note_unseen(first, _C.next_node_number())


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, *sources: Tensor) -> Tensor:
        context.sources = sources
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        sources = context.sources
        with unseen():
            return gradient, *(_bridge(torch.zeros_like(x), [gradient, *sources]) for x in sources)


def _bridge(value: Tensor, sources: Sequence[Tensor]) -> Tensor:
    bridged: Tensor = _Bridge.apply(value, *sources)
    return bridged


def _with_history(value: Tensor, sources: Sequence[Tensor]) -> Tensor:
    return _bridge(value, [*sources] or [torch.zeros((), requires_grad=True)])


def bound_copy(item: _C.Item, value: Tensor, candidates: Sequence[Tensor]) -> Tensor:
    """A new tensor with these elements, which stands for the item."""
    requires_grad, is_leaf = item.autograd()
    sources = item.sources(candidates) if requires_grad and not is_leaf else []
    with unseen(), torch.enable_grad():
        if requires_grad and not is_leaf:
            copy = _with_history(value, sources)
        else:
            copy = value.detach().clone().requires_grad_(requires_grad)
    item.bind(copy)
    return copy


def align(tensor: Tensor, sources: Sequence[Tensor]) -> None:
    """For an older tensor that some path writes to: gives it the history that its variable has."""
    item = _C.Item.known_for(tensor)
    requires_grad, is_leaf = item.autograd() if item else (False, True)
    if not requires_grad or (is_leaf and not tensor.is_leaf):
        return
    _C.will_write(tensor)
    with unseen(), torch.enable_grad(), _compat.keeping_version(tensor):
        if is_leaf:
            tensor.requires_grad_()
        elif not (tensor.is_leaf and tensor.requires_grad):
            tensor.copy_(_with_history(tensor, [x for x in sources if x is not tensor]))
