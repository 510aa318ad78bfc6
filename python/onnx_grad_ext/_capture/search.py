"""The one loop of an export: record, check, and on a failure take the next option in the ledger.

A recording moves most choices itself, where it meets the problem: see _base/ledger.py. This module
handles the failures that show only afterwards, whose cause is not known.
"""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from .. import _C
from .._base import bytecode, caches, environment, origin, session, source
from .._base.ledger import FinalError, Reason, Restart
from .._base.patches import problem_and_advice
from .._control import questions, sites
from .._options import settings
from .._state.plan import Plan
from .._witness.comparison import Contradiction, Witness
from .._witness.examples import jobs_for
from .._witness.job import Job
from .._witness.plain import run_plainly
from . import axes, blame
from .progress import Progress
from .recording import Lessons, Recording, record_once

Result = TypeVar("Result")
#: After so many, the search for pieces that can be staged ends, and decisions are guarded.
MOST_RECORDINGS = 100


class Search:
    def __init__(
        self,
        job: Job,
        names: Sequence[str] | None,
        state: str | Plan,
        check: bool,
        unroll: int | None,
        may_fix: bool,
    ) -> None:
        self._declared, self._names, self._state = job, names, state
        self._is_checked, self._may_fix = check, may_fix
        self._lessons = Lessons(unroll)
        self._ledger = self._lessons.ledger
        self._take_inputs()
        self._progress = Progress()  # Last, since only `run` ends its thread.

    def run(self, finish: Callable[[Recording], Result]) -> Result:
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as pool:
            stack.callback(self._progress.close)
            stack.callback(caches.clear)
            pool.enter_context(_C.TensorPool())
            while True:
                recording, is_finishing = None, False
                try:
                    with self._record() as recording:
                        self._check(recording)
                        self._settle_inputs(recording)
                        is_finishing = True
                        pool.close()
                        if settings().strict:
                            blame.refuse_guards(recording)
                        self._progress.show("writing the graph")
                        return finish(recording)
                except Restart:
                    continue
                except Exception as error:
                    is_ours = isinstance(error, Contradiction | _C.ExportError)
                    if isinstance(error, FinalError) or (recording and not is_ours):
                        raise
                    failure = error
                refusal = failure if is_finishing else self._mend(failure, recording)
                if refusal is not None and not self._fix_inputs(refusal):
                    raise refusal

    def _take_inputs(self) -> None:
        """All other choices rest on which inputs are dynamic."""
        self._ledger.forget_all_but(*axes.QUESTIONS, session.CONVERTED)
        self._first = self._ledger.recordings
        self._start_job()

    def _start_job(self) -> None:
        state = self._state
        plan = Plan(always=state == "io") if state in ("auto", "io") else None
        plan = state if isinstance(state, Plan) else plan
        inputs = axes.chosen(self._ledger, self._declared.inputs)
        self._job = dataclasses.replace(self._declared, inputs=inputs, plan=plan)
        self._examples = jobs_for(self._job, settings().examples) if self._is_checked else None

    def _record(self) -> contextlib.AbstractContextManager[Recording]:
        if self._ledger.recordings - self._first >= MOST_RECORDINGS:
            problem = f"{MOST_RECORDINGS} attempts to export the branches and loops have failed"
            self._be_plainer(Reason(problem))
        self._progress.show(f"recording {self._ledger.recordings + 1}")
        return record_once(self._job, self._lessons, self._names)

    def _check(self, recording: Recording) -> None:
        """Under `check=False`, only what rests on a guess is checked."""
        job, examples = self._job, self._examples
        self._progress.show("comparing the graph with the model")
        witness = Witness(
            recording.program, recording.output_names, recording.result, recording.dtypes
        )
        has_branches = any(not x.is_loop and x.kind != "run" for x in sites.staged(self._ledger))
        if examples is not None or questions.told(self._ledger) or recording.has_shown_memory:
            witness.check(
                job,
                examples or (),
                has_branches=has_branches,
                is_thorough=recording.has_shown_memory,
                fixes_a_size=any(each.fixes_a_size for each in recording.guards),
            )
            if recording.has_shown_memory and not examples and witness.has_no_valid_probe:
                raise blame.no_probe(recording.memory_line)
        elif job.plan is not None and job.plan.guesses:
            witness.compare_later(*witness.calls(job, has_branches=has_branches))
        recording.checked, recording.errors = witness.passed, witness.errors
        recording.needs_signs = witness.needs_signs

    def _settle_inputs(self, recording: Recording) -> None:
        if self._may_fix and axes.after_success(self._ledger, self._job.inputs, recording.guards):
            self._take_inputs()
            raise Restart

    def _fix_inputs(self, refusal: Exception) -> bool:
        reason = Reason(*problem_and_advice(refusal))
        if self._may_fix and isinstance(refusal, _C.ExportError):
            if axes.after_refusal(self._ledger, self._job.inputs, reason):
                self._take_inputs()
                return True
        return False

    def _mend(self, failure: Exception, recording: Recording | None) -> Exception | None:
        """Changes the next recording in the way that is most likely to help, or gives the error."""
        job = self._job
        is_unexplained = not isinstance(failure, Contradiction | _C.ExportError | MemoryError)
        if is_unexplained and not job.is_in_order():
            job.layout = torch.preserve_format
            return None
        if is_unexplained:
            with environment.quiet():
                run_plainly(job)  # Raises the model's own error, if that is what it is.
        if self._has_another_option(failure):
            return None
        if isinstance(failure, Contradiction) and failure.is_later and job.plan and recording:
            return blame.not_carried(failure, job.plan, recording.guards)
        if isinstance(failure, Contradiction):
            return blame.explain(failure, job, self._lessons)
        return blame.not_followed(failure) if is_unexplained else failure

    def _has_another_option(self, failure: Exception) -> bool:
        plan, reason = self._job.plan, blame.reason_for(failure)
        refused = [x for x in plan.places.values() if x.refusal is failure] if plan else []
        is_later = getattr(failure, "is_later", False)
        if plan is not None and plan.leave_libraries(plan.places.values() if is_later else refused):
            self._ledger.forget(*sites.QUESTIONS)
            return True
        if refused and all(x.is_unchecked for x in refused) and not isinstance(self._state, Plan):
            # With guards alone, the file fails on the paths that would fill them.
            self._start_job()
            return self._ledger.advance(sites.GUARDS_ONLY, None, reason)
        if plan is not None and refused and plan.take_for_caches(refused):
            self._ledger.forget(*sites.QUESTIONS)
            return True
        if isinstance(failure, _C.ExportError | MemoryError):
            return self._be_plainer(reason)
        if plan is not None and plan.distrust(plan.guesses):
            return True
        if self._convert_type_tests(failure) or self._be_plainer(reason):
            return True
        is_on_a_probe = isinstance(failure, Contradiction) and failure.job is not self._job
        if plan is None or (is_on_a_probe and not is_later):
            return False
        if plan.be_thorough():
            self._ledger.forget(*sites.QUESTIONS)
            return True
        return False

    def _convert_type_tests(self, error: Exception) -> bool:
        """`type(size)` tells the size nothing, so only converted code gets that right."""
        passed = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        asking = (x for x in self._lessons.codes | passed if bytecode.asks_for_type(x))
        fresh = [source.originals.get(x, x) for x in asking if not origin.is_ours(x)]
        return any([self._ledger.take(session.CONVERTED, source.key_of(x)) for x in fresh])

    def _be_plainer(self, reason: Reason) -> bool:
        """Gives up one of the ways to spare the graph a guard, if any was taken."""
        ledger, plan = self._ledger, self._job.plan
        if told := questions.told(ledger):
            return all([ledger.advance(questions.ANSWER, code, reason) for code in told])
        can_guard = sites.staged(ledger) and (plan is None or len(plan.phases.all) <= 1)
        return bool(can_guard) and ledger.advance(sites.GUARDS_ONLY, None, reason)
