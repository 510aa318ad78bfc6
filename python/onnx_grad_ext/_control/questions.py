"""Lets a library function run its export-only code, where its eager code branches on the data.

    if not torch.compiler.is_exporting() and mask.all():     Eager code branches on the mask.
        return None                                          Skipping this suits every mask.

That is trusted only of installed libraries, whose export-only code is meant to give the same
values. The user's own code runs as in eager mode, and is staged. Only the asking function is told
of the export. The graph must still match the plain run, or the model is recorded again with the
true answer.
"""

from __future__ import annotations

import ast
import dis
import itertools
import math
import re
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any

import torch

from .. import _compat
from .._base import bytecode, caches, origin, session, source
from .._base.ledger import Ledger, Question, Reason
from .._base.patches import Function, Patches, when_listening

_QUESTION = re.compile(r"(^|_)(tracing|compiling|exporting)$")
#: A library may wrap PyTorch's question in some of its own.
_MOST_WRAPPERS = 3
ANSWER = Question("what a library is told", ("eager", "exporting", "eager for good"))


def asks(code: CodeType) -> bool:
    return any(map(_QUESTION.search, code.co_names)) and not origin.is_framework(code.co_filename)


@caches.per_export
def _first_question(code: CodeType) -> float:
    """Its line."""
    listed = bytecode.listing(code) if asks(code) else None
    steps = zip(listed.steps, listed.lines, strict=True) if listed else ()
    lines = (n for x, n in steps if x.opcode in dis.hasname and _QUESTION.search(x.argval))
    return min(lines, default=math.inf)


def _may_have_asked(frame: FrameType, code: CodeType) -> bool:
    """No answer avoids a decision that comes before the question."""
    if (line := _first_question(code)) == math.inf:
        return False
    place = source.place_of(frame)
    statements: list[Any] = [x for x in (place.path if place else ()) if isinstance(x, ast.stmt)]
    return not statements or line <= getattr(statements[-1], "test", statements[-1]).end_lineno


def asking_code() -> CodeType | None:
    """The innermost running function that seems to have asked."""
    for frame in origin.frames():
        if not origin.is_framework(frame.f_code.co_filename):
            if _may_have_asked(frame, code := source.originals.get(frame.f_code, frame.f_code)):
                return code
    return None


def may_help() -> bool:
    """Whether the next recording will tell the code that has to decide here of the export."""
    ledger, code = session.ledger(), asking_code()
    if code is None or not origin.is_library(code.co_filename):
        return False
    # If it has to decide with either answer, it gets the true one.
    if not ledger.is_void or ledger.choice(ANSWER, code) != "exporting":
        ledger.advance(ANSWER, code, Reason("a library's branch depends on the inputs"))
    return ledger.choice(ANSWER, code) == "exporting"


def told(ledger: Ledger) -> list[CodeType]:
    return ledger.subjects(ANSWER, "exporting")


def answer_yes(patches: Patches, codes: Collection[CodeType]) -> None:
    def answer(original: Function) -> Any:
        for frame in itertools.islice(origin.frames(), _MOST_WRAPPERS + 1):
            if source.originals.get(frame.f_code, frame.f_code) in codes:
                return True
            if not _QUESTION.search(frame.f_code.co_name):
                break
        return original()

    for question in (
        torch.compiler.is_compiling,
        torch.compiler.is_exporting,
        _compat.is_tracing,
    ):
        patches.divert(question, when_listening(answer))
