"""Runs the recorded call between the state's inputs and its next values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._base import session
from .._base.ledger import FinalError
from .._base.patches import Patches, paused
from .._control import decisions, sites
from .._control.doubts import Doubts
from .._heap.heap import Heap
from .._heap.slots import MISSING, Slot
from .._numpy.array import TracedArray, TracedScalar
from .._staging.absent import Lost, Unsure, is_absent
from .._staging.grads import as_maybe, check_not_lost, made_optional
from .._values import numbers
from . import changes, layouts, readout
from .layouts import Leaf
from .phases import Form, Phase, as_list
from .places import Place, Role, refusal
from .plan import PHASE, Grads, Plan
from .weights import Weights


def _copy(x: Tensor) -> Tensor:
    """It takes no more memory than x does."""
    is_repeated = x.numel() > 1 and not any(x.stride())
    return x.as_strided((), ()).clone().expand(x.shape) if is_repeated else x.clone()


class Carrier:
    """For one recording."""

    def __init__(self, plan: Plan, heap: Heap, weights: Weights) -> None:
        self._plan, self._heap, self._weights = plan, heap, weights
        self._inputs: dict[Any, Tensor] = {}
        #: Weights that the call writes, while it may still be that no output reads them.
        self._postponed = changes.Changes()
        #: What has changed and cannot be carried: on other paths, and on the example's.
        self._strays: tuple[set[tuple[int, str]], ...] = set(), set()
        #: What stands for each leaf in the running call, with its count of writes at the start.
        self._given: dict[Leaf, tuple[Tensor, int]] = {}
        #: The leaves that may share memory with other state that is written to.
        self._aliased: set[Leaf] = set()
        for key, each in plan.variables.items():
            # The recorder keeps this as the first value. Only what is rolled back is written to.
            x = self._inputs[key] = each.initial if key in plan.written else _copy(each.initial)
            _C.add_state(x, each.name, {axis: f"{each.name}_dim{axis}" for axis in each.dynamic})

    def install(self, patches: Patches) -> None:
        """After all other hooks: what they have changed is not the model's doing."""
        self._plan.optimizers.watch(self._weights, patches)
        self._hooked = {slot.key for slot, _ in self._heap.changed_slots()}
        phases = self._plan.phases.all
        if len(phases) > 1 and not sites.stage_at_once(sites.ROOT):
            pairs = zip(self._carried, phases[0].layouts, phases[1].layouts, strict=True)
            places = [place for place, a, b in pairs if a != b]
            if self._plan.take_for_caches(places):
                session.ledger().forget(*sites.QUESTIONS)
                session.ledger().restart("what a first call builds may be a cache")
            why = sites.why_not_staged()
            cause = f": {why.problem}" if why else ""
            places[0].refuse(
                f"its structure changes, and one graph cannot serve every variant{cause}"
            )

    def _phase(self) -> Phase:
        phases, present = self._plan.phases.all, Doubts.now()
        first, end, varying = 0, len(phases), present.branches_vary
        try:
            while end - first > 1:
                middle = (first + end) // 2
                is_early = decisions.decide(self._inputs[PHASE] < middle, first == 0, sites.ROOT)
                first, end = (first, middle) if is_early else (middle, end)
        finally:
            present.branches_vary = varying  # These are not the model's own.
        return phases[first]

    @property
    def _carried(self) -> list[Place]:
        return self._plan.with_role(Role.CARRIED)

    def _value(self, place: Place, leaf: Leaf, phase: Phase) -> Any:
        """It has the phase's elements, and stands for the input."""
        given = self._inputs[leaf]
        with paused():
            x = phase.values[leaf].detach().to(given.dtype, copy=True)
            x = x.requires_grad_(leaf.requires_grad)
            x = torch.nn.Parameter(x, x.requires_grad) if leaf.kind == "parameter" else x
            example = x.item() if leaf.kind == "number" else None
        _C.bind_like(x, given)
        self._given[leaf] = x, _C.write_count(x)
        if leaf.kind in ("numbers", "rows", "joined"):
            session.current().note_absent(is_run=True)
            return as_list(place, leaf, x)
        if leaf.kind == "number":
            return numbers.number(x, example)
        if leaf.kind == "scalar":
            return TracedScalar(x)
        return TracedArray(x) if leaf.kind == "array" else x

    def _enter(self) -> None:
        plan, present = self._plan, session.current()
        phase = self._phase()
        self._given.clear()
        present.depth_of_call = present.depth
        for place in plan.with_role(Role.HIDDEN):
            present.note_absent(is_run=place.slot.is_list)
            if place.slot.appends is not None:
                place.slot.appends[0].append(Lost(place.site))
            else:
                place.slot.set([Lost(place.site)] if place.slot.is_list else Lost(place.site))
        values: dict[Leaf, Any] = {}
        for place, layout in zip(self._carried, phase.layouts, strict=True):

            def value_of(leaf: Leaf, place: Place = place) -> Any:
                if leaf not in values:
                    values[leaf] = self._value(place, leaf, phase)
                return values[leaf]

            place.slot.set(layouts.built(layout, value_of))
        for group in plan.grads:
            flag = numbers.item(self._inputs[group]) if group.is_optional else None
            for x in group.tensors:
                grad = self._inputs[id(x), "grad"]
                _C.watch(x)
                x.grad = grad.clone() if flag is None else made_optional(x, flag, grad)

    def _regroup_grads(self) -> bool:
        """Whether the call has shown that some do not exist at the same calls, or not at all."""
        groups: list[Grads] = []
        for group in self._plan.grads:
            parts: dict[Any, Grads] = {}
            for x in group.tensors:
                check_not_lost(x)
                exists = readout.presence_of(as_maybe(x.grad))
                key = id(exists), self._plan.had_grad(x)
                made = Grads([], group.is_optional or exists is not True)
                parts.setdefault(key, made).tensors.append(x)
            is_same = [x.is_optional for x in parts.values()] == [group.is_optional]
            groups += [group] if is_same else parts.values()
        before, self._plan.grads = self._plan.grads, groups
        return before != groups

    def _note_sizes(self) -> bool:
        has_grown = False
        for key, x in self._plan.written.items():
            if (each := self._plan.variables.get(key)) is not None:
                axes = self._plan.resized.setdefault(key, set())
                pairs = zip(Form.of(x).sizes, self._plan.first_sizes[key], strict=False)
                axes.update(axis for axis, (a, b) in enumerate(pairs) if a != b)
                has_grown |= len(axes) != len(each.dynamic)
        return has_grown

    def _replaces_an_object(self, place: Place) -> bool:
        """A cache that is built at its first use replaces nothing."""
        changed = self._heap.changed_slots()
        before = next((x for slot, x in changed if slot.key == place.slot.key), None)
        return before is not None and before is not MISSING and before is not False

    def _identify(self, stray: Any) -> tuple[int, str]:
        names = self._plan.names()
        if type(stray) is Slot:
            return stray.key[0], names.of_id(stray.key[0])
        return id(stray), names.of(stray)

    def _leave(self) -> list[Tensor]:
        plan, present, doubts = self._plan, session.current(), Doubts.now()
        found = changes.find(
            self._heap, self._weights, plan.known_keys() | self._hooked, plan.names
        )
        named = set(map(id, self._weights.before.values()))
        is_unread = not (plan.always or plan.variables or doubts.has_read_weights)
        if is_unread and named.issuperset(map(id, found.written)):
            self._postponed.written, found.written = found.written, []
        if plan.add(found):
            plan.add(self._postponed)
            present.ledger.restart("a call changes more of the model")
        # The witness may never take a side that reads a cache.
        on_data = doubts.branches_vary & (_C.WITH_DATA | _C.AT_RANDOM)
        doubted = [
            each
            for each in plan.with_role(Role.CACHE)
            if (on_data and (each.can_be_carried or self._replaces_an_object(each)))
            or (doubts.branches_vary and each.is_rescaled)
        ]
        if plan.distrust(doubted):
            present.ledger.restart("a branch may read what seemed to be a cache")
        # With no decision on it, a call that reads such a number computes with the last call's.
        if not doubts.branches_vary and not _C.assumptions() and plan.hide_sizes():
            present.ledger.restart("a call may read a size that the one before has kept")
        if doubts.branches_vary:
            is_examples = all(getattr(each, "is_examples", True) for each in present.active)
            self._strays[is_examples].update(map(self._identify, found.strays))
        phase = plan.phases.read(self._carried)
        if plan.phases.index_of(phase) is None:
            plan.phases.learn(self._carried, phase)
            present.ledger.restart("a call gives the state a new structure")
        if plan.phases.widen(phase) | self._regroup_grads() | self._note_sizes():
            present.ledger.restart("the sizes or the gradients of the state change")
        if doubts.branches_vary:
            self._note_aliases(phase)
        return readout.next_values(plan, phase) or []

    def _note_aliases(self, phase: Phase) -> None:
        """In the file each piece of state has its own memory. The witness would show where that
        matters, but only on the paths that it takes."""
        owned = self._plan.phases.owned
        written: dict[Any, Tensor] = {k: x for k, x in self._plan.written.items() if k not in owned}
        for leaf, (x, count) in self._given.items():
            if leaf in phase.values and _C.write_count(x) != count:
                written[leaf] = phase.values[leaf]
        writers: dict[int, set[Any]] = {}
        for key, x in written.items():
            for memory in _C.memories_of(x):
                writers.setdefault(memory, set()).add(key)
        for leaf, x in phase.values.items() if writers else ():
            if any(writers.get(memory, {leaf}) != {leaf} for memory in _C.memories_of(x)):
                self._aliased.add(leaf)

    @contextlib.contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        """A staged call would have its slots joined, and its stand-ins must not stay."""
        is_staged = session.current().depth > 0 or not _C.listening()
        yield
        hidden = {x.slot.key for x in self._plan.with_role(Role.HIDDEN)}
        with paused(), _compat.no_torch_function():
            for slot, before in list(self._heap.changed_slots()):
                is_data = before is MISSING and slot.key[1] == "data" and not slot.label
                if slot.key in self._hooked or is_data or self._heap.is_shared(slot):
                    continue
                if is_staged or slot.key in hidden:
                    slot.set(before)

    def call(self, model: Callable[[], Any]) -> tuple[Any, list[Tensor]]:
        """The model's result, and the next value of each variable."""
        with self._leaving_no_mark():
            if not _C.listening():  # The run that gives a staged call the example's values.
                return model(), readout.after_plain_call(self._plan) or []
            with _compat.no_torch_function():
                self._enter()
            result = model()
            with _compat.no_torch_function():
                # Joined with other calls, a stand-in would no longer show where it came from.
                for leaf in _compat.pytree.tree_leaves(result, is_absent):
                    if type(leaf) in (Lost, Unsure):
                        leaf.trip()
                return result, self._leave()

    def finish(self, outputs: list[Tensor], names: list[str], nexts: list[Tensor]) -> _C.Program:
        """The program, with the state that it needs."""
        plan, variables = self._plan, list(self._plan.variables.values())
        # The witness shows whether such a change matters, but only on the paths that it takes.
        for _, name in self._strays[False] - self._strays[True]:
            raise refusal(f"'{name}'", "some calls change it, and no tensor can hold it")

        def program(kept: Any) -> _C.Program:
            more = [f"{variables[i].name}.next" for i in kept]
            return _C.finish(outputs + [nexts[i] for i in kept], names + more)

        whole = program(range(len(variables)))
        if postponed := set(map(id, self._postponed.written)):
            before = self._weights.before
            if any(id(before.get(name)) in postponed for name in whole.weight_names):
                plan.add(self._postponed)
                session.ledger().restart("an output reads a weight that the call writes")
        is_wanted = plan.always or any(_C.live_state(whole, [False] * len(variables)))
        # What accumulates in place, as averaged weights do, is a result even if no call reads it.
        kept = [x.is_weight or key in plan.written for key, x in plan.variables.items()]
        live = _C.live_state(whole, kept) if is_wanted else []
        plan.live = [i for i, is_live in enumerate(live) if is_live]
        keys = list(plan.variables)
        for name in (variables[i].name for i in plan.live if keys[i] in self._aliased):
            problem = "after some calls it shares memory with a tensor that later calls write to"
            raise FinalError(*refusal(f"'{name}'", f"{problem}, so keep a clone()").args)
        if not Doubts.now().branches_vary and plan.leave_idle_places():
            session.ledger().restart("no output depends on a part of the state")
        return whole if len(plan.live) == len(variables) else program(plan.live)
