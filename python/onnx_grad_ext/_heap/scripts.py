"""The attributes of a scripted module, which live outside Python's heap."""

from __future__ import annotations

from typing import Any

import torch

from .. import _C, _compat
from .._base.patches import paused
from .._values.numbers import is_number, number


def as_argument(value: Any) -> torch.Tensor:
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
            given = as_argument(value) if is_number(value) else value
            _C.set_script_attribute(self._compiled, self._name, given)
