"""Runs a model without recording it, and then undoes what the run has changed."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import _C
from .._base import environment, origin
from .._base.patches import Patches
from .._compat import pytree
from .._heap import generators
from .._heap.snapshot import Snapshot, undone
from .._sandbox.run import refuse_blocked, sandboxed
from .._sandbox.state import Blocked, take_blocked
from .._staging import operators
from .._state import readout
from .._state.places import Role
from .job import Job

Log = Callable[[torch.Tensor], None]


@dataclasses.dataclass
class Run:
    #: What the model returned, with copies of its tensors.
    result: Any
    #: The plan's variables afterwards, or None if it has no layout for what the call has left.
    state: list[torch.Tensor] | None
    left_alone: dict[Any, Any]
    #: The places of the caches that the call has changed.
    filled: set[Any]
    draws: _C.Draws
    calls: int
    seconds: float
    has_vectors: bool


class TooLong(BaseException):
    """Ends a run on an input for which the model may never end."""


@contextlib.contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    thread, lock, is_over = ctypes.c_ulong(threading.get_ident()), threading.Lock(), False

    def interrupt() -> None:
        with lock:
            if not is_over:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(TooLong))

    timer = threading.Timer(seconds, interrupt)
    timer.start()
    try:
        yield
    finally:
        with lock:
            is_over = True
        timer.cancel()
        timer.join()


def _kept(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _call(
    job: Job, snapshot: Snapshot, like: Run | None, log: Log | None, keeps: bool = True
) -> Run:
    given = job.with_inputs([job.copy_of(value) for value in job.values])
    args, kwargs = pytree.tree_unflatten(given.leaves, job.structure)
    generators.scramble(snapshot.heap.generators, turn=1)
    before = {x: x.slot.get() for x in job.plan.with_role(Role.CACHE)} if job.plan else {}
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        observer = stack.enter_context(contextlib.closing(_C.Observer(True, snapshot.meet, log)))
        observer.negate_vectors(job.sign_pattern)
        if like is not None:
            observer.spoil_failures()
            observer.limit_calls(8 * like.calls + 1000 + 64 * len(snapshot.heap.tensors))
            stack.enter_context(_deadline(16 * like.seconds + 2))
        result = origin.call_model(job.model, args, kwargs)
        draws, calls = observer.draws(), observer.call_count()
        has_vectors = observer.has_seen_vectors()
    seconds, plan = time.monotonic() - start, job.plan
    state = readout.after_plain_call(plan) if keeps and plan and plan.live else []
    caches = readout.left_alone(plan) if plan else {}
    filled = {place for place, value in before.items() if place.slot.get() is not value}
    return Run(
        pytree.tree_map(_kept, result), state, caches, filled, draws, calls, seconds, has_vectors
    )


@contextlib.contextmanager
def _untouched(job: Job) -> Iterator[Snapshot]:
    with (
        sandboxed(),
        undone(*job.roots()) as snapshot,
        environment.exporting(),
        Patches() as patches,
    ):
        operators.install(patches)
        yield snapshot


def run_plainly(job: Job, *, like: Run | None = None, log: Log | None = None) -> Run:
    """With `like`, the run is ended if it takes several times as much as that one."""
    with _untouched(job) as snapshot:
        return _call(job, snapshot, like, log)


def run_in_turn(first: Job, later: Sequence[Job], pair: int | None = None) -> list[Run]:
    """Successive calls of one model, as far as it gets.

    With `pair`, only the run at that position and the next one keep their state.
    """
    kept = range(len(later) + 1) if pair is None else (pair, pair + 1)
    with _untouched(first) as snapshot:
        runs = [_call(first, snapshot, None, None, 0 in kept)]
        refuse_blocked(None)
        with contextlib.suppress(Exception, TooLong, Blocked), environment.quiet():
            for job in later:
                runs.append(_call(job, snapshot, runs[0], None, len(runs) in kept))
        take_blocked()
        return runs
