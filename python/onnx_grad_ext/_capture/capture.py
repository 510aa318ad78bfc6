"""From a call of a model to a checked graph."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from .. import _C
from .._compat import pytree
from .._heap.kinds import is_uninitialised
from .._options import settings
from .._state.plan import Plan
from .._witness.job import Input, Job
from .recording import Recording
from .search import Search
from .signature import check_nesting

Result = TypeVar("Result")
#: Hooks are seen by all threads, so exports take turns.
lock = threading.RLock()


def modules_of(model: Any) -> dict[str, torch.nn.Module]:
    model = getattr(model, "__self__", model) if not isinstance(model, torch.nn.Module) else model
    return {"": model} if isinstance(model, torch.nn.Module) else {}


def capture(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    inputs: Sequence[Input],
    finish: Callable[[Recording], Result],
    *,
    output_names: Sequence[str] | None = None,
    modules: Mapping[str, torch.nn.Module] | None = None,
    state: str | Plan = "drop",
    check: bool | None = None,
    loops: bool = True,
    may_fix: bool = True,
    for_libtorch: bool = False,
) -> Result:
    """Records `model(*args, **kwargs)`.

    Args:
        inputs: From `signature.describe_inputs`. All other arguments are constants.
        finish: Makes the result from the recording, whose program is valid only during that call.
        modules: Whose parameters and buffers are named, by prefix. By default the model's.
        state: As the option of that name, or the plan that several methods share.
        check: Whether to call the witness. By default the option says.
        loops: Whether the graph may hold a loop.
        may_fix: Whether numbers and optional axes become constants where the model needs that.
        for_libtorch: Whether libtorch runs the result, not an ONNX runtime.
    """
    modules = modules_of(model) if modules is None else modules
    for module in (each for root in modules.values() for each in root.modules()):
        if is_uninitialised(module):
            raise _C.ExportError(
                f"cannot export this model: its {type(module).__name__} has no weights yet.\n"
                "Call the model once before the export."
            )
    check_nesting(settings().examples)
    job = Job(
        model, *pytree.tree_flatten((args, dict(kwargs))), inputs, modules, None, for_libtorch
    )
    check = settings().check if check is None else check
    unroll = settings().unroll if loops else None
    with lock:
        return Search(job, output_names, state, check, unroll, may_fix).run(finish)
