"""torch.cond, while_loop and scan, as the Python that they stand for.

PyTorch's own run their functions through its compiler, where nothing can be followed.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import _C, _compat
from .._compat import pytree
from .._record import origin, session
from .._record.patches import Function, Patches
from . import loops, runs
from .items import UNSET
from .rewrite import GO_ON
from .steps import Steps, as_long_as


def _loop(steps: Steps, step: Callable[[Any], None]) -> None:
    frame = next(origin.frames())
    site = frame.f_code.co_filename, frame.f_lineno, -1, "loop"
    sites = session.current().sites if _C.listening() else None
    if sites and sites.is_on and site not in sites.rejected:
        sites.staged.add(site)
    loops.loop(site, steps, lambda item: (step(item) or GO_ON, UNSET), (), ())  # type: ignore[func-returns-value]


def _cond(pred: Any, true_fn: Function, false_fn: Function, operands: Any = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _while_loop(cond_fn: Function, body_fn: Function, carried_inputs: Any) -> Any:
    state = {"carried": tuple(carried_inputs)}

    def step(_: Any) -> None:
        state["carried"] = tuple(body_fn(*state["carried"]))

    _loop(as_long_as(lambda: cond_fn(*state["carried"])), step)
    return state["carried"]


def _scan(combine_fn: Function, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False) -> Any:
    xs = pytree.tree_map(lambda x: (x.flip(dim) if reverse else x).movedim(dim, 0), xs)

    def rows(i: Any) -> Any:
        return pytree.tree_map(lambda x: x[i], xs)

    # The first step shows what there is to collect. PyTorch's scan needs one too.
    carry, first = combine_fn(init, rows(0))
    leaves, structure = pytree.tree_flatten(first)
    state, columns = {"carry": carry}, [[leaf] for leaf in leaves]

    def step(row: Any) -> None:
        state["carry"], result = combine_fn(state["carry"], row)
        for column, leaf in zip(columns, pytree.tree_leaves(result), strict=True):
            column.append(leaf)

    _loop(Steps(len(pytree.tree_leaves(xs)[0]) - 1, lambda i: rows(i + 1)), step)
    stacks = [runs.stacked(x) if runs.has_run(x) else torch.stack(x) for x in columns]
    stacks = [x.flip(0) if reverse else x for x in stacks]
    stacks = [x.movedim(0, dim) if dim < x.dim() else x for x in stacks]
    return state["carry"], pytree.tree_unflatten(stacks, structure)


def install(patches: Patches) -> None:
    thread = threading.get_ident()

    def on_this_thread(replacement: Function) -> Callable[[Function], Function]:
        return lambda original: (
            lambda *a, **k: (replacement if threading.get_ident() == thread else original)(*a, **k)
        )

    replacements: list[Function] = [_cond, _while_loop, _scan]
    for function, replacement in zip(_compat.CONTROL_FLOW, replacements, strict=True):
        patches.divert(function, on_this_thread(replacement))
