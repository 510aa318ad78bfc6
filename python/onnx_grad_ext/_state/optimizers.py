"""What optimizers keep for each parameter, and what that starts as.

A first step makes `exp_avg` of zeros, and then treats it as any step does. So the file starts with
those zeros, and needs no first call of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _C, _compat
from .._base import session
from .._base.patches import Patches, paused
from .._heap.heap import Heap
from .._heap.slots import MISSING, Slot, entry_slot
from .._record import lbfgs
from .._staging.absent import load
from .._values import numbers
from .phases import lean_zeros
from .places import Place
from .weights import Weights


class _Entries(dict[str, Any]):
    """Remembers what each entry started as. That is MISSING if it depends on anything."""

    def __init__(self) -> None:
        super().__init__()
        self.first: dict[str, Any] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self and _C.listening():
            first = value if type(value) in numbers.DTYPES else MISSING
            if type(value) is torch.Tensor and not _C.varies(value):
                with paused():
                    is_zeros = value.is_contiguous() and not value.flatten().view(torch.uint8).any()
                    first = lean_zeros(value) if is_zeros else value.detach().clone()
            self.first[key] = first
        super().__setitem__(key, value)


def _slot(optimizer: Any, parameter: torch.Tensor, key: str) -> Slot:
    def get() -> Any:
        value = load(optimizer.state.get(parameter, {})).get(key, MISSING)
        return lbfgs.as_carried(optimizer, key, value)

    def put(value: Any) -> None:
        entry_slot(optimizer.state.setdefault(parameter, {}), key).set(value)

    return Slot((id(optimizer), (id(parameter), key)), get, put, label=key)


class Optimizers:
    def __init__(self) -> None:
        #: By the ids of an optimizer's state and a parameter.
        self._first: dict[tuple[int, int], dict[str, Any]] = {}

    def watch(self, weights: Weights, patches: Patches) -> None:
        for optimizer in weights.optimizers:
            setattr(optimizer, _compat.HAS_STEPPED, True)
            state: Any = optimizer.state
            if hasattr(state, "default_factory"):
                patches.callback(setattr, state, "default_factory", state.default_factory)
                state.default_factory = _Entries
                empty = [p for p, x in state.items() if isinstance(x, dict) and not x]
                state.update({p: _Entries() for p in empty})
        patches.enter_context(register_optimizer_step_post_hook(self._after_step))

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        known = len(self._first)
        for group in optimizer.param_groups if _C.listening() else ():
            for parameter in group["params"]:
                first = dict(getattr(optimizer.state.get(parameter), "first", {}))
                # Without dampening, SGD's first step is any other step, from zero.
                if type(optimizer) is torch.optim.SGD and first and group["dampening"] == 0:
                    with paused():
                        first["momentum_buffer"] = lean_zeros(parameter)
                if any(value is MISSING for value in first.values()):
                    first = dict.fromkeys(first, MISSING)
                if first:
                    self._first.setdefault((id(optimizer.state), id(parameter)), first)
        if len(self._first) > known and session.current().depth > 0:
            session.ledger().restart("an optimizer makes its state inside a branch")

    def made(self, weights: Weights) -> Iterator[Place]:
        """The entries that a first step has been seen to make."""
        for optimizer, parameter, _, prefix in weights.optimised():
            for key, first in self._first.get((id(optimizer.state), id(parameter)), {}).items():
                slot = _slot(optimizer, parameter, key)
                yield Place(f"{prefix}.{key}", slot, first=first, owner=optimizer)

    @staticmethod
    def changed(weights: Weights, heap: Heap) -> Iterator[Place]:
        for optimizer, parameter, _, prefix in weights.optimised():
            table = heap.entries_of(vars(optimizer))["state"]
            before = heap.entries_of(heap.entries_of(table).get(parameter, {}))
            for key, value in load(optimizer.state.get(parameter, {})).items():
                if value is not before.get(key, MISSING):
                    slot = _slot(optimizer, parameter, key)
                    yield Place(f"{prefix}.{key}", slot, owner=optimizer)

    @staticmethod
    def own_slots(weights: Weights, heap: Heap) -> tuple[set[int], set[Any]]:
        """The ids of the dicts, and the keys of the further slots, that this class looks after."""
        owners = [vars(each) for each in weights.optimizers]
        tables = [heap.entries_of(each)["state"] for each in owners]
        # An entry under a name, such as a count of steps, is state like any other.
        keys = {entry_slot(each.state, p).key for each, p, _, _ in weights.optimised()}
        pairs = (pair for table in tables for pair in heap.entries_of(table).items())
        inner = {id(entries) for key, entries in pairs if not isinstance(key, str)}
        named = {id(x) for x in tables if any(isinstance(key, str) for key in x)}
        keys |= {(id(each), "state") for each in owners}
        return inner | set(map(id, tables)) - named, keys
