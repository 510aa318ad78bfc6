"""Who exports a model: PyTorch's own exporter, or this package.

A plain run with tripwires decides, and is undone. PyTorch's exporter then gets an ordinary model
with nothing hooked. Only where that run leaves a doubt does the exporter itself run with them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _C, _compat
from .._base import environment, origin, source
from .._base.patches import Patches
from .._capture import hooks
from .._capture.capture import capture, modules_of
from .._capture.signature import check_nesting
from .._control.tripwires import Attempt, Reroute, armed
from .._heap.heap import is_uninitialised
from .._heap.snapshot import Snapshot
from .._options import settings
from .._record import autograd, script
from .._record.tensors import fresh_copy
from .._sandbox.run import sandboxed
from .._staging import operators
from .lowering import no_collections
from .request import Request

_GRADIENTS = ("grad", "backward", "jacobian", "hessian", "jacrev", "jacfwd", "vjp", "jvp")


def _modules(request: Request) -> list[torch.nn.Module]:
    return [module for root in modules_of(request.model).values() for module in root.modules()]


@contextlib.contextmanager
def _watched(request: Request) -> Iterator[Snapshot]:
    given = request.given["args"], request.given["dynamic_axes"]
    with (
        Snapshot(request.model, request.kwargs, *given, _compat.global_module_hooks()) as snapshot,
        contextlib.closing(_C.Observer(False, snapshot.meet, None)),
        Patches() as patches,
    ):
        hooks.trip(patches)
        yield snapshot


def _names_a_gradient(snapshot: Snapshot) -> bool:
    """Whether the code that has run, or a function that it names, might take a gradient."""
    running = {each for code in snapshot.running for each in source.codes_in(code)}
    names = {name for code in running for name in code.co_names}
    named = (code for code in snapshot.heap.codes if code.co_name in names - {"__init__"})
    names.update(n for code in named for each in source.codes_in(code) for n in each.co_names)
    return not names.isdisjoint(_GRADIENTS)


def _record_other_sides(request: Request, attempt: Attempt) -> None:
    """Only a recording reaches the sides that other inputs, or later calls, take."""
    own = dataclasses.replace(request)
    with contextlib.suppress(Exception), Patches() as patches, own.mode(), armed(attempt):
        autograd.trip(patches)
        inputs = own.describe_inputs()
        call = own.model, own.args, own.kwargs, inputs
        guards = capture(
            *call, lambda made: made.guards, state=settings().state, check=False, may_fix=False
        )
        # A side that a guard shuts out has not been seen, and may hold the gradient.
        attempt.tripped |= any(not guard.fixes_a_size for guard in guards)


@no_collections()
def _run_plainly(request: Request, attempt: Attempt) -> bool:
    """Whether the model has run without an error."""
    with contextlib.suppress(Exception):
        _run_with_tripwires(request, attempt)
        return True
    return False


def _run_with_tripwires(request: Request, attempt: Attempt) -> None:
    roots = modules_of(request.model).values()
    weights = [x for root in roots for x in (*root.parameters(), *root.buffers())]
    with environment.quiet(), sandboxed(), _watched(request) as snapshot, request.mode():
        attempt.journal = snapshot.journal
        try:
            before = list(map(_compat.version_and_memory, weights))
            given = (request.args, request.kwargs)
            args, kwargs = _compat.pytree.tree_map_only(torch.Tensor, fresh_copy, given)
            with environment.exporting(), Patches() as patches, armed(attempt):
                operators.install(patches)
                origin.call_model(request.model, args, kwargs)
            attempt.names_a_gradient = _names_a_gradient(snapshot)
            # PyTorch's exporters do not see a write through `.data`.
            for weight, (version, memory) in zip(weights, before, strict=True):
                version_now, memory_now = _compat.version_and_memory(weight)
                is_written = snapshot.journal.was_written(weight) or memory_now != memory
                attempt.tripped |= is_written and version is not None and version_now == version
        finally:
            snapshot.restore()


def _try_stock(request: Request, stock: Callable[[], Any], attempt: Attempt) -> Any:
    result, level = None, logging.root.manager.disable
    with _watched(request) as snapshot:
        try:
            logging.disable(logging.CRITICAL)
            mode = request.mode() if request.legacy else contextlib.nullcontext()
            with environment.holding_output() as output, mode, armed(attempt):
                result = stock()
        except Exception:
            snapshot.restore()
            raise
        finally:
            logging.disable(level)
        if attempt.tripped:
            snapshot.restore()
            raise Reroute
    for emit in output:
        emit()
    return result


def export_if_ordinary(request: Request, stock: Callable[[], Any]) -> Any:
    """PyTorch's own result. Raises Reroute, with all undone, if the model needs this package."""
    if (
        settings().always
        or settings().state == "io"
        or settings().portable
        or settings().target == "gpu"
        or script.needs_us(request.model)
    ):
        raise Reroute
    check_nesting((request.args, request.kwargs))
    modules = _modules(request)
    plain, sides, second = (Attempt(None, request.legacy, set(map(id, modules))) for _ in range(3))
    # A first call gives a lazy module its weights, which cannot be undone. So it comes last.
    is_lazy = any(map(is_uninitialised, modules))
    has_run = not is_lazy and _run_plainly(request, plain)
    if has_run and plain.names_a_gradient and not plain.tripped:
        _record_other_sides(request, sides)
    if plain.tripped or sides.tripped:
        raise Reroute
    if has_run and not plain.doubtful:
        return stock()
    try:
        return _try_stock(request, stock, second)
    except Exception:
        if is_lazy:
            _run_plainly(request, plain)
        if plain.tripped or plain.doubtful:
            raise Reroute from None
        raise
