"""From the arguments of an export call to an ONNX model as plain data."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .. import _C, _compat
from .._capture import ranges
from .._capture.capture import capture, modules_of
from .._capture.recording import Recording
from .._capture.signature import axis_names
from .._options import settings
from .._witness.job import Input
from . import notices, symbolics
from .model import Lowered, to_onnx_program
from .request import Request
from .verify import run_beside_graph

_OLDEST_OPSET = 9
# The CUDA provider of ONNX Runtime 1.24 and earlier lacks several kernels at later opsets.
_OPSET_FOR_GPUS = 18


def _opset(request: Request) -> int:
    import onnx

    default = _OPSET_FOR_GPUS if settings().target == "gpu" else _compat.DEFAULT_OPSET
    opset: int = request.given["opset_version"] or default
    newest = onnx.defs.onnx_opset_version()
    if not _OLDEST_OPSET <= opset <= newest:
        raise _C.ExportError(
            f"cannot export this model: opset_version={opset} is not supported.\n"
            f"Use an opset from {_OLDEST_OPSET} to {newest}."
        )
    return opset


def _name_output_axes(lowered: Any, dynamic_axes: Mapping[str, Any]) -> None:
    for name, _, shape in lowered["graph"]["outputs"]:
        for axis, axis_name in axis_names(name, dynamic_axes.get(name)).items():
            if -len(shape) <= axis < len(shape) and isinstance(axis_name, str):
                shape[axis] = axis_name


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """A large graph makes many small objects, and each full collection walks all of PyTorch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _finish(request: Request, recording: Recording) -> tuple[Lowered, Recording]:
    given, inputs = request.given, list(recording.inputs)
    target = _opset(request), settings().portable, settings().target == "gpu"
    if given.get("verify"):
        whole = _C.lower(recording.program, *target)
        run_beside_graph(to_onnx_program(whole), recording)
    sharing = request.share(inputs, recording) if request.share else None
    recording.program.drop_unused_inputs(
        {*recording.unused, *(each.name for each in inputs if each.is_number)}
    )

    def lowered_with(weights: _C.Weights) -> Lowered:
        made = _C.lower(recording.program, *target, weights, sharing)
        _name_output_axes(made, given["dynamic_axes"] or {})
        return made

    is_bare = not given.get("export_params", True)
    is_open = is_bare or sharing or given.get("keep_initializers_as_inputs")
    lowered = lowered_with(_C.Weights.REPLACEABLE if is_open else _C.Weights.STORED)
    lowered["bare"] = lowered_with(_C.Weights.FED) if is_bare and lowered["state"] else None
    declared = [name for name, _, _ in lowered["graph"]["inputs"]]
    request.check_axis_keys([*declared, *recording.output_names])
    said = notices.about_guards(recording) + notices.about_state(recording, is_asked=bool(sharing))
    lowered["warnings"] = said + lowered["warnings"] + request.ignored_arguments()
    if given["verbose"]:
        print(recording.program)
    return lowered, recording


def lower(request: Request, translated: Collection[str] = ()) -> tuple[Lowered, Recording]:
    """The symbolic functions of the operators in `translated` count even if those have a rule."""
    lowered, recording = lower_quietly(request, translated)
    notices.warn(lowered["warnings"])
    return lowered, recording


def lower_quietly(request: Request, translated: Collection[str] = ()) -> tuple[Lowered, Recording]:
    _opset(request)
    inputs = request.describe_inputs()
    leaves = _compat.pytree.tree_leaves((request.args, request.kwargs))
    ranges.check_example(inputs, [leaves[each.position] for each in inputs])
    table = request.given.get("custom_translation_table")
    with symbolics.translations(table, translated):
        return _captured(request, inputs)


def _captured(request: Request, inputs: list[Input]) -> tuple[Lowered, Recording]:
    """dynamo=False asks for evaluation mode by default, which is not meant for a training step."""
    roots = modules_of(request.model if request.owner is None else request.owner)
    is_switched = getattr(request.given.get("training"), "name", "") == "EVAL" and any(
        getattr(module, "training", False) for root in roots.values() for module in root.modules()
    )

    def finish(recording: Recording) -> tuple[Lowered, Recording] | None:
        return None if is_switched and recording.trains else _finish(request, recording)

    with request.mode():
        made = capture(
            request.model,
            request.args,
            request.kwargs,
            inputs,
            finish,
            output_names=request.given["output_names"],
            modules=roots,
            state=request.plan or settings().state,
            check=request.given.get("verify") or None,
        )
    if made is None:
        request.given = {**request.given, "training": None}
    return made or _captured(request, inputs)
