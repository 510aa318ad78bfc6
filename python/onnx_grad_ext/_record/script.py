"""Calls of TorchScript functions and methods. Their graphs are read, with every branch and loop."""

from __future__ import annotations

from typing import Any

import torch

from .. import _C, _compat
from .._base.patches import Function, Patches, paused
from .._control.tripwires import attempt, reroute
from .._heap.scripts import as_argument
from .._staging import grads
from .._staging.grads import GradNotes
from .._values import bindings
from .._values.numbers import number


def _call(_: Function, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = bindings.replacing(as_argument, (args, kwargs))
    if (leaves := GradNotes.now().optional_leaves) and needs_us(callee):
        grads.will_accumulate(leaves.values())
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
