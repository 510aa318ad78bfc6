"""Evaluates the graph beside plain runs: on the example, on a probe, and on the user's examples."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from .. import _C
from .._base import environment
from .._base.ledger import Restart
from .._compat import pytree
from .._heap import generators
from .._state import readout
from .._state.places import Role
from .job import Job
from .plain import Run, TooLong, run_in_turn, run_plainly
from .probes import FOR_BRANCHES, FURTHER, Probe, has_vast_cache, outgrowing, probes_for, shortened


@dataclasses.dataclass
class Contradiction(Exception):  # noqa: N818 (the export makes its error from this)
    #: The call for which the graph is wrong.
    job: Job
    where: str
    problem: str
    #: Of the node that gives the output, if one is to blame.
    line: str = ""
    #: It has shown only after an earlier call.
    is_later: bool = False

    def __str__(self) -> str:
        return f"{self.where}, {self.problem}"


class _Unfit(Exception):  # noqa: N818
    """A run-time check of the graph fails."""


def _sizes(job: Job) -> str:
    shapes = {
        each.name: list(x.shape)
        for each, x in zip(job.inputs, job.values, strict=True)
        if each.dynamic
    }
    return "".join(f", with '{name}' of sizes {sizes}" for name, sizes in list(shapes.items())[:2])


def _is_finite(run: Run) -> bool:
    leaves = [x for x in pytree.tree_leaves(run.result) if isinstance(x, torch.Tensor | float)]
    # State may well be infinite, as a best loss is at first.
    has_nan = any(x.isnan().any() for x in run.state or ())
    return not has_nan and all(torch.as_tensor(x).isfinite().all() for x in leaves)


def _has_large_state(job: Job) -> bool:
    """The witness then holds the state of two calls at most, and repeats calls for the others."""
    return job.plan is not None and bool(job.plan.live) and job.plan.is_large


def _graph_inputs(job: Job) -> list[torch.Tensor]:
    inputs = _C.example_inputs()
    for i, value in enumerate(job.values):
        inputs[i] = torch.as_tensor(value, dtype=inputs[i].dtype).detach()
    return inputs


class Witness:
    """It is only valid while the recorder that made the program lives."""

    def __init__(
        self, program: _C.Program, names: Sequence[str], result: Any, outputs: Sequence[Any]
    ) -> None:
        """`outputs` has the dtype for each leaf of the recording's result, or None to skip it."""
        self._program, self._names, self._outputs = program, names, outputs
        self._structure = pytree.tree_structure(result)
        #: The graph's inputs, for each call that it has passed.
        self.passed: list[list[torch.Tensor]] = []
        #: For each of those calls, in words: the error of each output that is not random.
        self.errors: list[tuple[str, dict[int, float]]] = []
        #: Whether an output has been seen to change with the sign of a vector.
        self.needs_signs = False
        self.has_no_valid_probe = False

    def _expected(self, job: Job, run: Run) -> list[torch.Tensor] | None:
        try:
            leaves = self._structure.flatten_up_to(run.result)
            pairs = [
                (x, dtype)
                for x, dtype in zip(leaves, self._outputs, strict=True)
                if dtype or isinstance(x, torch.Tensor)
            ]
            found = [
                x if isinstance(x, torch.Tensor) else torch.as_tensor(x, dtype=dtype)
                for x, dtype in pairs
            ]
        except (ValueError, TypeError, RuntimeError):
            return None
        same = all(x.dtype == dtype for x, (_, dtype) in zip(found, pairs, strict=True))
        if not same or run.state is None:
            return None
        return found + [run.state[i] for i in (job.plan.live if job.plan else ())]

    def _compare(
        self, job: Job, run: Run, where: str, at_example: bool = False, earlier: Run | None = None
    ) -> None:
        _C.roll_back()  # The run may have moved the memory of a weight.
        expected = self._expected(job, run)
        if expected is None:
            raise Contradiction(
                job, where, "the graph's outputs differ from eager PyTorch's in number or dtype"
            )
        inputs = _graph_inputs(job)
        if earlier is not None and earlier.state:
            inputs[len(job.values) :] = earlier.state
        try:
            found = _C.find_mismatch(self._program, inputs, expected, run.draws, at_example)
        except _C.ExportError as error:
            if at_example:
                raise
            # What rests on a guard may fail before the guard itself does.
            if _C.assumptions():
                raise _Unfit from None
            raise Contradiction(
                job, where, f"the graph fails ({str(error).splitlines()[0]})"
            ) from None
        if found is None:
            raise _Unfit
        if isinstance(found, tuple):
            output, extent = found
            problem = (
                f"the graph's output '{self._names[output]}' differs from eager PyTorch's {extent}"
            )
            raise Contradiction(job, where, problem, _C.line_of_output(self._program, output))
        if earlier is None or not _has_large_state(job):
            self.passed.append(inputs)
        self.errors.append((where, found))

    def _is_unsafe(self, job: Job) -> bool:
        state = generators.state_of(torch.default_generator)
        try:
            return _C.is_unsafe(self._program, _graph_inputs(job))
        finally:
            generators.set_state(torch.default_generator, state)

    def _probe(self, job: Job, example: Run, is_finite: bool) -> bool:
        """Whether the probe is a valid input."""
        if self._is_unsafe(job):
            return False
        try:
            with environment.quiet():
                run = run_plainly(job, like=example)
        except (Exception, TooLong):
            _C.roll_back()
            return False
        if is_finite and not _is_finite(run):
            _C.roll_back()
            return False
        try:
            self._compare(job, run, f"on other values than the example's{_sizes(job)}")
        except _Unfit:
            return False
        return True

    def _first_valid(
        self, probes: Sequence[Probe], job: Job, example: Run, is_finite: bool
    ) -> None:
        for probe in shortened(probes, job, example.calls):
            try:
                if self._probe(probe.of(job, 0), example, is_finite):
                    return
            except Contradiction:
                # One probe may lie on a kink by chance. A second that differs raises.
                if not any([self._probe(probe.of(job, k), example, is_finite) for k in (1, 2, 3)]):
                    raise
                return

    def _differs_under(self, job: Job, pattern: int, like: Run) -> bool:
        turned, count = dataclasses.replace(job, sign_pattern=pattern), len(self.passed)
        try:
            with environment.quiet():
                run = run_plainly(turned, like=like)
            self._compare(turned, run, "")
        except (Exception, TooLong):
            return True
        del self.passed[count:], self.errors[count:]
        return False

    def compare_later(self, jobs: Sequence[Job], runs: Sequence[Run]) -> None:
        """Each call starts from the state that the model had, so that rounding does not add up."""
        for number in range(2, len(runs) + 1):
            job, where = jobs[number - 1], f"on call {number} of the model"
            earlier, run = runs[number - 2 : number]
            if earlier.state == [] and _has_large_state(job):
                again = run_in_turn(jobs[0], jobs[1:number], number - 2)
                if len(again) < number:
                    return
                earlier, run = again[-2:]
            if _is_finite(runs[0]) and not _is_finite(run):
                return
            try:
                self._compare(job, run, where, earlier=earlier)
            except _Unfit:
                if job is jobs[0]:
                    problem = "a run-time check of the graph fails"
                    raise Contradiction(job, where, problem, is_later=True) from None
            except Contradiction as found:
                found.is_later = True
                raise
            if _has_large_state(job):
                earlier.state = run.state = []

    def calls(self, job: Job, *, has_branches: bool) -> tuple[list[Job], list[Run]]:
        """The example, and calls after it if those may differ. Raises if a cache is none."""
        plan, jobs = job.plan, [job]
        if plan is not None and not plan.is_idle:
            jobs.append(job)
            is_guessed = any(x.role is not Role.CARRIED for x in plan.places.values())
            if has_branches or plan.strays or is_guessed:
                chosen = [*probes_for(job)[:1], *(outgrowing(job) if has_branches else ())]
                probes = (probe.of(job, 0) for probe in chosen)
                jobs += [*itertools.filterfalse(self._is_unsafe, probes), job]
        with environment.quiet() if job.said else environment.heard():
            job.said.append(True)
            runs = run_in_turn(job, jobs[1:], 0 if _has_large_state(job) else None)
        if plan is not None and len(runs) > 1:
            if not readout.check_settled(plan, runs[0].left_alone, runs[1].left_alone):
                raise Restart
            # What a like call fills again saves no time. It may hold the last sizes for the next.
            if any(not x.slot.is_list for x in runs[1].filled) and plan.distrust_sizes():
                raise Restart
        if plan is not None and has_branches and not has_vast_cache(job):
            # Only a call that follows the change shows that it has made no difference.
            filled = {place for run in runs[:-1] for place in run.filled}
            unchecked = [x for x in plan.with_role(Role.CACHE) if x not in filled]
            for place in unchecked:
                place.is_unchecked = True
            if plan.distrust(unchecked):
                raise Restart
        return jobs, runs

    def check(
        self,
        job: Job,
        examples: Sequence[Job],
        *,
        has_branches: bool,
        is_thorough: bool,
        fixes_a_size: bool,
    ) -> None:
        """Raises a Contradiction, or the model's own error. `is_thorough` tries all other sizes."""
        jobs, runs = self.calls(job, has_branches=has_branches)
        run = runs[0]
        self._compare(job, run, "on the example", at_example=True)
        is_finite = _is_finite(run)
        patterns = range(1, _C.SIGN_PATTERNS + 1) if run.has_vectors else ()
        self.needs_signs = any(self._differs_under(job, each, run) for each in patterns)
        if _has_large_state(job):
            self.compare_later(jobs, runs)  # It frees their state before the probes need room.
            del runs[1:]
        if len(runs) == 1:
            run.result = run.state = []
        count = len(self.passed)
        probes = probes_for(job)
        tries_sizes = is_thorough and any(each.dynamic for each in job.inputs)
        if tries_sizes:
            for probe in (each for each in (*probes, FURTHER) if each.size(8) != 8):
                self._first_valid([probe], job, run, is_finite)
        if not tries_sizes or fixes_a_size:
            self._first_valid(probes, job, run, is_finite)
        self.has_no_valid_probe = bool(probes) and len(self.passed) == count
        for probe in FOR_BRANCHES if has_branches else ():
            self._first_valid([probe], job, run, is_finite)
        self.compare_later(jobs, runs)
        for number, each in enumerate(examples):
            where = f"on examples[{number}]"
            with environment.quiet():
                other = run_plainly(each)
            try:
                self._compare(each, other, where)
            except _Unfit:
                raise Contradiction(each, where, "a run-time check of the graph fails") from None
