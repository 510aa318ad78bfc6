"""Chooses the pieces of code that are staged, over the recordings of one export.

A decision is staged in the smallest piece around it. If that fails, the next recording takes a
larger one, up to the model's whole call, and in the end a run-time check keeps the example's way:

    def scaled(x):
        if x.sum() > 0: name = "a"      statement   fails: text cannot differ at run time
        else: name = "b"
        return x * TABLE[name]          tail        works: from the `if` to the function's end
"""

from __future__ import annotations

import ast
import dataclasses
import itertools
import operator
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch

from .. import _C
from .._control import source
from .._record import origin, session
from .._sandbox import state as sandbox
from . import syntax

#: File, line, column and kind: statement, tail, value, loop, each (a comprehension), run (a call
#: that gives a dynamic number of tensors) or state.
Site = tuple[str, int, int, str]
ROOT: Site = ("", 0, 0, "value")
MOST_TRIALS = 5000
_MOST_DECISIONS = 2000
#: For each way to stage a loop: the steps that it must make, and whether one more is peeled.
WAYS = ((0, False), (0, True), (1, False), (1, True), (2, True))
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


def site_of(filename: str, node: Any, kind: str) -> Site:
    return filename, node.lineno, node.col_offset, kind


@dataclasses.dataclass
class Sites:
    is_on: bool = True
    #: The most steps of a fixed loop that are unrolled, or None if the graph can hold no loop.
    unroll: int | None = None
    staged: set[Site] = dataclasses.field(default_factory=set)
    rejected: set[Site] = dataclasses.field(default_factory=set)
    #: For a loop, its place in WAYS.
    ways: dict[Site, int] = dataclasses.field(default_factory=dict)
    #: Those in which hooks are set that a gradient from outside may pass.
    hooked: set[Site] = dataclasses.field(default_factory=set)
    #: Those whose lists are joined as they grow, since their items may differ in length.
    joined: set[Site] = dataclasses.field(default_factory=set)
    #: For those, the axis along which they are.
    join_axes: dict[Site, int] = dataclasses.field(default_factory=dict)
    #: Those loops whose steps read the length or the last item of a list that they append to.
    recalling: set[Site] = dataclasses.field(default_factory=set)
    #: The functions that recur for as long as the data says. No decision in them is staged.
    recursive: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    #: The `while` loops that have been seen to take more steps than are unrolled.
    long: set[Site] = dataclasses.field(default_factory=set)
    #: Those that only the next recording will have converted.
    pending: set[Site] = dataclasses.field(default_factory=set)
    #: For a place of the model's state, a line that has used its stand-in.
    read_at: dict[Site, str] = dataclasses.field(default_factory=dict)
    #: How many ways there are through the call for its state alone.
    phases: int = 1


def log(message: str) -> None:
    """With the cause, if an error is being handled."""
    if os.environ.get("ONNX_GRAD_EXT_LOG", "0") != "0":
        cause = traceback.format_exc() if sys.exc_info()[0] else origin.location()
        print(f"onnx_grad_ext: {message}\n{cause}", file=sys.__stderr__)


def fail(site: Site, *, for_good: bool = True) -> NoReturn:
    """Ends the recording. The next one stages a loop in another way, or does without the site."""
    present = session.current()
    sites = present.sites
    if not present.is_void:
        log(f"the {site[3]} at {site[0]}:{site[1]} cannot be staged in this way")
        if site[3] == "state":
            sites.read_at[site] = origin.location()
        sites.ways[site] = sites.ways.get(site, 0) + 1
        if for_good or site[3] not in ("loop", "each") or sites.ways[site] == len(WAYS):
            sites.rejected.add(site)
            sites.staged.discard(site)
    present.record_again()


def count_trial() -> None:
    """Each level of nesting multiplies the trials, so past a limit the model is only guarded."""
    present = session.current()
    present.decisions = 0
    present.trials = present.trials + 1 if present.depth else 0
    if present.trials > MOST_TRIALS:
        log(f"more than {MOST_TRIALS} ways lead through nested branches and loops")
        present.sites.is_on = False
        present.sites.staged.clear()
        present.record_again()


def count_decision() -> None:
    """A loop that is not staged may never end for the values of a side that they do not take."""
    present = session.current()
    present.decisions += 1
    if present.depth and present.active and present.decisions > _MOST_DECISIONS:
        fail(present.active[-1].site)


def try_among(site: Site, kind: set[Site]) -> NoReturn:
    """Ends the recording. The next one has the site among these, unless that has been tried."""
    if site in kind:
        fail(site)
    kind.add(site)
    session.current().record_again()


def check_frozen(first: int = 0) -> None:
    for has_changed, site in session.current().frozen[first:]:
        if has_changed():
            fail(site)


def note_shared_writes() -> None:
    """NumPy can read what PyTorch has written to an array's memory, and the model its own files."""
    present = session.current()
    present.has_shown_memory |= any(map(_C.last_write, present.shared_memory))
    present.has_shown_memory |= sandbox.current().has_read_back()


def stop_if_unverifiable() -> None:
    """The witness may never take a staged side, so nothing that needs it may be staged."""
    note_shared_writes()
    present = session.current()
    if present.has_shown_memory and present.sites.staged:
        present.sites.is_on = False
        present.sites.staged.clear()
        present.must_repeat = True


def _is_in_header(node: Any, inner: Any) -> bool:
    if isinstance(node, syntax.COMPREHENSIONS):
        return inner is None or inner is node.generators[0].iter
    return inner is None or inner is (node.iter if isinstance(node, ast.For) else node.test)


def _can_loop(node: Any) -> bool:
    if isinstance(node, ast.ListComp | ast.GeneratorExp):
        return not syntax.has_walrus(node) and not any(each.is_async for each in node.generators)
    return isinstance(node, syntax.LOOPS) and syntax.can_move([node])


def _in_function(name: str, path: Sequence[Any], sites: Sites) -> Iterator[tuple[Site, ...]]:
    """Each with the further sites that it needs."""
    for depth in reversed(range(len(path))):
        node, parent = path[depth], path[depth - 1] if depth else None
        inner = path[depth + 1] if depth + 1 < len(path) else None
        if isinstance(node, ast.While) and _is_in_header(node, inner) and _can_loop(node):
            yield (site_of(name, node, "loop"),)
        if isinstance(node, syntax.COMPREHENSIONS) and not _is_in_header(node, inner or node):
            if site_of(name, node, "each") in sites.staged:
                yield (site_of(name, node, "each"),)
        value = node.body if isinstance(node, ast.Lambda) else getattr(node, "value", None)
        if isinstance(node, ast.Return | ast.Lambda) and value is not None:
            if syntax.can_move([value]) and not syntax.has_walrus(value):
                yield (site_of(name, node, "value"),)
        elif isinstance(node, ast.stmt) and parent is not None:
            if not syntax.jumps([node]) and syntax.can_move([node]):
                yield (site_of(name, node, "statement"),)
            if parent is path[0] and syntax.can_move(parent.body):
                yield (site_of(name, node, "tail"),)
            elif isinstance(parent, syntax.LOOPS) and node in parent.body and _can_loop(parent):
                yield site_of(name, node, "tail"), site_of(name, parent, "loop")


def _places() -> Iterator[tuple[FrameType, Sequence[Any]]]:
    for frame in origin.frames():
        if origin.can_be_staged(frame.f_code.co_filename):
            place = source.place_of(frame)
            yield frame, place.path if place else ()


def _stage(sites: Sites, needed: Sequence[Site], code: CodeType | None) -> None:
    if fresh := set(needed) - sites.staged:
        sites.staged |= fresh
        sites.pending |= fresh
        session.current().must_repeat = True
        session.current().wanted.update([code] if code else [])


def for_run() -> Site | None:
    """The site of the running call, if it may give a run."""
    sites, frame = session.current().sites, next(origin.frames(), None)
    if frame is None or not sites.is_on or not origin.can_be_staged(frame.f_code.co_filename):
        return None
    site = frame.f_code.co_filename, frame.f_lineno, 0, "run"
    if site in sites.rejected:
        return None
    sites.staged.add(site)
    return site


def _function_at_hand() -> tuple[str, int]:
    code = next((frame.f_code for frame, _ in _places()), _function_at_hand.__code__)
    return code.co_filename, source.originals.get(code, code).co_firstlineno


def end_recursion(site: Site) -> NoReturn:
    """Every larger piece would recur too, and take ever longer to show it."""
    sites = session.current().sites
    if (function := _function_at_hand()) in sites.recursive:
        fail(site)
    sites.recursive.add(function)
    session.current().record_again()


def for_decision(past: Site | None = None) -> Site | None:
    """The site that is to take the decision at hand. With `past`, any but that."""
    sites = session.current().sites
    if sites.recursive and _function_at_hand() in sites.recursive:
        return None
    found = (
        (needed, frame.f_code)
        for frame, path in _places()
        for needed in _in_function(frame.f_code.co_filename, path, sites)
    )
    for needed, code in itertools.chain(found, [((ROOT,), None)]):
        if sites.rejected.isdisjoint(needed) and needed[0] != past:
            _stage(sites, needed, code)
            return needed[0]
    return None


def ask_for_loop() -> bool:
    """Whether the count at hand is that of a loop which the next recording will stage."""
    sites = session.current().sites
    frame, path = next(_places(), (None, ()))
    if frame is None or not sites.is_on or sites.unroll is None:
        return False
    for node, inner in reversed(list(itertools.pairwise([*path, None]))):
        if isinstance(node, (ast.For, *syntax.COMPREHENSIONS)) and _is_in_header(node, inner):
            kind = "loop" if isinstance(node, ast.For) else "each"
            site = site_of(frame.f_code.co_filename, node, kind)
            if _can_loop(node) and site not in sites.rejected:
                _stage(sites, [site], frame.f_code)
            return site in sites.pending
    return False


def _known_count(node: Any, names: Mapping[str, Any]) -> Any:
    """What an expression of names and constants comes to, or None."""
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        a, b = _known_count(node.left, names), _known_count(node.right, names)
        return None if a is None or b is None else _OPERATORS[type(node.op)](a, b)
    if isinstance(node, ast.Call) and node.args:
        function = getattr(node.func, "id", None)
        parts = [_known_count(each, names) for each in node.args]
        if function == "range" and None not in parts and 0 not in parts[2:]:
            return len(range(*parts))
        return parts[0] if function in ("len", "enumerate", "zip", "reversed") else None
    value = node.value if isinstance(node, ast.Constant) else source.resolve(node, names)
    if type(value) is torch.Tensor and value.dim() > 0:
        return value.shape[0]
    return value if type(value) is int else None


def _stage_if_long(frame: FrameType, has_lapped: bool) -> None:
    sites, code = session.current().sites, frame.f_code
    place = source.place_of(frame) if source.has_loop(code) else None
    loops = [
        x
        for x in (place.path if place else ())
        if isinstance(x, (*syntax.LOOPS, *syntax.COMPREHENSIONS))
    ]
    for node in loops:
        given: Any = node.generators[0] if isinstance(node, syntax.COMPREHENSIONS) else node
        site = site_of(code.co_filename, node, "loop" if given is node else "each")
        count = _known_count(getattr(given, "iter", None), place.names if place else {})
        is_long = has_lapped and node is loops[-1] if count is None else count > (sites.unroll or 0)
        if is_long and site not in sites.rejected | sites.staged and _can_loop(node):
            sites.long.add(site)
            _stage(sites, [site], code)
            raise session.RecordAgain


def look_for_long_loops(unroll: int) -> None:
    """Ends the recording if it is in a loop of many fixed steps that is yet to be staged.

    Where the source does not show the count, a frame that keeps going back does. So does one that
    stands at the same call while its callee goes back.
    """
    present, went_back = session.current(), False
    for frame in origin.frames():
        code, position = frame.f_code, frame.f_lasti
        if origin.is_framework(code.co_filename):
            continue
        key, has_lapped = (id(code), position), False
        last = present.positions.get(id(frame), 0)
        if went_back := position < last or (went_back and position == last):
            present.laps[key] = present.laps.get(key, 0) + 1
            has_lapped = present.laps[key] == max(unroll, 1)
        present.positions[id(frame)] = position
        if has_lapped or key not in present.searched:
            present.searched[key] = code
            _stage_if_long(frame, has_lapped)
