"""A `.grad` that is None in some runs of the graph.

The real `.grad` is then a tensor, and the session knows on what condition that exists. Reading it
is a branch. Adding to it needs none: where it does not exist, zeros stand for it.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._base import origin, session
from .._control import sites
from .absent import Maybe, load


@dataclasses.dataclass
class GradNotes(session.Part):
    #: The ids of the tensors whose `.grad` Python has read, and of those whose it had replaced.
    read_grads: set[int] = dataclasses.field(default_factory=set)
    replaced_grads: set[int] = dataclasses.field(default_factory=set)
    #: For each `.grad` that only some runs have, by its id: a Maybe.
    optional_grads: dict[int, Any] = dataclasses.field(default_factory=dict)
    optional_leaves: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    #: By their ids, the tensors whose `.grad` the paths of a site do not agree on.
    lost_grads: dict[int, tuple[Tensor, sites.Site]] = dataclasses.field(default_factory=dict)
    #: The tensors that require no gradient, and whose `.grad` has been read.
    needless_grad_reads: list[Tensor] = dataclasses.field(default_factory=list)


def check_not_lost(tensor: Any) -> None:
    if lost := GradNotes.now().lost_grads.get(id(tensor)):
        problem = "a `.grad` is used that only some of its paths set"
        sites.fail(lost[1], problem, "Use torch.autograd.grad instead.", for_good=False)


def as_maybe(grad: Tensor | None) -> Any:
    """A Maybe, if only run time knows whether it exists."""
    return GradNotes.now().optional_grads.get(id(grad), grad) if _C.listening() else grad


def made_optional(leaf: Tensor, present: Any, value: Tensor) -> Tensor:
    """A tensor of its own, for the leaf's `.grad`."""
    with _compat.no_torch_function():
        grad = value.clone()
    GradNotes.now().optional_grads[id(grad)] = Maybe(present, grad)
    GradNotes.now().optional_leaves[id(leaf)] = leaf
    return grad


def or_zeros(grad: Any) -> Tensor:
    if type(grad) is not Maybe:
        return grad  # type: ignore[no-any-return]
    return torch.where(grad.present.tensor.to(grad.value.device), grad.value, 0)


def will_accumulate(leaves: Iterable[Tensor]) -> None:
    with _compat.no_torch_function():
        for leaf in leaves:
            if type(grad := as_maybe(leaf.grad)) is Maybe:
                _C.watch(leaf)
                leaf.grad = or_zeros(grad)


def note_replaced(tensor: Tensor) -> None:
    if session.current().depth == session.current().depth_of_call:
        GradNotes.now().replaced_grads.add(id(tensor))


def read(tensor: Tensor, grad: Tensor | None) -> Any:
    """What Python gets for a `.grad`. zero_grad does the same whether it exists or not."""
    present, caller = GradNotes.now(), next(origin.frames(), sys._getframe())
    if caller.f_code.co_name == "zero_grad" and origin.is_framework(caller.f_code.co_filename):
        if caller.f_locals.get("set_to_none"):
            note_replaced(tensor)
        return grad
    if id(tensor) not in present.replaced_grads:
        present.read_grads.add(id(tensor))
    return load(as_maybe(grad))
