"""Saves and restores the Python side of a model: attributes, containers, closures and RNG state."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .. import _C, _compat
from .origin import is_library

_ATOMS = (str, bytes, int, float, bool, type(None), type, types.ModuleType)
_TORCH_STATE = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


def _same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))


def _restore_dict(container: dict[Any, Any], keys: list[Any], values: list[Any]) -> None:
    if not _same(list(container), keys) or not _same(list(container.values()), values):
        container.clear()
        container.update(zip(keys, values, strict=True))


def _restore_items(container: Any, items: list[Any]) -> None:
    if not _same(list(container), items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _globals_used(function: types.FunctionType) -> list[str]:
    names, codes = [], [function.__code__]
    for code in codes:
        names += [name for name in code.co_names if name in function.__globals__]
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    return names


def outside_random_state() -> object:
    """Changes whenever Python's or NumPy's global generator draws."""
    state: Any = np.random.get_state()  # noqa: NPY002
    return random.getstate(), state[1].tobytes(), state[2:]


def is_uninitialised(module: Any) -> bool:
    lazy: Any = torch.nn.modules.lazy.LazyModuleMixin
    return isinstance(module, lazy) and bool(module.has_uninitialized_params())


class Snapshot:
    """Saves all that can be reached from the roots, short of the insides of libraries.

    The journal saves the elements of any tensor ahead of a write, until the `with` block ends.
    """

    def __init__(self, *roots: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.functions: list[types.FunctionType] = []
        self._roots = roots

    def __enter__(self) -> Snapshot:
        self.journal = _C.Journal()
        try:
            self._save_all()
        except BaseException:
            self.journal.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.journal.close()

    def _save_all(self) -> None:
        self._save_generators()
        seen: dict[int, Any] = {}
        waiting = list(self._roots)
        while waiting:
            value = waiting.pop()
            if type(value) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._save(value)

    def restore(self) -> None:
        self.journal.roll_back()

    def _later(self, function: Callable[..., object], *args: Any) -> None:
        self.journal.add(functools.partial(function, *args))

    def _save_generators(self) -> None:
        self._later(torch.set_rng_state, torch.get_rng_state())
        self._later(random.setstate, random.getstate())
        self._later(np.random.set_state, np.random.get_state())  # noqa: NPY002
        self._later(torch.set_grad_enabled, torch.is_grad_enabled())
        self._later(torch.set_default_dtype, torch.get_default_dtype())
        self._later(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        if torch.cuda.is_initialized():
            self._later(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())

    def _save(self, value: Any) -> list[Any]:
        """Notes how to restore one object, and returns those that it refers to."""
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            self.journal.watch(value)
            hooks = _compat.backward_hooks(value)
            if hooks is None and value.requires_grad:
                self._later(_drop_hooks, value)
            return [hooks]
        if isinstance(value, dict):
            self._later(_restore_dict, value, list(value), list(value.values()))
            return list(value.values())
        if isinstance(value, list | set | deque):
            self._later(_restore_items, value, list(value))
            return list(value)
        if isinstance(value, tuple):
            return list(tuple.__iter__(value))  # A subclass, such as e3nn's Irrep, may have no len.
        if isinstance(value, torch.Generator):
            self._later(value.set_state, value.get_state())
            return []
        if isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.FunctionType):
            return self._save_function(value)
        return self._save_object(value)

    def _save_function(self, function: types.FunctionType) -> list[Any]:
        self.functions.append(function)
        if is_library(function.__code__.co_filename):
            return [getattr(function, "__wrapped__", None)]
        found = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # An empty cell.
                found.append(cell.cell_contents)
                self._later(setattr, cell, "cell_contents", found[-1])
        for name in _globals_used(function):
            found.append(function.__globals__[name])
            self._later(function.__globals__.__setitem__, name, found[-1])
        return found

    def _save_object(self, value: Any) -> list[Any]:
        # A lazy module's first call changes its class, which cannot be undone.
        if isinstance(value, _ATOMS) or is_uninitialised(value):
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
        file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
        is_users = type(value).__module__ == "__main__" or (
            file is not None and not is_library(file)
        )
        if not is_users and not isinstance(value, (*_TORCH_STATE, types.SimpleNamespace)):
            return []
        methods = [m for m in vars(type(value)).values() if isinstance(m, types.FunctionType)]
        return [getattr(value, "__dict__", None), *(methods if is_users else ())]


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
