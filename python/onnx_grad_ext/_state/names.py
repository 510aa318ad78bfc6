"""Names a part of a model by its shortest attribute path, as in `schedule.last_epoch`."""

from __future__ import annotations

import collections
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import _compat
from .._heap.heap import Heap
from .._heap.slots import Slot, entry_slot


def label_of(key: Any) -> str:
    return re.sub(r"[^\w.+-]", "_", str(key)) if type(key) in (str, int, bool) else "item"


def joined(path: str, label: str) -> str:
    return f"{path}.{label}" if path and label else path or label


class Names:
    def __init__(self, heap: Heap, modules: Mapping[str, Any]) -> None:
        """The heap must be as it was before the call."""
        self._paths: dict[int, str] = {}
        self._holders: dict[int, dict[Any, Slot | None]] = collections.defaultdict(dict)
        self._slot_names: dict[Any, str] = {}
        roots = [*modules.items(), *(("", each) for each in heap.roots)]
        waiting = collections.deque(roots)
        while waiting:
            path, value = waiting.popleft()
            if id(value) in self._paths:
                continue
            self._paths[id(value)] = path
            for label, part, slot in self._parts(heap, value):
                name = label if isinstance(value, types.FunctionType) else joined(path, label)
                if slot is not None:
                    self._slot_names.setdefault(slot.key, name)
                if heap.has(part):
                    known = self._holders[id(part)]
                    known.setdefault(len(known) if slot is None else slot.key, slot)
                    # An object's own dict is no step of the way.
                    (waiting.append if label else waiting.appendleft)((name, part))

    @staticmethod
    def _parts(heap: Heap, value: Any) -> Iterator[tuple[str, Any, Slot | None]]:
        parts, slots = heap.parts_of(value)
        if isinstance(value, dict):
            for key, part in heap.entries_of(value).items():
                is_hidden = type(key) is str and key in _compat.MODULE_TABLES
                yield "" if is_hidden else label_of(key), part, entry_slot(value, key)
            return
        yield from ((slot.label, before, slot) for slot, before in slots)
        in_slots = {id(before) for _, before in slots}
        is_sequence = isinstance(value, list | tuple | collections.deque)
        members = value.named_children() if isinstance(value, torch.jit.ScriptModule) else ()
        labels = {id(member): name for name, member in members}
        for i, part in enumerate(parts):
            if id(part) not in in_slots:
                yield str(i) if is_sequence else labels.get(id(part), ""), part, None

    def of(self, value: Any) -> str:
        return self.of_id(id(value))

    def of_id(self, identity: int) -> str:
        return self._paths.get(identity) or "state"

    def of_slot(self, slot: Slot) -> str:
        path = self._paths.get(slot.key[0], "")
        return self._slot_names.get(slot.key) or joined(path, label_of(slot.label)) or "state"

    def is_held_once(self, value: Any) -> bool:
        return len(self._holders[id(value)]) == 1

    def only_holder(self, value: Any) -> Slot | None:
        return next(iter(self._holders[id(value)].values())) if self.is_held_once(value) else None
