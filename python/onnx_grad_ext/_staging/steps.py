"""What a loop goes over, as a count and an item for each index."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .. import _C
from .._base import session
from .._base.patches import Function
from .._numpy.array import TracedArray
from .._values.arithmetic import unchecked
from .._values.elements import Elements
from .._values.numbers import example_of, is_number, plain
from . import runs
from .tables import Table


@dataclasses.dataclass
class Steps:
    #: None if only a test or a `break` ends the loop.
    count: Any
    item: Callable[[Any], Any]
    test: Callable[[], Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, itertools.count() if self.count is None else range(self.count))


def as_long_as(test: Callable[[], Any]) -> Steps:
    return Steps(None, lambda _: None, test)


def _whole(value: Any) -> Any:
    value = value.item() if isinstance(value, torch.Tensor | TracedArray) else value
    operator.index(example_of(value))
    return value if is_number(value) else operator.index(value)


def _range(*arguments: Any) -> Steps:
    given = list(map(_whole, arguments))
    range(*map(example_of, given))  # For Python's own errors.
    start, stop, step = ([0, *given, 1] if len(given) == 1 else [*given, 1])[:3]
    step = plain(step)
    span = stop - start if step > 0 else start - stop
    count = unchecked(max(span, 0) + (abs(step) - 1)) // abs(step)
    return Steps(count, lambda i: unchecked(start + i * step))


def steps_of(items: Any) -> Steps | None:
    if type(items) is Steps:
        return items
    if type(items) is range:
        return _range(items.start, items.stop, items.step)
    if type(items) is np.ndarray and items.ndim == 1 and items.dtype.kind in "if":
        items = items.tolist()
    if type(items) in (list, tuple) and {type(x) for x in items} in ({int}, {float}):
        return Steps(len(items), Table(items).__getitem__)
    if runs.has_run(items):
        if split := runs.split_of(items):
            return Steps(runs.length(items), functools.partial(runs.part_of, split))
        rows = runs.rows_of(items)
        return Steps(rows.shape[0], lambda i: runs.element(rows[i], items))
    has_rows = isinstance(items, torch.Tensor | TracedArray) and items.ndim > 0
    return Steps(len(items), items.__getitem__) if has_rows or type(items) is Elements else None


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    steps = steps_of(iterable)
    if steps is None:
        return enumerate(iterable, start)
    return Steps(steps.count, lambda i: (start + i, steps.item(i)))


def _zip(*iterables: Any, **options: Any) -> Any:
    parts = [each for each in map(steps_of, iterables) if each is not None]
    if len(parts) < len(iterables) or not parts or any(each.count is None for each in parts):
        return zip(*iterables, **options)  # noqa: B905
    count = functools.reduce(min, (each.count for each in parts))
    if options.get("strict") and any(example_of(x.count) != example_of(count) for x in parts):
        raise ValueError("the arguments of zip() differ in length")
    return Steps(count, lambda i: tuple(each.item(i) for each in parts))


def _reversed(sequence: Any) -> Any:
    steps = steps_of(sequence)
    if steps is None:
        return reversed(sequence)
    return Steps(steps.count, lambda i: steps.item(steps.count - 1 - i))


def _count(start: Any = 0, step: Any = 1) -> Steps:
    if isinstance(start, int) and isinstance(step, int):
        return Steps(None, lambda i: start + i * step)
    state = {"next": start}

    def item(_: Any) -> Any:
        """Floats round at each addition."""
        value, state["next"] = state["next"], state["next"] + step
        return value

    return Steps(None, item)


_LAZY: dict[int, Function] = {
    id(range): _range,
    id(enumerate): _enumerate,
    id(zip): _zip,
    id(itertools.count): _count,
    id(reversed): _reversed,
}


def over_runs(function: Any) -> Function | None:
    """For enumerate, zip and reversed, also before their loop is known to be staged."""
    if not any(function is each for each in (enumerate, zip, reversed)):
        return None
    return lambda *args, **kwargs: (lazy(function) if any(map(runs.has_run, args)) else function)(
        *args, **kwargs
    )


def lazy(function: Any) -> Any:
    is_needed = _C.listening() or (session.is_open() and session.current().has_runs)
    return _LAZY.get(id(function), function) if is_needed else function
