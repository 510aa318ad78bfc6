"""What a branch and a loop share: trials, and the slots that those change.

A *slot* is a place in Python's memory that is older than the construct: a variable, an attribute,
an entry of a dict, the items of a list, a `.grad`. Its values on the various paths are joined. A
trial that changes a slot which is not yet known starts the construct again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._base import session
from .._base.patches import paused, problem_and_advice
from .._C import Item
from .._control import sites
from .._control.doubts import Doubts
from .._control.sites import Site
from .._heap.heap import Heap
from .._heap.slots import MISSING, Slot, cell_slot
from .._values import bridges
from . import grads, lists
from .absent import UNSET, Earlier, Lost, Maybe, is_absent
from .grads import GradNotes
from .history import History, refuse_overwritten, saves_a_rewritten_array
from .items import Translator
from .joins import StartAgain
from .seeds import Seeds
from .unjoined import Unjoined

#: Each `elif` and each early return is one level. Protobuf reads about 30.
_DEEPEST = 24
#: A recursion would go on without end along the side that recurs.
_MOST_RECURRENCES = 3
_ONLY_SOME = "only some of its iterations change a variable"


def _spoil(tensor: Tensor) -> None:
    with paused():
        same = tensor.detach().clone()
    problem = "a loop has written to this tensor in its first iteration only"
    _C.poison(same, "a Python loop", problem, "Start the loop from a clone().")
    with torch.no_grad(), _compat.keeping_version(tensor):
        tensor.copy_(same)


class _Open(list["Construct"], session.Part):
    """Those whose trials are running, the outermost first."""


class Construct:
    def __init__(self, site: Site, roots: Sequence[Any], assigned: Any, live: Any) -> None:
        """The first root is the function whose variables are named."""
        self.site = site
        if sum(each.site == site for each in session.current().active) > _MOST_RECURRENCES:
            sites.end_recursion(site)
        if session.current().depth > _DEEPEST:
            sites.fail(site, f"branches and loops nest more than {_DEEPEST} deep")
        with paused(), _compat.no_torch_function():
            self._heap = Heap(*roots, is_brief=True)
            self._unjoined = Unjoined(site, self._heap)
        self._seeds = Seeds(self._heap)
        piece = roots[0]
        cells = (
            dict(zip(piece.__code__.co_freevars, piece.__closure__ or (), strict=True))
            if assigned
            else {}
        )
        self._variables = {cell_slot(cells[name]).key for name in assigned}
        self._dead = [cell_slot(cells[name]) for name in assigned if name not in live]
        self._slots = {slot.key: slot for slot in (cell_slot(cells[name]) for name in live)}
        #: The lists that are only appended to, each with its first length.
        self._lists: dict[Any, tuple[list[Any], int]] = {}
        self._list_slots: dict[Any, Slot] = {}
        #: For those of them whose length or last item the steps read.
        self._earlier: dict[Any, Earlier] = {}
        self._written: dict[int, Tensor] = {}
        #: What the slots hold before a loop, and the tensors among that which `note_step` finds.
        self._start: dict[Any, Any] = {}
        self._replaced: dict[Any, Tensor] = {}
        #: The older tensors that a trial was the first to use.
        self._late: dict[int, Tensor] = {}
        self._writes_data = self._has_history = False
        #: For each path, the older tensors that it uses and that require a gradient.
        self._used: list[dict[int, Tensor]] = []
        self.translator = Translator(site, self._heap)
        # The recorder learns of requires_grad_() only at a tensor's next use.
        for tensor in filter(Item.known_for, self._heap.tensors):
            _C.follow(tensor)
        self.begin()

    @property
    def only_appends(self) -> bool:
        """Whether it changes lists, and each only by appending."""
        return bool(self._lists) and not any(slot.is_list for slot in self._slots.values())

    def changes_more_than(self, items: list[Any]) -> bool:
        return bool(self._written) or any(x[0] != id(items) for x in (*self._slots, *self._lists))

    def begin(self) -> None:
        self._samples: list[list[Any]] = []
        self._mirrors = [self.translator.new_mirror((key,)) for key in self._lists]
        #: What the path of the first sample has left in older tensors.
        self._elements: list[tuple[Tensor, Tensor]] = []
        self._placeholders = {
            key: Lost(self.site, remedy=functools.partial(self._carry, key)) for key in self._lists
        }

    def _carry(self, key: Any) -> None:
        """For a list whose earlier items a step reads."""
        if self._lists.pop(key, None) is not None:
            self._slots[key] = self._list_slots[key]
            for name in ("length", "last") if key in self._earlier else ():
                del self._slots[id(self._earlier[key]), name]
        raise StartAgain(self)

    @contextlib.contextmanager
    def trial(self) -> Iterator[_C.Savepoint]:
        sites.count_trial()
        present, savepoint = session.current(), _C.Savepoint()
        frozen, self._first_node = len(present.frozen), _C.next_node_number()
        present.depth += 1
        self._savepoint = savepoint
        _Open.now().append(self)
        try:
            for tensor in self._heap.tensors:
                _C.watch(tensor)
            with self._seeds.trial():
                yield savepoint
            sites.check_frozen(frozen)
            Doubts.now().note_shared_writes()
        finally:
            present.depth -= 1
            _Open.now().pop()
            del present.frozen[frozen:]
            sources, written, adopted = savepoint.older_tensors()
            with paused(), _compat.no_torch_function():
                savepoint.close()
                self._heap.restore()
            # What a loop carries into a step is older than the step, and gone with it.
            self.translator.sources.update({id(x): x for x in sources if Item.known_for(x)})
            self._written.update({id(x): x for x in written if Item.known_for(x)})
        # An older tensor must have a variable that is older too.
        with _compat.no_torch_function():
            late = {id(x): x for x in adopted if self._heap.has(x) or x.requires_grad}
        if late.keys() - self._late.keys():
            self._late.update(late)
            raise StartAgain

    def attempts(self, attempt: Callable[[], Any]) -> Any:
        for _ in range(32):
            for tensor in self._late.values():
                _C.follow(tensor)
            self.begin()
            try:
                return attempt()
            except StartAgain as again:
                if again.args not in ((), (self,)):
                    raise
            except _C.ExportError as error:
                sites.fail(self.site, *problem_and_advice(error))
        sites.fail(self.site, "each run of it changes other variables")

    def expect_changes(self, changes: Sequence[Slot]) -> None:
        """For what a construct inside a later path changes. That path need not run to its end."""
        slots = [x for x in changes if x.key not in self._slots and self._heap.had_slot(x)]
        if slots and self._samples and not self.site.is_loop:
            self._slots.update({slot.key: slot for slot in slots})
            raise StartAgain(self)

    def _note_changes(self) -> bool:
        """Whether there are any that were not known."""
        with paused(), _compat.no_torch_function():
            self._unjoined.check(changed := list(self._heap.changed_slots()))
            changes = [slot for slot, _ in changed]
            strays = [x for x in self._heap.strays() if not self._seeds.explains(x)]
        if strays:
            kind = type(strays[0]).__name__.replace("NoneType", "grad mode")
            sites.fail(self.site, f"it changes a Python {kind} in a way that no tensor can hold")
        for outer in _Open.now():
            outer.expect_changes(changes if outer is not self else ())
        known = len(self._slots) + len(self._lists)
        for slot in changes:
            if slot.key in self._slots or slot.key in self._variables:
                continue
            if slot.appends is None:
                self._slots[slot.key] = slot
                known -= self._lists.pop(slot.key, None) is not None
            else:
                self._lists[slot.key], self._list_slots[slot.key] = slot.appends, slot
                if (
                    session.ledger().choice(sites.RECALLING, self.site)
                    and slot.key not in self._earlier
                ):
                    self._earlier[slot.key], more = lists.recalled(slot.appends[0], self.site)
                    self._slots.update({each.key: each for each in more})
        return len(self._slots) + len(self._lists) != known

    def _values(self, result: Any) -> list[Any]:
        """Those of the slots, the result, and then what has been appended to each list."""
        with _compat.no_torch_function():
            values = [slot.get() for slot in self._slots.values()]
        slots = zip(self._slots.values(), values, strict=True)
        values = [x if slot.tensor is None else grads.as_maybe(x) for slot, x in slots]
        pairs = zip(self._slots, values, strict=True)
        values = [UNSET if x is MISSING and key in self._variables else x for key, x in pairs]
        added = (
            [x for x in items[start:] if x is not self._placeholders.get(key)]
            for key, (items, start) in self._lists.items()
        )
        return [*values, result, *added]

    def collect(self, result: Any, *, is_examples: bool) -> list[Item]:
        """The items for the state as it is now."""
        # The first path may add slots. A list's mirror must be older than the trial.
        if self._note_changes() and (self._samples or len(self._lists) != len(self._mirrors)):
            raise StartAgain
        values = self._values(result)
        self._samples.insert(0 if is_examples else len(self._samples), values)
        count = len(self._slots) + 1
        tensors = [
            x for x in _compat.pytree.tree_leaves(values, is_absent) if issubclass(type(x), Tensor)
        ]
        if session.current().depth and _C.has_hooks(tensors, self._first_node):
            sites.try_with(sites.HOOKED, self.site, "a result of it has a gradient hook")
        with _compat.no_torch_function():
            self._writes_data |= refuse_overwritten(tensors)
            written = self._savepoint.older_tensors()[1] if Doubts.now().array_aliases else []
            if written and saves_a_rewritten_array(tensors, written):
                problem = "it changes a NumPy array that autograd saves"
                sites.fail(self.site, problem, "Pass a copy() to from_numpy.")
            self._has_history |= any(not x.is_leaf for x in tensors)
        for key, mirror, added in zip(self._lists, self._mirrors, values[count:], strict=True):
            self.translator.extend_mirror(mirror, added, (key,))
        while True:
            try:
                return self._items(values)
            except StartAgain as again:  # With no other sample, only the items are out of date.
                if len(self._samples) > 1 or self._lists or again.args:
                    raise

    def _items(self, values: Sequence[Any]) -> list[Item]:
        items, again = [], None
        for key, value in zip([*self._slots, "result"], values, strict=False):
            try:
                items.append(self.translator.item_of(value, (key,)))
            except StartAgain as error:  # One new start serves all values.
                again = error
        if again is not None:
            raise again
        return items

    def start_of_loop(self, result: Any) -> list[Item]:
        values = self._values(result)
        self._samples.append(values)
        self._start = dict(zip(self._slots, values, strict=False))
        items = self._items(values)
        for i, key in enumerate(self._slots):
            if key in self._replaced:
                with contextlib.closing(_C.Savepoint()), torch.enable_grad():
                    items[i] = Item.of_tensor(values[i].clone())
        return items

    def note_step(self, savepoint: _C.Savepoint) -> None:
        """Looks for a variable whose tensor a step writes to, lists, and then replaces.

            level += x[t]; levels.append(level); level = level % 1

        Only the first step writes to the older tensor. So the loop starts from a copy, and the
        older one must not be used again.
        """
        written = set(map(id, savepoint.older_tensors()[1])) if self._lists else ()
        listed = {id(x) for items, start in self._lists.values() for x in items[start:]}
        for key, first in self._start.items():
            if id(first) in written and id(first) in listed and self._slots[key].get() is not first:
                self._replaced[key] = first
                raise StartAgain

    def end_of_loop(self, steps: int) -> None:
        """Where no real run follows, the last trial stands for the example's steps, if any."""
        self.translator.steps = steps
        if steps > 0:
            self._samples.reverse()

    def note_path(self, savepoint: _C.Savepoint, *, is_examples: bool) -> None:
        used, written, _ = savepoint.older_tensors()
        self._has_history |= any(not x.is_leaf for x in written)
        if is_examples or len(self._samples) == 1:
            with paused():
                self._elements = [(x, x.detach().clone()) for x in written]
        self._used.append({id(x): x for x in used})

    def _column(self, i: int) -> list[Any]:
        return [values[i] for values in self._samples]

    def _store(self, slot: Slot, item: Item, samples: Sequence[Any]) -> None:
        is_variable = slot.key in self._variables
        if slot.tensor is not None and item.kind != _C.Kind.NONE:
            # A `.grad` can hold nothing but a tensor.
            is_variable = item.kind == _C.Kind.TENSOR and item.condition() is not None
            is_loop = self.site.is_loop
            if item.kind != _C.Kind.TENSOR or (is_variable and (is_loop or item.autograd()[0])):
                GradNotes.now().lost_grads[id(slot.tensor)] = slot.tensor, self.site
                return
        is_grad = slot.tensor is not None
        value = self.translator.value_of(
            item, samples, (slot.key,), is_variable=is_variable, is_shared=is_grad
        )
        if slot.tensor is not None and type(value) is Maybe:
            value = grads.made_optional(slot.tensor, value.present, value.value)
        if slot.is_list and type(value) is not list:
            value = [value if type(value) is Lost else Lost(self.site)]
        with paused(), _compat.no_torch_function():
            slot.set(MISSING if value is UNSET else value)

    def _apply(self, items: Sequence[Item]) -> Any:
        with _compat.no_torch_function():
            for tensor in self._written.values():
                bridges.align(tensor, list(self.translator.sources.values()))
        self.translator.begin_values()
        for i, slot in enumerate(self._slots.values()):
            self._store(slot, items[i], self._column(i))
        for slot in self._dead:
            slot.set(Lost(self.site))
        count = len(self._slots)
        samples = self._column(count)
        return self.translator.value_of(items[count], samples, ("result",), is_variable=True)

    def enter_step(self, items: Sequence[Item]) -> None:
        """Makes Python's state that of any step of a loop. The earlier items of a list are lost."""
        self._apply(items)
        for key, (each, _) in self._lists.items():
            session.current().note_absent(is_run=True)
            self._placeholders[key].earlier = self._earlier.get(key, True)
            each.append(self._placeholders[key])
        self.translator.end_values()

    def finish(self, items: Sequence[Item], for_real: Callable[[], Any]) -> Any:
        """Makes Python's state that after the construct, and returns its result.

        Inside a trial the real values need not be right, so those of the trials will do.
        """
        present = session.current()
        present.draws.check_unsure()
        if present.depth == 0:
            with bridges.unseen():
                result = for_real()
            known = dict(self._slots)
            if self._note_changes():
                # The first step's own leaves get a `.grad` that no other step's do.
                for slot in (slot for key, slot in self._slots.items() if key not in known):
                    if slot.tensor is None:
                        sites.fail(self.site, _ONLY_SOME, for_good=False)
                    GradNotes.now().lost_grads[id(slot.tensor)] = slot.tensor, self.site
                if len(self._lists) != len(self._mirrors):
                    sites.fail(self.site, _ONLY_SOME)
                self._slots = known
            self._samples.insert(0, self._values(result))
            self.translator.is_real = True
        else:
            for tensor, elements in self._elements:
                with paused():
                    tensor.data.copy_(elements)
        self._seeds.finish(self.site)
        self._unjoined.finish()
        result = self._apply(items)
        for i, (key, (each, start)) in enumerate(self._lists.items()):
            with _compat.no_torch_function():
                samples = self._column(len(self._slots) + 1 + i)
                each[start:] = self.translator.appended(self._mirrors[i], samples, (key,))
        self.translator.end_values()
        for key, tensor in self._written.items():
            History.now().partly_tracked[key, _compat.VERSION] = tensor, self.site
        for tensor in self._replaced.values():
            _spoil(tensor)
        for tensor in self._written.values() if self._writes_data else ():
            _C.note_write(tensor)
            History.now().data_aliases.append(tensor)
        partly_used = {
            key: x
            for used in self._used
            for key, x in used.items()
            if self._has_history and not all(key in other for other in self._used)
        }
        History.now().partly_used.update({key: (x, self.site) for key, x in partly_used.items()})
        if any(isinstance(x, torch.nn.Parameter) for x in partly_used.values()):
            History.now().uneven.append(self.site)
        return result
