"""The choices of one export, and the reason for each.

Whatever a recording can do in several ways is a *question* with ordered options, asked of some
*subject*: how to stage this loop, whether to convert this function, whether to fix this axis. A
recording takes the present option. A failure moves on to the next, and the model is recorded again:

    WAY = Question("how to stage", ("as it is", "with its first iteration peeled"))
    ledger.choice(WAY, loop)                    # "as it is"
    ledger.reject(WAY, loop, Reason("`total` becomes a tensor"))      # raises Restart

Choices only move forward, so the search ends. Guards and refusals are explained from the reasons.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Hashable
from typing import Any, Generic, NoReturn, TypeVar

from .._C import ExportError
from . import origin

Option = TypeVar("Option")
_NEXT: Any = object()


class Restart(BaseException):
    """Ends a recording that another will replace. Models catch Exception, so it is not one."""


class FinalError(ExportError):
    """A refusal that no other choice can mend. It ends the search at once."""


@dataclasses.dataclass(frozen=True)
class Reason:
    problem: str
    #: What the user can do about it, if the problem ends in a guard.
    advice: str = ""
    line: str = dataclasses.field(default_factory=origin.location)

    def explain(self, condition: str) -> str:
        """The text of a guard. It goes into the file too, so it holds no folder and no source."""
        place = origin.file_and_line(self.line)
        is_elsewhere = place and place != origin.file_and_line(origin.location())
        where = f" at {place}" if is_elsewhere else ""
        return f"{condition}: {self.problem}{where}. {self.advice}".rstrip(". ")


@dataclasses.dataclass(frozen=True, eq=False)
class Question(Generic[Option]):
    text: str
    options: tuple[Option, ...]


def whether(text: str) -> Question[bool]:
    """A question whose answer is no at first."""
    return Question(text, (False, True))


class Ledger:
    def __init__(self) -> None:
        self.recordings = 0
        #: How many trials the recordings have run inside others.
        self.trials = 0
        #: Whether another recording will replace the present one.
        self.is_void = False
        #: For each subject that has left its first option: its position, and why it last moved.
        self._positions: dict[Question[Any], dict[Any, tuple[int, Reason | None]]] = {}
        self._pending: dict[Question[Any], set[Any]] = {}
        #: For a subject, what may take its place if all its options fail.
        self.successors: dict[Any, Any] = {}

    def begin_recording(self) -> None:
        self.recordings += 1
        self.is_void = False
        self._pending.clear()

    def _entry(self, question: Question[Any], subject: Hashable) -> tuple[int, Reason | None]:
        return self._positions.get(question, {}).get(subject, (0, None))

    def choice(self, question: Question[Option], subject: Hashable = None) -> Option:
        return question.options[self._entry(question, subject)[0]]

    def reason(self, question: Question[Any], subject: Hashable = None) -> Reason | None:
        return self._entry(question, subject)[1]

    def subjects(self, question: Question[Any], option: Any = True) -> list[Any]:
        """Those that have moved to this option, in the order in which they first moved."""
        moved = self._positions.get(question, {})
        return [key for key, (at, _) in moved.items() if question.options[at] == option]

    def pending(self, question: Question[Any]) -> set[Any]:
        """The subjects whose present option only the next recording will have."""
        return self._pending.get(question, set())

    def take(
        self,
        question: Question[Any],
        subject: Hashable,
        to: Any = _NEXT,
        reason: Reason | None = None,
    ) -> bool:
        """Moves to a later option, with effect in the present recording. False if there is none."""
        now = self._entry(question, subject)[0]
        wanted = now + 1 if to is _NEXT else question.options.index(to)
        if not now < wanted < len(question.options):
            return False
        self._positions.setdefault(question, {})[subject] = wanted, reason
        return True

    def advance(
        self, question: Question[Any], subject: Hashable, reason: Reason | None, to: Any = _NEXT
    ) -> bool:
        """As `take`, for the next recording. The present one may go on, to learn more."""
        if not self.take(question, subject, to, reason):
            return False
        self._pending.setdefault(question, set()).add(subject)
        self.is_void = True
        if reason is not None:
            self.make_void(f"{question.text}: {self.choice(question, subject)}", reason)
        return True

    def reject(
        self, question: Question[Any], subject: Hashable, reason: Reason, to: Any = _NEXT
    ) -> NoReturn:
        """As `advance`, and ends the recording.

        A failure in a recording that is void already may follow from that, so it moves nothing.
        """
        if not self.is_void:
            self.advance(question, subject, reason, to)
        self.restart()

    def restart(self, learnt: str = "") -> NoReturn:
        """For a fact that the next recording needs, such as a further piece of state."""
        if learnt:
            self.make_void("the model is recorded again", Reason(learnt))
        self.is_void = True
        raise Restart

    def make_void(self, change: str, reason: Reason) -> None:
        self.is_void = True
        if os.environ.get("ONNX_GRAD_EXT_LOG", "0") != "0":
            entry = f"recording {self.recordings}: {change}, since {reason.problem}"
            print(f"onnx_grad_ext: {entry}\n  {reason.line}".rstrip(), file=sys.__stderr__)

    def forget(self, *questions: Question[Any]) -> None:
        """For the choices that rest on another, which has moved."""
        for question in questions:
            self._positions.pop(question, None)

    def forget_all_but(self, *kept: Question[Any]) -> None:
        self.forget(*(question for question in list(self._positions) if question not in kept))
