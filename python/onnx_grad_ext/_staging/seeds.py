"""Random generators of Python and NumPy that a branch or a loop seeds.

A path that seeds one before it draws gets the same numbers in every call. Afterwards the state
differs by the path, so nothing may draw from it until it is seeded again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .._base import session
from .._control.sites import Site
from .._heap import generators
from .._heap.heap import Heap


class Seeds:
    """For one branch or loop."""

    def __init__(self, heap: Heap) -> None:
        self._draws, self._heap = session.current().draws, heap
        self._seeded: dict[int, Any] = {}
        self._first: int | None = None

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        draws = self._draws
        free, unsure, self._first = dict(draws.free), dict(draws.unsure), len(draws.seedings)
        try:
            yield
            draws.check_unsure()
            fresh = (x for key, x in draws.unsure.items() if unsure.get(key) is not x)
            self._seeded.update({id(each): each for each, _, _ in fresh})
        finally:
            del draws.seedings[self._first :]
            draws.free, draws.unsure, self._first = free, unsure, None

    def explains(self, stray: Any) -> bool:
        """Whether it is a generator that has changed only after a seed."""
        if self._first is None:
            return id(stray) in self._seeded
        states = (x for key, x in self._draws.seedings[self._first :] if key == id(stray))
        if (state := next(states, None)) is None or state != self._heap.states.get(id(stray)):
            return False
        self._seeded[id(stray)] = stray
        return True

    def finish(self, site: Site) -> None:
        for key, each in self._seeded.items():
            self._draws.unsure[key] = each, generators.fingerprint(each), site
