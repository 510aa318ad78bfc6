"""The next value of each variable, from the model as a call has left it."""

from __future__ import annotations

import array
import gc
from collections import Counter
from collections.abc import Hashable
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._heap import iterators
from .._heap.containers import CACHED, mutable_results
from .._heap.kinds import cached_objects, is_frameworks
from .._staging.absent import Maybe
from .._staging.grads import as_maybe, or_zeros
from .._values import numbers
from . import layouts
from .phases import Phase
from .places import Role, refusal
from .plan import PHASE, Plan

_MOST_PARTS = 10_000


def presence_of(grad: Any) -> Any:
    return grad.present if type(grad) is Maybe else grad is not None


def next_values(plan: Plan, phase: Phase) -> list[Tensor] | None:
    """None if the phase is not known."""
    index = plan.phases.index_of(phase)
    if index is None:
        return None
    values: dict[Any, Tensor] = {PHASE: torch.tensor(index, device="cpu")}
    values |= plan.written | phase.values
    for group in plan.grads:
        for x in group.tensors:
            grad = as_maybe(x.grad)
            values[id(x), "grad"] = torch.zeros_like(x) if grad is None else or_zeros(grad)
        values[group] = numbers.as_tensor(presence_of(grad), torch.bool)
    return [
        values[key].detach().to(each.initial.dtype) if key in values else each.initial
        for key, each in plan.variables.items()
    ]


def after_plain_call(plan: Plan) -> list[Tensor] | None:
    values = next_values(plan, plan.phases.read(plan.with_role(Role.CARRIED)))
    return None if values is None else [x.clone() for x in values]


def _content(leaf: Any) -> Any:
    if (found := layouts.as_tensor(leaf)) is not None and not found[0].is_meta:
        x = found[0].detach().cpu().clone(memory_format=torch.contiguous_format)
        return x.shape, hash(x.flatten().view(torch.uint8).numpy().tobytes())
    if isinstance(leaf, set | frozenset):
        return sorted(map(repr, map(_content, leaf)))
    has_value = is_frameworks(type(leaf)) and isinstance(leaf, Hashable) and not callable(leaf)
    has_value &= not isinstance(leaf, tuple)
    is_plain = layouts.is_immutable(leaf) or (has_value and "__eq__" in vars(type(leaf)))
    return repr(leaf) if is_plain else None


def _within(leaf: Any, plan: Plan) -> list[Any]:
    """With all that is new behind it, as in a closure or a module that a first call has built."""
    found, seen = [leaf], set()
    for each in found:
        is_end = layouts.is_plain(each) or issubclass(type(each), Tensor | CodeType | FrameType)
        if is_end or id(each) in seen or not plan.is_new(each) or len(found) > _MOST_PARTS:
            continue
        seen.add(id(each))
        is_function = type(each) is FunctionType
        found += [each.__closure__, each.__defaults__] if is_function else gc.get_referents(each)
        found += [repr(iterators.position_of(each))] if iterators.is_compiled(each) else []
    return found


def _state_of(stray: Any, plan: Plan) -> Any:
    """What has changed of it, as plain objects."""
    if isinstance(stray, dict):  # Its order.
        return list(stray)
    if isinstance(stray, type):
        return [value for name, value in vars(stray).items() if not name.startswith("__")]
    if isinstance(stray, np.ndarray):
        return stray.tobytes()
    if type(stray) is CACHED:
        # Each call may add objects, which a cell allows. It must not change one.
        return [*mutable_results(stray), CellType(cached_objects(stray))]
    state = plan.contents_of(stray) if not isinstance(stray, set) else stray
    return bytes(state) if isinstance(state, bytearray | array.array) else state


def left_alone(plan: Plan) -> dict[Any, Any]:
    """What can be compared of each cache, by its place, and of each stray, by its name."""
    values: dict[Any, Any] = {each: each.value() for each in plan.with_role(Role.CACHE)}
    values |= {name: _state_of(stray, plan) for name, stray in plan.strays.items()}
    found = {}
    for key, value in values.items():
        leaves = list(layouts.leaves_of(value, plan.is_new))
        hidden = (_content(x) for leaf in leaves for x in _within(leaf, plan)[1:])
        found[key] = list(map(_content, leaves)), Counter(str(x) for x in hidden if x is not None)
    return found


def _has_moved(first: Any, second: Any) -> bool:
    """Behind an object, a second call may well add something."""
    return bool(first[0] != second[0] or first[1] - second[1])


def check_settled(plan: Plan, first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    """What is not carried must be the same after two like calls. False if a cache is none."""
    moving = [key for key in first if _has_moved(first[key], second[key])]
    for name in (key for key in moving if isinstance(key, str)):
        kind = type(plan.strays[name]).__name__
        raise refusal(f"'{name}'", f"each call changes it, and no tensor can represent this {kind}")
    if any(not each.is_flag for each in moving):
        # The flags that say whether it has been built have passed for a part of it.
        moving += [x for x in plan.with_role(Role.CACHE) if x.is_flag]
    return not plan.distrust(moving)
