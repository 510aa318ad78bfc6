"""Puts Python's containers back as they were, less what other threads have added meanwhile."""

from __future__ import annotations

import functools
import gc
import inspect
import operator
import queue
import threading
from collections import deque
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from .._sandbox.state import outside

Undo = Callable[[], object]
SHARED_STATE = (threading.Event, threading.Semaphore, queue.Queue)
CACHED = type(functools.cache(len))


def same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


class Containers:
    def __init__(self) -> None:
        self._saved: set[int] = set()
        #: For each saved container that another thread uses, the items that it has appended.
        self._foreign: dict[int, list[Any]] = {}
        self._appending: set[int] = set()
        #: The attributes of the events and queues that another thread uses.
        self._left: set[int] = set()
        self._met: set[CodeType] = set()

    def hear(self, frame: FrameType, event: str, function: Any) -> None:
        """Of another thread's call of a compiled function."""
        if frame.f_code not in self._met and self._saved:
            # `table[key] = value` is no call, so go by the dicts that the code can name.
            self._met.add(frame.f_code)
            names = frame.f_code.co_names
            values = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
            values += [inspect.getattr_static(x, name, None) for x in values for name in names]
            for value in values:
                if isinstance(value, dict):
                    self._foreign.setdefault(id(value), [])
        if frame.f_globals is vars(threading) or frame.f_globals is vars(queue):
            if isinstance(owner := frame.f_locals.get("self"), SHARED_STATE):
                self._left.add(id(vars(owner)))
                self._foreign.setdefault(id(vars(owner)), [])
        container = getattr(function, "__self__", None)
        if id(container) in self._saved:
            items = self._foreign.setdefault(id(container), [])
            if function.__name__ == "append" and event == "c_call":
                self._appending.add(id(container))
            elif function.__name__ == "append":
                items.append(container[-1])  # type: ignore[index]
                self._appending.discard(id(container))
            elif function.__name__ == "extend":
                self._appending.add(id(container))

    def is_foreign(self, identity: int) -> bool:
        return identity in self._foreign

    def save(self, container: Any) -> Undo:
        self._saved.add(id(container))
        if isinstance(container, dict):
            keys, values = list(dict.keys(container)), list(dict.values(container))
            return functools.partial(self._restore_dict, container, keys, values)
        return functools.partial(self._restore_items, container, list(container))

    def save_queue(self, channel: queue.SimpleQueue[Any]) -> Undo:
        """It shows its items only by giving them up."""
        self._saved.add(id(channel))

        def refill(items: list[Any] | None) -> list[Any]:
            found = [outside(channel.get_nowait) for _ in range(channel.qsize())]
            for item in found if items is None else items:
                outside(channel.put, item)
            return found

        before = refill(None) if channel.qsize() else []
        return lambda: id(channel) in self._foreign or refill(before)

    def _restore_dict(self, container: Any, keys: list[Any], values: list[Any]) -> None:
        if id(container) in self._left or not (keys or dict.__len__(container)):
            return
        entries = zip(keys, values, strict=True)
        if same(list(container), keys) or id(container) in self._foreign:
            for key, value in entries:
                if dict.get(container, key, container) is not value:
                    container[key] = value
            return
        container.clear()
        for key, value in entries:
            container[key] = value

    def _restore_items(self, container: Any, items: list[Any]) -> None:
        now = list(container)
        if id(container) not in self._foreign:
            if not same(now, items):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)
        elif isinstance(container, list | deque) and same(now[: len(items)], items):
            last = len(now) - (id(container) in self._appending)
            theirs = list(map(id, self._foreign[id(container)]))
            for i in reversed(range(len(items), last)):
                if id(now[i]) in theirs:
                    theirs.remove(id(now[i]))
                else:
                    del container[i]


def cache_entries(function: Any) -> list[Any]:
    """The results that an lru_cache holds, among its other parts."""
    own = vars(function)
    parts = [x for x in gc.get_referents(function) if x is not own]
    table = [x for x in parts if type(x) is dict][-1]
    return [x for x in (*parts, *table.values()) if x is not table]


def mutable_results(function: Any) -> list[Any]:
    """The containers that an lru_cache holds. A getter that returns one makes it a singleton."""
    return [x for x in cache_entries(function) if type(x) in (dict, list, set)]


def save_cache(function: Any) -> Undo:
    """For functools.lru_cache, whose dict only the garbage collector knows."""
    own = vars(function)
    table = [x for x in gc.get_referents(function) if type(x) is dict and x is not own][-1]
    keys = list(table)

    def restore() -> None:
        if not keys:
            function.cache_clear()
        known = set(map(id, keys))
        for key in [key for key in table if id(key) not in known]:
            del table[key]

    return restore
