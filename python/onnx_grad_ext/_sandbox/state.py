"""Which sandbox a thread is in, and how an effect is left out or ends the run."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from .. import _C
from .._base import origin
from .._base.patches import Function, Make

_thread = threading.local()


class Blocked(BaseException):
    """Ends a run at an effect that cannot be left out. Models catch an Exception, and retry."""


@contextlib.contextmanager
def inside(sandbox: _C.Sandbox | None) -> Iterator[None]:
    before = _C.current_sandbox()
    _C.enter_sandbox(sandbox)
    try:
        yield
    finally:
        _C.enter_sandbox(before)


def outside(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    with inside(None):
        return function(*args, **kwargs)


def when_inside(replacement: Function) -> Make:
    """For `Patches.wrap`: a thread in a sandbox calls `replacement(original, ...)` instead."""

    def make(original: Function) -> Function:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            is_inside = _C.current_sandbox() is not None
            return (functools.partial(replacement, original) if is_inside else original)(
                *args, **kwargs
            )

        return dispatch

    return make


def current() -> _C.Sandbox:
    sandbox = _C.current_sandbox()
    assert sandbox is not None
    return sandbox


def block(what: str) -> NoReturn:
    """`what` says what the model does, as in "waits for input"."""
    if (sandbox := _C.current_sandbox()) is None:
        raise TypeError(f"this is left over from an export, in which the model {what}")
    sandbox.block(os.fsencode(f"{what}\0{origin.location()}"))
    raise Blocked


def blocking(what: str) -> Make:
    return when_inside(lambda *_, **__: block(what))


def watch(profile: Function | None) -> None:
    """Sets a profile function that may call `block`."""
    _thread.profile = profile
    sys.setprofile(profile)


def take_blocked() -> tuple[str, str] | None:
    """What has been blocked since the last call, and its line if that is known."""
    found = current().take_blocked()
    if profile := getattr(_thread, "profile", None):
        sys.setprofile(profile)  # Python takes it off when it has raised.
    return None if found is None else os.fsdecode(found).partition("\0")[::2]


class Unanswered:
    """Stands for the result of a call that was left out. Any use of it ends the run."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _use(self, *_: Any) -> NoReturn:
        block(f"uses the result of {self._what}")

    __getattr__ = __bool__ = __index__ = __iter__ = __getitem__ = _use
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __rshift__ = __and__ = _use

    def __repr__(self) -> str:
        return "<left out during the export>"
