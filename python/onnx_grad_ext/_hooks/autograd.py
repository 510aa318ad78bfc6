"""The autograd engine, custom Functions and checkpoints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from .. import _C
from .patches import Function, Patches, refuse, tripwire, unrecorded


def _run_engine(
    original: Function,
    outputs: Sequence[Any],
    seeds: Sequence[torch.Tensor | None],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not all(isinstance(tensor, torch.Tensor) for tensor in (*outputs, *inputs)):
        refuse(
            "torch.autograd.grad",
            "an output or input is not a tensor, as a GradientEdge is not",
            "Pass the tensors themselves.",
        )
    accumulate = kwargs["accumulate_grad"]

    def run() -> list[torch.Tensor | None]:
        results = original(outputs, seeds, retain_graph, create_graph, inputs, *args, **kwargs)
        return list(results or ())

    results = _C.record_engine(
        list(outputs), list(seeds), list(inputs), bool(create_graph), accumulate, run
    )
    return None if accumulate else tuple(results)


def _apply_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a custom Function. The recorder sees its forward, and later its backward, as they run."""
    apply = super(torch.autograd.function._SingleLevelFunction, cls).apply  # type: ignore[misc]
    if not _C.listening():
        return apply(*args, **kwargs)
    if cls is torch.utils.checkpoint.CheckpointFunction:
        return _without_checkpoint(*args)
    inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
    for tensor in inputs:
        _C.follow(tensor)
        _C.introduce_to_tracer(tensor)
    result = apply(*args, **kwargs)
    for tensor in (*inputs, *(result if isinstance(result, tuple) else (result,))):
        if isinstance(tensor, torch.Tensor):
            _C.hide_from_tracer(tensor)
            _C.follow(tensor)
    return result


def _without_checkpoint(function: Function, _preserve_rng_state: bool, *args: Any) -> Any:
    """A checkpoint changes no value. The reentrant kind passes no gradient unless an input has one."""
    tracked = any(isinstance(x, torch.Tensor) and x.requires_grad for x in args)
    with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
        return function(*args)


def _no_recomputation(*_: Any, **__: Any) -> Iterator[None]:
    yield


def install(patches: Patches) -> None:
    patches.while_listening(torch.autograd, "_engine_run_backward", _run_engine)
    patches.while_listening(torch.autograd, "_make_grads", unrecorded)
    patches.set(torch.autograd.function._SingleLevelFunction, "apply", classmethod(_apply_function))
    generator = "_checkpoint_without_reentrant_generator"
    for name in (generator, f"{generator}_impl"):
        if hasattr(torch.utils.checkpoint, name):
            patches.while_listening(torch.utils.checkpoint, name, _no_recomputation)


def trip(patches: Patches) -> None:
    # _make_grads comes first in both grad and backward, and fails by itself under the tracer.
    patches.wrap(torch.autograd, "_make_grads", tripwire)
    patches.wrap(torch.autograd, "_engine_run_backward", tripwire)
