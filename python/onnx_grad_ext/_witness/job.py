"""One call of a model, with the arguments that are the inputs of its graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._state.plan import Plan

Axes = dict[int, str]


@dataclasses.dataclass
class Input:
    #: Among the leaves of (args, kwargs).
    position: int
    name: str
    dynamic: Axes = dataclasses.field(default_factory=dict)
    #: The dynamic axes that may be fixed instead, if the model needs that.
    optional: set[int] = dataclasses.field(default_factory=set)
    is_number: bool = False
    #: The `torch.export.Dim` of each dynamic axis that has one.
    dims: dict[int, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Job:
    model: Any
    #: Of (args, kwargs).
    leaves: list[Any]
    structure: Any
    inputs: Sequence[Input]
    modules: Mapping[str, torch.nn.Module]
    plan: Plan | None
    #: Whether libtorch runs the graph, whose kernels then stand for its factorisations.
    for_libtorch: bool = False
    #: A file's inputs lie in memory in order, whatever the example does.
    layout: torch.memory_format = torch.contiguous_format
    #: Which eigenvectors and singular vectors are negated, against the graph's convention.
    sign_pattern: int = 0
    #: Empty until a run has let out what the model prints and logs.
    said: list[bool] = dataclasses.field(default_factory=list)

    def roots(self) -> tuple[Any, ...]:
        return self.model, self.leaves[:], list(self.modules.values())

    def copy_of(self, value: Any) -> Any:
        """For the model, which is free to change its inputs."""
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone(memory_format=self.layout).requires_grad_(value.requires_grad)

    def is_in_order(self) -> bool:
        """Whether the model gets its inputs laid out in memory as the example's are."""
        tensors = [x for x in self.values if isinstance(x, torch.Tensor)]
        return self.layout == torch.preserve_format or all(x.is_contiguous() for x in tensors)

    def with_inputs(self, values: Sequence[Any]) -> Job:
        given = {each.position: value for each, value in zip(self.inputs, values, strict=True)}
        leaves = [given.get(position, leaf) for position, leaf in enumerate(self.leaves)]
        return dataclasses.replace(self, leaves=leaves)

    @property
    def values(self) -> list[Any]:
        return [self.leaves[each.position] for each in self.inputs]
