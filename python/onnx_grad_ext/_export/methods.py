"""Several methods of one model, as files that share their weights and their state."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .. import _C
from .._capture.capture import lock, modules_of
from .._capture.recording import Recording
from .._compat import pytree
from .._options import disabled, settings
from .._state.places import refusal
from .._state.shared import SharedPlan
from .._witness.comparison import Contradiction, Witness
from .._witness.job import Input, Job
from .._witness.plain import run_in_turn
from . import notices, report
from .files import PathLike, staged_together
from .lowering import lower_quietly, no_collections
from .model import Lowered, save_together
from .request import Request, parse

#: So many times may a method be exported again because another has shown more state.
_MOST_ROUNDS = 32


_Exported = tuple[Lowered, Recording]


def _request(model: Any, name: str, keywords: Mapping[str, Any]) -> Request:
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"each key of methods is the name of a method, not {name!r}")
    if not callable(getattr(model, name, None)):
        raise AttributeError(f"{type(model).__name__} has no method '{name}'")
    if not isinstance(keywords, Mapping):
        raise TypeError(f"methods['{name}'] must be a dict of keywords, as in {{'args': (x,)}}")
    # Calling the module, and not its forward, runs its hooks.
    is_call = name == "forward" and isinstance(model, torch.nn.Module)
    try:
        bound = inspect.signature(torch.onnx.export).bind(
            model if is_call else getattr(model, name), f=None, **keywords
        )
    except TypeError as error:
        raise TypeError(f"methods['{name}']: {str(error).rpartition('() ')[2]}") from None
    bound.apply_defaults()
    given = dict(bound.arguments)
    if not given["export_params"]:
        raise ValueError(
            f"methods['{name}']: the files share their weights, so they must hold them"
        )
    if given["dynamo"]:
        given["training"] = None  # The plain call keeps the model's mode.
    request = parse(given, legacy=not given["dynamo"])
    request.owner = model
    return request


def _job(request: Request, inputs: list[Input]) -> Job:
    arguments = pytree.tree_flatten((request.args, request.kwargs))
    return Job(request.model, *arguments, inputs, modules_of(request.owner), request.plan)


def _compare_after(other: str, earlier: Job, job: Job, recording: Recording) -> None:
    """Compares the graph with the method where that follows a call of another."""
    witness = Witness(recording.program, recording.output_names, recording.result, recording.dtypes)
    try:
        witness.compare_later([earlier, job], run_in_turn(earlier, [job]))
    except Contradiction as found:
        raise refusal("of this model", f"after a call of {other}, {found.problem}") from None


def _export(name: str, requests: Mapping[str, Request], plan: SharedPlan | None) -> _Exported:
    request, failures = requests[name], []

    def share(inputs: list[Input], recording: Recording) -> _C.Sharing:
        if plan is None:
            return _C.Sharing(name, {})
        job = _job(request, inputs)
        for other, each in requests.items() if settings().check else ():
            try:
                if other != name:
                    _compare_after(other, _job(each, each.describe_inputs()), job, recording)
            except _C.ExportError as error:
                failures.append(error)  # Raised here, it would make the export fix dynamic axes.
        return plan.note(name, recording.program, recording.state)

    request.share = share
    lowered, recording = lower_quietly(request)
    if failures:
        raise failures[0]
    recording.checked.clear()  # It holds copies of the state.
    return lowered, recording


def _export_all(requests: Mapping[str, Request]) -> dict[str, _Exported]:
    """Exports each method again, until all were made with the same knowledge of the state.

    A refusal counts only then, since a method may lack state that a later one shows.
    """
    taken = {x.name for each in requests.values() for x in each.describe_inputs()}
    taken.update(name for each in requests.values() for name in each.given["output_names"] or ())
    plan = None if settings().state == "drop" else SharedPlan(taken)
    for request in requests.values():
        request.plan = plan
    done: dict[str, _Exported] = {}
    refused: dict[str, _C.ExportError] = {}
    summaries: dict[str, Any] = {}
    turns = list(requests)
    for _ in range(_MOST_ROUNDS * len(requests)):
        now = plan and plan.summary()
        name = next((x for x in turns if x not in summaries or summaries[x] != now), None)
        if name is None:
            break
        try:
            refused.pop(name, None)
            done[name] = _export(name, requests, plan)
        except _C.ExportError as error:
            refused[name] = error
        summaries[name] = plan and plan.summary()
        turns.append(turns.pop(turns.index(name)))
    else:
        raise refusal("of these methods", "each of their calls shows more of it")
    for name, failure in refused.items():
        raise _C.ExportError(f"{name}: {failure}") from failure.__cause__
    modes = {getattr(each.given["training"], "name", "PRESERVE") for each in requests.values()}
    if plan and len(modes) > 1 and any(name.endswith("training") for name in plan.needed):
        raise _C.ExportError(
            "cannot export these methods: they are to run in different modes, and one of them also "
            "changes the mode.\nCall self.train() or self.eval() at the start of each method."
        )
    return done


@no_collections()
def export_methods(model: Any, methods: Mapping[str, Mapping[str, Any]], folder: PathLike) -> None:
    """Writes `folder/NAME.onnx` for each method, over one file of weights: all of them, or none.

    Each file takes the state that it reads, and gives `NAME.next` for what it writes. With one dict
    of state that starts as zeros, runs of the files in any order equal those calls of the model.

    Args:
        methods: For the name of each method, keywords of `torch.onnx.export`, such as `args`,
            `input_names` and `dynamic_shapes`. Each method must work on the model as it is.
        folder: It is made if it is missing.

    Raises:
        ExportError: A method does something that a graph cannot hold.
    """
    if not isinstance(methods, Mapping) or not methods:
        raise TypeError("methods must be a dict such as {'forward': {'args': (x,)}}")
    requests = {name: _request(model, name, keywords) for name, keywords in methods.items()}
    paths = [Path(folder, f"{name}.onnx") for name in requests]
    with (
        lock,
        disabled(),
        contextlib.closing(_C.NewFolders(folder)),
        staged_together(paths) as files,
    ):
        done = _export_all(requests)
        for name, (lowered, recording) in done.items():
            with report.written(requests[name]) as page:
                page.describe(lowered, recording)
            notices.warn([f"in {name}, {text}" for text in lowered["warnings"]])
        save_together([(done[name][0], requests[name].given) for name in requests], files)
