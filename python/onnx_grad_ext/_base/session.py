"""What the Python side knows of the recording that this thread is making.

The session has what several packages share. What one module needs for itself is a *part*:

    @dataclasses.dataclass
    class _Texts(session.Part):
        shown: list[str] = dataclasses.field(default_factory=list)

    _Texts.now().shown.append(...)          # each recording starts with an empty one
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, TypeVar

from .. import _C
from . import source
from .ledger import Ledger, Reason, whether

CONVERTED = whether("converting a function")
SomePart = TypeVar("SomePart", bound="Part")


@dataclasses.dataclass
class Session:
    ledger: Ledger
    #: All the code that the model is known to have.
    codes: Callable[[], set[CodeType]]
    #: The most iterations of a fixed loop that are unrolled, or None if the graph can hold no loop.
    unroll: int | None
    #: How many ways there are through the call for its state alone.
    phases: int = 1
    #: Makes this recording's random numbers from Python and NumPy.
    draws: Any = None
    calls: int = 0
    #: How many calls of vmap are open.
    maps: int = 0
    #: What has been declared of the dynamic axes, and the names of those that may be fixed.
    ranges: _C.Ranges = dataclasses.field(default_factory=_C.Ranges)
    optional_axes: set[str] = dataclasses.field(default_factory=set)
    #: A look-up is under way whose comparisons are accounted for.
    is_looking_up: bool = False

    #: The open paths and loops, and the answers that their decisions have had.
    active: list[Any] = dataclasses.field(default_factory=list)
    facts: _C.Facts = dataclasses.field(default_factory=_C.Facts)
    #: How many trials are open, and how many were when the model was called.
    depth: int = 0
    depth_of_call: int = 0
    #: Each says whether an object has changed that must not, and has the site that needs that.
    frozen: list[tuple[Callable[[], bool], Any]] = dataclasses.field(default_factory=list)
    has_runs: bool = False
    converts_all: bool = False
    parts: dict[type, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_void(self) -> bool:
        """Whether another recording will take this one's place."""
        return self.ledger.is_void

    def is_converted(self, code: CodeType) -> bool:
        """Whether it runs converted in this recording, as far as it can be."""
        is_chosen = self.ledger.choice(CONVERTED, source.key_of(code))
        is_early = is_chosen and source.key_of(code) not in self.ledger.pending(CONVERTED)
        return is_early or code in source.originals

    def convert(self, codes: Iterable[CodeType], problem: str) -> bool:
        """Whether the next recording will run any of these converted, and this one does not."""
        fresh = [code for code in codes if not self.is_converted(code)]
        if count := sum(self.ledger.advance(CONVERTED, source.key_of(x), None) for x in fresh):
            self.ledger.make_void(f"{count} more functions are converted", Reason(problem))
        return bool(fresh)

    def note_absent(self, *, is_run: bool = False) -> None:
        """Any code may meet a stand-in from now on, and only converted code treats it rightly."""
        self.has_runs |= is_run
        if not self.converts_all and self.convert(self.codes(), "a value has a stand-in"):
            self.ledger.restart()
        self.converts_all = True


class Part:
    @classmethod
    def now(cls: type[SomePart]) -> SomePart:
        parts = current().parts
        if cls not in parts:
            parts[cls] = cls()
        part: SomePart = parts[cls]
        return part


class _Present(threading.local):
    session: Session | None = None


_present = _Present()


def current() -> Session:
    assert _present.session is not None
    return _present.session


def ledger() -> Ledger:
    return current().ledger


def is_open() -> bool:
    return _present.session is not None


@contextlib.contextmanager
def opened(session: Session) -> Iterator[Session]:
    outer, _present.session = _present.session, session
    try:
        yield session
    finally:
        _present.session = outer
