"""Which objects may hold a model's state, and which belong to a framework or to this package."""

from __future__ import annotations

import sys
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch

from .._base.origin import is_framework, is_library
from .._sandbox.threads import is_at_hand
from . import libraries
from .containers import SHARED_STATE, cache_entries

ATOMS = frozenset((str, bytes, int, float, bool, type(None), types.ModuleType))
_TORCH_STATE = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(torch.distributions.Distribution, torch.distributions.Transform, torch.amp.GradScaler),
    *(torch.utils.data.Dataset, torch.utils.data.Sampler),
)
#: Python's modules whose objects never change, or belong to the whole process.
_NO_STATE = frozenset(
    """asyncio builtins bz2 concurrent ctypes datetime decimal enum fractions gzip importlib inspect
    io logging lzma multiprocessing os pathlib queue re socket sqlite3 ssl subprocess tempfile
    thread threading typing unittest uuid weakref weakrefset zipfile""".split()
)
_OWN_STATE = (threading.local, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)


def is_uninitialised(module: Any) -> bool:
    lazy: Any = torch.nn.modules.lazy.LazyModuleMixin
    return isinstance(module, lazy) and bool(module.has_uninitialized_params())


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]  # Some of Cython's types have no text there.


def is_stand_in(value: Any) -> bool:
    return _package_of(type(value)) == __name__.partition(".")[0]


def is_frameworks(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if kind.__module__ == "__main__" or module is None:
        return False
    # Not getattr, which is slow where the name is missing.
    return is_framework(getattr(module, "__dict__", {}).get("__file__") or "<frozen")


def may_hold_state(value: Any) -> bool:
    """Of the frameworks' classes, PyTorch's are left alone unless named, and Python's if named."""
    if isinstance(value, (*_TORCH_STATE, types.SimpleNamespace, Exception)):
        return True
    if isinstance(value, SHARED_STATE):
        return not is_at_hand(value)  # What another thread does to it must not be undone.
    if isinstance(value, _OWN_STATE):
        return True
    package = _package_of(type(value)).lstrip("_")
    is_pythons = package in sys.stdlib_module_names and package not in _NO_STATE
    return is_pythons or not is_frameworks(type(value))


def cached_objects(function: Any) -> list[Any]:
    """The tensors and the instances that one of the user's own lru_caches holds."""
    code = getattr(function.__wrapped__, "__code__", None)
    if code is not None and is_library(code.co_filename):
        return []
    parts = (
        x for each in cache_entries(function) for x in (each if type(each) is tuple else [each])
    )
    found = (x for x in parts if not is_stand_in(x))
    found = (x for x in found if not callable(x) or isinstance(x, _TORCH_STATE))
    return [x for x in found if isinstance(x, torch.Tensor | np.ndarray) or may_hold_state(x)]


def may_change(member: Any) -> bool:
    """False for a library's method that holds nothing. Most of them are so."""
    if type(member) is not types.FunctionType or not is_library(member.__code__.co_filename):
        return True
    defaults = (*(member.__defaults__ or ()), *(member.__kwdefaults__ or {}).values())
    is_bare = member.__code__.co_freevars in ((), ("__class__",)) and not vars(member)
    is_bare = is_bare and ATOMS.issuperset(map(type, defaults))
    return not is_bare or bool(libraries.state_in(member.__globals__))
