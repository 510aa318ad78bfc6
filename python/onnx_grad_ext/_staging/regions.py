"""Stages the decisions that a piece of code takes, by running it once for each path through it.

    y = a(x) if p and q else b(x)       run:            stops at p
                                        If(p) run:      p is true, stops at q
                                          If(q) run:    both are true, and y = a(x)
                                          else run:     y = b(x)
                                        else run:       y = b(x)

So no syntax is special: `and`, `try`, a chained comparison and a branch in a callee all end in
Python asking for the truth of something. The piece is small, as a rule one statement (sites.py).
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable
from typing import Any

from .. import _C
from .._base import origin, session, source
from .._base.ledger import Reason
from .._base.patches import problem_and_advice
from .._control import sites
from .._control.decisions import Fork, Path, inside
from .._control.handlers import would_catch
from .._control.sites import Site
from .._sandbox.state import Blocked, take_blocked
from .absent import Maybe, load
from .construct import Construct
from .joins import StartAgain

_MOST_PATHS, _MOST_ANSWERS = 128, 24
_ABOUT_OBJECTS = re.compile(
    r"^(unsupported operand|'\S+' not supported between).*'NoneType'|^'NoneType' object|"
    r"^(cannot access|local variable|free variable) |^(list|tuple|deque) index out of range|"
    r"^pop from (an )?empty|^not enough values to unpack .*got 0"
)
_NO_FORK: Any = object()


def is_pythons_own(error: BaseException) -> bool:
    """Whether no tensor's values or sizes have a part in it, so that eager raises it too."""
    kinds = (AttributeError, IndexError, NameError, TypeError, ValueError)
    return isinstance(error, kinds) and bool(_ABOUT_OBJECTS.search(str(error)))


def is_raised_on_purpose(error: BaseException) -> bool:
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or origin.is_ours(last.tb_frame.f_code):
        return False
    place = source.place_of(last.tb_frame, last.tb_lasti, last.tb_lineno)
    return place is not None and any(isinstance(x, ast.Raise | ast.Assert) for x in place.path)


def described(error: BaseException) -> tuple[str, str]:
    """The problem and the advice, for an error inside a staged piece."""
    if isinstance(error, _C.ExportError):
        return problem_and_advice(error)
    return f"it raises {type(error).__name__} on a path", ""


class _FirstSides(dict[Any, bool], session.Part):
    """For a decision, the side that has last started its construct again.

    What the first side shows needs no new start. Without this, each level of nested branches would
    double the trials of those inside it.
    """


class _Branch:
    def __init__(self, construct: Construct, piece: Callable[[], Any]) -> None:
        self._construct, self._piece = construct, piece
        self._paths = 0
        #: The lines of its decisions.
        self._lines: set[tuple[str, int]] = set()
        #: What is known at the end of each path that does not raise, by its answers.
        self.ends: dict[tuple[bool, ...], _C.Facts] = {}

    def attempt(self) -> Any:
        self._paths, self.ends = 0, {}
        return self._explore(())

    def _raised(self, error: BaseException, path: Path) -> str:
        if isinstance(error, _C.ExportError) and path.departure is not None:
            # A larger piece would hold the same refusal.
            reason = Reason(*problem_and_advice(error))
            if session.ledger().is_void or not session.ledger().choice(
                sites.GUARDED, path.departure
            ):
                session.ledger().reject(sites.GUARDED, path.departure, reason)
        if isinstance(error, _C.ExportError) and sites.has_failed_for(described(error)[0]):
            sites.guard_all(path.site, self._lines, *described(error))
        if isinstance(error, _C.ExportError) or would_catch(type(error)):
            sites.fail(path.site, *described(error))
        if isinstance(error, SystemExit) or is_raised_on_purpose(error) or is_pythons_own(error):
            return f"the model raises no {type(error).__name__}"
        name = type(error).__name__
        text = f"this branch goes as in the example, on which its other outcome raises {name}"
        _C.note_guard(text)
        return text

    def _explore(self, answers: tuple[bool, ...]) -> Any:
        construct, present = self._construct, session.current()
        self._paths += 1
        is_whole = construct.site == sites.ROOT
        most = _MOST_PATHS // 8 * present.phases if is_whole else _MOST_PATHS
        if len(answers) > _MOST_ANSWERS or self._paths > most:
            sites.guard_all(construct.site, self._lines, "too many paths lead through it")
        path = Path(construct.site, answers)
        with construct.trial() as savepoint:
            draws, failure = _C.draw_count(), None
            try:
                with inside(path):
                    result, facts = self._piece(), present.facts
            except Fork:
                pass
            except (Exception, SystemExit, Blocked) as error:
                failure = error
            blocked = take_blocked()
            if path.fork is None:
                if not answers:
                    return _NO_FORK
                if blocked is not None:
                    _C.note_guard(text := f"no branch is taken that {blocked[0]}")
                    return text
                if failure is not None:
                    return self._raised(failure, path)
                items = construct.collect(result, is_examples=path.is_examples)
                construct.note_path(savepoint, is_examples=path.is_examples)
                savepoint.keep_variables()
                self.ends[answers] = facts
                return items
            self._lines.add(path.line)
            # Each side draws anew, so it must use no number that the condition has seen.
            is_small = construct.site.kind in ("statement", "loop") and not answers
            if _C.draw_count() != draws and path.fork.is_random() and not is_small:
                sites.fail(construct.site, "its condition depends on a random number drawn in it")
        sides = (functools.partial(self._side, answers, each) for each in (True, False))
        first = _FirstSides.now().get((construct.site, answers), True)
        return _C.choose(path.fork, next(sides), next(sides), first)

    def _side(self, answers: tuple[bool, ...], answer: bool) -> Any:
        try:
            return self._explore((*answers, answer))
        except StartAgain:
            _FirstSides.now()[self._construct.site, answers] = answer
            raise


def _run_through(site: Site, piece: Callable[[], Any]) -> Any:
    """For a piece that meets no open decision."""
    try:
        with inside(Path(site, ())):
            result, facts = piece(), session.current().facts
    except Fork:
        sites.fail(site, "it does not do the same when it runs a second time")
    session.current().facts = facts
    return result


def run(site: Site, piece: Callable[[], Any], construct: Construct) -> Any:
    branch = _Branch(construct, piece)
    outcome = construct.attempts(branch.attempt)
    if outcome is _NO_FORK:
        return _run_through(site, piece)
    if isinstance(outcome, str):
        sites.fail(site, "all of its paths raise an error")
    if len(branch.ends) == 1:  # The file fails on all other paths.
        (session.current().facts,) = branch.ends.values()
    result = construct.finish(outcome, piece)
    if type(result) is Maybe and site.kind in ("value", "tail", "exit"):
        sites.fail(site, "its result is None on only some of its paths")
    return load(result)


def is_staging(site: Site) -> bool:
    return _C.listening() and sites.is_staged(site) and not session.current().maps


def region(site: Site, piece: Callable[[], Any], assigned: Any = (), live: Any = ()) -> Any:
    if not is_staging(site):
        return piece()
    if session.ledger().pending(sites.STAGE):  # Each decision now gets the example's answer.
        return _run_through(site, piece)
    return run(site, piece, Construct(site, [piece], assigned, live))
