"""From a call of a model to a checked graph: as many recordings as it takes, and the witness."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _C
from .._compat import pytree
from .._numpy.array import TracedArray
from .._options import settings
from .._record import environment, origin
from .._record.heap import is_uninitialised
from .._record.session import RecordAgain
from .._sandbox.run import EffectError
from .._staging.sites import Sites, log
from .._state.places import refusal
from .._state.plan import Plan
from .._witness.comparison import Contradiction, Witness
from .._witness.plain import Job, run_plainly
from .blame import explain
from .recording import Guard, Lessons, Recording, record_once
from .signature import Input, check_nesting

#: Hooks are seen by all threads, so exports take turns.
lock = threading.RLock()
#: After so many, the search for pieces that can be staged ends, and decisions are guarded.
MOST_RECORDINGS = 100


def modules_of(model: Any) -> dict[str, torch.nn.Module]:
    model = getattr(model, "__self__", model) if not isinstance(model, torch.nn.Module) else model
    return {"": model} if isinstance(model, torch.nn.Module) else {}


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


def _examples(job: Job, kwargs: Mapping[str, Any]) -> list[Job]:
    jobs = []
    for number, args in enumerate(settings().examples):
        check_nesting(args)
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


def _convert_type_tests(lessons: Lessons, error: Exception) -> bool:
    """`type(size)` tells the size nothing, so it is only looked for when something has failed."""
    codes = lessons.codes | {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    asking = {code for code in codes if "type" in code.co_names and not origin.is_ours(code)}
    asking -= lessons.conversions.done
    lessons.conversions.ask(asking)
    return bool(asking)


def _is_in_order(job: Job) -> bool:
    tensors = [x for x in job.values if isinstance(x, torch.Tensor)]
    return job.layout == torch.preserve_format or all(x.is_contiguous() for x in tensors)


def _not_followed(error: Exception) -> _C.ExportError:
    places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    summary = str(error).partition("\n")[0]
    if TracedArray.__name__ in summary:
        return _C.ExportError(
            f"cannot export this NumPy call: compiled code needs a plain array ({summary}).\n"
            f"  {origin.describe(reversed(places))}\n"
            "Write this step with PyTorch's operators, or move it out of the exported model."
        )
    return _C.ExportError(
        "cannot export this model: it works in eager PyTorch, but this line cannot take a value "
        f"that only run time knows ({type(error).__name__}: {summary}).\n"
        f"  {origin.describe(reversed(places))}\nWrite it with PyTorch's operators. For a whole "
        "number, operator.index() gives the example's, with a check at run time."
    )


@contextlib.contextmanager
def _recorded(job: Job, lessons: Lessons, names: Sequence[str] | None) -> Iterator[Recording]:
    with contextlib.ExitStack() as stack:
        recording = None
        while recording is None:
            lessons.recordings += 1
            if lessons.recordings > MOST_RECORDINGS and _be_plainer(lessons):
                log(f"{MOST_RECORDINGS} recordings have not settled what to stage")
            with contextlib.suppress(RecordAgain), environment.quiet():
                recording = stack.enter_context(record_once(job, lessons, names))
        yield recording


def _check(recording: Recording, job: Job, examples: Any, lessons: Lessons) -> None:
    """Without `examples`, only what rests on a guess is checked."""
    witness = Witness(recording.program, recording.output_names, recording.result, recording.dtypes)
    has_branches = any(x[3] not in ("loop", "each", "run") for x in lessons.sites.staged)
    if examples is not None or lessons.told or recording.has_shown_memory:
        witness.check(job, examples or (), has_branches=has_branches)
        if recording.has_shown_memory and not examples and witness.has_no_valid_probe:
            raise _C.ExportError(
                "cannot export this model: Python gets a computed tensor's memory, or reads back a "
                "file, and no valid input was found on which to check what comes of that.\n"
                "Give other inputs, of other sizes too, in onnx_grad_ext.options(examples=...)."
            )
    elif job.plan is not None and job.plan.guesses:
        witness.compare_later(*witness.calls(job, has_branches=has_branches))
    recording.checked, recording.errors = witness.passed, witness.errors
    recording.needs_signs = witness.needs_signs


def _not_carried(found: Contradiction, plan: Plan, guards: Sequence[Guard]) -> _C.ExportError:
    strays = f". It changes {', '.join(plan.strays)} in a way that no tensor holds"
    kinds = sorted({type(x.owner).__name__ for x in plan.places.values() if x.owner})
    line = guards[0].location if guards and not found.line else found.line
    whose = f"of {' and '.join(kinds) or 'this model'}"
    return refusal(whose, f"{found}{strays if plan.strays else ''}", line)


def _be_plainer(lessons: Lessons) -> bool:
    """After a failure, gives up one of the ways to spare the graph a guard, if any was taken."""
    if lessons.told:
        lessons.untold |= lessons.told
        lessons.told.clear()
        return True
    was_staged = lessons.sites.is_on and bool(lessons.sites.staged) and lessons.sites.phases == 1
    if was_staged:
        lessons.sites = Sites(is_on=False, unroll=lessons.sites.unroll)
    return was_staged


def _has_another_way(job: Job, lessons: Lessons, failure: Exception) -> bool:
    """Changes the next recording in the way that is most likely to help, if any is left."""
    plan = job.plan
    refused = [x for x in plan.places.values() if x.refusal is failure] if plan else []
    if plan is not None and refused and plan.take_for_caches(refused):
        lessons.sites = Sites(unroll=lessons.sites.unroll)
        return True
    if isinstance(failure, _C.ExportError | MemoryError):
        return _be_plainer(lessons)
    if plan is not None and plan.distrust(plan.guesses):
        return True
    if _convert_type_tests(lessons, failure) or _be_plainer(lessons):
        return True
    on_a_probe = isinstance(failure, Contradiction) and failure.job is not job
    if (
        plan is None
        or (on_a_probe and not getattr(failure, "is_later", 0))
        or not plan.be_thorough()
    ):
        return False
    lessons.sites = Sites(unroll=lessons.sites.unroll)
    return True


def _attempts(
    stack: contextlib.ExitStack, job: Job, lessons: Lessons, names: Any, examples: Any
) -> Recording:
    """The recording is left open on the stack. Without `examples` there is no witness."""
    while True:
        with contextlib.ExitStack() as own:
            is_recorded = False
            try:
                recording = own.enter_context(_recorded(job, lessons, names))
                is_recorded = True
                _check(recording, job, examples, lessons)
            except RecordAgain:
                continue
            except EffectError:
                raise
            except Exception as error:
                if is_recorded and not isinstance(error, Contradiction | _C.ExportError):
                    raise
                failure = error
            else:
                stack.push(own.pop_all())
                return recording
        is_unexplained = not isinstance(failure, Contradiction | _C.ExportError | MemoryError)
        if is_unexplained and not _is_in_order(job):
            job.layout = torch.preserve_format
            continue
        if is_unexplained:
            with environment.quiet():
                run_plainly(job)  # Raises the model's own error, if that is what it is.
        if _has_another_way(job, lessons, failure):
            log(f"the model is recorded again, after {type(failure).__name__}: {failure}")
            continue
        if isinstance(failure, Contradiction) and failure.is_later and job.plan is not None:
            raise _not_carried(failure, job.plan, recording.guards)
        if isinstance(failure, Contradiction):
            raise explain(failure, job, lessons)
        if is_unexplained:
            raise _not_followed(failure) from failure
        raise failure


def _refuse_guards(recording: Recording) -> None:
    problems = [(f"the file would fail unless {x.text}", x.location) for x in recording.guards]
    handled = "the model would catch an error here, and the file cannot"
    for problem, location in problems + [(handled, line) for line in recording.handled_lines]:
        raise _C.ExportError(
            f"cannot export this model under strict=True: {problem}.\n  {location}\n"
            "Write this with PyTorch's operators, such as torch.where, or leave strict out."
        )


@contextlib.contextmanager
def capture(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    inputs: Sequence[Input],
    *,
    output_names: Sequence[str] | None = None,
    modules: Mapping[str, torch.nn.Module] | None = None,
    state: str | Plan = "drop",
    check: bool | None = None,
    loops: bool = True,
) -> Iterator[Recording]:
    """Records `model(*args, **kwargs)`.

    Args:
        inputs: From `signature.describe_inputs`. All other arguments are constants.
        modules: Whose parameters and buffers are named, by prefix. By default the model's.
        state: As the option of that name, or the plan that several methods share.
        check: Whether to call the witness. By default the option says.
        loops: Whether the graph may hold a loop.
    """
    modules = modules_of(model) if modules is None else modules
    for module in (each for root in modules.values() for each in root.modules()):
        if is_uninitialised(module):
            raise _C.ExportError(
                f"cannot export this model: its {type(module).__name__} has no weights yet.\n"
                "Call the model once before the export."
            )
    plan = Plan(always=state == "io") if state in ("auto", "io") else None
    plan = state if isinstance(state, Plan) else plan
    job = Job(model, *pytree.tree_flatten((args, dict(kwargs))), inputs, modules, plan)
    check = settings().check if check is None else check
    examples = _examples(job, kwargs) if check else None
    lessons = Lessons(sites=Sites(unroll=settings().unroll if loops else None))
    with lock, contextlib.ExitStack() as stack:
        with _C.TensorPool():
            recording = _attempts(stack, job, lessons, output_names, examples)
        if settings().strict:
            _refuse_guards(recording)
        yield recording
