"""Work that the model hands to another thread stays in the sandbox, or is left out."""

from __future__ import annotations

import concurrent.futures.thread
import multiprocessing.queues
import queue
import sys
import threading
import time
from collections.abc import Collection
from typing import Any

from .. import _C
from .._base.patches import Function, Patches
from .state import Blocked, block, blocking, current, inside, outside, when_inside

#: How long the end of a run waits for the work that it has started.
_PATIENCE = 2.0


def _holds(value: Any, wanted: Any) -> bool:
    own = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    return value is wanted or any(each is wanted for each in list(own.values()))


def is_at_hand(channel: Any, but: Collection[int | None] = ()) -> bool:
    """Whether another thread has a queue or an event at hand, as TensorBoard's writer has."""
    for ident, top in sys._current_frames().items():
        frame: Any = None if ident == threading.get_ident() or ident in but else top
        # A pool's own queue needs nothing, since the work in it brings its sandbox along.
        while frame is not None and frame.f_globals is not vars(concurrent.futures.thread):
            named = map(frame.f_globals.get, frame.f_code.co_names)
            if any(_holds(each, channel) for each in (*frame.f_locals.values(), *named)):
                return True
            frame = frame.f_back
    return False


class Threads:
    """Those of one run."""

    def __init__(self) -> None:
        self._own: dict[threading.Thread, _C.Sandbox] = {}
        self._futures: list[concurrent.futures.Future[Any]] = []
        self._has_dropped = False

    def _start(self, original: Function, thread: Any) -> None:
        sandbox, run = _C.Sandbox(current()), thread.run

        def run_inside() -> None:
            vars(thread).pop("run", None)
            try:
                with inside(sandbox):
                    run()
            except Blocked:
                pass  # The sandbox has noted it.

        thread.run = run_inside
        self._own[thread] = sandbox
        outside(original, thread)

    def _submit(
        self, original: Function, pool: Any, work: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        """The pool's threads outlive the run, so only this piece of work enters the sandbox."""
        work_inside = inside(_C.Sandbox(current()))(lambda: work(*args, **kwargs))
        self._futures.append(outside(original, pool, work_inside))
        return self._futures[-1]

    def _is_foreign(self, channel: Any) -> bool:
        return is_at_hand(channel, [each.ident for each in list(self._own)])

    def _drop(self, *_: Any, **__: Any) -> None:
        self._has_dropped = True

    def _put(self, original: Function, channel: Any, *args: Any, **kwargs: Any) -> Any:
        return (self._drop if self._is_foreign(channel) else original)(channel, *args, **kwargs)

    def _get(self, original: Function, channel: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_foreign(channel):
            block("takes an item from another thread's queue")
        return original(channel, *args, **kwargs)

    def _wait(self, original: Function, awaited: Any, timeout: float | None = None) -> Any:
        is_own = awaited in self._own or threading.current_thread() in self._own
        if self._has_dropped and timeout is None and not is_own:
            block("waits for work that it has handed to another thread")
        return original(awaited, timeout)

    def _end(self) -> None:
        """A thread that is still at work stays in the sandbox. One that waits for more is let out,
        since it belongs to something that outlives the export."""
        deadline = time.monotonic() + _PATIENCE
        concurrent.futures.wait(self._futures, _PATIENCE)
        for thread, sandbox in list(self._own.items()):
            while thread.is_alive() and time.monotonic() < deadline:
                top = sys._current_frames().get(thread.ident or 0)
                if thread.daemon and top and top.f_code is _WAITING:
                    sandbox.switch_off()
                    break
                thread.join(0.002)

    def install(self, patches: Patches) -> None:
        patches.callback(self._end)
        patches.wrap(threading.Thread, "start", when_inside(self._start))
        patches.wrap(concurrent.futures.ThreadPoolExecutor, "submit", when_inside(self._submit))
        patches.wrap(threading.Thread, "join", when_inside(self._wait))
        patches.wrap(threading.Condition, "wait", when_inside(self._wait))
        patches.wrap(queue.Queue, "join", when_inside(outside))
        for kind in (queue.Queue, queue.SimpleQueue):
            for name in ("put", "put_nowait"):
                patches.wrap(kind, name, when_inside(self._put))
            for name in ("get", "get_nowait"):
                patches.wrap(kind, name, when_inside(self._get))
        for other in (multiprocessing.queues.Queue, multiprocessing.queues.JoinableQueue):
            patches.wrap(other, "put", when_inside(self._drop))
        patches.wrap(multiprocessing.queues.Queue, "get", blocking("waits for another process"))
        patches.wrap(
            concurrent.futures.ProcessPoolExecutor,
            "submit",
            blocking("hands work to another process"),
        )


_WAITING = threading.Condition.wait.__code__
