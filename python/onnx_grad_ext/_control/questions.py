"""Lets a library function run its export-only code, where its eager code branches on the data.

    if not torch.compiler.is_exporting() and mask.all():     Eager code branches on the mask.
        return None                                          Skipping this suits every mask.

That is trusted only of installed libraries, whose export-only code is meant to give the same
values. The user's own code runs as in eager mode, and is staged. Only the asking function is told
of the export. The graph must still match the plain run, or the model is recorded again with the
true answer.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection
from types import CodeType
from typing import Any

import torch

from .. import _compat
from .._base import origin, session, source
from .._base.ledger import Ledger, Question, Reason
from .._base.patches import Function, Patches, when_listening

_QUESTION = re.compile(r"(^|_)(tracing|compiling|exporting)$")
#: A library may wrap PyTorch's question in some of its own.
_MOST_WRAPPERS = 3
ANSWER = Question("what a library is told", ("eager", "exporting", "eager for good"))


def asks(code: CodeType) -> bool:
    return any(map(_QUESTION.search, code.co_names)) and not origin.is_framework(code.co_filename)


def asking_code() -> CodeType | None:
    """The innermost running function that seems to ask."""
    code = next((frame.f_code for frame in origin.frames() if asks(frame.f_code)), None)
    return code and source.originals.get(code, code)


def may_help() -> bool:
    """Whether the next recording will give another answer to the code that has to decide here."""
    ledger, code = session.ledger(), asking_code()
    if code is None or not origin.is_library(code.co_filename):
        return False
    # If it has to decide with either answer, it gets the true one.
    if ledger.is_void and ledger.choice(ANSWER, code) == "exporting":
        return True
    return ledger.advance(ANSWER, code, Reason("a library's branch depends on the inputs"))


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
