"""PyTorch leaves the order of equal elements open, and the graph keeps them in their own order.

So that the self-check compares like with like, the example's results are put in that order too.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from .patches import Function, Patches, paused


def _sort(x: torch.Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return x.sort(dim=dim, descending=descending, stable=True)


def _topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any, **__: Any) -> Any:
    return [part.narrow(dim, 0, k) for part in _sort(x, dim, largest)]


def _kthvalue(x: torch.Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> Any:
    return [part.select(dim, k - 1) for part in _sort(x, dim)]


def _settle(
    stable: Function, original: Function, /, input: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:  # noqa: A002
    results = original(input, *args, **kwargs)
    with paused():
        if input.dim() > 0:
            options = {"dim" if key == "axis" else key: value for key, value in kwargs.items()}
            values, indices = stable(input.detach(), *args, **options)
            pairs = (
                zip(results, (values, indices), strict=True)
                if isinstance(results, tuple)
                else [(results, indices)]
            )
            # Through .data, since autograd has already saved the indices.
            for result, settled in pairs:
                result.data.copy_(settled.reshape_as(result))
    return results


def install(patches: Patches) -> None:
    stable: dict[str, Function] = {
        "sort": _sort,
        "argsort": _sort,
        "topk": _topk,
        "kthvalue": _kthvalue,
    }
    for owner in (torch, torch.Tensor):
        for name, function in stable.items():
            patches.while_listening(owner, name, functools.partial(_settle, function))
