"""Calls of TorchScript functions and methods. Their graphs are read, with every branch and loop."""

from __future__ import annotations

from typing import Any

import torch
from torch.jit._recursive import wrap_cpp_module

from .. import _C
from .numbers import make_number
from .patches import Function, Patches, attempting, paused, reroute

_CALLABLES = (torch._C.ScriptFunction, torch._C.ScriptMethod)


def _call(_: Function, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    with paused():
        result, numbers = _C.call_script(callee, args, kwargs)
        for number in numbers:
            make_number(number)
    return result


def install(patches: Patches) -> None:
    for kind in _CALLABLES:
        patches.while_listening(kind, "__call__", _call)


def _tripwire(original: Function) -> Function:
    def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if attempting() and needs_us(callee):
            reroute()
        return original(callee, *args, **kwargs)

    return call


def trip(patches: Patches) -> None:
    for kind in _CALLABLES:
        patches.wrap(kind, "__call__", _tripwire)


def needs_us(model: object) -> bool:
    """Whether a script takes gradients or packs sequences. That shows without running it."""
    callee = getattr(model, "forward", None) if isinstance(model, torch.jit.ScriptModule) else model
    return isinstance(callee, _CALLABLES) and _C.script_needs_rewriting(callee.graph)


def save_attributes(module: torch.jit.ScriptModule) -> Function:
    """A function that puts the module's attributes back. Python does not hold them."""
    restore: Function = _C.save_attributes(module._c)
    return restore


def to_python_module(compiled: Any) -> torch.jit.ScriptModule:
    module: torch.jit.ScriptModule = wrap_cpp_module(compiled)
    return module
