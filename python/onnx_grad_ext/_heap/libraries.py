"""Which globals of an installed library may be a model's state.

Most that change are registries and flags, which the library fills once and needs from then on. So
only these are saved and carried:

    calls = 0                       A number that a function of the module assigns with `global`.
    totals = {"calls": 0}           A small dict of numbers.
    average = torch.zeros(3)        A tensor, or None that such a function replaces by a tensor.

If the module sets a flag, such as `is_ready`, that may say that the others have been filled. Then
only what a function reads before it assigns, as in `calls += 1`, can be put back without the flag.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

from .._base import caches
from .._base.origin import is_framework

_NUMBERS = frozenset((int, float))
_PLAIN = _NUMBERS | {bool, type(None)}
#: A larger dict is a table of constants.
_MOST_TOTALS = 16


def _codes(namespace: dict[str, Any]) -> Iterator[CodeType]:
    """Of the functions and methods that have these globals."""
    classes = (x for x in list(namespace.values()) if issubclass(type(x), type))
    for members in (namespace, *map(vars, classes)):
        for member in list(members.values()):
            member = member.__func__ if type(member) in (staticmethod, classmethod) else member
            if type(member) is FunctionType and member.__globals__ is namespace:
                yield member.__code__


def _holds_numbers(value: Any) -> bool:
    is_small = type(value) is dict and 0 < len(value) <= _MOST_TOTALS
    return is_small and _NUMBERS.issuperset(map(type, value.values()))


@caches.per_export
def _state_in(module: str) -> frozenset[str]:
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    if is_framework(namespace.get("__file__") or "<frozen"):
        return frozenset()
    entries = dict(namespace)
    plain = {name for name, value in entries.items() if type(value) in _PLAIN}
    assigned, updated = set(), set()
    for code in (x for x in _codes(namespace) if plain.intersection(x.co_names)):
        read = set()
        for step in (x for x in dis.get_instructions(code) if x.opname.endswith("GLOBAL")):
            if step.opname == "LOAD_GLOBAL":
                read.add(step.argval)
            elif step.argval in plain:
                assigned.add(step.argval)
                updated |= read & {step.argval}
    flags = {name for name in assigned if type(entries[name]) is bool}
    tensors = {name for name, x in entries.items() if type(x) is torch.Tensor}
    totals = {name for name, x in entries.items() if _holds_numbers(x)}
    return frozenset(tensors | (updated - flags if flags else assigned | totals))


def state_in(namespace: dict[str, Any]) -> frozenset[str]:
    """The names, for a module's globals."""
    return _state_in(namespace.get("__name__", ""))
