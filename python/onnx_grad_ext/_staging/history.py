"""Where the real autograd graph, which has only the example's path, may differ from the file's."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._base import session
from .._base.patches import paused, refuse
from .._control.doubts import Doubts
from .._control.sites import Site


@dataclasses.dataclass
class History(session.Part):
    #: What `.data` has given or been given.
    data_aliases: list[Tensor] = dataclasses.field(default_factory=list)
    #: The sites whose paths use different weights. In the graph all of those get a gradient.
    uneven: list[Site] = dataclasses.field(default_factory=list)
    #: By their ids, the tensors that only some paths of a site use.
    partly_used: dict[int, tuple[Tensor, Site]] = dataclasses.field(default_factory=dict)
    #: The results whose elements lie in another order on some paths, by their number.
    layouts: dict[int, Site] = dataclasses.field(default_factory=dict)
    #: By the id of a site's result and a name, such as `requires_grad`, what differs by the path.
    partly_tracked: dict[Any, tuple[Tensor, Site]] = dataclasses.field(default_factory=dict)


def nodes_behind(outputs: Sequence[torch.Tensor]) -> Iterator[Any]:
    waiting: list[Any] = list({y.grad_fn for y in outputs} - {None})
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        fresh = {following for following, _ in node.next_functions} - {None} - seen
        seen |= fresh
        waiting += fresh


def refuse_overwritten(outputs: Sequence[torch.Tensor]) -> bool:
    """Autograd does not notice a write through `.data`, and computes with the new values.

    Returns whether there has been any such write.
    """
    latest = max(map(_C.last_write, History.now().data_aliases), default=0)
    for node in nodes_behind(outputs) if latest else ():
        number = _compat.sequence_number(node)
        with paused():
            saved = _compat.saved_by(node) if number < latest else []
        if any(_C.last_write(tensor) > number for tensor in saved):
            refuse(
                "this gradient",
                f"a tensor that {node.name()} has saved is then changed through .data or NumPy",
                "Change a clone(), or take the gradient before the write.",
            )
    return latest > 0


def saves_a_rewritten_array(outputs: Sequence[Tensor], written: Sequence[Tensor]) -> bool:
    """Whether autograd holds one of these tensors through NumPy, which may overwrite it unseen."""
    with paused():
        arrays = {x.data_ptr() for x in Doubts.now().array_aliases}
        shared = arrays and arrays & {x.data_ptr() for x in written if x.layout == torch.strided}
        nodes = nodes_behind(outputs) if shared else ()
        return any(x.data_ptr() in shared for node in nodes for x in _compat.saved_by(node))
