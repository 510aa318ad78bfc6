"""What `torch.onnx.export` does once the package is imported."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .. import _C, _compat
from .._options import disabled, settings
from .._record.patches import Function, Patches
from .._record.tripwires import Reroute
from . import model as onnx_model
from . import notices, symbolics
from .capture import capture, lock
from .choice import export_if_ordinary
from .recording import Guard, Recording
from .request import Request, parse
from .signature import Input, axis_names
from .verify import run_beside_graph

_OLDEST_OPSET = 9


def _opset(request: Request) -> int:
    import onnx

    opset: int = request.given["opset_version"] or _compat.DEFAULT_OPSET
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


def _lower(
    request: Request, inputs: list[Input], opset: int, rejects: Callable[[Guard], bool]
) -> Any:
    """None if the graph has a guard that is rejected."""
    given = request.given
    with capture(
        request.model,
        request.args,
        request.kwargs,
        inputs,
        output_names=given["output_names"],
        state=settings().state,
        check=given.get("verify") or None,
    ) as recording:
        if any(map(rejects, recording.guards)):
            return None
        if given.get("verify"):
            whole = _C.lower(recording.program, opset, settings().portable)
            run_beside_graph(onnx_model.to_onnx_program(whole), recording)
        recording.program.drop_unused_inputs(
            {*recording.unused, *(each.name for each in inputs if each.is_number)}
        )
        lowered = _C.lower(recording.program, opset, settings().portable)
        declared = [name for name, _, _ in lowered["graph"]["inputs"]]
        request.check_axis_keys([*declared, *recording.output_names])
        _name_output_axes(lowered, recording, given["dynamic_axes"] or {})
        notices.warn(notices.about_guards(recording) + notices.about_state(recording))
        if given["verbose"]:
            print(recording.program)
    return lowered


def _lower_freely(request: Request, inputs: list[Input], opset: int) -> Any:
    """What may be fixed stays free only if that costs the file no generality."""
    has_numbers = any(each.is_number for each in inputs)
    if _fixed(inputs) != inputs:
        with contextlib.suppress(_C.ExportError):
            if lowered := _lower(request, inputs, opset, lambda x: has_numbers or x.fixes_a_size):
                return lowered
    return _lower(request, _fixed(inputs), opset, lambda _: False)


def _name_output_axes(lowered: Any, recording: Recording, dynamic_axes: Mapping[str, Any]) -> None:
    for name, (_, _, shape) in zip(
        recording.output_names, lowered["graph"]["outputs"], strict=True
    ):
        for axis, axis_name in axis_names(name, dynamic_axes.get(name)).items():
            if -len(shape) <= axis < len(shape) and isinstance(axis_name, str):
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
def _export(request: Request) -> Any:
    given = request.given
    opset = _opset(request)
    inputs = request.describe_inputs()
    with request.mode(), symbolics.translations(given.get("custom_translation_table")):
        lowered = _lower_freely(request, inputs, opset)

    storage = {name: given[name] for name in ("export_params", "keep_initializers_as_inputs")}
    if request.legacy:
        onnx_model.save_legacy(lowered, given["f"], custom_opsets=given["custom_opsets"], **storage)
        return None
    program = onnx_model.to_onnx_program(lowered)
    if given["f"] is not None:
        onnx_model.save_program(
            program, lowered["weights"], given["f"], external_data=given["external_data"], **storage
        )
    return program


def _exporter(legacy: bool, original: Function) -> Function:
    signature = inspect.signature(original)

    def export(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not settings().enabled or isinstance(model, torch.export.ExportedProgram):
            return original(model, *args, **kwargs)
        bound = signature.bind(model, *args, **kwargs)
        bound.apply_defaults()
        request = parse(bound.arguments, legacy)
        with lock, disabled():
            with contextlib.suppress(Reroute):
                return export_if_ordinary(request, lambda: original(model, *args, **kwargs))
            return _export(request)

    return export


def install() -> None:
    """These two hooks last as long as the process."""
    permanent = Patches()
    for target in _compat.LEGACY_EXPORT:
        permanent.wrap(*target, functools.partial(_exporter, True))
    permanent.wrap(*_compat.DEFAULT_EXPORT, functools.partial(_exporter, False))
