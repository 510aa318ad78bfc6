"""Calls of TorchScript functions and methods. Their graphs are read, with every branch and loop."""

from __future__ import annotations

from typing import Any

import torch

from .. import _C, _compat
from .numbers import make_number
from .patches import Function, Patches, attempting, paused, reroute


def _call(_: Function, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    with paused():
        result, numbers = _C.call_script(callee, args, kwargs)
        for number in numbers:
            make_number(number)
    return result


def install(patches: Patches) -> None:
    for kind in _compat.SCRIPT_CALLABLES:
        patches.while_listening(kind, "__call__", _call)


def _tripwire(original: Function) -> Function:
    def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if attempting() and needs_us(callee):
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
