"""Hands a decision to the piece of code that is being run once for each answer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import _C
from .._base import session
from . import sites
from .doubts import Doubts
from .sites import Site


class Fork(BaseException):
    """Ends a run at a decision that it has no answer for."""


class Path:
    """The answers for one run of a piece."""

    def __init__(self, site: Site, answers: Sequence[bool]) -> None:
        self.site = site
        self._answers = iter(answers)
        #: The first decision that has no answer, and its line.
        self.fork: _C.Item | None = None
        self.line = ("", 0)
        #: The file and the line of the first decision whose answer is not the example's.
        self.departure: tuple[str, int] | None = None

    @property
    def is_examples(self) -> bool:
        return self.departure is None

    def decide(self, condition: _C.Item, truth: bool) -> bool:
        answer = None if self.fork else next(self._answers, None)
        if answer is None:
            if self.fork is None:
                self.fork, self.line = condition, sites.line_at_hand()
            raise Fork
        if answer != truth and self.departure is None:
            self.departure = sites.line_at_hand()
        session.current().facts.learn(condition, answer)
        return answer


@contextlib.contextmanager
def inside(entry: Any) -> Iterator[None]:
    """`entry` has a site. It is a path, or a loop whose step is being tried."""
    present = session.current()
    facts, present.facts = present.facts, present.facts.copy()
    present.active.append(entry)
    try:
        yield
    finally:
        present.active.pop()
        present.facts = facts


def decide(tensor: torch.Tensor, truth: bool, site: Site | None = None, past: Any = None) -> Any:
    """The answer on the present path, or None if the decision is not staged."""
    present = session.current()
    if not sites.is_on() or present.maps:
        return None
    condition = _C.Item.of_truth(tensor)
    if (known := present.facts.truth_of(condition)) is not None:
        return known
    site = site or sites.for_decision(past)
    if site is None:
        return None
    if present.ledger.pending(sites.STAGE):
        return truth
    if not any(each.site == site for each in present.active):
        sites.fail(
            site, "its function cannot be converted, as it has no source or is running already"
        )
    innermost = present.active[-1]
    if innermost.site != site or not isinstance(innermost, Path):
        sites.fail(
            innermost.site, "a branch inside it can only be exported with the code around it"
        )
    Doubts.now().branches_vary |= _C.varies(tensor)
    return innermost.decide(condition, truth)
