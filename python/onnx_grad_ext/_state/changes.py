"""Finds what a recorded call has changed, beyond what is known."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _C, _compat
from .._base import session
from .._base.ledger import Reason
from .._base.patches import paused
from .._heap import generators
from .._heap.heap import Heap
from .._heap.kinds import ATOMS
from .._heap.slots import MISSING, Slot
from .._staging import likeness
from .._staging.absent import is_absent
from .._staging.grads import GradNotes
from .._staging.tables import PLAIN_KEYS, Tables
from .._values import numbers
from .._values.text import Text
from . import layouts
from .names import Names
from .optimizers import Optimizers
from .places import Place, Role, refusal
from .weights import Weights


@dataclasses.dataclass
class Changes:
    places: list[Place] = dataclasses.field(default_factory=list)
    #: The older tensors that it has written to, and those whose `.grad` it changes and reads.
    written: list[Tensor] = dataclasses.field(default_factory=list)
    grads: list[Tensor] = dataclasses.field(default_factory=list)
    #: What cannot be carried, and so must not matter.
    strays: list[Any] = dataclasses.field(default_factory=list)


def _varies(leaf: Any) -> int:
    held = leaf if issubclass(type(leaf), Tensor) else getattr(leaf, "__dict__", {}).get("tensor")
    tensor: Any = leaf.inexact if numbers.is_number(leaf) else held
    return _C.varies(tensor) if issubclass(type(tensor), Tensor) else 0


def _holds_data(leaf: Any) -> bool:
    return is_absent(leaf) or bool(_varies(leaf) & (_C.WITH_DATA | _C.AT_RANDOM))


def _start_alike(a: Tensor, b: Tensor) -> bool:
    if a.dim() != b.dim() or a.layout != torch.strided or b.layout != torch.strided:
        return False
    shared = tuple(slice(min(pair)) for pair in zip(a.shape, b.shape, strict=True))
    return torch.allclose(a[shared], b[shared].to(a), 1e-5, 1e-7, equal_nan=True)


def _is_rescaled(leaf: Any, before: Any) -> bool:
    """A table that grows with a size keeps its first entries. This tensor gets other values."""
    if not issubclass(type(leaf), Tensor) or not _C.varies(leaf) & _C.WITH_SIZES:
        return False
    if _C.has_fixed_sizes(leaf):
        return True
    tables = [x for x in (before, *likeness.samples_of(leaf)) if issubclass(type(x), Tensor)]
    with paused():
        return not all(_start_alike(x, leaf) for x in tables)


def _may_be_cache(leaves: list[Any], slot: Slot) -> bool:
    return slot.appends is None and not any(map(_holds_data, leaves))


def _places(slots: list[Slot], heap: Heap, names: Names, adds_hooks: bool) -> Iterator[Place]:
    """Numbers count as part of a cache only beside something that is more, such as a hook."""
    found = [list(layouts.leaves_of(x.get(), lambda part: not heap.has(part))) for x in slots]
    caches = [_may_be_cache(*pair) for pair in zip(found, slots, strict=True)]
    has_cache = adds_hooks or any(
        is_cache and layouts.as_number(leaf) is None and not layouts.is_immutable(leaf)
        for is_cache, leaves in zip(caches, found, strict=True)
        for leaf in leaves
    )
    first: dict[Any, Any] = {
        (id(vars(scaler)), name): value
        for scaler in heap.instances_of(torch.amp.GradScaler)
        for name, value in _compat.first_values_of(scaler).items()
    }
    for table in heap.instances_of(dict):
        maker = table.default_factory if type(table) is collections.defaultdict else None
        if type(table) is collections.Counter or maker in (int, float):
            first |= {x.key: (maker or int)() for x in slots if x.key[0] == id(table)}
    befores = {slot.key: before for slot, before in heap.changed_slots()}
    for slot, is_cache, leaves in zip(slots, caches, found, strict=True):
        role = Role.CACHE if is_cache and has_cache else Role.NEW
        place = Place(names.of_slot(slot), slot, role, first.get(slot.key, MISSING))
        place.outline = layouts.outline_of(slot.get())
        place.is_flag = all(layouts.is_immutable(x) or numbers.is_number(x) for x in leaves)
        place.can_be_carried = all(heap.has(x) or layouts.is_plain(x) for x in leaves)
        # A flag that says that the hooks are set can be carried no more than they can.
        place.can_be_carried &= not (adds_hooks and slot.get() is True)
        before = befores.get(slot.key) if len(leaves) == 1 else None
        place.is_rescaled = any(_is_rescaled(leaf, before) for leaf in leaves)
        place.follows_sizes = is_cache and any(type(x) is Text or _varies(x) for x in leaves)
        had_value = all(befores.get(slot.key) is not x for x in (None, MISSING))
        place.keeps_a_size = had_value and any(map(_varies, filter(numbers.is_number, leaves)))
        yield place


def _is_equal_constant(now: Any, before: Any) -> bool:
    if now is before or type(now) is not type(before):
        return now is before
    if type(now) in (list, tuple):
        return len(now) == len(before) and all(map(_is_equal_constant, now, before))
    if type(now) is Tensor:
        if now.requires_grad or before.requires_grad or _C.is_written(before) or _C.varies(now):
            return False
        with paused():
            return now.dtype == before.dtype and torch.equal(now.cpu(), before.cpu())
    if type(now) is np.ndarray:
        return now.dtype == before.dtype and np.array_equal(now, before)
    return layouts.Same(now) == layouts.Same(before)


def _is_put_back(slot: Slot, before: Any, heap: Heap) -> bool:
    """For what cannot be carried, such as the state of a generator that no call draws from."""
    arrays = [x for x in layouts.leaves_of(before, lambda _: True) if type(x) is np.ndarray]
    if all(map(layouts.is_plain, arrays)) or set(map(id, arrays)) & set(map(id, heap.strays())):
        return False
    return _is_equal_constant(slot.get(), before)


def _has_plain_key(slot: Slot) -> bool:
    return type(slot.label) in ATOMS or not any(
        numbers.is_number(leaf) or type(leaf) is Text
        for leaf in layouts.leaves_of(slot.label, lambda _: True)
    )


def _is_hook(slot: Slot) -> bool:
    """Each call that registers one uses another key."""
    return type(slot.label) is int and not is_absent(slot.get()) and callable(slot.get())


def _refuse_if_read(slot: Slot, names: Any) -> None:
    """For an entry under a dynamic key. It may be left out if it is a cache or a log."""
    present = session.current()
    if slot.key[0] in Tables.now().searched and not present.is_void:
        if any(map(_holds_data, layouts.leaves_of(slot.get(), lambda _: True))):
            problem = "it keeps data under a key that only run time knows, and reads it later"
            if type(slot.label) is Text and not present.ledger.choice(PLAIN_KEYS):
                present.ledger.reject(PLAIN_KEYS, None, Reason(problem))
            raise refusal(f"'{names().of_slot(slot)}'", problem)


def _refuse_a_read_set(stray: Any, names: Any) -> None:
    """A set of dynamic numbers may be left out if it only keeps a log from repeating itself."""
    if isinstance(stray, set) and id(stray) in Tables.now().dynamic:
        session.current().note_absent()  # Only converted code shows the reads.
        if id(stray) in Tables.now().read:
            problem = "it is a set that collects numbers which only run time knows, and is read"
            raise refusal(f"'{names().of(stray)}'", problem)


def _backs_a_tensor(array: Any, heap: Heap) -> bool:
    """As after `torch.from_numpy`. In the file, the tensor would not change with the array."""
    start = array.__array_interface__["data"][0]
    with paused(), _compat.no_torch_function():
        dense = (x for x in heap.tensors if type(x) is Tensor and x.layout == torch.strided)
        return any(start <= x.data_ptr() < start + array.nbytes for x in dense)


def find(heap: Heap, weights: Weights, known: set[Any], names: Any) -> Changes:
    """`known` has the keys of slots and the ids of tensors. `names` is called if it is needed."""
    found, slots, moved = Changes(), [], set()
    tables, own = Optimizers.own_slots(weights, heap)
    for slot, before in heap.changed_slots():
        if slot.key in known or slot.key in own or slot.key[0] in tables or heap.is_shared(slot):
            continue
        if slot.tensor is not None or (slot.key[1] == "data" and not slot.label):
            moved.add(slot.key)
        elif _is_put_back(slot, before, heap):
            continue
        elif _has_plain_key(slot) and not _is_hook(slot):
            slots.append(slot)
        else:
            _refuse_if_read(slot, names)
            found.strays.append(slot)
    for stray in heap.strays():
        _refuse_a_read_set(stray, names)
        is_array = type(stray) is np.ndarray and not _backs_a_tensor(stray, heap)
        holder = names().only_holder(stray) if is_array else None
        if holder is not None and holder.key not in known:
            slots.append(holder)
        elif holder is None and stray is not None and not generators.is_generator(stray):
            found.strays.append(stray)

    slots = list({slot.key: slot for slot in slots}.values())
    adds_hooks = any(type(x) is Slot and _is_hook(x) for x in found.strays)
    found.places += _places(slots, heap, names(), adds_hooks) if slots else ()
    found.places += [x for x in Optimizers.changed(weights, heap) if x.slot.key not in known]
    for x in heap.tensors:
        if id(x) not in known and (_C.is_written(x) or (id(x), "data") in moved):
            found.written.append(x)
        is_read = id(x) in GradNotes.now().read_grads or bool(heap.scripts)
        if is_read and (key := (id(x), "grad")) not in known and x.is_leaf:
            is_lost = id(x) in GradNotes.now().lost_grads
            if key in moved or is_lost or (x.grad is not None and _C.is_written(x.grad)):
                found.grads.append(x)
    return found
