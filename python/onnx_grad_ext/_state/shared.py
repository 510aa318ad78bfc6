"""One plan for several methods of a model, so that their files agree on its state."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from .. import _C
from .._heap.heap import Heap
from .._staging.grads import GradNotes
from .changes import Changes
from .places import Place, Role
from .plan import Plan
from .weights import Weights


class SharedPlan(Plan):
    """Each method is recorded with an input for all that any method is known to change.

    A plan for one method leaves alone what seems to be a cache or a log. Here another method may
    read that, so all that tensors can hold is carried.
    """

    def __init__(self, taken: Collection[str]) -> None:
        """`taken` has the names of the inputs and outputs of all methods."""
        super().__init__(always=True)
        self._taken = taken
        #: The names of the state that some method needs, and of what each method writes.
        self.needed: set[str] = set()
        self._writes: dict[str, list[str]] = {}
        self._read_grads: set[int] = set()

    def add(self, changes: Changes) -> bool:
        for place in changes.places:
            if place.role is Role.CACHE and place.can_be_carried:
                place.role = Role.NEW
        return super().add(changes)

    def take_for_caches(self, places: Collection[Place]) -> bool:
        return False

    def leave_idle_places(self) -> bool:
        return False

    def prepare(self, heap: Heap, modules: Mapping[str, Any], weights: Weights, taken: Any) -> None:
        super().prepare(heap, modules, weights, self._taken)
        # A .grad that one method reads is state of each method that changes it.
        GradNotes.now().read_grads = self._read_grads
        for each in self.variables.values():
            each.is_weight |= each.name in self.needed  # The file keeps weights, read or not.

    def note(self, method: str, program: _C.Program, state: Collection[str]) -> _C.Sharing:
        """Learns what a method needs and writes. Returns what its file must know of the others."""
        self.needed.update(state)
        self._writes[method] = _C.written_state(program)
        writers: dict[str, set[str]] = {}
        for writer, names in self._writes.items():
            for name in names:
                writers.setdefault(name, set()).add(writer)
        return _C.Sharing(method, writers)

    def summary(self) -> Any:
        """A method's file holds as long as this stays equal."""
        return (
            [
                (x.name, x.initial.dtype, x.initial.shape, [*x.dynamic])
                for x in self.variables.values()
            ],
            [phase.layouts for phase in self.phases.all],
            [place.role for place in self.places.values()],
            {method: names for method, names in self._writes.items() if names},
            (len(self.needed), len(self._read_grads), len(self.strays)),
        )
