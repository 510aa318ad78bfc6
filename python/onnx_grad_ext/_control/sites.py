"""Chooses the pieces of code that are staged, over the recordings of one export.

A decision is staged in the smallest piece around it. If that fails, the next recording takes a
larger one, up to the model's whole call, and in the end the decision becomes a guard:

    def scaled(x):
        if x.sum() > 0: name = "a"      statement   fails: text cannot differ at run time
        else: name = "b"
        return x * TABLE[name]          tail        works: from the `if` to the function's end
"""

from __future__ import annotations

import ast
import dataclasses
import enum
import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, NoReturn

from .._base import origin, session, source, syntax
from .._base.ledger import Ledger, Question, Reason, whether
from .doubts import Doubts

#: "each" is a comprehension, and "run" a call that gives a dynamic number of tensors. "exit" is a
#: tail that starts where a loop has ended, with the question whether its body has returned.
Kind = Literal["statement", "tail", "exit", "value", "loop", "each", "run", "state"]


class Site(NamedTuple):
    file: str
    line: int
    column: int
    kind: Kind

    @property
    def is_loop(self) -> bool:
        return self.kind in ("loop", "each")


class Stage(enum.Enum):
    UNTRIED = enum.auto()
    STAGED = enum.auto()
    GIVEN_UP = enum.auto()


class Way(NamedTuple):
    """How a loop is staged."""

    #: A run-time check asks for so many iterations, which then come before the Loop.
    needed: int
    #: Whether one more comes before it, in an If.
    peels: bool


#: A site, the further ones that it needs, and the code that has them.
Candidate = tuple[tuple[Site, ...], CodeType | None]
ROOT = Site("", 0, 0, "value")
WAYS = (Way(0, False), Way(0, True), Way(1, False), Way(1, True), Way(2, True))
#: Inside one outermost trial, and inside all those of an export.
MOST_TRIALS, _MOST_TRIALS_IN_ALL = 5000, 20_000
_MOST_DECISIONS = 2000

STAGE = Question("staging a piece of code", tuple(Stage))
WAY = Question("staging a loop", WAYS)
#: For all decisions at once, and for those of one line.
GUARDS_ONLY, GUARDED = whether("guarding all decisions"), whether("guarding a line's decisions")
#: For a function that recurs for as long as the data says. No decision in it is staged.
RECURSIVE = whether("guarding a recursion")
#: For a site with a hook that a gradient from outside may pass.
HOOKED = whether("recording a site's hooks as a backward")
#: For a site whose lists' items may differ in length: the axis along which they are joined.
JOINED = whether("joining a site's lists as they grow")
JOIN_AXIS = Question("the axis of joined lists", (None, *range(-64, 64)))
#: For a loop that reads the length or the last item of a list that it appends to.
RECALLING = whether("carrying a list's length and last item")
#: For a loop of a fixed count whose index picks an object, or that goes over objects.
UNROLLED = whether("putting each iteration of a loop in a branch")
#: For a value that is a number on some paths: whether it becomes a tensor, and where it does not.
MIXING, UNMIXED = whether("joining numbers with tensors"), whether("keeping a site's numbers")
#: For all lists of dynamic length: whether their items may be lists, which are then copied.
NESTING = whether("joining lists of lists")
#: For a list or a dict that may be an older one, and is then changed. The older one is given up.
MOVED = whether("replacing an older list")
#: For a call of `tolist` whose result is changed, or gone through outside a loop's header.
LISTED = whether("making a list of dynamic length from a tensor")
#: For a `while` loop that has been seen to make more iterations than are unrolled.
LONG = whether("staging a loop of many iterations")
#: For a place of the model's state that has a stand-in.
READ = whether("carrying state that a call reads")
#: State that changes its form needs the whole call staged, so that is not given up at once.
_STATE_ONLY = whether("staging the whole call for its state alone")
QUESTIONS = (
    *(STAGE, WAY, GUARDS_ONLY, GUARDED, RECURSIVE, HOOKED, JOINED, JOIN_AXIS, RECALLING, LONG),
    *(UNROLLED, MIXING, UNMIXED, NESTING, MOVED, LISTED),
)

_BRANCH_ADVICE = "Compute both results, and choose with torch.where."
_LOOP_ADVICE = "Keep what changes in the loop in tensors, each of one dtype and rank."


def site_of(filename: str, node: Any, kind: Kind) -> Site:
    return Site(filename, node.lineno, node.col_offset, kind)


def is_on() -> bool:
    return not session.ledger().choice(GUARDS_ONLY)


def staged(ledger: Ledger) -> list[Site]:
    return [] if ledger.choice(GUARDS_ONLY) else ledger.subjects(STAGE, Stage.STAGED)


def is_staged(site: Site) -> bool:
    return is_on() and session.ledger().choice(STAGE, site) is Stage.STAGED


def is_given_up(site: Site) -> bool:
    return session.ledger().choice(STAGE, site) is Stage.GIVEN_UP


def stage_at_once(site: Site) -> bool:
    """For a site that needs no converted code. Returns whether it is staged."""
    session.ledger().take(STAGE, site, Stage.STAGED)
    return is_staged(site)


def fail(site: Site, problem: str, advice: str = "", *, for_good: bool = True) -> NoReturn:
    """Ends the recording. The next one stages a loop in another way, or does without the site.

    If the decision ends as a guard, the user is told the problem and the advice.
    """
    ledger = session.ledger()
    reason = Reason(problem, advice or (_LOOP_ADVICE if site.is_loop else _BRANCH_ADVICE))
    if site.kind == "state":
        ledger.reject(READ, site, reason)
    if site == ROOT and session.current().phases > 1 and not ledger.choice(_STATE_ONLY):
        ledger.reject(_STATE_ONLY, None, reason)
    if site.is_loop and not for_good and ledger.choice(WAY, site) != WAYS[-1]:
        ledger.reject(WAY, site, reason)
    if not ledger.is_void:
        ledger.advance(STAGE, site, reason, Stage.GIVEN_UP)
        # This spares the recording that would only come to the same decision again.
        _first_open(ledger.successors.get(site, []))
    ledger.restart()


def has_failed_for(problem: str) -> bool:
    """Whether another piece has been given up for the same problem."""
    ledger = session.ledger()
    reasons = (ledger.reason(STAGE, site) for site in ledger.subjects(STAGE, Stage.GIVEN_UP))
    return any(each is not None and each.problem == problem for each in reasons)


def guard_all(
    site: Site, lines: Iterable[tuple[str, int]], problem: str, advice: str = ""
) -> NoReturn:
    """As `fail`, where any larger piece would fail too. The lines' decisions are guarded."""
    ledger = session.ledger()
    if ledger.is_void or site == ROOT or site.is_loop:
        fail(site, problem, advice)
    reason = Reason(problem, advice or _BRANCH_ADVICE)
    for line in lines:
        ledger.advance(GUARDED, line, reason)
    ledger.advance(STAGE, site, reason, Stage.GIVEN_UP)
    ledger.restart()


def try_with(question: Question[bool], site: Site, problem: str) -> NoReturn:
    """Ends the recording. The next one answers the question with yes, unless this one has."""
    ledger = session.ledger()
    if ledger.choice(question, site):
        fail(site, problem)
    ledger.advance(question, site, Reason(problem))
    ledger.restart()


@dataclasses.dataclass
class _Counts(session.Part):
    #: The trials inside the outermost open one, and the decisions of the latest.
    trials: int = 0
    decisions: int = 0


def count_trial() -> None:
    """Each level of nesting multiplies the trials, so past a limit the model is only guarded."""
    counts = _Counts.now()
    counts.decisions = 0
    counts.trials = counts.trials + 1 if session.current().depth else 0
    session.ledger().trials += counts.trials > 0
    if counts.trials > MOST_TRIALS or session.ledger().trials > _MOST_TRIALS_IN_ALL:
        problem = "too many paths lead through nested branches and loops"
        session.ledger().advance(GUARDS_ONLY, None, Reason(problem, _BRANCH_ADVICE))
        session.ledger().restart()


def count_decision() -> None:
    """A loop that is not staged may never end for the values of a side that they do not take."""
    present, counts = session.current(), _Counts.now()
    counts.decisions += 1
    if present.depth and present.active and counts.decisions > _MOST_DECISIONS:
        fail(present.active[-1].site, "a loop inside it does not end for the example's values")


def check_frozen(first: int = 0) -> None:
    for has_changed, site in session.current().frozen[first:]:
        if has_changed():
            problem = "a value that may be the same object as another is then changed"
            fail(site, problem, "Change a copy of it.")


def stop_if_unverifiable() -> None:
    """The witness may never take a staged side, so nothing that needs it may be staged."""
    doubts, ledger = Doubts.now(), session.ledger()
    doubts.note_shared_writes()
    if doubts.has_shown_memory and staged(ledger):
        problem = "Python gets a tensor's memory, which can be checked only on the example's path"
        ledger.advance(GUARDS_ONLY, None, Reason(problem, "Compute with PyTorch's operators."))


def _is_in_header(node: Any, inner: Any) -> bool:
    if isinstance(node, syntax.COMPREHENSIONS):
        return inner is None or inner is node.generators[0].iter
    return inner is None or inner is (node.iter if isinstance(node, ast.For) else node.test)


def can_loop(node: Any) -> bool:
    if isinstance(node, ast.ListComp | ast.GeneratorExp):
        return not syntax.has_walrus(node) and not any(each.is_async for each in node.generators)
    return isinstance(node, syntax.LOOPS) and syntax.can_move([node])


def _in_function(
    name: str, path: Sequence[Any], in_next: bool, ended: Site | None
) -> Iterator[tuple[Site, ...]]:
    """Each with the further sites that it needs.

    With `in_next`, it is calling a `__next__`. The decision may be how a loop has `ended`.
    """
    for depth in reversed(range(len(path))):
        node, parent = path[depth], path[depth - 1] if depth else None
        inner = path[depth + 1] if depth + 1 < len(path) else None
        is_test = isinstance(node, syntax.LOOPS if in_next else ast.While)
        if is_test and _is_in_header(node, inner) and can_loop(node):
            yield (site_of(name, node, "loop"),)
        if isinstance(node, syntax.COMPREHENSIONS) and not _is_in_header(node, inner or node):
            if is_staged(site_of(name, node, "each")):
                yield (site_of(name, node, "each"),)
        value = node.body if isinstance(node, ast.Lambda) else getattr(node, "value", None)
        if isinstance(node, ast.Return | ast.Lambda) and value is not None:
            if syntax.can_move([value]) and not syntax.has_walrus(value):
                yield (site_of(name, node, "value"),)
        elif isinstance(node, ast.stmt) and parent is not None:
            if not syntax.jumps([node]) and syntax.can_move([node]):
                yield (site_of(name, node, "statement"),)
            tails = [site_of(name, node, "tail")]
            if site_of(name, node, "loop") == ended and ast.Return in syntax.jumps(node.body):  # type: ignore[attr-defined]
                tails.insert(0, site_of(name, node, "exit"))
            if parent is path[0] and syntax.can_move(parent.body):
                yield from ((each,) for each in tails)
            elif isinstance(parent, syntax.LOOPS) and node in parent.body and can_loop(parent):
                yield from ((each, site_of(name, parent, "loop")) for each in tails)


def _by_line(frame: FrameType, path: Sequence[Any]) -> Sequence[Any]:
    """Python 3.10 tells only the statement. This adds its lambda, or its running comprehension."""
    if not path and isinstance(node := source.definition_of(frame.f_code), ast.Lambda):
        path = (node,)
    if not path:
        return path
    running = {each.site for each in session.current().active}
    for node in ast.walk(path[-1]):
        if isinstance(node, ast.ListComp | ast.GeneratorExp):
            if site_of(frame.f_code.co_filename, node, "each") in running:
                path = (*path, node, node.elt)
    return path


def _places() -> Iterator[tuple[FrameType, Sequence[Any]]]:
    for frame in origin.frames():
        if origin.can_be_staged(frame.f_code.co_filename):
            place = source.place_of(frame)
            path = place.path if place else ()
            yield frame, path if source.has_columns(frame.f_code) else _by_line(frame, path)


def stage(needed: Sequence[Site], code: CodeType | None, problem: str) -> None:
    """From the next recording on, which converts the code for that."""
    present = session.current()
    for site in needed:
        if present.ledger.choice(STAGE, site) is Stage.UNTRIED:
            present.ledger.advance(STAGE, site, Reason(problem))
            present.convert([code] if code else [], problem)


def for_run() -> Site | None:
    """The site of the running call, if it may give a run."""
    frame = next(origin.frames(), None)
    if frame is None or not origin.can_be_staged(frame.f_code.co_filename):
        return None
    site = Site(frame.f_code.co_filename, frame.f_lineno, 0, "run")
    return site if stage_at_once(site) else None


def for_cache() -> Site | None:
    """The site of the running call, if that may go past a cache. It needs nothing staged."""
    site = Site(*line_at_hand(), 0, "run")
    return None if is_given_up(site) else site


def _function_at_hand() -> tuple[str, int]:
    code = next((frame.f_code for frame, _ in _places()), _function_at_hand.__code__)
    return code.co_filename, source.originals.get(code, code).co_firstlineno


def line_at_hand() -> tuple[str, int]:
    frame = next(origin.frames(), None)
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def end_recursion(site: Site) -> NoReturn:
    """Do not retry with an enclosing statement: it contains the same recursion."""
    reason = Reason("the depth of a recursion depends on the inputs", "Write it as a loop.")
    if not session.ledger().advance(RECURSIVE, _function_at_hand(), reason):
        fail(site, reason.problem, reason.advice)
    session.ledger().restart()


def _candidates(ended: Site | None = None) -> Iterator[Candidate]:
    """The sites that could take the decision at hand, the smallest first."""
    in_next = False
    for frame, path in _places():
        for needed in _in_function(frame.f_code.co_filename, path, in_next, ended):
            yield needed, frame.f_code
        in_next = frame.f_code.co_name == "__next__"
    if not session.ledger().choice(_STATE_ONLY):
        yield (ROOT,), None


def _reason_to_guard() -> Reason | None:
    ledger = session.ledger()
    found = ledger.reason(GUARDS_ONLY) or ledger.reason(GUARDED, line_at_hand())
    if found is None and ledger.subjects(RECURSIVE):
        return ledger.reason(RECURSIVE, _function_at_hand())
    return found


def _first_open(candidates: Iterable[Candidate], past: Site | None = None) -> Site | None:
    ledger, rest = session.ledger(), iter(candidates)
    for needed, code in rest:
        if not any(map(is_given_up, needed)) and needed[0] != past:
            if not all(map(is_staged, needed)):
                stage(needed, code, "a branch depends on the inputs")
                ledger.successors[needed[0]] = list(rest)
            return needed[0]
    return None


def for_decision(past: Site | None = None) -> Site | None:
    """The site that is to take the decision at hand. With `past`, any but that."""
    return _first_open(_candidates(past) if _reason_to_guard() is None else (), past)


def why_not_staged() -> Reason | None:
    """For the decision at hand. The smallest piece's failure is the first cause."""
    if session.current().maps:
        return Reason("a branch cannot be taken inside vmap", _BRANCH_ADVICE)
    failed = (site for needed, _ in _candidates() for site in needed if is_given_up(site))
    reasons = [session.ledger().reason(STAGE, site) for site in failed]
    # An error that is caught further out only shows that a piece was too small.
    causes = [each for each in reasons if each and not each.problem.startswith("it raises ")]
    return next(iter(causes or reasons), None) or _reason_to_guard()


def _loop_at_hand() -> tuple[Site, Any, FrameType] | None:
    """The `for` or the comprehension whose header is running."""
    frame, path = next(_places(), (None, ()))
    if frame and path and not source.has_columns(frame.f_code):
        # Only the line is known. To stage another comprehension on it costs only a recording.
        name, line = frame.f_code.co_filename, frame.f_lineno
        nodes = (x for x in ast.walk(path[-1]) if isinstance(x, syntax.COMPREHENSIONS))
        for x in (x for x in nodes if x.lineno <= line <= (x.end_lineno or 0) and can_loop(x)):
            site = site_of(name, x, "each")
            is_new = session.ledger().choice(STAGE, site) is Stage.UNTRIED
            if is_new or site in session.ledger().pending(STAGE):
                return site, x, frame
    for node, inner in reversed(list(itertools.pairwise([*path, None]))):
        if frame and isinstance(node, (ast.For, *syntax.COMPREHENSIONS)):
            if _is_in_header(node, inner):
                kind: Kind = "loop" if isinstance(node, ast.For) else "each"
                return site_of(frame.f_code.co_filename, node, kind), node, frame
    return None


def ask_for_loop() -> bool:
    """Whether the count at hand is that of a loop which the next recording will stage."""
    found = _loop_at_hand() if is_on() and session.current().unroll is not None else None
    if found is None:
        return False
    site, node, frame = found
    if can_loop(node) and not is_given_up(site):
        stage([site], frame.f_code, "a loop's count depends on the inputs")
    return site in session.ledger().pending(STAGE)


def why_no_loop() -> Reason | None:
    """For the count at hand, if it is a loop's, or that of a call which could give a run."""
    ledger, found = session.ledger(), _loop_at_hand()
    site = found[0] if found else Site(*line_at_hand(), 0, "run")
    if is_given_up(site):
        return ledger.reason(STAGE, site)
    return ledger.reason(GUARDS_ONLY) if found else None
