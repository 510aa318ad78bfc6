"""From Python values to the stager's items, and back.

Converting back needs real tensors and numbers. It takes them from *samples*: the values at
the same position, in the real run first, and then in the trials.
"""

from __future__ import annotations

import collections
import copy
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._base import session
from .._base.patches import paused
from .._C import Item, Kind
from .._control import sites
from .._control.sites import Site
from .._heap.containers import same
from .._heap.heap import Heap
from .._heap.kinds import is_frameworks
from .._heap.slots import MISSING
from .._values import bridges, numbers
from . import columns, likeness, mixed
from .absent import UNEVEN, UNSET, Lost, Maybe, Records, Run, Unsure, grouped, is_absent, pieces
from .grads import GradNotes
from .history import History
from .joins import Join

#: The keys that lead to a value, from that of its slot on.
Path = tuple[Any, ...]
_DEEPEST = 8
_BY_VALUE = (str, bytes, torch.dtype, torch.device)


def _entries(value: Any) -> dict[Any, Any] | None:
    """The parts of a tuple, a slice, a dict or a plain object."""
    kind = type(value)
    if kind is slice:
        return dict(enumerate((value.start, value.stop, value.step)))
    if kind in (dict, collections.OrderedDict):
        return dict(value)
    if issubclass(kind, tuple):
        return dict(enumerate(tuple.__iter__(value)))
    if is_absent(value) or numbers.is_number(value) or callable(value) or is_frameworks(kind):
        return None
    if issubclass(kind, enum.Enum) or hasattr(kind, "__copy__"):
        return None  # A copy may be the object itself.
    own = getattr(value, "__dict__", None)
    return None if own is None or isinstance(value, Tensor | dict | list) else dict(own)


def _rebuilt(like: Any, entries: dict[Any, Any]) -> Any:
    kind = type(like)
    if kind is slice:
        return slice(*entries.values())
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
                return f"a tensor of rank {value.dim()} and {value.dtype}"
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
        self._lists: dict[int, tuple[list[Any], bool]] = {}
        self._conditions: dict[Any, tuple[Any, Any]] = {}
        #: The older tensors that require a gradient, and that a trial has used.
        self.sources: dict[int, Tensor] = {}
        #: The first sample is from the real run, and has its history.
        self.is_real = False
        #: For a run that no real run has made: how many steps the example takes.
        self.steps = self._repeats = 1
        self._joins: dict[Path, Join] = collections.defaultdict(lambda: Join(site))
        self.begin_values()
        self._is_joined = session.ledger().choice(sites.JOINED, site)
        self._axis = session.ledger().choice(sites.JOIN_AXIS, site) or 0

    def _handle(self, value: Any) -> int:
        is_plain = type(value) in _BY_VALUE or type(value) is int
        key = (type(value), value) if is_plain else id(value)
        if key not in self._handles:
            self._handles[key] = len(self._objects)
            self._objects.append(value)
        return self._handles[key]

    def item_of(self, value: Any, path: Path | None = None) -> Item:
        """Without a path, it is a number that is not joined with anything else."""
        if value is None or value is UNSET:
            return Item.of_nothing(value is UNSET)
        value = value.maybe if type(value) is Unsure else value
        if type(value) is Maybe:
            present = self.item_of(value.present)
            known = session.current().facts.truth_of(present)
            if known is not None:
                return self.item_of(value.value if known else None, path)
            return self.item_of(value.value, path).only_if(present)
        if path is None or type(value) is Run or _is_number(value) or _is_tensor(value):
            return self._item_of_leaf(value, path)
        if type(value) is list and len(path) <= _DEEPEST:
            self._note_list(value, is_copied=False)
            return Item.of_parts(self.items_of_list(value, path), None)
        entries = _entries(value) if len(path) <= _DEEPEST and type(value) is not Records else None
        if entries is None:
            return Item.of_object(self._handle(value))
        keys = [self._handle(each) for each in entries]
        parts = [self.item_of(x, (*path, k)) for k, x in zip(keys, entries.values(), strict=True)]
        return Item.of_parts([Item.of_nothing(False), *parts], [self._handle(type(value)), *keys])

    def _note_list(self, items: list[Any], *, is_copied: bool) -> None:
        """A list inside one of dynamic length is copied, so nothing else may hold it."""
        was_copied = self._lists.setdefault(id(items), (items, is_copied))[1]
        if was_copied != is_copied or (is_copied and self._heap.has(items)):
            problem = "a list of dynamic length holds a list that is also kept elsewhere"
            sites.fail(self._site, problem, "Append a copy of it.")

    def _item_of_leaf(self, value: Any, path: Path | None) -> Item:
        if path is not None:
            with _compat.no_torch_function():
                self._joins[path].note_leaf(value)
                value = self._joins[path].promoted(value)
        if type(value) is Run:
            return Item.of_run(value.tensor, value.of_numbers)
        if numbers.is_number(value):
            return Item.of_scalar(value.tensor)
        if type(value) is complex:
            return Item.of_complex(value.real, value.imag)
        if type(value) in numbers.DTYPES:
            return Item.of_number(value)
        made = Item.of_tensor(value)
        self._tensors[made.identity()] = value
        return made

    def items_of_list(self, values: Sequence[Any], path: Path) -> list[Item]:
        """Its items, or a list for each column of them."""
        parts, join = grouped(values), self._joins[path]
        join.note_list(parts)
        if join.layout is None:
            return self._items_of_column(parts, path)
        for each in (x for x in parts if join.layout == columns.LISTS and type(x) is list):
            self._note_list(each, is_copied=True)
        found = columns.split(parts, join.layout, self._site)
        for i in range(len(found)):
            self._joins[(*path, "column", i)].lengths.add(None)
        lists = (self._items_of_column(each, (*path, "column", i)) for i, each in enumerate(found))
        return [Item.of_parts(each, None) for each in lists]

    def _items_of_column(self, parts: list[Any], path: Path) -> list[Item]:
        join = self._joins[path]
        if self._is_joined:
            parts = [
                Run(x.movedim(self._axis, 0), False, self._site, True, True)
                if _is_tensor(x) and x.dim()
                else x
                for x in parts
            ]
        if any(type(x) is Run and x.is_joined != self._is_joined for x in parts):
            sites.try_with(sites.JOINED, self._site, UNEVEN)
        items = [self.item_of(each, self._inside(path, i)) for i, each in enumerate(parts)]
        shapes = {tuple(x.size_identities()) for x in items if x.kind in (Kind.TENSOR, Kind.RUN)}
        join.is_even &= len(shapes) <= 1 and not any(0 in shape for shape in shapes)
        join.is_even &= all(x.is_even for x in parts if type(x) is Run)
        return items

    def _inside(self, path: Path, position: int) -> Path:
        """The path of a list's item. In a list whose length varies, all have the same."""
        return (*path, None if self._joins[path].is_loose else position)

    def new_mirror(self, path: Path) -> list[Item]:
        """The empty lists that stand for what is appended to a list, one for each column."""
        join = self._joins[path]
        join.lengths.update([None] if self._site.is_loop else [])
        return [Item.of_parts([], None) for _ in range(join.layout.width + 1 if join.layout else 1)]

    def extend_mirror(self, mirror: list[Item], added: Sequence[Any], path: Path) -> None:
        items = self.items_of_list(added, path)
        lists = [each.parts() or [] for each in items] if self._joins[path].layout else [items]
        for each, more in zip(mirror, lists, strict=True):
            if more:
                each.extend(more)

    def appended(self, mirror: list[Item], samples: Sequence[Any], path: Path) -> list[Any]:
        item = Item.of_parts(mirror, None) if self._joins[path].layout else mirror[0]
        self._repeats = self.steps
        try:
            return self.elements_of(item, samples, path)
        finally:
            self._repeats = 1

    def _lost(self, path: Path, samples: Sequence[Any], what: str = "") -> Lost:
        site, inner = self._site, [x for x in samples if type(x) is Lost]
        could_mix = any(x.could_mix for key, x in self._joins.items() if key[: len(path)] == path)
        # A loop's first iteration is better peeled, since that needs no tensor for a number.
        is_early = site.is_loop and session.ledger().choice(sites.WAY, site) == sites.WAYS[0]
        could_mix = (could_mix and not is_early) or any(x.remedy is mixed.allow for x in inner)
        return Lost(site, what, mixed.allow if could_mix else None)

    def begin_values(self) -> None:
        #: The lists, dicts and objects that have been made, by the ids of their samples.
        self._made: dict[frozenset[int], Any] = {}
        self._moved: list[Any] = []

    def end_values(self) -> None:
        for each in self._moved:
            session.current().note_absent(is_run=True)
            lost = Lost(self._site, "in a list or a dict that another may have replaced")
            if type(each) is list:
                each[:] = [lost]
            else:
                each.update(dict.fromkeys(each, lost))

    def _number(self, item: Item, samples: Sequence[Any]) -> Any:
        kind = type(item.number_type())
        example = kind(next(map(numbers.example_of, filter(_is_number, samples)), 0))
        with paused():
            scalar = torch.tensor(example, dtype=numbers.DTYPES[kind], device="cpu")
        item.bind(scalar)
        if numbers.is_number(made := numbers.number(scalar, example)):
            likeness.note(made, self._site, list(filter(_is_number, samples)))
        return made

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
        history = {(x.requires_grad, x.is_leaf) for x in (made, *tensors)}
        for name in ("requires_grad", "is_leaf", "grad_fn") if len(history) > 1 else ():
            if name != "requires_grad" or len({each.requires_grad for each in tensors}) > 1:
                History.now().partly_tracked[id(made), name] = made, self._site
        if len({(x.is_conj(), x.is_neg()) for x in (made, *tensors)}) > 1:
            History.now().partly_tracked[id(made), "is_conj"] = made, self._site
        if len(set(map(_compat.bookkeeping_of, (made, *tensors)))) > 1:
            History.now().partly_tracked[id(made), _compat.VERSION] = made, self._site
        if len({x.is_contiguous() for x in (made, *tensors) if x.layout == torch.strided}) > 1:
            History.now().layouts[made.numel()] = self._site
        likeness.note(made, self._site, tensors, list(filter(self._heap.has, tensors)))
        self._tensors[item.identity()] = made
        return made

    def _run(self, item: Item, samples: Sequence[Any], path: Path) -> Run:
        join = self._joins[self._inside(path, 0)]

        def rows(each: Any) -> Tensor:
            if type(each) is Run:
                return each.tensor
            dtype = numbers.DTYPES[type(numbers.example_of(each))] if _is_number(each) else None
            element = torch.as_tensor(numbers.example_of(each), dtype=dtype)
            return element.movedim(self._axis, 0) if self._is_joined else element[None]

        first = next(each for each in samples if each)
        with bridges.unseen(), torch.enable_grad():
            parts = [rows(join.promoted(each)) for each in grouped(first)]
            if len({each.shape[1:] for each in parts}) > 1:
                sites.try_with(sites.JOINED, self._site, UNEVEN)
            value = torch.cat(parts)
            if first is not samples[0] or not self.is_real:
                count = 0 if self.is_real or not samples[0] else self._repeats
                value = value.detach().repeat(count, *[1] * (value.dim() - 1))
        tensor = bridges.bound_copy(item, value, list(self.sources.values()))
        is_even = self._joins[path].is_even
        return Run(
            tensor, item.of_numbers, self._site, is_even, self._is_joined, None, join.is_mixed
        )

    def _records(self, lists: list[Item], samples: Sequence[Any], path: Path) -> list[Any]:
        join, site = self._joins[path], self._site
        assert join.layout is not None
        if any(each.kind == Kind.UNKNOWN or each.parts() is None for each in lists):
            return [self._lost(path, ())]
        with bridges.unseen(), torch.enable_grad():
            split = [columns.split(grouped(each), join.layout, site) for each in samples]
        found = [
            self._run(each.as_run(), [x[i] for x in split], (*path, "column", i))
            for i, each in enumerate(lists)
            if each.parts()
        ]
        if not found:
            return []
        mask, *rest = found
        if join.layout == columns.LISTS and len(rest) < join.layout.width:
            return [self._lost(path, ())]
        rest = [columns.padded(each, mask) for each in rest] if join.has_holes else rest
        layout = join.layout if len(rest) == join.layout.width else columns.NOTHING
        return pieces(Records(layout, mask, rest, site, join.has_holes), mask.tensor.shape[0])

    def elements_of(self, item: Item, samples: Sequence[Any], path: Path) -> list[Any]:
        """For a list. Each sample is one too."""
        parts = item.parts()
        if parts is not None and self._joins[path].layout is not None:
            session.current().note_absent(is_run=True)
            return self._records(parts, samples, path)
        if parts is None:
            session.current().note_absent(is_run=True)
            if any(columns.is_flat_list(x) for each in samples for x in each):
                return [Lost(self._site, remedy=columns.allow_nesting)]
            return [self._lost(path, ())]
        if any(part.kind == Kind.RUN for part in parts):
            return pieces(self._run(item.as_run(), samples, path))
        fitting = [each for each in samples if len(each) == len(parts)]
        return [
            self.value_of(part, [x[i] for x in fitting], self._inside(path, i))
            for i, part in enumerate(parts)
        ]

    def _container(self, item: Item, samples: Sequence[Any], path: Path) -> Any:
        keys, parts = item.keys(), item.parts()
        kind = list if keys is None else self._objects[keys[0]]
        samples = [each for each in samples if type(each) is kind]
        older = [each for each in samples if self._heap.has(each)]
        if older and all(each is older[0] for each in samples):
            return older[0]
        key = frozenset(map(id, samples))
        if key in self._made and not issubclass(kind, tuple | slice):
            return self._made[key]
        if keys is None:
            made: Any = self.elements_of(item, samples, path)
        else:
            assert parts is not None
            known = [_entries(each) or {} for each in samples]
            names = [self._objects[key] for key in keys[1:]]
            values = (
                self.value_of(part, [each.get(name, UNSET) for each in known], (*path, k))
                for k, name, part in zip(keys[1:], names, parts[1:], strict=True)
            )
            made = _rebuilt(samples[0], dict(zip(names, values, strict=True)))
        if not issubclass(kind, tuple | slice):
            twins = [other for ids, other in self._made.items() if ids & key]
            self._made[key] = made
            likeness.note(made, self._site, samples, older)
            self._keep_apart(made, older, twins)
        return made

    def _keep_apart(self, made: Any, older: list[Any], twins: list[Any]) -> None:
        """On some path these are one object, so none may change, unless only one is used."""
        site, can_move = (
            self._site,
            type(made) in (list, dict) and not twins and all(x or type(x) is list for x in older),
        )
        if can_move and session.ledger().choice(sites.MOVED, site):
            self._moved += older
            return

        def check(has_changed: Callable[[], bool]) -> bool:
            if has_changed() and can_move:
                sites.try_with(
                    sites.MOVED, site, "a list or a dict that may be an older one is changed"
                )
            return has_changed()

        for each in (made, *older, *twins) if older or twins else ():
            session.current().frozen.append((functools.partial(check, _change_test(each)), site))

    def value_of(
        self,
        item: Item,
        samples: Sequence[Any],
        path: Path = (),
        *,
        is_variable: bool = False,
        is_shared: bool = False,
    ) -> Any:
        """For a variable, the result may be a Maybe. With `is_shared`, each path has a sample."""
        condition = item.condition()
        samples = [x.maybe if type(x) is Unsure else x for x in samples]
        if item.kind == Kind.UNKNOWN:
            if not is_variable:
                session.current().note_absent()
            return self._lost(path, samples, _difference(samples))
        if item.kind in (Kind.NONE, Kind.UNSET):
            return None if item.kind == Kind.NONE else UNSET
        there = [x.present if type(x) is Maybe else x is not None for x in samples]
        samples = [x.value if type(x) is Maybe else x for x in samples]
        with _compat.no_torch_function():
            if item.kind == Kind.OBJECT:
                value = self._objects[item.identity()]
            elif item.kind == Kind.NUMBER:
                value = self._number(item, samples)
            elif item.kind == Kind.TENSOR:
                with paused():
                    samples = list(map(self._joins[path].promoted, samples))
                value = self._tensor(item, samples)
                value = mixed.note(value, self._site) if self._joins[path].is_mixed else value
            else:
                value = self._container(item, samples, path)
            if condition is None:
                return value
            # Values that exist on the same paths share one condition, and so one decision.
            key = tuple(map(id, there))
            if not is_shared or key not in self._conditions:
                self._conditions[key] = self._number(condition, there), there
            maybe = Maybe(self._conditions[key][0], value)
        if is_variable:
            return maybe
        session.current().note_absent()
        return Unsure(self._site, "None on some paths", maybe)


def _change_test(value: Any) -> Callable[[], bool]:
    def parts() -> list[Any]:
        return list(value) if type(value) is list else list((_entries(value) or {}).values())

    before = parts()
    return lambda: not same(parts(), before)
