"""The user's other threads, which go on while a model is run and put back.

They keep their own random numbers: see csrc/python/threads.cpp for PyTorch's and Python's.
"""

from __future__ import annotations

import contextlib
import copy
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import _C
from . import generators

Listener = Callable[[types.FrameType, str, Any], None]
_listeners: list[Listener] = []
_open = threading.Lock()


def _tell(frame: types.FrameType, event: str, function: Any) -> None:
    for listener in list(_listeners):
        listener(frame, event, function)


@contextlib.contextmanager
def _own_numpy_draws(shared: np.random.RandomState) -> Iterator[None]:
    """Other threads find the methods of a copy in `np.random`. No hook sees a call of those."""
    exporter, lock, theirs, has_moved = threading.get_ident(), threading.Lock(), shared, False

    def method(name: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_moved
            with lock:
                has_moved = True
                return getattr(theirs, name)(*args, **kwargs)

        return call

    class PerThread(types.ModuleType):
        def __getattribute__(self, name: str) -> Any:
            is_other = threading.get_ident() != exporter and _C.current_sandbox() is None
            if is_other and not name.startswith("_") and hasattr(shared, name):
                return method(name)
            return super().__getattribute__(name)

    with lock:
        kind, np.random.__class__ = type(np.random), PerThread
        time.sleep(0.001)  # Another thread may have looked up a function, and not yet called it.
        theirs = copy.deepcopy(shared)
    try:
        yield
    finally:
        with lock:
            if has_moved:
                generators.set_state(shared, generators.state_of(theirs))
            theirs, np.random.__class__ = shared, kind


@contextlib.contextmanager
def watched(listener: Listener = lambda *_: None) -> Iterator[None]:
    """`listener` is their profile function, for calls of compiled functions."""
    with contextlib.ExitStack() as stack:
        if threading.active_count() > 1 and _open.acquire(blocking=False):
            stack.callback(_open.release)
            *of_torch, of_python, of_numpy = generators.shared()
            stack.enter_context(_own_numpy_draws(of_numpy))
            others = _C.OtherThreads(of_python, _tell)
            others.open(of_torch)
            stack.callback(others.close)
        _listeners.append(listener)
        stack.callback(_listeners.remove, listener)
        yield
