"""Notes the events of a recording that could hide a wrong graph, for later checks to act on."""

from __future__ import annotations

import dataclasses

import torch

from .. import _C
from .._base import session
from .._sandbox import state as sandbox


@dataclasses.dataclass
class Doubts(session.Part):
    #: The tensors that share their memory with plain NumPy arrays.
    shared_memory: list[torch.Tensor] = dataclasses.field(default_factory=list)
    #: Those that share it with traced arrays.
    array_aliases: list[torch.Tensor] = dataclasses.field(default_factory=list)
    #: Python has had a varying tensor's memory. Only the witness can tell what has come of that.
    has_shown_memory: bool = False
    memory_line: str = ""
    #: Python may have taken a plain value from a weight, which the graph then does not show.
    has_read_weights: bool = False
    #: The model holds an object for which `is` may answer otherwise than in eager PyTorch.
    has_impostors: bool = False
    #: The names of further functions that may do so, such as `id`.
    asked_names: set[str] = dataclasses.field(default_factory=set)
    #: What the conditions of the staged branches vary with, as `_C.varies` says it.
    branches_vary: int = 0
    #: How many conditions have been left out since a plain value beside them settles the branch.
    settled: int = 0
    #: The lines at which an operator's error would be caught.
    handled_lines: dict[str, None] = dataclasses.field(default_factory=dict)

    def note_shared_writes(self) -> None:
        """NumPy can read what PyTorch has written to an array's memory, and the model its files."""
        self.has_shown_memory |= any(map(_C.last_write, self.shared_memory))
        self.has_shown_memory |= sandbox.current().has_read_back()
