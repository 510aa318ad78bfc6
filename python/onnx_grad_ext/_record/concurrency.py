"""Hooks for threads and thread pools. The recorder sees only the thread that it belongs to."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import queue
import threading
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _C, _compat
from .._base import origin, session
from .._base.patches import Function, Patches
from .._control.escapes import is_fixed
from .._control.tripwires import inheriting
from .._staging import runs
from .._values import bindings
from .._values.numbers import is_number

_Pool = concurrent.futures.ThreadPoolExecutor


@dataclasses.dataclass
class _Threads(session.Part):
    started: list[threading.Thread] = dataclasses.field(default_factory=list)
    #: The tensors that they have used, each with the line that started the thread.
    used: list[tuple[torch.Tensor, str]] = dataclasses.field(default_factory=list)
    is_recording: bool = True


def _submit_here(_: Function, _pool: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_result(function(*args, **kwargs))
    return future


class _Lookout(TorchFunctionMode):
    """Notes the tensors that a thread uses. One for a progress bar, for instance, uses none."""

    def __init__(self) -> None:
        super().__init__()
        self._threads, self._line = _Threads.now(), origin.location()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in (
            _compat.pytree.tree_leaves((args, kwargs)) if self._threads.is_recording else ()
        ):
            if is_number(leaf) or isinstance(leaf, torch.Tensor):
                self._threads.used.append((getattr(leaf, "inexact", leaf), self._line))
        return bindings.call_with_examples(func, args, kwargs or {})


def _start_thread(original: Function, thread: Any) -> None:
    lookout, run = _Lookout(), thread.run

    def watched() -> None:
        vars(thread).pop("run", None)
        with lookout:
            run()

    thread.run = watched
    _Threads.now().started.append(thread)
    original(thread)


def refuse_other_threads() -> None:
    for thread in (each for each in _Threads.now().started if not each.daemon):
        thread.join(0.5)  # It may not have begun yet.
    for tensor, line in list(_Threads.now().used):
        if not is_fixed(tensor) or not _C.has_fixed_sizes(tensor):
            raise _C.ExportError(
                "cannot export threading.Thread: what another thread computes cannot be "
                f"followed.\n  {line}\nDo the work on the calling thread, or in a "
                "ThreadPoolExecutor. For DataParallel, export its .module."
            )


def _queue_size(original: Function, channel: Any) -> Any:
    return runs.length(channel.queue) if runs.has_run(channel.queue) else original(channel)


def install(patches: Patches) -> None:
    patches.while_listening(queue.Queue, "qsize", _queue_size)
    patches.callback(setattr, _Threads.now(), "is_recording", False)
    patches.while_listening(_Pool, "submit", _submit_here)
    patches.while_listening(threading.Thread, "start", _start_thread)


def trip(patches: Patches) -> None:
    """A gradient may be taken on a thread that the model starts, or gives work to."""

    def submit(original: Function) -> Function:
        return lambda pool, work, /, *a, **k: original(pool, inheriting(work), *a, **k)

    def start(original: Function) -> Function:
        def started(thread: Any) -> None:
            if (run := inheriting(thread.run)) != thread.run:
                thread.run = run
            original(thread)

        return started

    patches.wrap(_Pool, "submit", submit)
    patches.wrap(threading.Thread, "start", start)
