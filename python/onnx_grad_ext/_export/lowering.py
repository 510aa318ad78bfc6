"""From the arguments of an export call to an ONNX model as plain data."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .. import _C, _compat
from .._options import settings
from . import notices, ranges, symbolics
from .capture import capture, modules_of
from .model import Lowered, to_onnx_program
from .recording import Recording
from .request import Request
from .signature import Input, axis_names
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


def _fixed(inputs: list[Input], axes: Collection[str] | None = None) -> list[Input]:
    """Fixes these of the axes that may be fixed. By default all of them, and the numbers too."""

    def stays(each: Input, axis: int, name: str) -> bool:
        return axis not in each.optional or (axes is not None and name not in axes)

    return [
        dataclasses.replace(x, dynamic={a: n for a, n in x.dynamic.items() if stays(x, a, n)})
        for x in inputs
        if axes is not None or not x.is_number
    ]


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


def _finish(request: Request, inputs: list[Input], recording: Recording) -> Lowered:
    given = request.given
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
    return lowered


def _recorded(
    request: Request, inputs: list[Input]
) -> contextlib.AbstractContextManager[Recording]:
    return capture(
        request.model,
        request.args,
        request.kwargs,
        inputs,
        output_names=request.given["output_names"],
        modules=None if request.owner is None else modules_of(request.owner),
        state=request.plan or settings().state,
        check=request.given.get("verify") or None,
    )


def _serves(request: Request, inputs: list[Input]) -> bool:
    with contextlib.suppress(_C.ExportError), _recorded(request, inputs):
        return True
    return False


def _free_one_by_one(request: Request, inputs: list[Input]) -> list[Input]:
    """For a refusal, which does not say which axis is to blame."""
    fixed = {name for x in inputs for axis, name in x.dynamic.items() if axis in x.optional}
    if len(fixed) > 1 and _serves(request, _fixed(inputs)):
        for name in sorted(fixed):
            fixed -= {name} if _serves(request, _fixed(inputs, fixed - {name})) else set()
    return _fixed(inputs, fixed)


def _lower_freely(request: Request, inputs: list[Input]) -> tuple[Lowered, Recording]:
    """What may be fixed stays free only if that costs the file no generality."""
    while True:
        plainer = [x for x in inputs if not x.is_number]
        try:
            with _recorded(request, inputs) as recording:
                if plainer == inputs or not recording.guards:
                    guards = [guard for guard in recording.guards if guard.fixes_a_size]
                    plainer = _fixed(inputs, {name for guard in guards for name in guard.axes})
                if plainer == inputs:
                    return _finish(request, inputs, recording), recording
        except _C.ExportError:
            if _fixed(inputs) == inputs:
                raise
            plainer = plainer if plainer != inputs else _free_one_by_one(request, inputs)
            plainer = plainer if plainer != inputs else _fixed(inputs)
        inputs = plainer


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
    with request.mode(), symbolics.translations(table, translated):
        return _lower_freely(request, inputs)
