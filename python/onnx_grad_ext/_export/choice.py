"""Decides who exports a model: PyTorch's own exporter, or this package.

A plain run with tripwires decides, and is undone. PyTorch's exporter then gets an ordinary model
with nothing hooked. Only where that run leaves a doubt does the exporter itself run with them.
If it raises, this package tries.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _C, _compat
from .._base import environment, source
from .._base.patches import Patches
from .._capture import hooks
from .._capture.capture import capture, modules_of
from .._capture.signature import check_nesting
from .._control.tripwires import Attempt, Reroute, armed
from .._heap import threads
from .._heap.heap import Heap
from .._heap.kinds import is_uninitialised
from .._heap.snapshot import Snapshot
from .._options import settings
from .._record import autograd, script
from .._record.tensors import fresh_copy
from .._sandbox.run import sandboxed
from .._staging import operators
from . import notices
from .frozen import Calls, Frozen
from .lowering import no_collections
from .request import Request

_GRADIENTS = ("grad", "backward", "jacobian", "hessian", "jacrev", "jacfwd", "vjp", "jvp")


class Declined(Reroute):
    """PyTorch's own exporter has raised this error, and what it did to the model is undone."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclasses.dataclass
class _Seen:
    """What a plain run has shown, beyond its tripwires."""

    frozen: Frozen
    written: list[torch.Tensor]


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
def _run_plainly(request: Request, attempt: Attempt) -> _Seen | None:
    """None if the model has raised an error."""
    with contextlib.suppress(Exception):
        return _run_with_tripwires(request, attempt)
    return None


def _run_with_tripwires(request: Request, attempt: Attempt) -> _Seen:
    def arguments() -> Any:
        given = (request.args, request.kwargs)
        return _compat.pytree.tree_map_only(torch.Tensor, fresh_copy, given)

    roots = modules_of(request.model).values()
    weights = [x for root in roots for x in (*root.parameters(), *root.buffers())]
    with environment.quiet(), sandboxed(), _watched(request) as snapshot, request.mode():
        attempt.journal = snapshot.journal
        try:
            before = list(map(_compat.version_and_memory, weights))
            calls = Calls(request.model, arguments, snapshot)
            with environment.exporting(), Patches() as patches, armed(attempt):
                operators.install(patches)
                calls.first()
            attempt.names_a_gradient = _names_a_gradient(snapshot)
            # PyTorch's exporters do not see a write through `.data`.
            for weight, (version, memory) in zip(weights, before, strict=True):
                version_now, memory_now = _compat.version_and_memory(weight)
                is_written = snapshot.journal.was_written(weight) or memory_now != memory
                attempt.tripped |= is_written and version is not None and version_now == version
            written = list(filter(snapshot.journal.was_written, snapshot.heap.tensors))
            if not attempt.tripped:
                with contextlib.suppress(Exception), environment.exporting(), Patches() as patches:
                    operators.install(patches)
                    calls.second(traces=request.legacy)
            return _Seen(calls.frozen, written)
        finally:
            snapshot.restore()


@threads.watched()
def _stock_alone(request: Request, stock: Callable[[], Any], seen: _Seen) -> Any:
    """If the model reads a tensor's value, PyTorch may well fail, and print its graph for that."""
    with _compat.no_torch_function():
        heap = Heap(request.model, request.args, request.kwargs)
    copies = [(x, x.detach().clone()) for x in seen.written]
    is_held = seen.frozen.has_read and not request.legacy
    output: environment.Output = []
    try:
        with environment.holding_output() if is_held else contextlib.nullcontext(output) as output:
            result = stock()
    except OSError:
        raise
    except Exception as error:
        heap.restore()
        for tensor, copy in copies:
            tensor.data.copy_(copy)
        raise Declined(error) from None
    for emit in output:
        emit()
    return result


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
    seen = None if is_lazy else _run_plainly(request, plain)
    if seen and plain.names_a_gradient and not plain.tripped:
        _record_other_sides(request, sides)
    if plain.tripped or sides.tripped:
        raise Reroute
    try:
        if seen and not plain.doubtful:
            result = _stock_alone(request, stock, seen)
        else:
            result = _try_stock(request, stock, second)
    except Exception as error:
        has_run = _run_plainly(request, plain) if is_lazy else seen
        if plain.tripped or plain.doubtful:
            raise Reroute from None
        if has_run and not isinstance(error, OSError):
            raise Declined(error) from None
        raise
    notices.warn(seen.frozen.messages(traces=request.legacy) if seen else [])
    return result
