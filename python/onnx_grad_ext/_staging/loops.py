"""Runs a converted loop: step by step while Python knows how it goes on, and then as a Loop.

A step gives a *signal*: GO_ON, BREAK or RETURN, and the value to return. Where the step branches,
that is a number which only run time knows.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .. import _C
from .._base import origin, session
from .._control import decisions, escapes, sites
from .._control.sites import Site
from .._sandbox.state import Blocked, take_blocked
from .._values.numbers import example_of, is_number
from . import producers, regions, runs
from .absent import UNSET, load
from .construct import Construct
from .producers import Emit, Producer
from .rewrite import BREAK, GO_ON
from .steps import Steps, opened, steps_of

Signal = tuple[Any, Any]
_MAY_STOP = "a generator expression changes something, and its consumer may stop early"


def _way_of(site: Site) -> sites.Way:
    return session.ledger().choice(sites.WAY, site)


def _truth(value: Any) -> Any:
    """As bool(), but it decides nothing for a tensor or a number."""
    if isinstance(value, torch.Tensor):
        value = value.item()
    if runs.has_run(value):
        value = runs.length(value)
    return value != 0 if is_number(value) else bool(value)


def _both(a: Any, b: Any) -> Any:
    """As `and`, but it decides nothing."""
    if a is False or b is False:
        return False
    return b if a is True else a if b is True else a & b


@dataclasses.dataclass
class _Loop:
    site: Site
    steps: Steps
    step: Callable[[Any], Signal]
    assigned: Sequence[str]
    live: Sequence[str]
    #: For a generator expression, whose consumer may stop early: the one list that it may change.
    elements: list[Any] | None = None

    def _construct(self, assigned: Sequence[str], live: Sequence[str]) -> Construct:
        return Construct(self.site, [self.step, self.steps.test, self.steps.item], assigned, live)

    def _holds(self, condition: Any) -> bool:
        if not is_number(condition) or not _C.listening():
            return bool(example_of(condition))
        return bool(decisions.decide(condition.tensor, condition.example, self.site))

    def passes_test(self, signal: Signal) -> Any:
        """Whether the loop goes on, but for its count."""
        test = self.steps.test
        if test is None:
            return signal[0] == GO_ON

        def passes() -> Any:
            return self._holds(signal[0] == GO_ON) and _truth(test())

        if not _C.listening():
            return passes()
        return regions.run(self.site, passes, Construct(self.site, [test], (), ()))

    def _has_step(self, index: int, passes: Any) -> Any:
        count = self.steps.count
        return passes if count is None else _both(passes, count > index)

    @property
    def can_unroll(self) -> bool:
        count = self.steps.count
        return type(count) is int and count <= (session.current().unroll or count)

    def _is_unrolled(self) -> bool:
        """Whether each iteration gets an If of its own, once the data may have ended the loop."""
        is_asked = session.ledger().choice(sites.UNROLLED, self.site)
        return (is_asked or bool(self.steps.objects)) and type(self.steps.count) is int

    def _is_long(self) -> bool:
        count, unroll = self.steps.count, session.current().unroll
        if count is None:
            return session.ledger().choice(sites.LONG, self.site)
        return is_number(count) or (unroll is not None and count > unroll)

    def _advance(self, index: Any) -> tuple[Signal, Any]:
        signal = self.step(self.steps.item(index))
        return signal, self.passes_test(signal)

    def run(self, index: int, signal: Signal, passes: Any, way: tuple[int, bool]) -> Signal:
        needed, peels = way
        while (starts := self._has_step(index, passes)) is not False:
            if not _C.listening():
                if not example_of(starts):
                    break
            elif self._is_unrolled():
                if starts is not True:
                    signal, index = self._branch(index, signal, starts), index + 1
                    passes = self.passes_test(signal)
                    continue
            elif starts is not True or self._is_long():
                if session.current().unroll is None:
                    sites.fail(self.site, "this kind of graph holds no loop", "Use a fixed count.")
                if needed == 0 and not peels:
                    return self._stage(index, signal, passes)
                if needed == 0 and starts is not True:
                    return self._peel(index, signal, starts)
                if starts is not True:
                    why = session.ledger().reason(sites.WAY, self.site)
                    escapes.assume(starts.tensor, True, "the loop makes its first steps", why)
                needed, peels = max(needed - 1, 0), peels and needed > 0
            (signal, passes), index = self._advance(index), index + 1
        return signal

    def _branch(self, index: int, signal: Signal, starts: Any) -> Signal:
        def piece() -> Signal:
            return self.step(self.steps.item(index)) if self._holds(starts) else signal

        result: Signal = regions.run(self.site, piece, self._construct(self.assigned, self.live))
        return result

    def _peel(self, index: int, signal: Signal, starts: Any) -> Signal:
        def piece() -> Signal:
            if not self._holds(starts):
                return signal
            return self.run(index + 1, *self._advance(index), sites.WAYS[0])

        result: Signal = regions.run(self.site, piece, self._construct(self.assigned, self.live))
        return result

    def _try_step(self, construct: Construct, index: int, given: Sequence[_C.Item]) -> Any:
        guards = _C.local_guards()
        with construct.trial() as savepoint, decisions.inside(self):
            construct.enter_step(given[1:])
            try:
                signal, passes = self._advance(index + construct.translator.value_of(given[0], [0]))
            except (Exception, SystemExit, Blocked) as error:
                blocked = take_blocked()
                why = (f"its body {blocked[0]}",) if blocked else regions.described(error)
                sites.fail(self.site, *why, for_good=False)
            if _C.local_guards() != guards:
                problem = "its body needs a plain value that changes from one iteration to the next"
                sites.fail(self.site, problem)
            construct.note_step(savepoint)
            items = construct.collect(signal, is_examples=False)
            savepoint.keep_variables()
            return [construct.translator.item_of(passes), *items]

    def _stage(self, index: int, signal: Signal, passes: Any) -> Signal:
        construct = self._construct(self.assigned, self.live)
        item_of, count = construct.translator.item_of, self.steps.count

        def attempt() -> Any:
            return _C.repeat(
                None if count is None else item_of(count - index),
                item_of(passes),
                construct.start_of_loop(signal),
                lambda given: self._try_step(construct, index, given),
            )

        lists = _C.carried_lists()
        outcome = construct.attempts(attempt)
        if self.elements is not None and construct.changes_more_than(self.elements):
            sites.fail(self.site, _MAY_STOP)
        is_needless = _C.carried_lists() != lists and construct.only_appends
        if is_needless and _way_of(self.site) == sites.WAYS[0]:
            # After a first step the items may have one size.
            sites.fail(self.site, "carrying a list takes quadratic time", for_good=False)
        construct.end_of_loop(1 if count is None else max(example_of(count) - index, 0))
        result: Signal = load(
            construct.finish(outcome, lambda: self.run(index, signal, passes, sites.WAYS[0]))
        )
        return result


def _consume(producer: Producer, step: Callable[[Any], Signal]) -> Signal:
    state = {"signal": (GO_ON, UNSET)}

    def take(item: Any) -> Any:
        state["signal"] = step(item)
        return state["signal"][0] != GO_ON

    producer.run(take)
    signal: Signal = load(state["signal"])
    return signal


def loop(site: Site, items: Any, step: Callable[[Any], Signal], assigned: Any, live: Any) -> Signal:
    is_staging, items = regions.is_staging(site), opened(items)
    if type(items) is Producer:
        return _consume(items, step)
    steps = steps_of(items) if is_staging or type(items) is Steps or runs.has_run(items) else None
    signal: Signal = GO_ON, UNSET
    if steps is not None and (is_staging or not _C.listening()):
        made = _Loop(site, steps, step, assigned, live)
        way = _way_of(site) if is_staging else sites.WAYS[0]
        signal = made.run(0, signal, made.passes_test(signal), way)
        if any(runs.has_run(each) or len(each) != count for each, count in steps.objects):
            sites.fail(site, "it changes the list that it goes over")
        return signal
    for item in items if steps is None else steps:
        signal = step(item)
        if is_number(signal[0]):
            producers.ask_for(items)
            sites.fail(site, "it ends early by the data, and goes over items that no tensor holds")
        if signal[0] != GO_ON:
            break
    return signal


def without_source(items: Any, step: Callable[[Any], Any]) -> Signal:
    """A loop of this package's own, in the name of the model's present line. `step` can end it."""
    frames = list(origin.frames())
    frame = next((x for x in frames if not origin.is_framework(x.f_code.co_filename)), frames[0])
    site = Site(frame.f_code.co_filename, frame.f_lineno, -1, "loop")
    if _C.listening():
        sites.stage_at_once(site)
    return loop(site, items, lambda item: _signal(step(item)), (), ())


def _signal(ends: Any) -> Signal:
    return GO_ON if ends is None else BREAK * ends, UNSET


def collected(items: Any, function: Callable[[Any], Any]) -> list[Any]:
    found: list[Any] = []
    without_source(items, lambda item: found.append(function(item)))
    return found


def emit(take: Emit, item: Any) -> Any:
    return take(item)


def emit_all(take: Emit, items: Any) -> Any:
    return without_source(items, take)[0] != GO_ON


def ended_by(site: Site, signal: Signal, code: int) -> bool:
    condition = signal[0] == code
    if not is_number(condition):
        return bool(condition)
    answer = decisions.decide(condition.tensor, condition.example, past=site)
    return bool(condition if answer is None else answer)


def _has_enough(taker: Any, elements: list[Any]) -> Any:
    """Whether `all`, `any` or `next` stops at these."""
    if not elements or taker is next:
        return bool(elements)
    return _truth(elements[0]) == (taker is any)


def each(
    site: Site, items: Any, piece: Callable[[Any], list[Any]], is_list: bool, taker: Any = None
) -> Any:
    """A list comprehension or a generator expression. `piece` gives the elements for one item.

    `taker` is the function that the generator is given to, if that may stop early.
    """
    items = opened(items)
    steps = steps_of(items) if regions.is_staging(site) or runs.has_run(items) else None
    count, objects = (steps.count, steps.objects) if steps else (None, ())
    is_short = type(count) is int and (count <= (session.current().unroll or 0) or objects)
    if type(items) is not Producer and (steps is None or is_short or not regions.is_staging(site)):
        lists = (_elements(site, piece, item) for item in steps or items)
        elements = itertools.chain.from_iterable(lists)
        return list(elements) if is_list else elements
    found: list[Any] = []

    stops = any(taker is function for function in (all, any, next))

    def add(item: Any) -> Any:
        found.extend(elements := list(map(_as_number, piece(item))))
        return _has_enough(taker, elements) if stops else None

    def step(item: Any) -> Signal:
        return _signal(regions.region(site, lambda: add(item)))

    if steps is not None:
        made = _Loop(site, steps, step, (), (), None if is_list or stops else found)
        made.run(0, (GO_ON, UNSET), made.passes_test((GO_ON, UNSET)), _way_of(site))
    elif is_list:
        regions.region(site, lambda: _consume(items, step))
    else:
        sites.fail(site, _MAY_STOP)
    return found


def _as_number(element: Any) -> Any:
    """NumPy's float64 is a float, and a run can hold those."""
    return element.item() if isinstance(element, np.float64) else element


def _elements(site: Site, piece: Callable[[Any], list[Any]], item: Any) -> Any:
    return regions.region(site, lambda: piece(item))
