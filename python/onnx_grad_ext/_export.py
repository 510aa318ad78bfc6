"""What `torch.onnx.export` does once the package is imported.

PyTorch's own exporter always starts. Only if the model turns out to need this package is that
attempt undone, and the model recorded. So other models export exactly as without the import.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from . import _C, _model, _symbolics
from ._hooks import all as hooks
from ._hooks import entry
from ._hooks.patches import Function, Patches, Reroute, attempt
from ._hooks.tensors import fresh_copy
from ._options import disabled, settings
from ._recording import Recording, lock, modules_of, named_modules, record, warn_about
from ._signature import Input, axis_names, describe_inputs, in_parameter_order
from ._snapshot import undoable

_OLDEST_OPSET = 9


@dataclasses.dataclass
class _Request:
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: All arguments of the exporter, by name.
    given: Mapping[str, Any]
    legacy: bool

    @contextlib.contextmanager
    def mode(self) -> Iterator[None]:
        """dynamo=False sets the training mode that it is asked for."""
        wanted = getattr(self.given.get("training"), "name", "PRESERVE")
        modules = list(self.model.modules()) if isinstance(self.model, torch.nn.Module) else []
        before = [getattr(module, "training", None) for module in modules]
        if wanted != "PRESERVE" and modules and before[0] is not None:
            self.model.train(wanted == "TRAINING")
        try:
            yield
        finally:
            for module, training in zip(modules, before, strict=True):
                if training is not None:
                    module.training = training


def _parse(given: Mapping[str, Any], legacy: bool) -> _Request:
    args, kwargs = given["args"], given["kwargs"]
    args = (
        tuple(args) if isinstance(args, tuple) or (legacy and isinstance(args, list)) else (args,)
    )
    if kwargs is None and args and type(args[-1]) is dict:
        # Both exporters read a last dict as keyword arguments.
        args, kwargs = args[:-1], args[-1]
    return _Request(given["model"], args, dict(kwargs or {}), given, legacy)


def _needs_us_after_all(request: _Request) -> bool:
    """PyTorch's attempt may fail before it reaches a tripwire. A plain run shows if it has one."""
    args, kwargs = entry.pytree.tree_map_only(
        torch.Tensor, fresh_copy, (request.args, request.kwargs)
    )
    try:
        with contextlib.suppress(Exception), request.mode(), attempt(probe=True):
            request.model(*args, **kwargs)
    except Reroute:
        return True
    return False


def _try_stock(request: _Request, stock: Callable[[], Any]) -> Any:
    """PyTorch's own result. Raises Reroute, with all undone, if the model needs this package."""
    with (
        undoable(request.model, request.args, request.kwargs, entry.global_module_hooks()) as undo,
        named_modules(modules_of(request.model)),
        Patches() as patches,
    ):
        hooks.trip(patches)
        try:
            with request.mode() if request.legacy else contextlib.nullcontext(), attempt():
                return stock()
        except Reroute:
            undo()
            raise
        except Exception:
            undo()
            needed = _needs_us_after_all(request)
            undo()
            if needed:
                raise Reroute from None
            raise


def _opset(request: _Request) -> int:
    import onnx

    opset: int = request.given["opset_version"] or entry.DEFAULT_OPSET
    newest = onnx.defs.onnx_opset_version()
    if not _OLDEST_OPSET <= opset <= newest:
        raise _C.ExportError(
            f"cannot export this model: opset_version={opset} is not supported.\n"
            f"Use an opset from {_OLDEST_OPSET} to {newest}."
        )
    return opset


def _fixed(inputs: list[Input]) -> list[Input]:
    """The same inputs, less all that was only dynamic if possible."""
    return [
        Input(x.position, x.name, {a: n for a, n in x.dynamic.items() if a not in x.optional})
        for x in inputs
        if not x.is_number
    ]


def _lower(request: _Request, inputs: list[Input], opset: int) -> Any:
    recorded = functools.partial(
        record,
        request.model,
        request.args,
        request.kwargs,
        inputs,
        output_names=request.given["output_names"],
    )
    plan = None
    if settings().state == "io":
        with recorded() as first:
            plan = first.plan
    with recorded(plan=plan) as recording:
        for each in inputs:
            if each.is_number:
                recording.program.drop_unused_input(each.name)
        lowered = _C.lower(recording.program, opset, settings().portable)
        _name_output_axes(lowered, recording, request.given["dynamic_axes"] or {})
        warn_about(recording)
        if request.given["verbose"]:
            print(recording.program)
    return lowered


def _name_output_axes(lowered: Any, recording: Recording, dynamic_axes: Mapping[str, Any]) -> None:
    for name, (_, _, shape) in zip(
        recording.output_names, lowered["graph"]["outputs"], strict=True
    ):
        for axis, axis_name in axis_names(name, dynamic_axes.get(name, {})).items():
            if -len(shape) <= axis < len(shape):
                shape[axis] = axis_name


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """A large graph makes many small objects, and each full collection walks all of PyTorch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_no_collections()
def _export(request: _Request) -> Any:
    given = request.given
    opset = _opset(request)
    if request.legacy:
        request.kwargs = in_parameter_order(request.model, request.args, request.kwargs)
    inputs = describe_inputs(
        request.model,
        request.args,
        request.kwargs,
        input_names=given["input_names"],
        dynamic_axes=given["dynamic_axes"],
        dynamic_shapes=given.get("dynamic_shapes"),
        numbers=request.legacy,
    )
    with request.mode(), _symbolics.translations(given.get("custom_translation_table")):
        try:
            lowered = _lower(request, inputs, opset)
        except _C.ExportError:
            if _fixed(inputs) == inputs:
                raise
            lowered = _lower(request, _fixed(inputs), opset)

    storage = {name: given[name] for name in ("export_params", "keep_initializers_as_inputs")}
    if request.legacy:
        _model.save_legacy(lowered, given["f"], custom_opsets=given["custom_opsets"], **storage)
        return None
    program = _model.to_onnx_program(lowered)
    if given["f"] is not None:
        _model.save_program(program, given["f"], external_data=given["external_data"], **storage)
    return program


def _is_ours_from_the_start(model: Any) -> bool:
    return settings().state == "io" or settings().portable or hooks.needs_us(model)


def _exporter(legacy: bool, original: Function) -> Function:
    signature = inspect.signature(original)

    def export(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not settings().enabled or isinstance(model, torch.export.ExportedProgram):
            return original(model, *args, **kwargs)
        bound = signature.bind(model, *args, **kwargs)
        bound.apply_defaults()
        request = _parse(bound.arguments, legacy)
        with lock, disabled():
            if not _is_ours_from_the_start(model):
                with contextlib.suppress(Reroute):
                    return _try_stock(request, lambda: original(model, *args, **kwargs))
            return _export(request)

    return export


def install() -> None:
    entry.hook_exporters(functools.partial(_exporter, True), functools.partial(_exporter, False))
