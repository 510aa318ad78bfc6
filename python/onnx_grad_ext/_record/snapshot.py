"""Saves and restores the Python side of a model: attributes, containers, closures, generators."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .. import _C, _compat
from . import generators
from .containers import CACHED, Containers, save_cache
from .numbers import is_number
from .origin import is_framework, is_library

_ATOMS = frozenset((str, bytes, int, float, bool, type(None), types.ModuleType))
_TORCH_STATE = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(torch.distributions.Distribution, torch.distributions.Transform, torch.amp.GradScaler),
    types.SimpleNamespace,
)
_ITERATORS: Any = (type(iter([0])), type(iter((0,))), type(iter(range(0))))
_MISSING = object()


def _names_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def is_uninitialised(module: Any) -> bool:
    lazy: Any = torch.nn.modules.lazy.LazyModuleMixin
    return isinstance(module, lazy) and bool(module.has_uninitialized_params())


def _is_frameworks(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if kind.__module__ == "__main__" or module is None:
        return False
    return is_framework(getattr(module, "__file__", None) or "<frozen")


def _holds_tensor(value: Any, depth: int = 3) -> bool:
    if is_number(value) or isinstance(value, torch.Tensor):
        return True
    if depth == 0 or type(value) in _ATOMS or callable(value):
        return False
    inside = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    parts = value if type(value) in (list, tuple, set) else [*inside, *inside.values()]
    return any(_holds_tensor(part, depth - 1) for part in parts)


def _restore_names(namespace: dict[str, Any], before: dict[str, Any]) -> None:
    for name, value in before.items():
        if value is _MISSING:
            namespace.pop(name, None)
        else:
            namespace[name] = value


def _restore_class(kind: type, before: dict[str, Any]) -> None:
    for name in vars(kind).keys() | before.keys():
        if name not in before and not name.startswith("__"):
            delattr(kind, name)
        elif name in before and vars(kind).get(name, _MISSING) is not before[name]:
            setattr(kind, name, before[name])


def _restore_slot(slot: Any, owner: Any, value: Any) -> None:
    with contextlib.suppress(AttributeError):  # It is read-only, or still empty.
        slot.__delete__(owner) if value is _MISSING else slot.__set__(owner, value)


def _restore_array(array: Any, before: Any) -> None:
    if array.shape == before.shape and array.flags.writeable:
        np.copyto(array, before)


class Snapshot:
    """Saves all that can be reached from the roots, short of the insides of frameworks.

    The journal saves the elements of any tensor ahead of a write, until the `with` block ends.
    """

    def __init__(self, *roots: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.generators: list[Any] = []
        #: The code that was found, and that was met running.
        self.codes: list[types.CodeType] = []
        self._roots = roots
        self._seen: dict[int, Any] = {}
        self._containers = Containers()

    def __enter__(self) -> Snapshot:
        with contextlib.ExitStack() as stack:
            self.journal = stack.enter_context(contextlib.closing(_C.Journal()))
            self._watch = stack.enter_context(contextlib.ExitStack())
            self._watch.enter_context(self._containers.watching_threads())
            self._later(self._watch.close)
            self._save_all()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def _save_all(self) -> None:
        self._later(torch.set_grad_enabled, torch.is_grad_enabled())
        self._later(torch.set_default_dtype, torch.get_default_dtype())
        self._later(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        waiting = [*self._roots, *generators.shared()]
        while waiting:
            value = waiting.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._save(value)

    def restore(self) -> None:
        self.journal.roll_back()

    def _later(self, function: Callable[..., object], *args: Any) -> None:
        self.journal.add(functools.partial(function, *args))

    def meet(self, frame: types.FrameType) -> None:
        """Saves the caches among the globals of code that the roots did not lead to."""
        code, namespace = frame.f_code, frame.f_globals
        if is_framework(code.co_filename):
            return
        self.codes.append(code)
        before = {
            name: namespace[name] for name in (*code.co_names, code.co_name) if name in namespace
        }
        fresh = [value for value in before.values() if id(value) not in self._seen]
        self._seen.update({id(value): value for value in fresh})
        for value in fresh:
            if type(value) is CACHED:
                self.journal.add(save_cache(value))
        tables = [(x, dict(x), self._containers.save(x)) for x in fresh if isinstance(x, dict)]

        def restore() -> None:
            # Other changes, such as a registry that a library fills on first use, must stay.
            if any(
                namespace.get(k) is not v and _holds_tensor(namespace.get(k))
                for k, v in before.items()
            ):
                _restore_names(namespace, before)
            for table, entries, undo in tables:
                kept = set(map(id, entries.values()))
                if any(
                    id(entry[1]) not in kept and _holds_tensor(entry)
                    for entry in list(table.items())
                ):
                    undo()

        self.journal.add(restore)

    def _save(self, value: Any) -> list[Any]:
        """Notes how to restore one object, and returns those that it refers to."""
        if is_number(value):
            return []
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            self.journal.watch(value)
            hooks = _compat.backward_hooks(value)
            if hooks is None and value.requires_grad:
                self._later(_drop_hooks, value)
            return [hooks, vars(value)]
        if isinstance(value, dict | list | set | deque):
            self.journal.add(self._containers.save(value))
            return list(dict.values(value) if isinstance(value, dict) else value)
        if isinstance(value, tuple):
            return list(tuple.__iter__(value))  # A subclass, such as e3nn's Irrep, may have no len.
        if generators.is_generator(value):
            self.generators.append(value)
            self._later(generators.set_state, value, generators.state_of(value))
        elif type(value) is np.ndarray:
            if value.flags.writeable and not isinstance(value.base, np.memmap):
                self._later(_restore_array, value, value.copy())
        elif isinstance(value, _ITERATORS):
            for position in value.__reduce__()[2:]:
                self._later(value.__setstate__, position or 0)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            return [value.__self__, getattr(value, "__func__", None)]
        elif isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        elif isinstance(value, staticmethod | classmethod | property):
            return [getattr(value, "__func__", None), getattr(value, "fget", None)]
        elif type(value) is CACHED:
            self.journal.add(save_cache(value))
            return [value.__wrapped__]
        elif isinstance(value, types.FunctionType):
            return self._save_function(value)
        elif isinstance(value, type):
            return self._save_class(value)
        else:
            return self._save_object(value)
        return []

    def _save_names(self, namespace: dict[str, Any], names: set[str]) -> list[Any]:
        before = {name: namespace.get(name, _MISSING) for name in names}
        self._later(_restore_names, namespace, before)
        return [before[name] for name in sorted(before)]

    def _save_function(self, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        if is_framework(code.co_filename):
            return [getattr(function, "__wrapped__", None)]
        self.codes.append(code)
        found: list[Any] = [vars(function), function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # An empty cell.
                found.append(cell.cell_contents)
                self._later(setattr, cell, "cell_contents", found[-1])
        if is_library(code.co_filename):
            return found
        names = _names_in(code)
        found += self._save_names(function.__globals__, names)
        for module in [each for each in found if type(each) is types.ModuleType]:
            if not is_library(vars(module).get("__file__") or "<frozen"):
                found += self._save_names(vars(module), names & vars(module).keys())
        return found

    def _save_class(self, kind: type) -> list[Any]:
        if _is_frameworks(kind):
            return []
        before = dict(vars(kind))
        self._later(_restore_class, kind, before)
        return [*kind.__bases__, *before.values()]

    def _save_object(self, value: Any) -> list[Any]:
        # A lazy module's first call changes its class, which cannot be undone.
        if isinstance(value, types.ModuleType) or is_uninitialised(value):
            return []
        if isinstance(value, torch.optim.Optimizer):
            self.optimizers.append(value)
        if isinstance(value, torch.jit.ScriptModule):
            self.journal.save_attributes(_compat.compiled_module(value))
            return [
                *value.parameters(recurse=False),
                *value.buffers(recurse=False),
                *value.children(),
            ]
        if not isinstance(value, _TORCH_STATE) and _is_frameworks(type(value)):
            return []
        found: list[Any] = [type(value)]
        with contextlib.suppress(AttributeError):
            found.append(object.__getattribute__(value, "__dict__"))
        for kind in (each for each in type(value).__mro__ if vars(each).get("__slots__")):
            for slot in vars(kind).values():
                if isinstance(slot, types.MemberDescriptorType):
                    found.append(getattr(value, slot.__name__, _MISSING))
                    self._later(_restore_slot, slot, value, found[-1])
        return found


def _drop_hooks(tensor: torch.Tensor) -> None:
    (_compat.backward_hooks(tensor) or {}).clear()


@contextlib.contextmanager
def undone(*roots: Any) -> Iterator[Snapshot]:
    """After the block, the roots, their tensors and the random generators are as they are now."""
    with Snapshot(*roots) as snapshot:
        try:
            yield snapshot
        finally:
            snapshot.restore()
