"""Calls of TorchScript functions and methods. Their graphs are read, with every branch and loop."""

from __future__ import annotations

from typing import Any

import torch

from .. import _C, _compat
from . import bindings
from .numbers import number
from .patches import Function, Patches, paused
from .tripwires import attempt, reroute


def _as_argument(value: Any) -> torch.Tensor:
    scalar: torch.Tensor = value.tensor.clone()
    _C.mark_as_number(scalar)
    return scalar


def _call(_: Function, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = bindings.replacing(_as_argument, (args, kwargs))
    with paused():
        result, scalars = _C.call_script(callee, args, kwargs)
        numbers = {id(scalar): number(scalar, scalar.item()) for scalar in scalars}
    return _compat.pytree.tree_map(lambda x: numbers.get(id(x), x), result) if numbers else result


def install(patches: Patches) -> None:
    for kind in _compat.SCRIPT_CALLABLES:
        patches.while_listening(kind, "__call__", _call)


def _tripwire(original: Function) -> Function:
    def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if attempt() and needs_us(callee):
            reroute()
        return original(callee, *args, **kwargs)

    return call


def trip(patches: Patches) -> None:
    for kind in _compat.SCRIPT_CALLABLES:
        patches.wrap(kind, "__call__", _tripwire)


def needs_us(model: object) -> bool:
    """Whether a script takes gradients or packs sequences. That shows without running it."""
    callee = getattr(model, "forward", None) if isinstance(model, torch.jit.ScriptModule) else model
    return isinstance(callee, _compat.SCRIPT_CALLABLES) and _C.script_needs_rewriting(callee.graph)
