"""A Python value as a *layout*, which is fixed, and the *variables* in it, which are state.

    self.cache = {"keys": k, "seen": 7, "mode": "warm"}

is a Container with the parts Leaf("cache.keys"), Leaf("cache.seen") and Same("warm").
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._heap.kinds import is_frameworks
from .._heap.slots import MISSING
from .._numpy.array import DTYPES, TracedArray, TracedScalar
from .._staging import columns
from .._staging.absent import Records, grouped, is_absent
from .._values import numbers

_BY_VALUE = (str, bytes, bool, int, float, torch.dtype, torch.device)
_DEEPEST = 16


class Same:
    """Something that the graph does not hold."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Same) or type(self.value) is not type(other.value):
            return False
        is_plain = type(self.value) in _BY_VALUE
        return self.value is other.value or (is_plain and repr(self.value) == repr(other.value))


@dataclasses.dataclass(frozen=True)
class Leaf:
    path: str
    #: One of number, tensor and parameter, or NumPy's array or scalar. For a list that grows:
    #: numbers, rows or joined.
    kind: str
    #: A number's may widen, so it is no part of the layout.
    dtype: torch.dtype | None = None
    rank: int = 0
    requires_grad: bool = False


@dataclasses.dataclass
class Container:
    kind: type
    keys: list[Same]
    parts: list[Layout]
    like: Any = dataclasses.field(compare=False)


Layout = Same | Leaf | Container


def as_number(value: Any) -> Any:
    """None for what is no number."""
    if type(value) in numbers.DTYPES or numbers.is_number(value):
        return value
    # A narrower NumPy scalar wraps or rounds where a Python number does not.
    if not _is_scalar(value) or value.dtype.name not in ("bool", "int64", "float64"):
        return None
    return numbers.item(value.read()) if type(value) is TracedScalar else value.item()


def _is_scalar(value: Any) -> bool:
    return type(value) is TracedScalar or issubclass(type(value), np.number | np.bool_)


def as_tensor(value: Any) -> tuple[Tensor, str] | None:
    """With its kind of leaf."""
    kind = type(value)
    if issubclass(kind, TracedArray):
        return value.read(), "scalar" if value.scalar else "array"
    if (kind is np.ndarray or _is_scalar(value)) and value.dtype in DTYPES:
        return torch.from_numpy(np.array(value)), "array" if kind is np.ndarray else "scalar"
    if kind is torch.nn.Parameter:
        return value, "parameter"
    return (value, "tensor") if kind is Tensor and value.layout == torch.strided else None


def is_immutable(value: Any) -> bool:
    is_plain = type(value) in _BY_VALUE or value is None or value is MISSING
    return is_plain or issubclass(type(value), enum.Enum | type | types.ModuleType)


def is_plain(leaf: Any) -> bool:
    """Whether a layout can hold it."""
    return is_immutable(leaf) or as_number(leaf) is not None or as_tensor(leaf) is not None


def entries_of(value: Any) -> dict[Any, Any] | None:
    """The parts of a container or a plain object."""
    kind = type(value)
    if is_absent(value) or numbers.is_number(value) or is_immutable(value):
        return None
    if issubclass(kind, dict):
        return dict(dict.items(value))
    if issubclass(kind, tuple):
        return dict(enumerate(tuple.__iter__(value)))
    if issubclass(kind, list | collections.deque):
        return dict(enumerate(value))
    if kind is not types.SimpleNamespace and (callable(value) or is_frameworks(kind)):
        return None
    own = getattr(value, "__dict__", None)
    return None if own is None else dict(own)


def leaves_of(value: Any, enters: Callable[[Any], bool], depth: int = 0) -> Iterator[Any]:
    entries = entries_of(value) if depth < _DEEPEST and (not depth or enters(value)) else None
    if entries is None:
        yield value
    for part in (entries or {}).values():
        yield from leaves_of(part, enters, depth + 1)


def outline_of(value: Any, depth: int = 0) -> Any:
    """Equal for two values that differ only in their numbers and the elements of their tensors."""
    if as_number(value) is not None:
        return float
    if issubclass(type(value), TracedArray | np.ndarray | np.number):
        return np.ndarray
    if issubclass(type(value), Tensor):
        return type(value), value.dtype, value.dim()
    entries = entries_of(value) if depth < _DEEPEST else None
    if entries is None:
        return Same(value)
    return type(value), [(Same(key), outline_of(x, depth + 1)) for key, x in entries.items()]


def leaves_in(layout: Layout) -> Iterator[Leaf]:
    if isinstance(layout, Leaf):
        yield layout
    for part in layout.parts if isinstance(layout, Container) else ():
        yield from leaves_in(part)


def built(layout: Layout, value_of: Callable[[Leaf], Any]) -> Any:
    if not isinstance(layout, Container):
        return layout.value if isinstance(layout, Same) else value_of(layout)
    kind, parts = layout.kind, [built(each, value_of) for each in layout.parts]
    if kind is Records:
        return columns.zipped(layout.like, [grouped(each)[0] for each in parts])
    if issubclass(kind, tuple):
        return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
    made = copy.copy(layout.like)
    if isinstance(made, list | collections.deque):
        made.clear()
        made.extend(parts)
        return made
    table = made if isinstance(made, dict) else vars(made)
    for key in list(table):
        del table[key]
    for key, part in zip(layout.keys, parts, strict=True):
        table[key.value] = part
    return made
