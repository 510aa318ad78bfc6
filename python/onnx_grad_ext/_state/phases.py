"""The phases of a model's state: which layouts occur together, and their dtypes and sizes."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._base import session
from .._base.patches import paused
from .._control import sites
from .._staging import columns
from .._staging.absent import Piece, Records, Run, grouped, load, pieces
from .._values import numbers
from . import layouts
from .layouts import Container, Layout, Leaf, Same
from .names import joined, label_of
from .places import Place

_MOST_PHASES, _DEEPEST = 16, 16
_NO_ID = -1


@dataclasses.dataclass
class Phase:
    #: One for each carried place.
    layouts: list[Layout] = dataclasses.field(default_factory=list)
    #: A recording of the phase runs on these.
    values: dict[Leaf, Tensor] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Form:
    dtype: torch.dtype
    #: None where it is dynamic.
    sizes: tuple[int | None, ...]

    @staticmethod
    def of(value: Tensor) -> Form:
        sizes = _C.sizes(value) if _C.listening() else value.shape
        return Form(value.dtype, tuple(n if type(n) is int else None for n in sizes))

    def __or__(self, other: Form) -> Form:
        sizes = (a if a == b else None for a, b in zip(self.sizes, other.sizes, strict=True))
        return Form(torch.promote_types(self.dtype, other.dtype), tuple(sizes))

    def zeros(self) -> Tensor:
        return torch.zeros([n or 0 for n in self.sizes], dtype=self.dtype, device="cpu")


def lean_zeros(like: Tensor) -> Tensor:
    """Zeros that take the memory of one element, and must not be written to."""
    return like.new_zeros(()).expand(like.shape)


def _scalar(number: Any) -> Tensor:
    return numbers.as_tensor(number, numbers.DTYPES[type(numbers.example_of(number))])


def _is_number(layout: Layout) -> bool:
    if isinstance(layout, Same):
        return type(layout.value) in numbers.DTYPES
    return isinstance(layout, Leaf) and layout.kind == "number"


def _run_for(path: str, parts: list[Any]) -> tuple[Leaf, Form] | None:
    """How one tensor can hold a list of such tensors, numbers and runs, however long."""
    forms, kinds = [], set()
    for part in parts:
        number = None if type(part) is Run else layouts.as_number(part)
        if type(part) is Run:
            whole = Form.of(part.tensor)
            forms.append(Form(whole.dtype, whole.sizes[not part.is_joined :]))
        elif number is not None or type(part) is Tensor:
            forms.append(Form.of(part if number is None else _scalar(number)))
        else:
            return None
        is_number = number is not None or (type(part) is Run and part.of_numbers)
        kinds.add((is_number, is_number or forms[-1].dtype, len(forms[-1].sizes)))
    if len(kinds) != 1:
        return None
    form = functools.reduce(operator.or_, forms)
    if None in form.sizes[1:]:
        return None
    kind = "numbers" if kinds.pop()[0] else "joined" if None in form.sizes else "rows"
    sizes = form.sizes if kind == "joined" else (None, *form.sizes)
    return Leaf(path, kind), Form(form.dtype, sizes)


def _columns_of(place: Place, layout: columns.Layout, items: list[Any]) -> list[list[Any]]:
    parts = [load(each) for each in grouped(items)]
    if layout == columns.LEAF and Records not in map(type, parts):
        return [parts]
    if parts and columns.shared_layout(parts) != (layout, False):
        place.refuse("it is a list that grows, and whose items are not alike")
    return columns.split(parts, layout, place.site)[1:]


class Phases:
    def __init__(
        self,
        is_older: Callable[[Any], bool],
        is_held_once: Callable[[Any], bool],
        unread: Callable[[], Iterable[Any]],
    ):
        """`unread` gives what a call has left where no later one looks."""
        self._is_older, self._is_held_once, self._unread = is_older, is_held_once, unread
        #: The first is the model as it is before the export.
        self.all: list[Phase] = []
        self.forms: dict[Leaf, Form] = {}
        #: The ids of the older objects that a layout takes apart, since nothing else holds them.
        self.owned: set[int] = set()
        #: By their paths: the numbers inside containers that change; the lists that grow; and the
        #: lengths that lists have had, or None for one whose length Python must know.
        self._varying: set[str] = set()
        self._runs: dict[str, tuple[columns.Layout, list[Leaf]]] = {}
        self._lengths: dict[str, set[int] | None] = {}

    def start(self, places: Sequence[Place]) -> None:
        self.all = []
        first = self.read(places)
        self.widen(first)
        self.all.append(first)

    def read(self, places: Sequence[Place]) -> Phase:
        """The places as they are now."""
        phase = Phase()
        seen: dict[int, Leaf] = {}
        paths = {each.name for each in places}
        # No later call can meet such an id again, so which one it is does not matter.
        gone = {id(x) for x in self._unread() if type(x) is Tensor and not self._is_older(x)}

        def leaf(made: Leaf, value: Tensor) -> Leaf:
            phase.values[made] = value
            return made

        def layout_of(place: Place, value: Any, path: str, depth: int, is_free: bool) -> Layout:
            value = _NO_ID if type(value) is int and value in gone else load(value)
            if (number := layouts.as_number(value)) is not None:
                is_free = is_free or numbers.is_number(number) or path in self._varying
                return leaf(Leaf(path, "number"), _scalar(number)) if is_free else Same(number)
            if layouts.is_immutable(value) or self._stays(value):
                return Same(value)
            if type(value) is list and path not in self._runs and Piece in map(type, value):
                if self._lengths.get(path, ()) is not None and self._note_run(path, value):
                    self.all = []
                    session.ledger().restart("a list that is state has a dynamic length")
            if type(value) is list and path in self._runs:
                items, leaves = self._runs[path]
                pairs = zip(leaves, _columns_of(place, items, value), strict=True)
                parts: list[Layout] = [leaf(x, self._as_run(place, x, each)) for x, each in pairs]
                return parts[0] if items == columns.LEAF else Container(Records, [], parts, items)
            if (found := layouts.as_tensor(value)) is not None:
                x, kind = found
                made = Leaf(path, kind, x.dtype, x.dim(), x.requires_grad and x.is_leaf)
                return seen.get(id(value)) or seen.setdefault(id(value), leaf(made, x))
            entries = layouts.entries_of(value) if depth < _DEEPEST else None
            if entries is None and self._is_older(value):
                return Same(value)
            if entries is None:
                place.refuse(f"it holds a {type(value).__name__}, which no tensor can represent")
            is_free = type(value) is list and not any(
                layouts.as_number(x) is None for x in entries.values()
            )
            parts = []
            for key, part in entries.items():
                inner = joined(path, label_of(key))
                while inner in paths:
                    inner += "_"
                paths.add(inner)
                parts.append(layout_of(place, part, inner, depth + 1, is_free))
            return Container(type(value), list(map(Same, entries)), parts, value)

        found = [layout_of(each, each.value(), each.name, 0, True) for each in places]
        # layout_of refers to itself, so what it holds would stay until a garbage collection.
        values, phase.values = phase.values, {}
        return Phase(found, values)

    def _stays(self, value: Any) -> bool:
        """Whether it is an older object that is known by its identity."""
        if not self._is_older(value) or issubclass(type(value), tuple):
            return False
        if not self.all and self._is_held_once(value):
            self.owned.add(id(value))
        return id(value) not in self.owned

    def _note_run(self, path: str, items: list[Any]) -> bool:
        """Whether tensors can hold the list, one for each column."""
        parts = grouped(items)
        layout, has_holes = columns.shared_layout(parts) or (columns.NOTHING, True)
        if has_holes or not layout.width:
            return False
        names = (
            [path]
            if layout == columns.LEAF
            else [joined(path, str(i)) for i in range(layout.width)]
        )
        found = list(map(_run_for, names, columns.split(parts, layout, sites.ROOT)[1:]))
        runs = dict(filter(None, found))
        if len(runs) < len(found) or (layout.parts and any(x.kind == "joined" for x in runs)):
            return False
        self.forms.update(runs)
        self._runs[path] = layout, list(runs)
        return True

    def _as_run(self, place: Place, leaf: Leaf, items: list[Any]) -> Tensor:
        form, parts = self.forms[leaf], []
        for item in items:
            if type(item) is Run:
                parts.append(item.tensor)
                continue
            number = layouts.as_number(load(item))
            item = item if number is None else _scalar(number)
            is_joined = leaf.kind == "joined"
            if type(item) is not Tensor or item.shape[is_joined:] != form.sizes[1:]:
                place.refuse("it is a list that grows, and whose items are not alike")
            parts.append(item if is_joined else item[None])
        return torch.cat(parts) if parts else form.zeros()

    def index_of(self, phase: Phase) -> int | None:
        return next((i for i, x in enumerate(self.all) if x.layouts == phase.layouts), None)

    def widen(self, phase: Phase) -> bool:
        """Makes room for a phase's values. Returns whether there was too little."""
        before = dict(self.forms)
        for leaf, value in phase.values.items():
            form = Form.of(value)
            self.forms[leaf] = self.forms.get(leaf, form) | form
        return before != self.forms

    def learn(self, places: Sequence[Place], phase: Phase) -> None:
        """Notes a phase that is not yet known, or else what makes it one of the known ones."""
        before = len(self._varying), len(self._runs)
        for known in self.all:
            for place, a, b in zip(places, known.layouts, phase.layouts, strict=True):
                self._compare(place.name, a, b, phase)
        if before != (len(self._varying), len(self._runs)):
            self.all = []
            return
        if len(self.all) == _MOST_PHASES:
            pairs = zip(places, self.all[-1].layouts, phase.layouts, strict=True)
            place = next(place for place, a, b in pairs if a != b)
            place.refuse(f"it takes more than {_MOST_PHASES} different structures")
        self.widen(phase)
        # A plain run has a plain number where a recording has a dynamic one, as in a shape.
        self._varying.update(leaf.path for leaf in phase.values if leaf.kind == "number")
        with paused():
            phase.values = {leaf: x.detach().clone() for leaf, x in phase.values.items()}
        self.all.append(phase)

    def _compare(self, path: str, a: Layout, b: Layout, phase: Phase) -> None:
        if a != b and _is_number(a) and _is_number(b):
            self._varying.add(path)
        if not isinstance(a, Container) or not isinstance(b, Container):
            return
        for i, (key, part) in enumerate(zip(b.keys, b.parts, strict=True)):
            is_in_place = a.keys[i : i + 1] == [key]  # As all of a long list's are.
            if is_in_place or key in a.keys:
                other = a.parts[i if is_in_place else a.keys.index(key)]
                self._compare(joined(path, label_of(key.value)), other, part, phase)
        lengths = self._lengths.setdefault(path, set()) if a.kind is b.kind is list else None
        if lengths is not None:
            lengths.update((len(a.parts), len(b.parts)))
            if len(lengths) > 2:
                self._note_run(path, b.like)

    def give_up_runs(self, place: Place) -> bool:
        """For a growing list whose length Python needs. It may yet be bounded."""
        paths = [path for path in self._runs if f"{path}.".startswith(f"{place.name}.")]
        for path in paths:
            del self._runs[path]
            self._lengths[path] = None
            self.all = []
        return bool(paths)


def as_list(place: Place, leaf: Leaf, rows: Tensor) -> list[Any]:
    run = Run(rows, leaf.kind == "numbers", place.site, True, leaf.kind == "joined")
    return pieces(run)
