"""Optimizers are recorded through their plain kernels, which compute what the fused ones do."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import _C, _compat
from .._base.patches import Function, Patches
from .._control import sites
from .._staging.history import History


def _one_tensor_at_a_time(patches: Patches) -> None:
    chosen: dict[int, list[dict[str, Any]]] = {}

    def before(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if _C.listening():
            # An optimizer passes over a weight that has no gradient, and not over one with zeros.
            for site in History.now().uneven:
                sites.fail(site, "an optimizer has weights that only some of its paths use")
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


def _scaled_step(
    kernel: Function,
    params: list[Any],
    grads: list[Any],
    *more: Any,
    grad_scale: Any = None,
    found_inf: Any = None,
    **options: Any,
) -> None:
    """A GradScaler leaves it to a fused kernel to unscale, and to change nothing on an overflow."""
    lists = [params, grads, *(each for each in more if type(each) is list)]
    before = [[x if x is None or found_inf is None else x.clone() for x in xs] for xs in lists]
    for grad in grads if grad_scale is not None else ():
        grad.div_(grad_scale.to(grad.device))
    kernel(params, grads, *more, grad_scale=None, found_inf=None, **options)
    for news, olds in zip(lists, before, strict=True) if found_inf is not None else ():
        for new, old in zip(news, olds, strict=True):
            if new is not None:
                new.copy_(torch.where(found_inf.to(new.device) > 0, 0 if old is None else old, new))


def install(patches: Patches) -> None:
    _one_tensor_at_a_time(patches)
    for target in _compat.UNFUSED_STEPS:
        patches.while_listening(*target, _scaled_step)
