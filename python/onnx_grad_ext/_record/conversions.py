"""Lets `int(size)` and `float(size)` stay dynamic, which Python's own two types cannot.

Replacing the types for all code would be unsafe. So a first recording notes the modules in which a
number was read, and only if it is refused does a second one shadow the two names there.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import re
import sys
from collections.abc import Iterable
from typing import Any

import torch

from .. import _C
from .numbers import is_number, item
from .patches import Patches

Namespace = dict[str, Any]


class _StandIn(type):
    """Acts as the type that it derives from, except when it is called with a tensor."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        real = cls.__bases__[0]
        if len(args) != 1 or kwargs or not isinstance(args[0], torch.Tensor) or not _C.listening():
            return real(*args, **kwargs)
        number = args[0] if is_number(args[0]) else item(args[0])
        if not is_number(number):
            return real(number)
        return number * 1.0 if real is float else math.trunc(number) + 0  # type: ignore[arg-type]

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.__bases__[0])

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.__bases__[0])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[0]

    def __hash__(cls) -> int:
        return hash(cls.__bases__[0])


def _needs_the_real_type(namespace: Namespace, name: str) -> bool:
    """A stand-in fails `type(x) is int`, and is no dtype."""
    with contextlib.suppress(KeyError, OSError, TypeError):
        source = inspect.getsource(sys.modules[namespace["__name__"]])
        return (
            re.search(rf"(\bis( not)? |dtype ?= ?|astype\(|\.to\(){name}\b(?!\()", source)
            is not None
        )
    return False


def shadow(patches: Patches, namespaces: Iterable[Namespace]) -> None:
    for namespace in namespaces:
        for real in (int, float):
            name = real.__name__
            if name not in namespace and not _needs_the_real_type(namespace, name):
                namespace[name] = _StandIn(name, (real,), {})
                patches.callback(namespace.pop, name)
