"""Modules and optimizers."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import _C, _compat
from .._staging import sites
from . import origin, session
from .patches import Function, Patches
from .tripwires import attempt, reroute


def _call_module(original: Function, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    present = session.current()
    outer = present.scope
    present.scope = present.module_names.get(id(module), outer)
    try:
        return original(module, *args, **kwargs)
    finally:
        present.scope = outer


def _is_causal(_: Function, mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """Comparing the mask with a causal one only picks a kernel, so go by what the caller says."""
    return is_causal is True


def _one_tensor_at_a_time(patches: Patches) -> None:
    """On CUDA, optimizers default to fused kernels. The plain ones compute the same."""
    chosen: dict[int, list[dict[str, Any]]] = {}

    def before(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if _C.listening():
            # An optimizer passes over a weight that has no gradient, and not over one with zeros.
            for site in session.current().uneven:
                sites.fail(site)
            own: list[dict[str, Any]] = [
                {k: x[k] for k in ("foreach", "fused") if k in x} for x in optimizer.param_groups
            ]
            chosen.setdefault(id(optimizer), own)
            for group, entries in zip(optimizer.param_groups, own, strict=True):
                group.update(dict.fromkeys(entries, False))

    def after(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        own = chosen.pop(id(optimizer), ())
        for group, entries in zip(optimizer.param_groups, own, strict=False):
            group.update(entries)

    patches.enter_context(register_optimizer_step_pre_hook(before))
    patches.enter_context(register_optimizer_step_post_hook(after))


def install(patches: Patches) -> None:
    patches.while_listening(*_compat.CALL_MODULE, _call_module)
    patches.while_listening(*_compat.DETECT_CAUSAL_MASK, _is_causal)
    _one_tensor_at_a_time(patches)
    # On CUDA this would move the weights to new memory, which changes no result.
    patches.while_listening(torch.nn.RNNBase, "flatten_parameters", lambda original, layer: None)


def _trip_on_new_state(original: Function) -> Function:
    def register(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (made := attempt()) and id(module) in made.modules:
            code = next(f.f_code for f in origin.frames() if f.f_code.co_name != "__setattr__")
            # The exporter itself swaps a model's tensors for fake ones.
            if not origin.is_framework(code.co_filename):
                reroute()
        return original(module, *args, **kwargs)

    return register


def trip(patches: Patches) -> None:
    patches.wrap(torch.nn.Module, "register_parameter", _trip_on_new_state)
    patches.wrap(torch.nn.Module, "register_buffer", _trip_on_new_state)
    patches.enter_context(register_optimizer_step_pre_hook(lambda *_: reroute()))
