"""Tells a check, which can only raise or warn, from a branch that changes the result."""

from __future__ import annotations

import dis
import functools
import types

_MESSAGES = {"warn", "warning", "warning_once", "_warn_once", "info", "debug", "print"}
_RAISES = ("RAISE_VARARGS", "RERAISE")
_ENDS = ("RETURN_", "YIELD_", "FOR_ITER")
_EFFECTS = ("STORE_", "DELETE_", "LIST_APPEND", "SET_ADD", "MAP_ADD")
_PASSES_VALUE_ON = ("TO_BOOL", "UNARY_NOT", "NOT_TAKEN", "EXTENDED_ARG", "CACHE", "NOP")
_LONGEST_SEARCH = 2000


class _Flow:
    def __init__(self, code: types.CodeType) -> None:
        self.steps = list(dis.get_instructions(code))
        self.index = {step.offset: i for i, step in enumerate(self.steps)}
        self.handlers = getattr(dis.Bytecode(code), "exception_entries", ())

    def is_caught(self, i: int) -> bool:
        """Whether the instruction stands in a `try` of this function, rather than just a `with`."""
        for entry in self.handlers:
            if entry.start <= self.steps[i].offset < entry.end:
                first, second = self.steps[self.index[entry.target] :][:2]
                return first.opname == "PUSH_EXC_INFO" and second.opname != "WITH_EXCEPT_START"
        return False

    def successors(self, i: int) -> list[int]:
        step = self.steps[i]
        if step.opcode not in dis.hasjrel and step.opcode not in dis.hasjabs:
            return [i + 1]
        target = self.index[step.argval]
        return [i + 1, target] if "IF" in step.opname or step.opname == "FOR_ITER" else [target]

    def landing(self, i: int) -> int:
        """The first instruction from here on that does something."""
        for _ in self.steps:
            i = self._after_layout_change(i)
            name = self.steps[i].opname
            if name not in ("NOP", "NOT_TAKEN") and not (
                name.startswith("JUMP") and "IF" not in name
            ):
                break
            (i,) = self.successors(i)
        return i

    def _after_layout_change(self, i: int) -> int:
        """Skips `x = x.contiguous()`, which libraries do for some sizes. It keeps all values."""
        rest = [
            k for k in range(i, i + 5)[: len(self.steps) - i] if self.steps[k].opname != "PRECALL"
        ]
        found = [(self.steps[k].opname, self.steps[k].argval) for k in rest[:4]]
        if len(found) < 4 or not found[0][0].startswith("LOAD_FAST") or found[1][1] != "contiguous":
            return i
        return rest[3] + 1 if found[2:] == [("CALL", 0), ("STORE_FAST", found[0][1])] else i

    def raises_or_joins(self, start: int, other: int) -> bool:
        """Whether each path from `start` raises, or only tests or warns on its way to `other`."""
        other = self.landing(other)
        # A path is where it is, whether it has had an effect, and whether it is writing a message.
        paths = [(start, False, False)]
        seen: set[tuple[int, bool, bool]] = set()
        while paths and len(seen) < _LONGEST_SEARCH:
            i, effect, message = paths.pop()
            i = self.landing(i)
            if (i, effect, message) in seen:
                continue
            seen.add((i, effect, message))
            step = self.steps[i]
            if i == other or step.opname.startswith(_ENDS):
                if effect or not (i == other or self._both_return_none(i, other)):
                    return False
            elif step.opname in _RAISES:
                if self.is_caught(i):
                    return False
            else:
                if step.opname == "POP_TOP":
                    effect, message = effect or not message, False
                effect = effect or step.opname.startswith(_EFFECTS)
                message = message or (isinstance(step.argval, str) and step.argval in _MESSAGES)
                paths += [(following, effect, message) for following in self.successors(i)]
        return not paths

    def _both_return_none(self, end: int, other: int) -> bool:
        """The compiler gives each branch at the end of a function a `return None` of its own."""

        def returns_none(i: int) -> bool:
            step, before = self.steps[i], self.steps[i - 1]
            if step.opname == "RETURN_CONST":
                return step.argval is None
            loads_none = before.opname == "LOAD_CONST" and before.argval is None
            return step.opname == "RETURN_VALUE" and loads_none

        last = other + 1 if self.steps[other].opname == "LOAD_CONST" else other
        return returns_none(end) and returns_none(last)


def is_only_a_check(frame: types.FrameType, truth: bool) -> bool:
    """Whether the result would be the same, or an error, had the frame's test gone otherwise."""
    verdict = _judge(frame.f_code, frame.f_lasti, truth)
    if verdict is None and frame.f_back is not None:
        return is_only_a_check(frame.f_back, truth)
    return bool(verdict)


@functools.lru_cache(maxsize=4096)
def _judge(code: types.CodeType, offset: int, truth: bool) -> bool | None:
    """None if the function returns the tested value."""
    flow = _Flow(code)
    i = max(k for k, step in enumerate(flow.steps) if step.offset <= offset)
    # A comparison of tuples, or all() and any(), asks for the truth of parts of the tested value.
    direct = flow.steps[i].opname.startswith(("POP_JUMP", "TO_BOOL", "UNARY_NOT"))
    if not direct:
        i += 1
        while flow.steps[i].opname in ("CALL", "PRECALL"):
            i += 1
    while flow.steps[i].opname in _PASSES_VALUE_ON:
        truth ^= flow.steps[i].opname == "UNARY_NOT"
        i += 1
    name = flow.steps[i].opname
    if name == "RETURN_VALUE":
        return None
    if not name.startswith("POP_JUMP") or not name.endswith(("TRUE", "FALSE")):
        return False
    following, target = flow.successors(i)
    if not direct:
        return flow.raises_or_joins(following, target) or flow.raises_or_joins(target, following)
    taken, other = (target, following) if truth == name.endswith("TRUE") else (following, target)
    return flow.raises_or_joins(other, taken) or _only_warns(flow, taken, other)


def _only_warns(flow: _Flow, taken: int, other: int) -> bool:
    """The example itself took the way that warns."""
    first = flow.steps[flow.landing(taken) : flow.landing(taken) + 3]
    warns = any(isinstance(step.argval, str) and step.argval in _MESSAGES for step in first)
    return warns and flow.raises_or_joins(taken, other)
