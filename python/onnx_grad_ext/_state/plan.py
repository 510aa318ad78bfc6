"""What the recordings of one export learn about the model's state.

    def forward(self, x):                   phase 0: history is None    seen is a variable
        if self.history is None: ...        phase 1: history is a variable, and so is seen
        self.history = ...
        self.seen += len(x)                 inputs: seen, history, phase

A first recording shows which *places* a call changes. Their layouts together are a *phase*. The
next recording starts from inputs instead of the present values, and runs the call once for each
phase, in an If. When a call ends in a new phase, or changes a new place, it is recorded again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base import session
from .._base.ledger import Ledger
from .._control import sites
from .._heap.heap import Heap
from .._heap.slots import MISSING, Slot
from . import layouts
from .changes import Changes
from .names import Names
from .optimizers import Optimizers
from .phases import Phases, lean_zeros
from .places import Place, Role, refusal
from .weights import Weights

PHASE = "phase"
#: After so many hidden places have been read, all are carried. Each costs a recording.
_MOST_READ = 3
#: So many recordings may each find places that the ones before did not.
_MOST_FINDS = 40
_LARGE_BYTES = 64 << 20


@dataclasses.dataclass
class Variable:
    """An input of the file, with an output for its next value."""

    name: str
    #: What it has unless it is fed. Where the model has no such value yet, that is zeros.
    initial: Tensor
    dynamic: Collection[int] = ()
    #: It is a parameter, a buffer or an optimizer's tensor.
    is_weight: bool = False


@dataclasses.dataclass(eq=False)
class Grads:
    """Tensors whose `.grad` exists at the same calls."""

    tensors: list[Tensor]
    is_optional: bool = False


class Plan:
    def __init__(self, *, always: bool) -> None:
        #: Whether written weights are state even if no output depends on any state.
        self.always = always
        self.optimizers = Optimizers()
        self.places: dict[Any, Place] = {}
        self.phases = Phases(
            lambda x: self._heap.has(x),
            lambda x: self.names().is_held_once(x),
            lambda: (x.value() for x in self.with_role(Role.HIDDEN)),
        )
        #: The older tensors that a call writes to, by their ids, and the axes of those that it
        #: gives other sizes through `.data`.
        self.written: dict[int, Tensor] = {}
        self.resized: dict[int, set[int]] = {}
        self.first_sizes: dict[int, torch.Size] = {}
        self.grads: list[Grads] = []
        self._with_grad: set[int] = set()
        #: What changes and cannot be carried, by its name.
        self.strays: dict[str, Any] = {}
        #: In the file's order. A key is a leaf, the id of a written tensor, (id, "grad"), a Grads
        #: for its flag, or PHASE.
        self.variables: dict[Any, Variable] = {}
        #: The positions of those that the file keeps.
        self.live: list[int] = []
        self._names: Names | None = None
        self._has_tried_caches, self._has_left_libraries, self._finds = False, False, 0
        self._read, self._is_thorough, self._has_left_idle = 0, False, False

    def with_role(self, role: Role) -> list[Place]:
        return [each for each in self.places.values() if each.role is role]

    @property
    def is_idle(self) -> bool:
        """Whether each call is known to be like the first."""
        return not any((self.places, self.written, self.grads, self.strays, self._heap.scripts))

    @property
    def is_large(self) -> bool:
        """Whether copies of the state are worth avoiding."""
        return sum(each.initial.nbytes for each in self.variables.values()) > _LARGE_BYTES

    def had_grad(self, tensor: Tensor) -> bool:
        return id(tensor) in self._with_grad

    def is_new(self, value: Any) -> bool:
        return not self._heap.has(value)

    def contents_of(self, stray: Any) -> Any:
        return self._heap.readers.get(id(stray), lambda: None)()

    def known_keys(self) -> set[Any]:
        grads = [(id(x), "grad") for group in self.grads for x in group.tensors]
        return {*self.places, *self.written, *grads}

    def names(self) -> Names:
        self._names = self._names or Names(self._heap, self._modules)
        return self._names

    def add(self, changes: Changes) -> bool:
        """Whether the model must be recorded again."""
        for x in changes.strays:
            name = self.names().of_slot(x) if type(x) is Slot else self.names().of(x)
            if hasattr(type(x), "__next__"):
                raise refusal(f"'{name}'", "it is an iterator, and each call takes other items")
            self.strays[name] = x
        taken = {each.name for each in self.places.values()}
        for place in changes.places:
            while place.name in taken:  # As a closure's variable may be named like an attribute.
                place.name += "_"
            taken.add(place.name)
            self.places[place.slot.key] = place
            is_wanted = self._is_thorough or (self.always and place.name in self._weights.before)
            if place.role is Role.CACHE and is_wanted:
                place.role = Role.NEW
        self.written.update({id(x): x for x in changes.written})
        self.grads += [Grads(changes.grads)] if changes.grads else []
        if is_new := any(each.role is not Role.CACHE for each in changes.places):
            self.phases.all = []
            self._finds += 1
            if self._finds > _MOST_FINDS:
                changes.places[0].refuse("each call keeps it under a new key")
        return is_new or bool(changes.written or changes.grads)

    def distrust(self, caches: Collection[Place]) -> bool:
        for place in caches:
            place.role = Role.NEW
        return bool(caches)

    def distrust_sizes(self) -> bool:
        sizes = [x for x in self.with_role(Role.CACHE) if x.follows_sizes]
        for place in sizes:
            place.follows_sizes = False
        return self.distrust(sizes)

    def hide_sizes(self) -> bool:
        """The next recording shows whether the sizes that are kept beside a cache are read."""
        sizes = [x for x in self.with_role(Role.CACHE) if x.keeps_a_size]
        for place in sizes:
            place.role, place.keeps_a_size = Role.HIDDEN, False
        return bool(sizes)

    def take_for_caches(self, places: Collection[Place]) -> bool:
        """For what a first call builds, if that cannot be carried. It may be a cache that also
        notes the last input, and the witness will show whether any call reads that."""
        is_growing = self._finds > _MOST_FINDS // 5  # Each call has added more.
        if (
            self._has_tried_caches
            or is_growing
            or any(x.value() is not None and x.value() is not MISSING for x in places)
        ):
            return False
        for place in places:
            place.role, place.can_be_carried, place.refusal = Role.CACHE, False, None
        self._has_tried_caches, self.phases.all = True, []
        return True

    @property
    def guesses(self) -> list[Place]:
        """The places that are left alone."""
        return self.with_role(Role.CACHE) + self.with_role(Role.IDLE)

    def leave_idle_places(self) -> bool:
        """For a call with no branch. Whether its second phase may be for a mere log of totals."""
        if len(self.phases.all) != 2 or self._has_left_idle:
            return False
        first, second = (phase.layouts for phase in self.phases.all)
        carried = zip(self.with_role(Role.CARRIED), first, second, strict=True)
        differing = {place: (a, b) for place, a, b in carried if a != b}
        keys = list(self.variables)
        live = [keys[i] for i in self.live]
        used = (x for pair in differing.values() for each in pair for x in layouts.leaves_in(each))
        if any(leaf in live for leaf in used):
            return False
        for place in differing:
            place.role = Role.IDLE
        self._has_left_idle, self.phases.all = True, []
        return True

    def leave_libraries(self, places: Collection[Place]) -> bool:
        """After a failure. A library's counter may only number things, as in `f"node{count}"`."""
        counters = [x for x in places if x.slot.key[0] in self._heap.libraries]
        if not counters or self._has_left_libraries:
            return False
        for place in counters:
            place.role, place.refusal = Role.IDLE, None
        self._has_left_libraries, self.phases.all = True, []
        return True

    def be_thorough(self) -> bool:
        """After a failure, gives up the shortcuts, if any were taken."""
        taken = [x for x in self.places.values() if x.role is Role.HIDDEN or x.first is not MISSING]
        for place in taken:
            place.role, place.first = Role.CARRIED, MISSING
        self._is_thorough, self.phases.all = True, []
        return bool(taken)

    def _assign_roles(self, ledger: Ledger) -> None:
        for place in self.optimizers.made(self._weights):
            first = MISSING if self._is_thorough else place.first
            self.places.setdefault(place.slot.key, place).first = first
        for place in self.places.values():
            if place.refusal is not None:
                raise place.refusal
            if place.role is Role.NEW:
                is_alike = layouts.outline_of(place.value()) == place.outline
                place.role = Role.CARRIED if is_alike or self._is_thorough else Role.HIDDEN
                # A branch may change a traced array.
                if type(place.value()) is np.ndarray and not ledger.choice(sites.GUARDS_ONLY):
                    ledger.forget(*sites.QUESTIONS)
            if (read := ledger.reason(sites.READ, place.site)) is not None:
                place.line = read.line
                self._read += 1
                if place.role is Role.CARRIED and not self.phases.give_up_runs(place):
                    place.refuse("this line needs its plain value")
                place.role = Role.CARRIED
        ledger.forget(sites.READ)
        for place in self.with_role(Role.HIDDEN) if self._read >= _MOST_READ else ():
            place.role = Role.CARRIED

    def prepare(self, heap: Heap, modules: Mapping[str, Any], weights: Weights, taken: Any) -> None:
        """At the start of a recording. `taken` has the names of the call's own inputs."""
        self._heap, self._modules, self._weights = heap, modules, weights
        before = self.with_role(Role.CARRIED)
        self._assign_roles(session.ledger())
        if not self.phases.all or before != self.with_role(Role.CARRIED):
            self.phases.start(self.with_role(Role.CARRIED))
        self.first_sizes = {key: x.shape for key, x in self.written.items()}
        self._with_grad = {id(x) for each in self.grads for x in each.tensors if x.grad is not None}
        session.current().phases = len(self.phases.all)
        self._put_in_order(list(self._all_variables()), set(taken))

    def _all_variables(self) -> Iterator[tuple[Any, Variable]]:
        weights = {id(x): name for name, x in reversed(self._weights.before.items())}

        def name_of(x: Tensor) -> str:
            return weights.get(id(x)) or self.names().of(x)

        for key, x in self.written.items():
            if key not in self.phases.owned:
                yield key, Variable(name_of(x), x, self.resized.get(key, ()))
        for group in self.grads:
            exists = group.tensors[0].grad is not None
            group.is_optional |= not exists
            for x in group.tensors:
                initial = lean_zeros(x) if x.grad is None else x.grad.detach()
                yield (id(x), "grad"), Variable(f"{name_of(x)}.grad", initial)
            if group.is_optional:
                name = f"{name_of(group.tensors[0])}.grad.exists"
                yield group, Variable(name, torch.tensor(exists, device="cpu"))
        first = self.phases.all[0].values
        for leaf in dict.fromkeys(leaf for phase in self.phases.all for leaf in phase.values):
            form = self.phases.forms[leaf]
            initial = first[leaf].detach().to(form.dtype) if leaf in first else form.zeros()
            dynamic = [axis for axis, size in enumerate(form.sizes) if size is None]
            yield leaf, Variable(leaf.path, initial, dynamic)
        if len(self.phases.all) > 1:
            yield PHASE, Variable(PHASE, torch.tensor(0, device="cpu"))

    def _put_in_order(self, found: list[tuple[Any, Variable]], taken: set[str]) -> None:
        """First the weights, as the modules and the optimizers list them, then the rest by name."""
        made = [x.name for x in self.places.values() if x.owner is not None]
        ranks = {name: i for i, name in enumerate(self._weights.in_order(made))}
        for key, each in found:
            is_tensor = getattr(key, "kind", "") != "number" and not each.dynamic
            each.is_weight = is_tensor and each.name in ranks
        found.sort(key=lambda x: (ranks[x[1].name] if x[1].is_weight else len(ranks), x[1].name))
        for _, each in found:
            while each.name in taken:
                each.name += "_"
            taken.add(each.name)
        self.variables = dict(found)
