"""Runs a model once under the recorder, and leaves it as it was."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch

from .. import _C
from .._base import bytecode, environment, origin, session
from .._base.ledger import Ledger, Restart
from .._base.patches import Patches
from .._base.session import Session
from .._compat import pytree
from .._control import questions, sites
from .._control.doubts import Doubts
from .._conversion.conversion import Conversions
from .._heap import generators
from .._heap.heap import Heap
from .._heap.snapshot import Snapshot
from .._record import concurrency, draws, mode
from .._record.layers import Modules
from .._sandbox.run import sandboxed
from .._staging import regions
from .._staging.grads import GradNotes
from .._state.carrier import Carrier
from .._state.names import Names
from .._state.weights import Weights
from .._values import numbers
from .._witness.job import Input, Job
from .._witness.plain import Log
from . import hooks, ranges
from .signature import check_nesting, complete_names, reject_hidden_tensors


@dataclasses.dataclass
class Guard:
    """A condition that the file checks at run time, and that eager PyTorch does not need."""

    text: str
    location: str
    #: It allows just one value of a size.
    fixes_a_size: bool
    #: The names of the dynamic axes that it is about.
    axes: list[str]


@dataclasses.dataclass
class Recording:
    #: Optimised. It is only valid inside the block that has made it.
    program: _C.Program
    #: Those that it has, which may be fewer and less dynamic than were declared.
    inputs: Sequence[Input]
    output_names: list[str]
    #: What the model returned for the example. Its tensors and numbers are the outputs, in order.
    result: Any
    #: For each leaf of that, the output's dtype, or None if it is no output.
    dtypes: list[torch.dtype | None]
    #: The state whose update no output holds.
    dropped: list[str]
    guards: list[Guard]
    #: The lines where the model would catch an operator's error.
    handled_lines: list[str]
    #: The inputs that have an output NAME.next, and those that have turned out to be needless.
    state: list[str]
    unused: list[str]
    #: Python has got the memory of a computed tensor, and may have read it unseen.
    has_shown_memory: bool
    memory_line: str
    #: The call writes to a parameter.
    trains: bool
    #: The graph's inputs, for each call on which it has been checked.
    checked: list[list[torch.Tensor]] = dataclasses.field(default_factory=list)
    errors: list[tuple[str, dict[int, float]]] = dataclasses.field(default_factory=list)
    #: An output depends on the signs of eigenvectors or singular vectors.
    needs_signs: bool = False


@dataclasses.dataclass
class Lessons:
    """What one recording of a call passes on to the next."""

    #: The most iterations of a fixed loop that are unrolled, or None if the graph can hold no loop.
    unroll: int | None
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    conversions: Conversions = dataclasses.field(default_factory=Conversions)
    #: All the code that the model is known to have.
    codes: set[CodeType] = dataclasses.field(default_factory=set)
    #: Once the model has drawn from Python or NumPy: the states that it left the generators in.
    final_states: dict[int, bytes] | None = None


def _declare_inputs(job: Job) -> Job:
    copies = []
    for each, given in zip(job.inputs, job.values, strict=True):
        dtype = torch.int64 if isinstance(given, int) else torch.float64
        copy = (
            torch.tensor(given, dtype=dtype, device="cpu") if each.is_number else job.copy_of(given)
        )
        _C.add_input(copy, each.name, each.dynamic)
        copies.append(numbers.number(copy, copy.item()) if each.is_number else copy)
    ranges.declare(job.inputs, copies)
    return job.with_inputs(copies)


def _output_tensors(result: Any, job: Job) -> list[torch.Tensor | None]:
    """One for each leaf of the result."""
    check_nesting(result)
    leaves = [getattr(leaf, "source_tensor", leaf) for leaf in pytree.tree_leaves(result)]
    reject_hidden_tensors(leaves, "a result")
    inputs = {id(x): each.name for each, x in zip(job.inputs, job.values, strict=True)}
    unset = [inputs[id(x)] for x in GradNotes.now().needless_grad_reads if id(x) in inputs]
    if unset and any(leaf is None for leaf in leaves):
        raise _C.ExportError(
            f"cannot export this model: it returns the .grad of input '{unset[0]}', which is None "
            "because the example has requires_grad=False.\n"
            "Call requires_grad_() on the example, or on the input inside forward."
        )
    is_output = [isinstance(x, torch.Tensor | int | float | complex | list) for x in leaves]
    if not any(is_output) and not (job.plan and job.plan.always):
        raise _C.ExportError(
            "cannot export this model: it returns no tensor.\nReturn what the file should compute, "
            "or export a training step under onnx_grad_ext.options(state='io')."
        )
    return [
        torch.as_tensor(x) if wanted else None for x, wanted in zip(leaves, is_output, strict=True)
    ]


def _not_returned(state: Mapping[str, torch.Tensor], outputs: Sequence[torch.Tensor]) -> list[str]:
    if not state:
        return []
    returned = {(y.shape, y.data_ptr()) for y in outputs}
    return [name for name, x in state.items() if (x.shape, x.data_ptr()) not in returned]


def _counts(heap: Heap, job: Job) -> list[str]:
    """The names of the whole numbers that the call has changed."""
    slots = [slot for slot, before in heap.changed_slots() if type(before) is int]
    names = Names(heap, job.modules) if slots else None
    return [names.of_slot(slot) for slot in slots] if names else []


@contextlib.contextmanager
def _outside_draws(snapshot: Snapshot, lessons: Lessons, patches: Patches) -> Iterator[None]:
    """A first recording finds out whether the model draws from Python or NumPy at all."""
    earlier = lessons.final_states
    generators.scramble(snapshot.heap.generators, turn=int(earlier is not None))
    outside = [each for each in snapshot.heap.generators if isinstance(each, generators.OUTSIDE)]
    session.current().draws = follower = draws.Draws(outside, patches, follows=earlier is not None)
    yield
    follower.check_unsure()
    moved = {id(each): generators.fingerprint(each) for each in outside if follower.has_moved(each)}
    if earlier is None and (moved or follower.has_used_entropy):
        lessons.final_states = moved
        problem = "the model draws random numbers from Python or NumPy"
        session.current().convert(lessons.codes | snapshot.codes, problem)
        lessons.ledger.restart(problem)
    # One that ends in the same state from two different ones has been seeded.
    if earlier is not None and not session.current().is_void:
        follower.refuse_unseen(any(earlier.get(key) != state for key, state in moved.items()))


def _near(lessons: Lessons, snapshot: Snapshot) -> set[CodeType]:
    """All of the user's code, and what has run of the libraries', on any path."""
    own = (x for x in (*lessons.codes, *snapshot.codes) if not origin.is_library(x.co_filename))
    return {*own, *snapshot.running}


@contextlib.contextmanager
def _learning(lessons: Lessons, snapshot: Snapshot) -> Iterator[None]:
    """If there is code to convert, what this recording has come to does not count."""
    present = session.current()
    try:
        yield
    except Exception:
        if not present.is_void:
            raise
        raise Restart from None
    else:
        if Doubts.now().has_impostors:
            asking = filter(bytecode.tests_identity, present.codes())
            present.convert(asking, "`is` may be asked of a stand-in")
        if names := Doubts.now().asked_names:
            asking = filter(lambda x: names.intersection(x.co_names), _near(lessons, snapshot))
            present.convert(asking, "a result of a branch may be asked for its class or identity")
        if present.is_void:
            raise Restart
    finally:
        lessons.codes.update(snapshot.codes)
        if present.is_void and sites.staged(lessons.ledger):
            # Elsewhere the witness shows that `type(size)` is not int, but it takes few sides.
            asking = filter(bytecode.asks_for_type, _near(lessons, snapshot))
            present.convert(asking, "a branch may ask for the type of a dynamic number")


def _run(
    job: Job, lessons: Lessons, snapshot: Snapshot, weights: Weights, carrier: Carrier | None
) -> tuple[Any, list[Any], list[torch.Tensor]]:
    """The result, a tensor or None for each of its leaves, and the state's next values."""
    args, kwargs = pytree.tree_unflatten(job.leaves, job.structure)
    with _learning(lessons, snapshot), environment.exporting(), Patches() as patches:
        lessons.conversions.apply(patches, lessons.ledger, snapshot.heap)
        stored = {x.__name__: x for x in (len, min, max) if snapshot.heap.has(x)}
        hooks.install(patches)
        for name, function in stored.items():  # So that `self.best is max` still holds.
            snapshot.heap.replace(function, vars(builtins)[name])
        if told := questions.told(lessons.ledger):
            questions.answer_yes(patches, set(told))
        patches.callback(_C.stop)
        with _outside_draws(snapshot, lessons, patches):
            model = functools.partial(origin.call_model, job.model, args, kwargs)
            if carrier is not None:
                carrier.install(patches)
            _C.start()
            with mode.following():
                result, nexts = regions.region(
                    sites.ROOT, lambda: carrier.call(model) if carrier else (model(), [])
                )
                outputs = _output_tensors(result, job)
                sites.check_frozen()
                sites.stop_if_unverifiable()
                weights.changed()  # A buffer may be one that only some paths have.
            _C.stop()
        concurrency.refuse_other_threads()
    return result, outputs, nexts


@contextlib.contextmanager
def record_once(
    job: Job, lessons: Lessons, output_names: Sequence[str] | None, log: Log | None = None
) -> Iterator[Recording]:
    """Raises Restart if it has learnt something that a further recording needs."""
    paths = {
        id(module): name
        for prefix, root in job.modules.items()
        for name, module in root.named_modules(prefix=prefix)
    }
    lessons.ledger.begin_recording()
    with contextlib.ExitStack() as stack:
        snapshot = stack.enter_context(Snapshot(*job.roots()))
        present = Session(lessons.ledger, lambda: lessons.codes | snapshot.codes, lessons.unroll)
        stack.enter_context(session.opened(present))
        modules, doubts = Modules.now(), Doubts.now()
        modules.paths = paths
        observer = stack.enter_context(contextlib.closing(_C.Observer(False, snapshot.meet, log)))
        recorder = _C.Recorder(snapshot.journal, lambda: (origin.location(), modules.running))
        stack.enter_context(contextlib.closing(recorder))
        with environment.quiet(), sandboxed(), contextlib.ExitStack() as undo:
            undo.callback(_C.roll_back)
            undo.callback(observer.close)
            for tensor in snapshot.heap.tensors:
                _C.watch(tensor)
            job = _declare_inputs(job)
            weights, plan, carrier = Weights(job.modules, snapshot.heap.optimizers), job.plan, None
            if plan is not None:
                taken = [*(x.name for x in job.inputs), *(output_names or ())]
                plan.prepare(snapshot.heap, job.modules, weights, taken)
                carrier = Carrier(plan, snapshot.heap, weights)
            declared = [x.name for x in plan.variables.values()] if plan else []
            weights.declare(set(declared))
            result, leaves, nexts = _run(job, lessons, snapshot, weights, carrier)

            outputs = [leaf for leaf in leaves if leaf is not None]
            defaults = [f"output_{i}" for i in range(len(outputs))]
            names = complete_names(output_names, defaults, "output")
            recorded = (
                carrier.finish(outputs, names, nexts) if carrier else _C.finish(outputs, names)
            )
            state = [declared[i] for i in plan.live] if plan else []
            names += [f"{name}.next" for name in state]
            dropped = [] if state else _not_returned(weights.changed(), outputs)
            written = (weights.before.get(name) for name in weights.changed())
            trains = any(isinstance(x, torch.nn.Parameter) for x in written)
            dropped += [] if plan else _counts(snapshot.heap, job)
        guards = [Guard(*each) for each in _C.assumptions()]
        growing = _C.growing_integers(recorded, numbers.FITS)
        guards += [Guard(numbers.FITS, line, False, []) for line in growing]
        dtypes = [None if leaf is None else leaf.dtype for leaf in leaves]
        # Their histories may hold all of the run's activations.
        nexts.clear()  # The traceback of an error on an untaken side may still hold the list.
        del leaves, outputs
        result = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, result)
        handled = list(doubts.handled_lines)
        unused = sorted(set(declared) - set(state))
        program = _C.optimise(recorded, job.for_libtorch)
        yield Recording(
            program,
            job.inputs,
            names,
            result,
            dtypes,
            dropped,
            guards,
            handled,
            state,
            unused,
            doubts.has_shown_memory,
            doubts.memory_line,
            trains,
        )
