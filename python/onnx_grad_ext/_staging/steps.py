"""What a loop goes over, as a count and an item for each index."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .. import _C
from .._base import origin, session
from .._base.patches import Function
from .._numpy.array import TracedArray
from .._values.arithmetic import unchecked
from .._values.elements import Elements
from .._values.numbers import example_of, is_number, plain
from . import producers, runs, tables
from .absent import UNSET
from .displays import Display
from .producers import Producer

_VIEWS: tuple[type, ...] = (dict, type({}.keys()), type({}.values()), type({}.items()))


@dataclasses.dataclass
class Steps:
    #: None if only a test or a `break` ends the loop.
    count: Any
    item: Callable[[Any], Any]
    test: Callable[[], Any] | None = None
    #: The lists of objects that it goes over, each with its length. No tensor holds their items.
    objects: tuple[tuple[Any, int], ...] = ()

    def __iter__(self) -> Iterator[Any]:
        indices: Iterable[int] = itertools.count() if self.count is None else range(self.count)
        test = self.test
        return map(self.item, itertools.takewhile(lambda _: test(), indices) if test else indices)


def as_long_as(test: Callable[[], Any]) -> Steps:
    return Steps(None, lambda _: None, test)


def _whole(value: Any) -> Any:
    value = value.item() if isinstance(value, torch.Tensor | TracedArray) else value
    operator.index(example_of(value))
    return value if is_number(value) else operator.index(value)


def counted(*arguments: Any) -> Steps:
    given = list(map(_whole, arguments))
    range(*map(example_of, given))  # For Python's own errors.
    start, stop, step = ([0, *given, 1] if len(given) == 1 else [*given, 1])[:3]
    step = plain(step)
    span = stop - start if step > 0 else start - stop
    count = unchecked(max(span, 0) + (abs(step) - 1)) // abs(step)
    return Steps(count, lambda i: unchecked(start + i * step))


def _batches(loader: Any) -> Steps | None:
    """For a DataLoader that cuts tensors into batches, in their order."""
    dataset, sampler = loader.dataset, loader.batch_sampler
    is_plain = type(sampler) is data.BatchSampler and loader.collate_fn is data.default_collate
    if not is_plain or type(sampler.sampler) is not data.SequentialSampler:
        return None
    if type(dataset) not in (data.TensorDataset, torch.Tensor):
        return None
    size, total = sampler.batch_size, len(sampler.sampler.data_source)

    def batch(i: Any) -> Any:
        count = size if sampler.drop_last else min(size, total - i * size)
        if type(dataset) is torch.Tensor:
            return dataset.narrow(0, i * size, count).clone()
        return [x.narrow(0, i * size, count).clone() for x in dataset.tensors]

    return Steps(total // size if sampler.drop_last else -(-total // size), batch)


def _advancing(iterator: Any) -> Steps:
    """For an object with a `__next__` in Python, whose attributes the loop carries."""
    state = {"item": UNSET}

    def test() -> bool:
        try:
            state["item"] = next(iterator)
        except StopIteration:
            state["item"] = UNSET
            return False
        return True

    return Steps(None, lambda _: state["item"], test)


def _is_own(items: Any, name: str) -> bool:
    method = getattr(type(items), name, None)
    return type(method) is FunctionType and not origin.is_framework(method.__code__.co_filename)


def opened(items: Any) -> Any:
    """What a staged loop really goes over."""
    while type(items) is Display:
        items = items.items
    is_own = _is_own(items, "__iter__") and not isinstance(items, torch.Tensor)
    return iter(items) if is_own else items


def gathered(items: Any) -> Any:
    """For a function that takes all of a generator's items at once."""
    while type(items) is Display:
        items = items.items
    if type(items) is not Producer:
        return items
    found: list[Any] = []
    items.run(lambda item: bool(found.append(item)))  # type: ignore[func-returns-value]
    return found


def steps_of(items: Any) -> Steps | None:
    if type(items) is data.DataLoader:
        return _batches(items)
    if _is_own(items, "__next__"):
        return _advancing(items)
    if type(items) is Steps:
        return items
    if type(items) is range:
        return counted(items.start, items.stop, items.step)
    if type(items) is np.ndarray and items.ndim == 1 and items.dtype.kind in "if":
        items = items.tolist()
    if type(items) in (list, tuple) and {type(x) for x in items} in ({int}, {float}):
        return Steps(len(items), tables.Table(items).__getitem__)
    if runs.has_run(items):
        if split := runs.split_of(items):
            return Steps(runs.length(items), functools.partial(runs.part_of, split))
        records = runs.indexed(items)
        return Steps(records.count, functools.partial(runs.element, records))
    if tables.is_sequence(items) or type(items) in _VIEWS:
        listed = list(items)
        return Steps(len(listed), tables.Table(listed).__getitem__, None, ((items, len(listed)),))
    has_rows = isinstance(items, torch.Tensor | TracedArray) and items.ndim > 0
    return Steps(len(items), items.__getitem__) if has_rows or type(items) is Elements else None


def _expanded(items: Any) -> Any:
    """For an iterator of Python's own, which would take the pieces of a run for its items."""
    return steps_of(items) if runs.has_run(items) else items


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    iterable = opened(iterable)
    if type(iterable) is Producer:
        return iterable.counted(lambda i, item: (start + i, item))
    steps = steps_of(iterable)
    if steps is None:
        return enumerate(iterable, start)
    return dataclasses.replace(steps, item=lambda i: (start + i, steps.item(i)))


def _zip(*iterables: Any, **options: Any) -> Any:
    iterables = tuple(map(opened, iterables))
    producer = iterables[-1] if iterables and type(iterables[-1]) is Producer else None
    parts = [each for each in map(steps_of, iterables) if each is not None and not each.test]
    counts = [each.count for each in parts if each.count is not None]
    if len(parts) + bool(producer) < len(iterables) or not counts or (producer and options):
        if any(map(is_number, counts)):
            producers.ask_for(iterables[-1])
        return zip(*map(_expanded, iterables), **options)  # noqa: B905
    count = functools.reduce(min, counts)
    if producer:
        return producer.counted(lambda i, last: (*(each.item(i) for each in parts), last), count)
    if options.get("strict") and (len(counts) < len(parts) or any(x != count for x in counts)):
        raise ValueError("the arguments of zip() differ in length")
    objects = tuple(pair for each in parts for pair in each.objects)
    return Steps(count, lambda i: tuple(each.item(i) for each in parts), None, objects)


def _reversed(sequence: Any) -> Any:
    steps = steps_of(sequence)
    if steps is None or steps.count is None:
        return reversed(sequence)
    return dataclasses.replace(steps, item=lambda i: steps.item(steps.count - 1 - i))


def _slice(iterable: Any, *ends: Any) -> Any:
    iterable = opened(iterable)
    if len(ends) != 1 or ends[0] is None:
        return itertools.islice(_expanded(iterable), *ends)
    if type(iterable) is Producer:
        return iterable.counted(lambda _, item: item, _whole(ends[0]))
    steps, most = steps_of(iterable), _whole(ends[0])
    if steps is None or steps.test:
        if is_number(most):
            producers.ask_for(iterable)
        return itertools.islice(iterable, *ends)
    return dataclasses.replace(steps, count=most if steps.count is None else min(most, steps.count))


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
    id(range): counted,
    id(enumerate): _enumerate,
    id(zip): _zip,
    id(itertools.count): _count,
    id(reversed): _reversed,
    id(itertools.islice): _slice,
}


def over_runs(function: Any) -> Any:
    """For what makes an iterator of others, also before its loop is known to be staged."""
    is_compiled = type(function) is type and function.__module__ in ("builtins", "itertools")
    if function is not iter and not (is_compiled and hasattr(function, "__next__")):
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        inner = [x.items if type(x) is Display else x for x in args]
        if not any(map(runs.has_run, inner)):
            return function(*args, **kwargs)
        if id(function) in _LAZY:
            return _LAZY[id(function)](*args, **kwargs)
        return function(*map(_expanded, inner), **kwargs)

    return call


def lazy(function: Any) -> Any:
    is_needed = _C.listening() or (session.is_open() and session.current().has_runs)
    return _LAZY.get(id(function), function) if is_needed else function
