"""torch.autograd.forward_ad. The example's tensors are real duals; the graph of a tangent is the
derivative of the pullback, so autograd must be on for as long as the level is open."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _C, _compat
from .._base.patches import Function, Patches, paused, refuse, when_listening
from .derivatives import Transform, push_forward, released


class _Level:
    """PyTorch opens one level at a time."""

    def __init__(self) -> None:
        self._transform = Transform()
        self._inputs: list[Tensor] = []
        self._tangents: list[Tensor] = []

    def enter(self, original: Function) -> Any:
        level = original()
        self._transform = Transform()
        torch.set_grad_enabled(True)
        return level

    def exit(self, original: Function, **options: Any) -> None:
        torch.set_grad_enabled(self._transform.outer_grad_mode)
        self._inputs, self._tangents = [], []
        original(**options)

    def make_dual(self, original: Function, tensor: Tensor, tangent: Tensor, **options: Any) -> Any:
        variable = self._transform.variable(tensor)
        self._transform.result(())
        self._inputs.append(variable)
        self._tangents.append(tangent)
        with torch.enable_grad():
            with paused():
                dual = original(variable.clone(), tangent.clone(), **options).clone()
            _C.bind_like(dual, variable)
        return dual

    def unpack_dual(self, original: Function, tensor: Tensor, **options: Any) -> Any:
        with paused():
            real = original(tensor, **options).tangent
        if real is None:
            return forward_ad.UnpackedDualTensor(tensor, None)
        if not tensor.requires_grad:
            advice = "Put no_grad around dual_level, not inside it."
            refuse("forward_ad.unpack_dual", "the tangent passes through no_grad", advice)
        (tangent,) = push_forward([tensor], self._inputs, self._tangents, [real])
        with _compat.without_forward_mode():
            parts = (tensor.clone(), tangent)
        return forward_ad.UnpackedDualTensor(*released(parts, self._transform.outer_grad_mode))


def install(patches: Patches) -> None:
    level = _Level()
    patches.divert(forward_ad.enter_dual_level, when_listening(level.enter))
    patches.divert(forward_ad.exit_dual_level, when_listening(level.exit))
    patches.divert(forward_ad.make_dual, when_listening(level.make_dual))
    patches.divert(forward_ad.unpack_dual, when_listening(level.unpack_dual))
