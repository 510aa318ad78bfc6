"""One line on a terminal that says what a slow export is doing."""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
import threading
import time

#: A quicker export shows nothing.
QUIET_SECONDS = 3.0
_CLEAR = "\r\x1b[K"


class Progress:
    def __init__(self) -> None:
        self._step, self._start = "", time.monotonic()
        self._is_over = threading.Event()
        self._has_ended = threading.Event()
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
                # A copy of the descriptor, since a recording holds back what goes to sys.stderr.
                # No threading.Thread, which an export would take for one of the user's.
                _thread.start_new_thread(self._draw, (os.dup(sys.stderr.fileno()),))
                return
        self._has_ended.set()

    def show(self, step: str) -> None:
        self._step = step

    def close(self) -> None:
        self._is_over.set()
        self._has_ended.wait()

    def _draw(self, terminal: int) -> None:
        with contextlib.suppress(OSError):
            has_drawn = False
            while not self._is_over.wait(0.5 if has_drawn else QUIET_SECONDS):
                line = f"onnx_grad_ext: {self._step} ({time.monotonic() - self._start:.0f} s)"
                os.write(terminal, f"{_CLEAR}{line}".encode())
                has_drawn = True
            os.write(terminal, _CLEAR.encode() * has_drawn)
        os.close(terminal)
        self._has_ended.set()
