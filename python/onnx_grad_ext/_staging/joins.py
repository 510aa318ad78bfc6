"""What the paths of one construct have shown about how a value can be joined.

The stager joins tensors with tensors, numbers with numbers, and lists of either. For anything more,
all paths must translate the value alike: a list of tuples as its columns, a number as a tensor. So
each value is noted under its *path* from the slot, and a trial that changes the plan for one starts
the construct again.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .._control.sites import Site
from .._values import numbers
from . import columns, mixed
from .absent import Records, Run
from .columns import LEAF, NOTHING, Layout


class StartAgain(BaseException):
    """A trial has shown something new about what a construct changes.

    Its argument is the construct, if that is not the innermost.
    """


@dataclasses.dataclass
class Join:
    """For one path."""

    site: Site
    #: For a list: its lengths, with None for a dynamic one, and what its items share.
    lengths: set[int | None] = dataclasses.field(default_factory=set)
    layouts: set[Layout | None] = dataclasses.field(default_factory=set)
    has_holes: bool = False
    #: Whether its items are known to have one shape.
    is_even: bool = True
    #: For a leaf: the dtypes of its numbers, and the types of its tensors without axes.
    numbers: set[torch.dtype] = dataclasses.field(default_factory=set)
    tensors: set[tuple[torch.dtype, torch.device]] = dataclasses.field(default_factory=set)
    was_mixed: bool = False

    @property
    def is_loose(self) -> bool:
        """Whether the list's length differs from path to path."""
        return len(self.lengths) > 1 or None in self.lengths

    @property
    def layout(self) -> Layout | None:
        """If the list is joined by its columns."""
        found = self.layouts - {NOTHING} or self.layouts
        if not self.is_loose or len(found) != 1 or (found == {LEAF} and not self.has_holes):
            return None
        return next(iter(found))

    @property
    def could_mix(self) -> bool:
        if not self.numbers or len(self.tensors) != 1:
            return False
        return mixed.can_hold(next(iter(self.tensors))[0], self.numbers)

    @property
    def tensor_type(self) -> tuple[torch.dtype, torch.device] | None:
        """If its numbers are joined as tensors."""
        return next(iter(self.tensors)) if self.could_mix and mixed.is_on(self.site) else None

    @property
    def is_mixed(self) -> bool:
        return self.was_mixed or self.tensor_type is not None

    def note_list(self, parts: list[Any]) -> None:
        before, had_others = (self.layout, self.is_loose and mixed.is_on(self.site)), self.lengths
        is_dynamic = any(type(x) in (Run, Records) for x in parts)
        self.lengths = self.lengths | {None if is_dynamic else len(parts)}
        if parts:
            layout, has_holes = columns.shared_layout(parts, nests=columns.can_nest()) or (
                None,
                False,
            )
            self.layouts.add(layout)
            self.has_holes |= has_holes
        if had_others and before != (self.layout, self.is_loose and mixed.is_on(self.site)):
            raise StartAgain

    def note_leaf(self, value: Any) -> None:
        before, had_numbers = (self.tensor_type, self.is_mixed), bool(self.numbers)
        # The tensors of a branch's earlier paths need no change, but a loop has passed its own on.
        had_others = had_numbers or (bool(self.tensors) and self.site.is_loop)
        if type(value) is Run and value.of_numbers:
            self.numbers.add(value.tensor.dtype)
        elif columns.is_scalar(value):
            self.numbers.add(numbers.DTYPES[type(numbers.example_of(value))])
        else:
            tensor: Tensor = value.tensor if type(value) is Run else value
            if tensor.dim() == (type(value) is Run):
                self.tensors.add((tensor.dtype, tensor.device))
            self.was_mixed |= value.is_mixed if type(value) is Run else mixed.is_mixed(value)
        if had_others and before != (self.tensor_type, self.is_mixed):
            raise StartAgain

    def promoted(self, value: Any) -> Any:
        like = self.tensor_type
        if like is not None and type(value) is Run and value.of_numbers:
            rows = value.tensor.to(like[1], like[0])
            return dataclasses.replace(value, tensor=rows, of_numbers=False)
        return mixed.as_tensor(value, like) if like and columns.is_scalar(value) else value
