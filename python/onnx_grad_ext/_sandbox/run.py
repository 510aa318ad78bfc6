"""Puts one run of a model in a sandbox."""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import traceback
from collections.abc import Iterator

from .. import _C, _compat
from .._base import origin
from .._base.ledger import FinalError
from .._base.patches import Patches
from . import commands, files, libraries
from .state import current, inside, outside, take_blocked, when_inside
from .threads import Threads


class EffectError(FinalError):
    """The model's own call has an effect that cannot be left out."""


def _misses_its_file(error: BaseException | None) -> bool:
    """Compiled code that makes its own system calls does not find what it has just written."""
    is_compiled = isinstance(error, Exception) and not isinstance(error, OSError | _C.ExportError)
    return is_compiled and current().has_written() and os.strerror(errno.ENOENT) in str(error)


def refuse_blocked(error: BaseException | None) -> None:
    if _misses_its_file(error):
        current().block(b"replaces a file by a direct system call")
    if (blocked := take_blocked()) is None:
        return
    places = [(x.f_code, n) for x, n in traceback.walk_tb(error.__traceback__ if error else None)]
    line = blocked[1] or origin.describe(reversed(places))
    raise EffectError(
        f"cannot export this model: it {blocked[0]}. An export runs the model several times, and "
        "lets no run act outside the process.\n"
        + (f"  {line}\n" if line else "")
        + "Move that step out of the model, or put it under "
        "`if not torch.onnx.is_in_onnx_export():`. If only a first call has it, call the model "
        "once before the export."
    ) from None


@contextlib.contextmanager
def sandboxed() -> Iterator[None]:
    """Put the model back inside the block, so that the files which it has opened are closed."""
    sandbox = _C.Sandbox(None)
    try:
        with Patches() as patches:
            files.install(patches)
            commands.install(patches)
            libraries.install(patches)
            Threads().install(patches)
            # A module is imported once for the process, and must not be left half set up.
            patches.wrap(*_compat.IMPORT, when_inside(outside))
            with inside(sandbox):
                try:
                    yield
                except BaseException as error:
                    refuse_blocked(error)
                    raise
                refuse_blocked(None)
    finally:
        if sandbox.has_open_logs():
            with inside(sandbox):
                gc.collect()
            sandbox.hand_over_logs()
