"""The further arguments that `options(examples=...)` gives to the witness."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from .. import _C
from .._compat import pytree
from .job import Job


def _misfit(job: Job, leaves: list[Any]) -> str | None:
    """How further arguments differ from the example in what a file cannot vary."""
    inputs = {each.position: each for each in job.inputs}
    for position, (given, own) in enumerate(zip(leaves, job.leaves, strict=True)):
        each = inputs.get(position)
        if each is None or each.is_number:
            if type(given) is not type(own) or (each is None and given is not own and given != own):
                return f"it has {given!r} for {own!r}"
        elif not isinstance(given, torch.Tensor) or (given.dtype, given.dim()) != (
            own.dtype,
            own.dim(),
        ):
            return f"'{each.name}' is no {own.dtype} tensor with {own.dim()} axes"
        elif any(given.size(a) != own.size(a) for a in range(own.dim()) if a not in each.dynamic):
            return f"'{each.name}' has another size on an axis that is not dynamic"
    return None


def jobs_for(job: Job, examples: Iterable[Any]) -> list[Job]:
    jobs, (_, kwargs) = [], pytree.tree_unflatten(job.leaves, job.structure)
    for number, args in enumerate(examples):
        leaves, structure = pytree.tree_flatten((args, dict(kwargs)))
        same = structure == job.structure
        if problem := _misfit(job, leaves) if same else "its arguments have another structure":
            raise _C.ExportError(
                f"cannot check this model on examples[{number}]: {problem}.\nGive arguments like "
                "the example's, and declare the axes that vary as dynamic."
            )
        for each in (each for each in job.inputs if not each.is_number):
            wanted = job.leaves[each.position].requires_grad
            leaves[each.position] = leaves[each.position].detach().requires_grad_(wanted)
        jobs.append(dataclasses.replace(job, leaves=leaves))
    return jobs
