"""The attributes, variables and entries that hold a value, each with a way to get and set it."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from .containers import same
from .kinds import ATOMS, is_stand_in

#: The value of a slot that is empty.
MISSING: Any = object()


@dataclasses.dataclass
class Slot:
    key: tuple[int, Any]
    get: Callable[[], Any]
    set: Callable[[Any], object]
    #: For a `.grad`, whose it is.
    tensor: torch.Tensor | None = None
    #: Its value is all the items of a list.
    is_list: bool = False
    #: For a list that has only grown: the list, and its length before.
    appends: tuple[list[Any], int] | None = None
    #: The attribute's name, or the entry's key.
    label: Any = ""


def attribute_slot(owner: Any, name: str) -> Slot:
    def get() -> Any:
        try:
            return object.__getattribute__(owner, name)
        except (AttributeError, ValueError):
            return MISSING

    def put(value: Any) -> None:
        if value is not get():
            object.__delattr__(owner, name) if value is MISSING else object.__setattr__(
                owner, name, value
            )

    return Slot((id(owner), name), get, put, label=name)


def plain_slot(owner: Any, name: str) -> Slot:
    get, put = functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
    return Slot((id(owner), name), get, put, label=name)


def cell_slot(cell: types.CellType, name: str = "") -> Slot:
    slot = attribute_slot(cell, "cell_contents")
    slot.label = name
    return slot


def _name_of(key: Any) -> Any:
    """The same for the keys that two calls make alike, and found without a call of user code."""
    if type(key) in (tuple, torch.Size):
        return (tuple, *map(_name_of, key))
    return key if type(key) in ATOMS or type(key) is torch.device else (id(key),)


def entry_slot(table: dict[Any, Any], key: Any) -> Slot:
    def put(value: Any) -> None:
        if value is MISSING:
            table.pop(key, None)
        else:
            table[key] = value

    name = _name_of(key)
    return Slot((id(table), name), lambda: dict.get(table, key, MISSING), put, label=key)


def library_slot(namespace: dict[str, Any], name: str) -> Slot:
    """If a global that is None gets an object, such as a handle, the library keeps that."""
    slot = entry_slot(namespace, name)
    if slot.get() is not None:
        return slot

    def is_kept() -> bool:
        value = slot.get()
        return not (value is None or is_stand_in(value) or isinstance(value, torch.Tensor))

    return dataclasses.replace(
        slot,
        get=lambda: None if is_kept() else slot.get(),
        set=lambda value: is_kept() or slot.set(value),
    )


def items_slot(container: Any, before: list[Any]) -> Slot:
    def put(items: list[Any]) -> None:
        container.clear()
        container.extend(items)

    grown = type(container) is list and same(container[: len(before)], before)
    appends = (container, len(before)) if grown else None
    return Slot((id(container), None), lambda: list(container), put, None, True, appends)


def grad_slot(tensor: torch.Tensor) -> Slot:
    put = functools.partial(setattr, tensor, "grad")
    return Slot((id(tensor), "grad"), lambda: tensor.grad, put, tensor)
