"""Runs a model once under the recorder, and leaves it as it was."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _C
from .._compat import pytree
from .._control import branches
from .._options import settings
from .._record import conversions, layers, numbers, origin, tensors
from .._record.patches import Patches
from .._record.snapshot import Snapshot, is_uninitialised, outside_random_state
from .._record.state import Plan, State
from . import hooks
from .signature import Input, check_nesting, complete_names, reject_hidden_tensors

#: Hooks are seen by all threads, so exports take turns.
lock = threading.RLock()


@dataclasses.dataclass
class Recording:
    #: Optimised and checked. It is only valid inside the `record` block.
    program: _C.Program
    output_names: list[str]
    #: What the model returned for the example. Its tensors and numbers are the outputs, in order.
    result: Any
    #: The state whose update no output holds.
    dropped: list[str]
    #: Library lines whose branch on a size is checked at run time.
    guards: list[str]
    #: Whether the model drew from the `random` module or from NumPy.
    drew_outside: bool
    plan: Plan


@contextlib.contextmanager
def named_modules(modules: Mapping[str, torch.nn.Module]) -> Iterator[None]:
    outer = origin.scopes.names
    origin.scopes.names = {
        id(module): name
        for prefix, root in modules.items()
        for name, module in root.named_modules(prefix=prefix)
    }
    try:
        yield
    finally:
        origin.scopes.names = outer


def modules_of(model: Any) -> dict[str, torch.nn.Module]:
    model = getattr(model, "__self__", model) if not isinstance(model, torch.nn.Module) else model
    return {"": model} if isinstance(model, torch.nn.Module) else {}


def _declare_inputs(leaves: list[Any], inputs: Sequence[Input]) -> None:
    """Replaces the inputs among `leaves` with copies, which the model is free to change."""
    for each in inputs:
        given = leaves[each.position]
        if each.is_number:
            dtype = torch.int64 if isinstance(given, int) else torch.float64
            copy = numbers.make_number(torch.tensor(given, dtype=dtype, device="cpu"))
        else:
            copy = tensors.fresh_copy(given)
        _C.add_input(copy, each.name, each.dynamic)
        leaves[each.position] = copy


def _output_tensors(result: Any, inputs: Mapping[int, str]) -> list[torch.Tensor]:
    check_nesting(result)
    leaves = [getattr(leaf, "source_tensor", leaf) for leaf in pytree.tree_leaves(result)]
    reject_hidden_tensors(leaves, "a result")
    unset = [inputs[id(x)] for x in tensors.needless_grad_reads.tensors if id(x) in inputs]
    if unset and any(leaf is None for leaf in leaves):
        raise _C.ExportError(
            f"cannot export this model: it returns the .grad of input '{unset[0]}', which is None "
            "because the example has requires_grad=False.\n"
            "Call requires_grad_() on the example, or on the input inside forward."
        )
    outputs = [torch.as_tensor(x) for x in leaves if isinstance(x, torch.Tensor | int | float)]
    if not outputs and settings().state != "io":
        raise _C.ExportError(
            "cannot export this model: it returns no tensor.\nReturn what the file should compute, "
            "or export a training step under onnx_grad_ext.options(state='io')."
        )
    return outputs


def _not_returned(state: Mapping[str, torch.Tensor], outputs: Sequence[torch.Tensor]) -> list[str]:
    if not state:
        return []
    returned = {(y.shape, y.data_ptr()) for y in outputs}
    return [name for name, x in state.items() if (x.shape, x.data_ptr()) not in returned]


@contextlib.contextmanager
def _record_once(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    inputs: Sequence[Input],
    output_names: Sequence[str] | None,
    modules: Mapping[str, torch.nn.Module],
    plan: Plan | None,
    shadowed: Sequence[conversions.Namespace],
) -> Iterator[Recording]:
    leaves, structure = pytree.tree_flatten((args, dict(kwargs)))
    with (
        lock,
        Snapshot(model, leaves[:], list(modules.values())) as snapshot,
        contextlib.closing(_C.Recorder(snapshot.journal, origin.locate, origin.instruction)),
    ):
        try:
            with Patches() as patches, named_modules(modules):
                for tensor in snapshot.tensors:
                    _C.watch(tensor)
                _declare_inputs(leaves, inputs)
                if plan is not None:
                    plan.create_optimizer_state()
                state = State(modules, snapshot.optimizers)
                state.declare(plan.names if plan else (), patches)
                args, kwargs = pytree.tree_unflatten(leaves, structure)
                hooks.install(patches)
                layers.uncompile(patches, snapshot.functions)
                conversions.shadow(patches, shadowed)
                patches.callback(_C.stop)
                random_state = outside_random_state()
                _C.start()
                result = model(*args, **kwargs)
                _C.stop()
                drew_outside = outside_random_state() != random_state
                outputs = _output_tensors(result, {id(leaves[x.position]): x.name for x in inputs})

            names = complete_names(
                output_names, [f"output_{i}" for i in range(len(outputs))], "output"
            )
            carried = plan.names if plan else []
            now = state.tensors()
            outputs += [now[name] for name in carried]
            names += [f"{name}.next" for name in carried]
            recorded = _C.finish(outputs, names)
            expected = [output.detach().clone() for output in outputs]
            dropped = _not_returned(state.changed(), outputs)
            next_plan = state.plan()
        finally:
            _C.roll_back()

        program = _C.optimise(recorded)
        if settings().check:
            _C.check_against_eager(program, expected)
        yield Recording(
            program,
            names,
            result,
            dropped,
            sorted(set(branches.guards.lines)),
            drew_outside,
            next_plan,
        )


@contextlib.contextmanager
def record(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    inputs: Sequence[Input],
    *,
    output_names: Sequence[str] | None = None,
    modules: Mapping[str, torch.nn.Module] | None = None,
    plan: Plan | None = None,
) -> Iterator[Recording]:
    """Records `model(*args, **kwargs)`.

    Args:
        inputs: From `signature.describe_inputs`. All other arguments are constants.
        modules: Whose parameters and buffers are named, by prefix. By default the model's.
        plan: The state to make inputs and outputs, from an earlier recording.
    """
    modules = modules_of(model) if modules is None else modules
    for module in (each for root in modules.values() for each in root.modules()):
        if is_uninitialised(module):
            raise _C.ExportError(
                f"cannot export this model: its {type(module).__name__} has no weights yet.\n"
                "Call the model once before the export."
            )
    once = functools.partial(_record_once, model, args, kwargs, inputs, output_names, modules, plan)
    with contextlib.ExitStack() as stack:
        origin.scopes.readers = {}
        try:
            recording = stack.enter_context(once(()))
        except _C.ExportError:
            if not origin.scopes.readers:
                raise
            recording = None
        yield recording or stack.enter_context(once(list(origin.scopes.readers.values())))


def warn_about(recording: Recording) -> None:
    """Says what the graph leaves out or assumes."""
    messages = []
    if recording.dropped:
        messages.append(
            f"forward changes {', '.join(recording.dropped)}, and the file drops that update. To "
            "make them inputs and outputs, export under onnx_grad_ext.options(state='io')."
        )
    if stale := [name for name in recording.program.weight_names if name.endswith(".grad")]:
        messages.append(
            f"{', '.join(stale)} held a gradient before the export, and the file adds to it as "
            "forward would. Call zero_grad() first if that is not meant."
        )
    if recording.guards:
        messages.append(
            f"library code branches on a dynamic size at {', '.join(recording.guards)}. The file "
            "fails at run time for sizes that would take the other branch."
        )
    if recording.drew_outside:
        messages.append(
            "forward draws from Python's or NumPy's random numbers, and the file keeps the "
            "example's. Use torch.rand and the like to draw in the graph."
        )
    for message in messages:
        warnings.warn(f"onnx_grad_ext: {message}", UserWarning, stacklevel=2)
