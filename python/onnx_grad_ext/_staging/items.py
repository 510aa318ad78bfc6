"""From Python values to the stager's items, and back.

The way back needs real tensors and numbers. It takes them from *samples*: the values that stood at
the same place, in the real run first, and then in the trials.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._base import session
from .._base.patches import paused
from .._C import Item, Kind
from .._control import sites
from .._control.doubts import Doubts
from .._control.sites import Site
from .._heap.containers import same
from .._heap.heap import MISSING, Heap, is_frameworks
from .._values import numbers
from . import bridges
from .absent import UNEVEN, Lost, Maybe, Piece, Run, grouped, is_absent
from .grads import GradNotes
from .history import History

#: A value that is never read.
UNSET: Any = object()
_DEEPEST = 8
_BY_VALUE = (str, bytes, torch.dtype, torch.device)


def _entries(value: Any) -> dict[Any, Any] | None:
    """The parts of a tuple, a dict or a plain object."""
    kind = type(value)
    if kind in (dict, collections.OrderedDict):
        return dict(value)
    if issubclass(kind, tuple):
        return dict(enumerate(tuple.__iter__(value)))
    if is_absent(value) or numbers.is_number(value) or callable(value) or is_frameworks(kind):
        return None
    own = getattr(value, "__dict__", None)
    return None if own is None or isinstance(value, Tensor | dict | list) else dict(own)


def _rebuilt(like: Any, entries: dict[Any, Any]) -> Any:
    kind = type(like)
    if issubclass(kind, tuple):
        return kind(*entries.values()) if hasattr(kind, "_fields") else kind(entries.values())
    if issubclass(kind, dict):
        return kind(entries)
    made = copy.copy(like)
    vars(made).update(entries)
    return made


def _is_number(value: Any) -> bool:
    return type(value) in numbers.DTYPES or numbers.is_number(value)


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), Tensor)


def _difference(samples: Sequence[Any]) -> str:
    """What the values of the paths are, in words."""

    def described(value: Any) -> str:
        if _is_tensor(value):
            with _compat.no_torch_function():
                return f"a {str(value.dtype).removeprefix('torch.')} tensor of rank {value.dim()}"
        if value is None or value is UNSET or value is MISSING:
            return "None" if value is None else "unset"
        return f"a Python {type(numbers.example_of(value)).__name__}"

    kinds = list(dict.fromkeys(described(x) for x in samples if not is_absent(x)))
    return " or ".join(kinds) if len(kinds) != 1 else f"{kinds[0]} that differs from path to path"


class Translator:
    """For one branch or loop."""

    def __init__(self, site: Site, heap: Heap) -> None:
        self._site, self._heap = site, heap
        self._objects: list[Any] = []
        self._handles: dict[Any, int] = {}
        #: The tensors that have been given, by their variables.
        self._tensors: dict[int, Tensor] = {}
        self._conditions: dict[Any, tuple[Any, Any]] = {}
        #: The older tensors that require a gradient, and that a trial has used.
        self.sources: dict[int, Tensor] = {}
        #: The first sample is from the real run, and has its history.
        self.is_real = False
        #: For a run that no real run has made: how many steps the example takes.
        self.steps = 1
        self._is_even, self._is_joined = True, session.ledger().choice(sites.JOINED, site)
        self._axis = session.ledger().choice(sites.JOIN_AXIS, site) or 0

    def _handle(self, value: Any) -> int:
        is_plain = type(value) in _BY_VALUE or type(value) is int
        key = (type(value), value) if is_plain else id(value)
        if key not in self._handles:
            self._handles[key] = len(self._objects)
            self._objects.append(value)
        return self._handles[key]

    def item_of(self, value: Any, depth: int = 0) -> Item:
        if value is None or value is UNSET:
            return Item.of_nothing(value is UNSET)
        if type(value) is Maybe:
            present = self.item_of(value.present)
            known = session.current().facts.get(present.identity())
            if known is not None:
                return self.item_of(value.value if known else None)
            return self.item_of(value.value).only_if(present)
        if type(value) is Run:
            return Item.of_run(value.tensor, value.of_numbers)
        if numbers.is_number(value):
            return Item.of_scalar(value.tensor)
        if type(value) is complex:
            return Item.of_complex(value.real, value.imag)
        if type(value) in numbers.DTYPES:
            return Item.of_number(value)
        if _is_tensor(value):
            made = Item.of_tensor(value)
            self._tensors[made.identity()] = value
            return made
        if type(value) is list and depth < _DEEPEST:
            return Item.of_parts(self.items_of_list(value, depth + 1), None)
        entries = _entries(value) if depth < _DEEPEST else None
        if entries is None:
            return Item.of_object(self._handle(value))
        parts = [self.item_of(each, depth + 1) for each in (None, *entries.values())]
        return Item.of_parts(parts, [self._handle(each) for each in (type(value), *entries)])

    def items_of_list(self, values: Sequence[Any], depth: int = 0) -> list[Item]:
        parts = grouped(values)
        if self._is_joined:
            parts = [
                Run(x.movedim(self._axis, 0), False, self._site, True, True)
                if _is_tensor(x) and x.dim()
                else x
                for x in parts
            ]
        if any(type(x) is Run and x.is_joined != self._is_joined for x in parts):
            sites.try_with(sites.JOINED, self._site, UNEVEN)
        items = [self.item_of(each, depth) for each in parts]
        shapes = {tuple(x.size_identities()) for x in items if x.kind in (Kind.TENSOR, Kind.RUN)}
        self._is_even &= len(shapes) <= 1 and not any(0 in shape for shape in shapes)
        self._is_even &= all(x.is_even for x in parts if type(x) is Run)
        return items

    def _number(self, item: Item, samples: Sequence[Any]) -> Any:
        kind = type(item.number_type())
        example = kind(next(map(numbers.example_of, filter(_is_number, samples)), 0))
        with paused():
            scalar = torch.tensor(example, dtype=numbers.DTYPES[kind], device="cpu")
        item.bind(scalar)
        return numbers.number(scalar, example)

    def _tensor(self, item: Item, samples: Sequence[Any]) -> Tensor:
        known = self._tensors.get(item.identity())
        bound = None if known is None else Item.known_for(known)
        if known is not None and bound is not None and bound.identity() == item.identity():
            return known
        tensors: list[Tensor] = list(filter(_is_tensor, samples))
        with paused():
            value = tensors[0] if self.is_real and tensors[0] is samples[0] else tensors[0].detach()
        made = bridges.bound_copy(item, value, list(self.sources.values()))
        if any(x.is_leaf and x.grad is not None for x in tensors):
            GradNotes.now().lost_grads[id(made)] = made, self._site
        present = History.now()
        if len({each.requires_grad for each in tensors}) > 1:
            present.partly_tracked[id(made)] = made, self._site
        twins = [each for each in tensors if self._heap.has(each)]
        twins += [x for each in twins for x in present.twins.get(id(each), (0, (), 0))[1]]
        if twins:
            present.twins[id(made)], Doubts.now().has_impostors = (made, twins, self._site), True
        self._tensors[item.identity()] = made
        return made

    def _run(self, item: Item, samples: Sequence[Any]) -> list[Any]:
        def rows(each: Any) -> Tensor:
            if type(each) is Run:
                return each.tensor
            dtype = numbers.DTYPES[type(numbers.example_of(each))] if _is_number(each) else None
            element = torch.as_tensor(numbers.example_of(each), dtype=dtype)
            return element.movedim(self._axis, 0) if self._is_joined else element[None]

        first = next(each for each in samples if each)
        with bridges.unseen(), torch.enable_grad():
            parts = list(map(rows, grouped(first)))
            if len({each.shape[1:] for each in parts}) > 1:
                sites.try_with(sites.JOINED, self._site, UNEVEN)
            value = torch.cat(parts)
            if first is not samples[0] or not self.is_real:
                count = 0 if self.is_real or not samples[0] else self.steps
                value = value.detach().repeat(count, *[1] * (value.dim() - 1))
        tensor = bridges.bound_copy(item, value, list(self.sources.values()))
        run = Run(tensor, item.of_numbers, self._site, self._is_even, self._is_joined)
        session.current().note_absent(is_run=True)
        return [Piece(self._site, run)] * max(value.shape[0], 1)

    def elements_of(self, item: Item, samples: Sequence[Any]) -> list[Any]:
        """For a list. Each sample is one too."""
        parts = item.parts()
        if parts is None:
            session.current().note_absent(is_run=True)
            return [Lost(self._site)]
        if any(part.kind == Kind.RUN for part in parts):
            return self._run(item.as_run(), samples)
        fitting = [each for each in samples if len(each) == len(parts)]
        return [self.value_of(part, [x[i] for x in fitting]) for i, part in enumerate(parts)]

    def _container(self, item: Item, samples: Sequence[Any]) -> Any:
        keys, parts = item.keys(), item.parts()
        kind = list if keys is None else self._objects[keys[0]]
        samples = [each for each in samples if type(each) is kind]
        older = [each for each in samples if self._heap.has(each)]
        if older and all(each is older[0] for each in samples):
            return older[0]
        if keys is None:
            made: Any = self.elements_of(item, samples)
        else:
            assert parts is not None
            known = [_entries(each) or {} for each in samples]
            names = [self._objects[key] for key in keys[1:]]
            values = (
                self.value_of(part, [each.get(name, UNSET) for each in known])
                for name, part in zip(names, parts[1:], strict=True)
            )
            made = _rebuilt(samples[0], dict(zip(names, values, strict=True)))
        if older and not issubclass(kind, tuple):
            # On some path the two are one object, so neither may change from now on.
            for each in (made, *older):
                session.current().frozen.append((_change_test(each), self._site))
        return made

    def value_of(
        self,
        item: Item,
        samples: Sequence[Any],
        *,
        is_variable: bool = False,
        is_shared: bool = False,
    ) -> Any:
        """For a variable, the result may be a Maybe. With `is_shared`, each path has a sample."""
        condition = item.condition()
        if item.kind == Kind.UNKNOWN or (condition is not None and not is_variable):
            if not is_variable:
                session.current().note_absent()
            return Lost(self._site, _difference(samples))
        if item.kind in (Kind.NONE, Kind.UNSET, Kind.OBJECT):
            plain = {Kind.NONE: None, Kind.UNSET: UNSET}
            return plain[item.kind] if item.kind in plain else self._objects[item.identity()]
        there = [x.present if type(x) is Maybe else x is not None for x in samples]
        samples = [x.value if type(x) is Maybe else x for x in samples]
        makers = {Kind.NUMBER: self._number, Kind.TENSOR: self._tensor}
        with _compat.no_torch_function():
            value = makers.get(item.kind, self._container)(item, samples)
            if condition is None:
                return value
            # Values that exist on the same paths share one condition, and so one decision.
            key = tuple(map(id, there))
            if not is_shared or key not in self._conditions:
                self._conditions[key] = self._number(condition, there), there
            return Maybe(self._conditions[key][0], value)


def _change_test(value: Any) -> Callable[[], bool]:
    def parts() -> list[Any]:
        return list(value) if type(value) is list else list((_entries(value) or {}).values())

    before = parts()
    return lambda: not same(parts(), before)
