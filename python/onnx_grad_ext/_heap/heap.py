"""The Python objects that can be reached from some roots, without entering frameworks' objects.

They can be put back as they were, any number of times, and asked how they have changed.
"""

from __future__ import annotations

import array
import contextlib
import functools
import linecache
import queue
import threading
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .. import _C, _compat
from .._base import source
from .._base.origin import is_framework, is_library, is_ours
from .._sandbox.threads import is_at_hand
from . import generators, iterators, libraries, opaque
from .containers import CACHED, Containers, mutable_results, same, save_cache
from .kinds import (
    ATOMS,
    cached_objects,
    is_frameworks,
    is_stand_in,
    is_uninitialised,
    may_change,
    may_hold_state,
)
from .scripts import Attribute
from .slots import (
    MISSING,
    Slot,
    attribute_slot,
    cell_slot,
    entry_slot,
    grad_slot,
    items_slot,
    library_slot,
    plain_slot,
)

_COMPARABLE = ATOMS | {tuple, bytearray, array.array}
_CLASS_STATE = (int, float, bool, type(None), torch.Tensor)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _is_written(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(_compat.version_and_memory(value)[0])


def _restore_type(value: Any, kind: type) -> None:
    if type(value) is not kind:
        object.__setattr__(value, "__class__", kind)


def _restore_class(kind: type, before: dict[str, Any]) -> None:
    for name in vars(kind).keys() | before.keys():
        if name not in before and not name.startswith("__"):
            delattr(kind, name)
        elif name in before and vars(kind).get(name, MISSING) is not before[name]:
            setattr(kind, name, before[name])


def _restore_array(value: Any, before: Any) -> None:
    if value.shape == before.shape and value.flags.writeable:
        np.copyto(value, before)


def _is_reordered(table: dict[Any, Any], keys: list[Any]) -> bool:
    """Whether the keys that it still has are in another order."""
    now = list(table)
    if same(now, keys):
        return False
    kept = set(map(id, now)) & set(map(id, keys))
    return not same(*([key for key in each if id(key) in kept] for each in (now, keys)))


def _drop_hooks(tensor: torch.Tensor) -> None:
    (_compat.backward_hooks(tensor) or {}).clear()


class Heap:
    def __init__(
        self, *roots: Any, containers: Containers | None = None, is_brief: bool = False
    ) -> None:
        """With `is_brief`, it leaves out the methods of libraries' classes that hold nothing."""
        self.roots, self._is_brief = roots, is_brief
        self.tensors: list[torch.Tensor] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.scripts: list[torch.jit.ScriptModule] = []
        self.generators: list[Any] = []
        #: The fingerprint of each generator, by its id.
        self.states: dict[int, bytes] = {}
        #: By the id of each object that has no attribute for them, what gives its contents.
        self.readers: dict[int, Callable[[], Any]] = {}
        #: The ids of the dicts that hold an object's attributes.
        self.namespaces: set[int] = set()
        self.codes: list[types.CodeType] = []
        self._seen: dict[int, Any] = {}
        #: The ids of the globals of installed libraries' modules.
        self.libraries: set[int] = set()
        self._containers = containers or Containers()
        self._undo: list[Callable[[], object]] = []
        #: Each with its value, or its items.
        self._slots: list[tuple[Slot, Any]] = []
        self._contents: dict[int, tuple[Any, Any]] = {}
        #: For each object by its id, what it refers to, and its range in `_slots`.
        self._parts: dict[int, tuple[list[Any], slice]] = {}
        self._memories: list[tuple[torch.Tensor, int]] = []
        #: The objects whose state is no slot, each with a test for whether that has changed.
        self._others: list[tuple[Any, Callable[[], bool]]] = []
        self._later(torch.set_grad_enabled, torch.is_grad_enabled())
        self._watch(None, torch.is_grad_enabled)
        self._later(torch.set_default_dtype, torch.get_default_dtype())
        self._watch(torch.get_default_dtype(), torch.get_default_dtype)
        self._later(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        waiting = [*roots, *generators.shared()]
        while waiting:
            value = waiting.pop()
            if type(value) not in ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                first = len(self._slots)
                waiting += (parts := self._save(value))
                self._parts[id(value)] = parts, slice(first, len(self._slots))

    def has(self, value: Any) -> bool:
        return id(value) in self._seen

    def had_slot(self, slot: Slot) -> bool:
        """Whether it is an entry of one of the dicts, or the items of a list of the same length."""
        container, before = self._contents.get(slot.key[0], (None, None))
        return before is not None and (not slot.is_list or len(container) == len(before))

    def instances_of(self, kind: type) -> list[Any]:
        return [each for each in self._seen.values() if issubclass(type(each), kind)]

    def parts_of(self, value: Any) -> tuple[list[Any], list[tuple[Slot, Any]]]:
        """What an object referred to, and the slots that it has, each with its value then."""
        parts, slots = self._parts.get(id(value)) or ([], slice(0, 0))
        return parts, [each for each in self._slots[slots] if each[0].tensor is None]

    def entries_of(self, table: dict[Any, Any]) -> dict[Any, Any]:
        """Those that a dict had."""
        entries: dict[Any, Any] = self._contents.get(id(table), (None, {}))[1]
        return entries

    def is_shared(self, slot: Slot) -> bool:
        """Whether another thread uses the container."""
        return self._containers.is_foreign(slot.key[0])

    def restore(self) -> None:
        failure: BaseException | None = None
        for step in reversed(self._undo):
            try:
                step()
            except BaseException as error:  # One that fails does not stop the others.
                failure = failure or error
        if failure is not None:
            raise failure

    def changed_slots(self) -> Iterator[tuple[Slot, Any]]:
        """Each with its value from before. A tensor's `.data` has none."""
        yield from ((slot, before) for slot, before in self._slots if slot.get() is not before)
        for tensor, memory in self._memories:
            if _compat.version_and_memory(tensor)[1] != memory:
                put = functools.partial(_C.set_data, tensor)
                yield Slot((id(tensor), "data"), tensor.detach, put), MISSING
        for container, before in self._contents.values():
            if isinstance(container, dict):
                if not before and not dict.__len__(container):
                    continue
                keys = [k for k, v in dict.items(container) if before.get(k, MISSING) is not v]
                keys += [key for key in before if key not in container]
                yield from ((entry_slot(container, k), before.get(k, MISSING)) for k in keys)
            elif not same(list(container), before):
                yield items_slot(container, before), before

    def strays(self) -> list[Any]:
        """What has changed and is no slot, such as a set or a NumPy array."""
        return [value for value, has_changed in self._others if has_changed()]

    def _later(self, function: Callable[..., object], *args: Any) -> None:
        self._undo.append(functools.partial(function, *args))

    def _watch(self, value: Any, state: Callable[[], Any]) -> None:
        before = state()
        self._others.append((value, lambda: bool(state() != before)))

    def _save_slot(self, slot: Slot) -> Any:
        value = slot.get()
        self._slots.append((slot, value))
        self._later(slot.set, value)
        return value

    def _save_tensor(self, tensor: torch.Tensor) -> list[Any]:
        self.tensors.append(tensor)
        hooks = _compat.backward_hooks(tensor)
        if hooks is None and tensor.requires_grad:
            self._later(_drop_hooks, tensor)
            self._watch(tensor, lambda: len(_compat.backward_hooks(tensor) or ()))
        if isinstance(tensor, torch.nn.Parameter):
            self._watch(tensor, lambda: tensor.requires_grad)
        if tensor.is_leaf:
            self._slots.append((grad_slot(tensor), tensor.grad))
            self._memories.append((tensor, _compat.version_and_memory(tensor)[1]))
        return [hooks, vars(tensor)]

    def _save_container(self, container: Any) -> list[Any]:
        self._undo.append(self._containers.save(container))
        if isinstance(container, dict):
            self._contents[id(container)] = container, dict(dict.items(container))
            if len(container) > 1:
                self._others.append(
                    (container, functools.partial(_is_reordered, container, list(container)))
                )
            keys = () if ATOMS.issuperset(map(type, dict.keys(container))) else dict.keys(container)
            maker = container.default_factory if isinstance(container, defaultdict) else None
            return [*dict.values(container), *keys, maker]
        if isinstance(container, set):
            self._watch(container, lambda: set(map(id, container)))
        else:
            self._contents[id(container)] = container, list(container)
        return list(container)

    def _save(self, value: Any) -> list[Any]:
        """Notes how to restore one object, and returns those that it refers to."""
        if type(value) is types.FunctionType:  # These two are most of a large library's heap.
            return self._save_function(value)
        if type(value) is dict:
            # An export reads source itself, through the cache that a library may hold too.
            return [] if value is vars(linecache)["cache"] else self._save_container(value)
        if is_stand_in(value):  # It must not be asked for its class.
            return [
                object.__getattribute__(value, name) for name in getattr(type(value), "holds", ())
            ]
        if isinstance(value, torch.Tensor):
            return self._save_tensor(value)
        if isinstance(value, dict | list | set | deque):
            is_own = not is_frameworks(type(value)) and type(value).__dictoffset__
            return self._save_container(value) + (self._save_attributes(value) if is_own else [])
        if isinstance(value, tuple):
            # A subclass, such as e3nn's Irrep, may have no len.
            return [*tuple.__iter__(value), vars(value) if type(value).__dictoffset__ else None]
        if generators.is_generator(value):
            self.generators.append(value)
            self._later(generators.set_state, value, generators.state_of(value))
            self.states[id(value)] = state = generators.fingerprint(value)
            self._others.append((value, lambda: generators.fingerprint(value) != state))
        elif type(value) is np.ndarray:
            if value.flags.writeable and not isinstance(value.base, np.memmap):
                before = value.copy()
                self._later(_restore_array, value, before)
                self._others.append((value, lambda: value.tobytes() != before.tobytes()))
            return list(value.flat) if value.dtype == object else []
        elif (contents := opaque.contents_of(value)) is not None:
            self._save_contents(value, contents)
        elif (parts := opaque.referents(value)) is not None:
            return parts
        elif type(value) is queue.SimpleQueue:
            if not is_at_hand(value):
                self._undo.append(self._containers.save_queue(value))
                self._watch(value, value.qsize)
                self.readers[id(value)] = value.qsize
        elif iterators.is_compiled(value):
            self._save_iterator(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            return [value.__self__, getattr(value, "__func__", None)]
        elif isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords, vars(value)]
        elif isinstance(value, staticmethod | classmethod | property):
            return [getattr(value, "__func__", None), getattr(value, "fget", None)]
        elif type(value) is CACHED:
            return self._save_cache(value)
        elif isinstance(value, type):
            return self._save_class(value)
        else:
            return self._save_object(value)
        return []

    def _save_cache(self, function: Any) -> list[Any]:
        self._undo.append(save_cache(function))
        self._watch(function, lambda: len(mutable_results(function)))
        # A branch may well be the first to ask for a cached tensor, if it writes to none.
        counts = _is_written if self._is_brief else lambda _: True
        older = {id(x): x for x in cached_objects(function)}
        self._watch(
            function, lambda: sum(counts(x) for x in cached_objects(function) if id(x) not in older)
        )
        return [function.__wrapped__, *mutable_results(function), *older.values()]

    def _save_contents(self, value: Any, contents: opaque.Contents) -> None:
        before = contents.read()
        self.readers[id(value)] = contents.read

        def has_changed() -> bool:
            now = contents.read()
            return now is not before and (type(now) not in _COMPARABLE or now != before)

        def matters() -> bool:
            names = (name for code in self.codes for name in _names_in(code))
            return has_changed() and (
                not contents.readers or any(x in contents.readers for x in names)
            )

        self._later(lambda: has_changed() and contents.write(before))
        self._others.append((value, matters))

    def _save_iterator(self, iterator: Any) -> None:
        """It cannot be wound back. If it has moved, a clone from before takes its place."""
        self._watch(iterator, lambda: iterators.position_of(iterator))
        has_moved, clone = self._others[-1][1], iterators.clone(iterator)

        def replace() -> None:
            if clone is not None and has_moved():
                self.replace(iterator, iterators.clone(clone))

        self._undo.insert(0, replace)  # It runs last.

    def replace(self, old: Any, new: Any) -> None:
        """In each slot that held `old` at the start."""
        for put in self._setters_of(old):
            put(new)

    def _setters_of(self, value: Any) -> Iterator[Callable[[Any], object]]:
        yield from (slot.set for slot, before in self._slots if before is value)
        for container, before in self._contents.values():
            entries = before.items() if isinstance(container, dict) else enumerate(before)
            keys = (key for key, each in entries if each is value)
            yield from (functools.partial(container.__setitem__, key) for key in keys)

    def _save_names(self, namespace: dict[str, Any], names: set[str]) -> list[Any]:
        return [self._save_slot(entry_slot(namespace, name)) for name in sorted(names)]

    def _save_function(self, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        if is_framework(code.co_filename) and not is_ours(code) and code not in source.pieces:
            return [getattr(function, "__wrapped__", None)]
        found: list[Any] = [vars(function), function.__defaults__, function.__kwdefaults__]
        if function.__closure__:
            cells = zip(function.__closure__, code.co_freevars, strict=True)
            # From Python 3.12 on, that cell has a class's own dict. A write to it can crash Python.
            slots = (cell_slot(cell, name) for cell, name in cells if name != "__classdict__")
            found += map(self._save_slot, slots)
        self.codes += [] if is_ours(code) else [code]
        if is_library(code.co_filename):
            return found + self._save_library(function.__globals__)
        names = _names_in(code)
        found += self._save_names(function.__globals__, names)
        for module in [each for each in found if type(each) is types.ModuleType]:
            if not is_library(vars(module).get("__file__") or "<frozen"):
                found += self._save_names(vars(module), names & vars(module).keys())
            else:
                named = map(vars(module).get, names)
                found += [x for x in named if type(x) is types.FunctionType]
                found += self._save_library(vars(module))
        return found

    def _save_library(self, namespace: dict[str, Any]) -> list[Any]:
        if id(namespace) in self.libraries:
            return []
        self.libraries.add(id(namespace))
        names = sorted(libraries.state_in(namespace))
        return [self._save_slot(library_slot(namespace, name)) for name in names]

    def _save_class(self, kind: type) -> list[Any]:
        if is_frameworks(kind):
            return []
        before = dict(vars(kind))
        self._later(_restore_class, kind, before)
        self._slots += [
            (plain_slot(kind, name), value)
            for name, value in before.items()
            if type(value) in _CLASS_STATE and not name.startswith("__")
        ]
        fixed = [name for name, value in before.items() if type(value) not in _CLASS_STATE]
        self._watch(kind, lambda: [id(vars(kind).get(name)) for name in fixed])
        self._watch(kind, lambda: [name for name in vars(kind) if not name.startswith("__")])
        members = before.values()
        return [*kind.__bases__, *(filter(may_change, members) if self._is_brief else members)]

    def _save_object(self, value: Any) -> list[Any]:
        # A lazy module's first call changes its class, which cannot be undone.
        if isinstance(value, types.ModuleType) or is_uninitialised(value):
            return []
        if isinstance(value, torch.optim.Optimizer):
            self.optimizers.append(value)
        if isinstance(value, torch.jit.ScriptModule):
            self.scripts.append(value)
            own = {
                x: Attribute(value, x) for x in _C.script_attributes(_compat.compiled_module(value))
            }
            slots = (Slot((id(value), k), x.get, x.set, label=k) for k, x in own.items())
            return [
                *value.parameters(recurse=False),
                *map(self._save_slot, slots),
                *value.children(),
            ]
        return self._save_attributes(value) if may_hold_state(value) else []

    def _save_attributes(self, value: Any) -> list[Any]:
        found: list[Any] = [kind := type(value)]
        self._later(_restore_type, value, kind)
        self._others.append((value, lambda: type(value) is not kind))
        with contextlib.suppress(AttributeError):
            owner = threading.local if isinstance(value, threading.local) else object
            found.append(owner.__getattribute__(value, "__dict__"))
            self.namespaces.add(id(found[-1]))
        for base in (each for each in kind.__mro__ if vars(each).get("__slots__")):
            for slot in vars(base).values():
                if isinstance(slot, types.MemberDescriptorType):
                    found.append(self._save_slot(attribute_slot(value, slot.__name__)))
        return found
