"""Saves and restores all of a model that a run may change."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch

from .. import _C, _compat
from .._base.origin import is_framework, is_in_model
from . import threads
from .containers import CACHED, Containers, save_cache
from .heap import Heap
from .kinds import ATOMS, is_stand_in


def _holds_tensor(value: Any, depth: int = 3) -> bool:
    if is_stand_in(value) or isinstance(value, torch.Tensor):
        return True
    if depth == 0 or type(value) in ATOMS or callable(value):
        return False
    inside = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    parts = value if type(value) in (list, tuple, set) else [*inside, *inside.values()]
    return any(_holds_tensor(part, depth - 1) for part in parts)


class Snapshot:
    """The journal saves the elements of any tensor ahead of a write, until the block ends."""

    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._containers = Containers()
        self._met: dict[int, Any] = {}

    def __enter__(self) -> Snapshot:
        with contextlib.ExitStack() as stack:
            stack.enter_context(threads.watched(self._containers.hear))
            self.journal = stack.enter_context(contextlib.closing(_C.Journal()))
            self.heap = Heap(*self._roots, containers=self._containers)
            self.journal.add(self.heap.restore)
            for tensor in self.heap.tensors:
                self.journal.watch(tensor)
            for script in self.heap.scripts:
                self.journal.save_attributes(_compat.compiled_module(script))
            #: The code that has been seen running.
            self.running: list[types.CodeType] = []
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    @property
    def codes(self) -> set[types.CodeType]:
        return {*self.heap.codes, *self.running}

    def restore(self) -> None:
        self.journal.roll_back()

    def meet(self, frame: types.FrameType) -> None:
        """Saves the caches among the globals of code that the roots did not lead to."""
        code, namespace = frame.f_code, frame.f_globals
        if is_framework(code.co_filename) or not is_in_model(frame):
            return
        self.running.append(code)
        before = {
            name: namespace[name] for name in (*code.co_names, code.co_name) if name in namespace
        }
        fresh = [
            value
            for value in before.values()
            if not self.heap.has(value) and id(value) not in self._met
        ]
        self._met.update({id(value): value for value in fresh})
        for value in fresh:
            if type(value) is CACHED:
                self.journal.add(save_cache(value))
        tables = [
            (x, dict(x), self._containers.save(x)) for x in fresh if issubclass(type(x), dict)
        ]

        def restore() -> None:
            # Other changes, such as a registry that a library fills on first use, must stay.
            if any(
                namespace.get(k) is not v and _holds_tensor(namespace.get(k))
                for k, v in before.items()
            ):
                namespace.update(before)
            for table, entries, undo in tables:
                kept = set(map(id, entries.values()))
                if any(
                    id(entry[1]) not in kept and _holds_tensor(entry)
                    for entry in list(table.items())
                ):
                    undo()

        self.journal.add(restore)


@contextlib.contextmanager
def undone(*roots: Any) -> Iterator[Snapshot]:
    """After the block, the roots, their tensors and the random generators are as they are now."""
    with Snapshot(*roots) as snapshot:
        try:
            yield snapshot
        finally:
            snapshot.restore()
