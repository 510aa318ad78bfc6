"""torch.cond, while_loop and scan, without the compiler that PyTorch runs their functions through.

A recording stages `while_loop` and `scan` as loops. A plain run gives them to PyTorch's own
kernels, so the witness does not repeat a mistake of the recording. `scan` checks and arranges its
arguments itself: only the operator that it then calls is replaced.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .._base import session
from .._base.patches import Function, Patches, paused
from .._compat import pytree
from . import loops, runs
from .steps import Steps, as_long_as


def _cond(pred: Any, true_fn: Function, false_fn: Function, operands: Any = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _while_loop(cond_fn: Function, body_fn: Function, carried: Any, _: Any) -> Any:
    # Also without a step, the results are new tensors.
    state = {"carried": pytree.tree_map_only(torch.Tensor, torch.clone, carried)}

    def step(_: Any) -> None:
        state["carried"] = body_fn(*state["carried"])

    loops.without_source(as_long_as(lambda: cond_fn(*state["carried"])), step)
    return state["carried"]


def _scan(combine_fn: Function, init: Any, xs: Any) -> Any:
    def first_results() -> Any:
        with torch.no_grad():
            return combine_fn(*init, *map(_compat.first_row_or_zeros, xs))[len(init) :]

    with paused():
        columns: list[Any] = [None if leaf is None else [] for leaf in first_results()]
    state = {"carry": tuple(init)}

    def step(rows: Any) -> None:
        results = combine_fn(*state["carry"], *rows)
        state["carry"] = results[: len(init)]
        for column, leaf in zip(columns, results[len(init) :], strict=True):
            if column is not None:
                column.append(leaf)

    loops.without_source(Steps(len(xs[0]), lambda i: [x[i] for x in xs]), step)
    if [] in columns:
        stacks = [None if x is None else x.new_zeros(0, *x.shape) for x in first_results()]
    else:
        stacks = [
            None if x is None else runs.stack(x) if runs.has_run(x) else torch.stack(x)
            for x in columns
        ]
    return *state["carry"], *stacks


class _Flattened:
    """A step that gives a flat tuple, and notes the structure, as PyTorch's compiler does."""

    #: For snapshots, which leave the structure as a trial has found it.
    holds = ("function",)

    def __init__(self, function: Function) -> None:
        self.function = function
        self.structure: Any = None

    def __call__(self, *leaves: Any) -> tuple[Any, ...]:
        results, self.structure = pytree.tree_flatten(self.function(*leaves))
        return tuple(results)


def _call_while_loop(cond_fn: Function, body_fn: Function, carried_inputs: Any) -> Any:
    leaves, structure = pytree.tree_flatten(tuple(carried_inputs))

    def on_leaves(function: Function) -> Function:
        return lambda *given: function(*pytree.tree_unflatten(given, structure))

    kernel = _while_loop if session.is_open() else _compat.while_loop_kernel
    step = _Flattened(on_leaves(body_fn))
    results = kernel(on_leaves(cond_fn), step, tuple(leaves), ())
    return pytree.tree_unflatten(results, step.structure or structure)


def _call_scan(_: Any, combine_fn: Function, init: Any, xs: Any, *__: Any, **___: Any) -> Any:
    kernel = _scan if session.is_open() else _compat.scan_kernel
    step = _Flattened(combine_fn)
    results = kernel(step, init, xs)
    return pytree.tree_unflatten(results, step.structure)


def install(patches: Patches) -> None:
    thread = threading.get_ident()

    def on_this_thread(replacement: Function) -> Callable[[Function], Function]:
        return lambda original: (
            lambda *a, **k: (replacement if threading.get_ident() == thread else original)(*a, **k)
        )

    patches.divert(torch.cond, on_this_thread(_cond))
    patches.divert(_compat.while_loop, on_this_thread(_call_while_loop))
    patches.wrap(*_compat.CALL_SCAN, on_this_thread(_call_scan))
