"""Calls of TorchScript functions and methods. Their graphs are read, with every branch and loop."""

from __future__ import annotations

from typing import Any

import torch

from .. import _C, _compat
from .._staging import grads
from . import bindings, session
from .numbers import is_number, number
from .patches import Function, Patches, paused
from .tripwires import attempt, reroute


def _as_argument(value: Any) -> torch.Tensor:
    tensor = value.tensor
    with paused(), _compat.no_torch_function():
        scalar: torch.Tensor = tensor.clone()
    _C.bind_like(scalar, tensor)
    _C.mark_as_number(scalar)
    return scalar


class Attribute:
    """A tensor or a number of a scripted module. While it stays, `get` gives the same object."""

    def __init__(self, module: Any, name: str) -> None:
        self._compiled, self._name = _compat.compiled_module(module), name
        self._known: dict[Any, Any] = {}

    def get(self) -> Any:
        value = _C.script_attributes(self._compiled).get(self._name)
        if type(value) is not tuple:
            return value if torch.is_tensor(value) else self._known.setdefault(repr(value), value)
        with paused(), _compat.no_torch_function():
            return self._known.setdefault(id(value[0]), number(value[0], value[0].item()))

    def set(self, value: Any) -> None:
        if value is not self.get():
            given = _as_argument(value) if is_number(value) else value
            _C.set_script_attribute(self._compiled, self._name, given)


def _call(_: Function, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = bindings.replacing(_as_argument, (args, kwargs))
    if (leaves := session.current().optional_leaves) and needs_us(callee):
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
