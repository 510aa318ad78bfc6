"""The autograd engine, custom Functions and checkpoints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from .. import _C, _compat
from . import session
from .patches import Function, Patches, paused, refuse, unrecorded
from .tripwires import tripwire


def _refuse_overwritten(outputs: Sequence[torch.Tensor]) -> None:
    """Autograd does not notice a write through `.data`, and computes with the new values."""
    latest = max(map(_C.last_write, session.current().data_aliases), default=0)
    waiting: list[Any] = [y.grad_fn for y in outputs if y.grad_fn is not None and latest]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        number = _compat.sequence_number(node)
        with paused():
            saved = _compat.saved_by(node) if number < latest else []
        if any(_C.last_write(tensor) > number for tensor in saved):
            refuse(
                "this gradient",
                f"a tensor that {node.name()} has saved is then changed through .data",
                "Change a clone(), or take the gradient before the write.",
            )
        fresh = {following for following, _ in node.next_functions} - {None} - seen
        seen |= fresh
        waiting += fresh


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
    _refuse_overwritten(outputs)
    accumulate = kwargs["accumulate_grad"]

    def run() -> list[torch.Tensor | None]:
        results = original(outputs, seeds, retain_graph, create_graph, inputs, *args, **kwargs)
        return list(results or ())

    results = _C.record_engine(
        list(outputs), list(seeds), list(inputs), bool(create_graph), accumulate, run
    )
    return None if accumulate else tuple(results)


def _follow(values: Any) -> Any:
    for value in values if isinstance(values, tuple) else (values,):
        if isinstance(value, torch.Tensor) and _C.listening():
            _C.follow(value)
    return values


def _hook_functions(patches: Patches) -> None:
    """The recorder sees a Function's forward, and later its backward, as they run.

    It is shown the inputs and outputs too, so that it knows those that no operator uses.
    """
    function = torch.autograd.Function
    original = vars(function)["apply"]

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is torch.utils.checkpoint.CheckpointFunction and _C.listening():
            return _without_checkpoint(*args)
        _follow((*args, *kwargs.values()))
        return _follow(original.__get__(None, cls)(*args, **kwargs))

    patches.set(function, "apply", classmethod(apply))
    patches.set(
        torch.autograd.function.BackwardCFunction,
        "saved_tensors",
        property(lambda context: _follow(_compat.saved_tensors.__get__(context))),
    )


def _without_checkpoint(function: Function, _preserve_rng_state: bool, *args: Any) -> Any:
    """A checkpoint changes no value. A reentrant one passes a gradient only if an input has one."""
    tracked = any(isinstance(x, torch.Tensor) and x.requires_grad for x in args)
    with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
        return function(*args)


def _no_recomputation(*_: Any, **__: Any) -> Iterator[None]:
    yield


def install(patches: Patches) -> None:
    patches.while_listening(*_compat.RUN_ENGINE, _run_engine)
    patches.while_listening(*_compat.MAKE_GRADS, unrecorded)
    _hook_functions(patches)
    for target in _compat.CHECKPOINT_GENERATORS:
        patches.while_listening(*target, _no_recomputation)


def trip(patches: Patches) -> None:
    # The seeds are made first in both grad and backward, which may fail under an exporter.
    patches.wrap(*_compat.MAKE_GRADS, tripwire)
    patches.wrap(*_compat.RUN_ENGINE, tripwire)
