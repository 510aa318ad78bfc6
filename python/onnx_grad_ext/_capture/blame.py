"""Says why a search has failed, with the line that is to blame."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Sequence
from typing import Any

import torch

from .. import _C, _compat
from .._base import environment, origin
from .._base.ledger import Reason, Restart
from .._base.patches import problem_and_advice
from .._numpy.array import TracedArray
from .._state.places import refusal
from .._state.plan import Plan
from .._witness.comparison import Contradiction
from .._witness.job import Job
from .._witness.plain import Log, run_plainly
from .recording import Guard, Lessons, Recording, record_once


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
    with contextlib.suppress(Exception, Restart), environment.quiet():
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


def not_followed(error: Exception) -> _C.ExportError:
    places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    summary = str(error).partition("\n")[0]
    if TracedArray.__name__ in summary:
        made = _C.ExportError(
            f"cannot export this NumPy call: compiled code needs a plain array ({summary}).\n"
            f"  {origin.describe(reversed(places))}\n"
            "Write this step with PyTorch's operators, or move it out of the exported model."
        )
    else:
        made = _C.ExportError(
            "cannot export this model: it works in eager PyTorch, but this line cannot take a "
            f"value that only run time knows ({type(error).__name__}: {summary}).\n"
            f"  {origin.describe(reversed(places))}\nWrite it with PyTorch's operators. For a "
            "whole number, operator.index() gives the example's, with a check at run time."
        )
    made.__cause__ = error
    return made


def not_carried(found: Contradiction, plan: Plan, guards: Sequence[Guard]) -> _C.ExportError:
    strays = f". It changes {', '.join(plan.strays)}, which no tensor can hold"
    kinds = sorted({type(x.owner).__name__ for x in plan.places.values() if x.owner})
    line = guards[0].location if guards and not found.line else found.line
    whose = f"of {' and '.join(kinds) or 'this model'}"
    return refusal(whose, f"{found}{strays if plan.strays else ''}", line)


def refuse_guards(recording: Recording) -> None:
    problems = [(f"the file would fail unless {x.text}", x.location) for x in recording.guards]
    handled = "the model would catch an error here, and the file cannot"
    for problem, location in problems + [(handled, line) for line in recording.handled_lines]:
        raise _C.ExportError(
            f"cannot export this model under strict=True: {problem}.\n  {location}\n"
            "Write this with PyTorch's operators, such as torch.where, or leave strict out."
        )


def no_probe(line: str) -> _C.ExportError:
    return _C.ExportError(
        "cannot export this model: Python gets a computed tensor's memory, or reads back a "
        "file, and no valid input was found on which to check what comes of that.\n"
        + (f"  {line}\n" if line else "")
        + "Give other inputs, of other sizes too, in onnx_grad_ext.options(examples=...)."
    )


def reason_for(failure: Exception) -> Reason:
    """For the guards that replace the branches and loops of a graph that has failed."""
    if isinstance(failure, _C.ExportError):
        line = "\n".join(x for x in str(failure).splitlines() if x.startswith(" "))
        return Reason(*problem_and_advice(failure), line)
    advice = "Write the branch with torch.where."
    if isinstance(failure, Contradiction):
        return Reason(
            "with its branches, the graph differs from eager PyTorch", advice, failure.line
        )
    places = [(frame.f_code, line) for frame, line in traceback.walk_tb(failure.__traceback__)]
    problem = f"a result of a branch or a loop raises {type(failure).__name__}"
    return Reason(problem, advice, origin.describe(reversed(places)))
