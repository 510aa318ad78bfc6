"""Questions about the bytecode of running functions. They need no source."""

from __future__ import annotations

import builtins
import dis
import sys
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any

from . import caches

_FILLERS = ("EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL", "RESUME", "TO_BOOL", "NOT_TAKEN")
_LEAVING = ("RETURN_", "YIELD_", "RERAISE")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))


class Listing:
    """The instructions of one function, less those that do nothing."""

    def __init__(self, code: CodeType) -> None:
        self.steps: list[dis.Instruction] = []
        self.lines: list[int] = []
        #: For each offset, the position of the first step from there on.
        self.at: dict[int, int] = {}
        starts, line = dict(dis.findlinestarts(code)), 0
        for each in dis.get_instructions(code):
            line = starts.get(each.offset) or line
            self.at[each.offset] = len(self.steps)
            if each.opname not in _FILLERS:
                self.steps.append(each)
                self.lines.append(line)

    def running(self, frame: FrameType) -> int:
        # The offset may lie in an instruction's inline cache.
        return next(self.at[x] for x in range(frame.f_lasti, -1, -2) if x in self.at)

    def successors(self, position: int) -> dict[bool, int]:
        """Where an `if` goes on for each answer. Empty for any other step."""
        step = self.steps[position]
        if not step.opname.startswith("POP_JUMP") or not step.opname.endswith(("TRUE", "FALSE")):
            return {}
        jumps_if = step.opname.endswith("TRUE")
        return {jumps_if: self.at[step.argval], not jumps_if: position + 1}

    def path_to_raise(self, start: int) -> tuple[int, ...]:
        """The steps from here on, if each way through them ends in a `raise`. Otherwise none."""
        seen, waiting = set(), {start}
        while waiting:
            seen.add(position := waiting.pop())
            step = self.steps[position]
            following = {self.at[step.argval]} if step.opcode in _JUMPS else set()
            if step.opname.startswith(_LEAVING) or min(following, default=position + 1) <= position:
                return ()
            if step.opname not in ("RAISE_VARARGS", "JUMP_FORWARD", "JUMP_ABSOLUTE"):
                following.add(position + 1)
            waiting |= following - seen
        return tuple(sorted(seen))

    def errors_named(self, positions: Collection[int], frame: FrameType) -> tuple[type, ...]:
        """The exception classes that these steps load. BaseException stands for any other."""
        found: list[Any] = []
        for step in map(self.steps.__getitem__, positions):
            if step.opname == "LOAD_ASSERTION_ERROR" or step.argrepr == "AssertionError":
                found.append(AssertionError)
            elif step.opname == "LOAD_GLOBAL":
                found.append(frame.f_globals.get(step.argval, vars(builtins).get(step.argval)))
        kinds = (x for x in found if isinstance(x, type) and issubclass(x, BaseException))
        return tuple(kinds) or (BaseException,)

    def outline(self, without_lines: Collection[int]) -> list[tuple[Any, ...]]:
        """Equal for two compilations of one text, also where a shell has compiled it in parts."""

        def argument(step: dis.Instruction) -> Any:
            if step.opcode in _JUMPS:
                return self.lines[self.at[step.argval]]
            if isinstance(step.argval, CodeType):
                return listing(step.argval).outline(without_lines)
            return step.argval if type(step.argval) is frozenset else repr(step.argval)

        return [
            (line, step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(step))
            for step, line in zip(self.steps, self.lines, strict=True)
            if line not in without_lines
        ]


@caches.per_export
def listing(code: CodeType) -> Listing:
    return Listing(code)


def _loads_number(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(step.argval) in (int, float)


def raising_answer(frame: FrameType) -> tuple[bool, tuple[int, ...]] | None:
    """For a frame that asks for a truth: the answer after which it surely raises, and the steps up
    to that. None unless just one answer does.

        if n < 2 or x.isnan().any():     True, for each of the two decisions
            raise ValueError(...)
    """
    code = listing(frame.f_code)
    position = code.running(frame)
    step = code.steps[position]
    after = code.successors(position + (step.opname == "COMPARE_OP"))
    paths = {answer: code.path_to_raise(start) for answer, start in after.items()}
    raising = [answer for answer, path in paths.items() if path]
    if len(raising) != 1:
        return None
    if step.opname != "COMPARE_OP" or _loads_number(code.steps[position - 1]):
        return raising[0], paths[raising[0]]
    # A comparison of tuples asks whether two of their items are equal. From Python 3.13 on, any
    # comparison also asks for the truth of its own result, and only for `==` do the two agree.
    unequal = [("==", False)] + [("!=", True)] * (sys.version_info < (3, 13))
    return (False, paths[raising[0]]) if (step.argval, raising[0]) in unequal else None


def only_branches_on_result(frame: FrameType) -> bool:
    """Whether the value that the frame is computing goes straight into an `if`."""
    code = listing(frame.f_code)
    return bool(code.successors(min(code.running(frame) + 1, len(code.steps) - 1)))


@caches.per_export
def tests_identity(code: CodeType) -> bool:
    """Whether it has an `is`, or a `case True`, other than for None. No object sees those."""
    if dis.opmap["IS_OP"] not in code.co_code[::2]:
        return False
    steps = Listing(code).steps
    return any(
        step.opname == "IS_OP" and (before.opname, before.argval) != ("LOAD_CONST", None)
        for before, step in zip(steps, steps[1:], strict=False)
    )


@caches.per_export
def asks_for_type(code: CodeType) -> bool:
    """In a way that tells a dynamic size from an int."""
    if "SymInt" in code.co_names:
        return True
    steps = listing(code).steps if "type" in code.co_names else ()
    return any(x.opname == "LOAD_GLOBAL" and x.argval == "type" for x in steps)
