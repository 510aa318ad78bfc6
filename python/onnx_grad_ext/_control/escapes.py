"""What happens where Python wants the plain value of something that only run time knows.

In order: an `assert`, or an `if` that raises, becomes a run-time check. A log gets the example's
value, and is left out. If converting the function may keep the value dynamic, the next recording
does that. A branch or a loop is staged. Otherwise the file checks at run time that the value is the
example's. A float or a random number would never pass that check, so it is refused.
"""

from __future__ import annotations

import ast
import dataclasses
import itertools
from typing import Any

import torch

from .. import _C
from .._base import bytecode, origin, session, source
from .._base.ledger import Reason
from .._base.patches import refuse
from . import decisions, questions, sites
from .doubts import Doubts
from .handlers import final_raises, would_catch
from .logs import is_only_logged

_NEEDS_PLAIN_INT = (
    "this line needs a plain int",
    "Compute it with PyTorch's operators, or do not declare the size dynamic.",
)


def is_fixed(tensor: torch.Tensor) -> bool:
    """Whether a tensor's elements are the same at every run of the graph."""
    varies = _C.varies(tensor)
    if varies == _C.WITH_WEIGHTS and session.is_open():
        Doubts.now().has_read_weights = True
    return not varies & ~_C.WITH_WEIGHTS


def ask_for_conversion(*names: str, past_pytorch: bool = False) -> bool:
    """Whether the running code is yet to be converted. With names, only if it has one of them."""
    frames = (
        x
        for x in origin.frames()
        if not (past_pytorch and origin.is_framework(x.f_code.co_filename))
    )
    frame = next(frames, None)
    if frame is None or (names and not set(names) & set(frame.f_code.co_names)):
        return False
    return session.current().convert([frame.f_code], "Python wants a dynamic value as a plain one")


def assume(tensor: torch.Tensor, example: bool | int, text: str, why: Reason | None = None) -> None:
    """A run-time check that a scalar has this truth or this value. `text` says what that means."""
    if _C.varies(tensor) & _C.AT_RANDOM and not session.current().is_void:
        refuse(
            "a Python branch" if isinstance(example, bool) else "a plain Python number",
            "it depends on random numbers, and the file would keep the example's",
            "Use torch.where, or indexing by a tensor.",
        )
    _C.assume(tensor, example, why.explain(text) if why else text, True)


def matters(tensor: torch.Tensor) -> bool:
    return _C.listening() and not is_fixed(tensor) and not is_only_logged()


def require(tensor: torch.Tensor, truth: bool, error: type) -> None:
    """The file fails, as the model raises this error, unless a scalar has this truth."""
    present = session.current()
    if present.ranges.truth_of(tensor) != truth:
        name = "error" if error is BaseException else error.__name__
        _C.assume(tensor, truth, f"the model raises no {name}", False)
    present.facts.learn(_C.Item.of_truth(tensor), truth)


def _answer_of_check(tensor: torch.Tensor, truth: bool) -> bool | None:
    """If the other answer ends the call with an error, the one that does not. It is required."""
    frame = next(origin.frames(), None)
    if frame is None or (found := bytecode.raising_answer(frame)) is None:
        return None
    (raising, path), code = found, bytecode.listing(frame.f_code)
    errors = code.errors_named(path, frame)
    if would_catch(*errors, at=(code.steps[path[-1]].offset, code.lines[path[-1]])):
        return None
    # In a trial, the example's values may belong to another path.
    if truth == raising and not session.current().depth:
        return truth
    require(tensor, not raising, errors[0])
    return not raising


def _is_in_pytorchs_test_of_shapes() -> bool:
    """As in `if i != 1 and j != 1 and i != j: raise`, with which a distribution checks a sample.

    No single answer raises there, so each would be a branch. The operators that follow fail for
    such shapes anyway.
    """
    frame = next(origin.frames(), None)
    place = frame and origin.is_framework(frame.f_code.co_filename) and source.place_of(frame)
    tests = [x for x in place.path if isinstance(x, ast.stmt)][-1:] if place else []
    return any(
        isinstance(x, ast.If)
        and isinstance(x.test, ast.BoolOp)
        and isinstance(x.test.op, ast.And)
        and final_raises(x.body)
        for x in tests
    )


def note_truth() -> None:
    """A dynamic truth is not `True`, so code that may ask that must be converted."""
    frame = next(origin.frames(), None)
    Doubts.now().has_impostors |= frame is None or not bytecode.only_branches_on_result(frame)


@dataclasses.dataclass
class _Branches(session.Part):
    #: The instructions whose decisions have been staged.
    staged: set[tuple[Any, ...]] = dataclasses.field(default_factory=set)


def _instruction() -> tuple[Any, ...]:
    return tuple((id(x.f_code), x.f_lasti) for x in itertools.islice(origin.frames(), 3))


def _is_staged_already() -> bool:
    """Trials come to one decision many times. Staging a log too would only cost time."""
    return _instruction() in _Branches.now().staged


def decide(tensor: torch.Tensor, truth: bool) -> bool:
    """For the condition of a branch."""
    if not _C.listening() or is_fixed(tensor):
        return truth
    present = session.current()
    if (known := present.facts.truth_of(_C.Item.of_truth(tensor))) is not None:
        return known
    sites.count_decision()
    if _C.varies(tensor) == _C.WITH_SIZES and _is_in_pytorchs_test_of_shapes():
        return truth
    if (answer := _answer_of_check(tensor, truth)) is not None:
        return answer
    doubts = Doubts.now()
    settled = doubts.settled
    is_new = not _is_staged_already()
    if is_new and is_only_logged():
        doubts.branches_vary |= _C.varies(tensor) if doubts.settled > settled else 0
        return truth
    if (declared := present.ranges.settle(tensor)) is not None:
        return declared
    if is_new and (ask_for_conversion("bool") or questions.may_help()):
        return truth
    if present.depth:
        _Branches.now().staged.add(_instruction())
    answer = decisions.decide(tensor, truth)
    if answer is None:
        assume(
            tensor, truth, f"the condition is {truth}, as in the example", sites.why_not_staged()
        )
    return truth if answer is None else bool(answer)


def keep(tensor: torch.Tensor, example: object) -> None:
    """Makes the example's value of a scalar the only one."""
    if isinstance(example, bool):
        assume(tensor, example, f"the condition is {example}, as in the example")
    elif isinstance(example, int):
        if not sites.ask_for_loop() and not questions.may_help():
            why = sites.why_no_loop() or Reason(*_NEEDS_PLAIN_INT)
            assume(tensor, example, f"Python gets the number {example}, as in the example", why)
    elif not session.current().is_void:
        refuse(
            "a plain Python number",
            "it comes from a float that depends on the inputs, and the file would keep the "
            "example's",
            "Keep it a tensor, and compute with PyTorch's operators.",
        )
