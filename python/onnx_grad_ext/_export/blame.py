"""Looks for the line that has made the graph differ from the model."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from .. import _C, _compat
from .._record import environment, origin
from .._record.session import RecordAgain
from .._witness.comparison import Contradiction
from .._witness.plain import Job, Log, run_plainly
from .recording import Lessons, record_once


def _logging_to(entries: list[tuple[Any, ...]]) -> Log:
    def log(result: torch.Tensor) -> None:
        with _compat.no_torch_function():
            total = result.detach().nan_to_num().sum(dtype=torch.float64).item()
            entries.append((origin.location(), tuple(result.shape), f"{total:.5g}"))

    return log


def _where_the_runs_part(job: Job, lessons: Lessons) -> str:
    """The first line that computes, in a plain run, what it does not in a recording."""
    plain: list[tuple[Any, ...]] = []
    recorded: list[tuple[Any, ...]] = []
    run_plainly(job, log=_logging_to(plain))
    with record_once(job, lessons, None, _logging_to(recorded)):
        known = set(recorded)
    return next((entry[0] for entry in plain if entry not in known), "")


def _where_the_graphs_part(example: Job, other: Job, lessons: Lessons) -> str:
    """A graph that has kept nothing of its example is the same for another."""
    outlines = []
    for job in (example, other):
        with record_once(job, lessons, None) as recording:
            outlines.append(_C.outline(recording.program))
    known = {content for content, _ in outlines[1]}
    return next((line for content, line in outlines[0] if content not in known), "")


def explain(found: Contradiction, example: Job, lessons: Lessons) -> _C.ExportError:
    line = ""
    with contextlib.suppress(Exception, RecordAgain), environment.quiet():
        if found.job is not example:
            line = _where_the_graphs_part(example, found.job, lessons)
        line = line or _where_the_runs_part(found.job, lessons)
    line = line or found.line
    return _C.ExportError(
        f"cannot export this model: {found}.\n"
        + (f"  {line}\n" if line else "")
        + "Something reaches that line unseen, such as a tensor's memory that other code reads or "
        "writes. Compute it with PyTorch's operators. If the difference is harmless, and the model "
        "takes no tensor's memory, export under onnx_grad_ext.options(check=False)."
    )
