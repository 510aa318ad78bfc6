"""Finds loops with a fixed count that is too large to unroll, so that they are staged too."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import operator
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

import torch

from .._base import origin, session, source, syntax
from . import sites

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


@dataclasses.dataclass
class _Seen(session.Part):
    #: For each frame by its id, where it has been seen last; for each place, the returns to it.
    positions: dict[int, int] = dataclasses.field(default_factory=dict)
    laps: dict[tuple[int, int], int] = dataclasses.field(default_factory=dict)
    #: The places in the code that have been searched for long loops.
    searched: dict[tuple[int, int], CodeType] = dataclasses.field(default_factory=dict)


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
    present, code = session.current(), frame.f_code
    place = source.place_of(frame) if source.has_loop(code) else None
    loops = [
        x
        for x in (place.path if place else ())
        if isinstance(x, (*syntax.LOOPS, *syntax.COMPREHENSIONS))
    ]
    for node in loops:
        given: Any = node.generators[0] if isinstance(node, syntax.COMPREHENSIONS) else node
        site = sites.site_of(code.co_filename, node, "loop" if given is node else "each")
        count = _known_count(getattr(given, "iter", None), place.names if place else {})
        is_long = (
            has_lapped and node is loops[-1] if count is None else count > (present.unroll or 0)
        )
        is_untried = present.ledger.choice(sites.STAGE, site) is sites.Stage.UNTRIED
        if is_long and is_untried and sites.can_loop(node):
            present.ledger.take(sites.LONG, site)
            sites.stage([site], code, "a loop has too many iterations to unroll")
            present.ledger.restart()


def look_for_long_loops(unroll: int) -> None:
    """Ends the recording if it is in a loop of many fixed steps that is yet to be staged.

    Where the source does not show the count, a frame that keeps going back does. So does one that
    stands at the same call while its callee goes back.
    """
    seen, went_back = _Seen.now(), False
    # Trials repeat their calls many times, far down a stack whose top has been searched.
    for frame in itertools.islice(origin.frames(), 8 if session.current().depth else None):
        code, position = frame.f_code, frame.f_lasti
        if origin.is_framework(code.co_filename):
            continue
        key, has_lapped = (id(code), position), False
        last = seen.positions.get(id(frame), 0)
        if went_back := position < last or (went_back and position == last):
            seen.laps[key] = seen.laps.get(key, 0) + 1
            has_lapped = seen.laps[key] == max(unroll, 1)
        seen.positions[id(frame)] = position
        if has_lapped or key not in seen.searched:
            seen.searched[key] = code
            _stage_if_long(frame, has_lapped)
