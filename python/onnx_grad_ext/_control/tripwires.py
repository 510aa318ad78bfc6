"""Notice that a model needs this package, while it runs plainly or under PyTorch's exporter."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from .. import _C
from .._base.patches import Function
from .questions import asking_code


class Reroute(BaseException):
    """Ends the run. It is no Exception, since models and the exporter catch those."""


@dataclasses.dataclass
class Attempt:
    #: Of a plain run. PyTorch's own attempt has none.
    journal: _C.Journal | None
    legacy: bool
    #: The ids of the model's modules.
    modules: set[int]
    tripped: bool = False
    #: The plain run has done something that PyTorch's exporter may or may not manage.
    doubtful: bool = False
    names_a_gradient: bool = False
    is_over: bool = False


class _Present(threading.local):
    attempt: Attempt | None = None
    is_helper = False


_present = _Present()


def attempt() -> Attempt | None:
    found = _present.attempt
    return None if found is None or found.is_over else found


@contextlib.contextmanager
def armed(made: Attempt) -> Iterator[None]:
    """Ends the block silently when a wire trips."""
    _present.attempt = made
    try:
        yield
    except (Reroute, Exception):
        # C++ frames, such as the TorchScript interpreter's, turn a Reroute into another error.
        if not made.tripped:
            raise
    finally:
        _present.attempt, made.is_over = None, True


def inheriting(work: Function) -> Function:
    """The same work for another thread, with this thread's tripwires."""
    made = attempt()

    def run(*args: Any, **kwargs: Any) -> Any:
        outer = _present.attempt, _present.is_helper
        _present.attempt, _present.is_helper = made, True
        try:
            return work(*args, **kwargs)
        finally:
            _present.attempt, _present.is_helper = outer

    return work if made is None else run


def reroute() -> None:
    """Hands the export to this package."""
    if (made := attempt()) is None:
        return
    # Code that asks who is running it may take another way under PyTorch's exporter.
    if made.journal is not None and asking_code() is not None:
        made.doubtful = True
        return
    made.tripped = True
    if not _present.is_helper:
        raise Reroute


def tripwire(original: Function) -> Function:
    """For `wrap` and `divert`: a model that calls this function needs this package."""

    def trip(*args: Any, **kwargs: Any) -> Any:
        reroute()
        return original(*args, **kwargs)

    return trip
