"""What `torch.onnx.export` does once the package is imported.

PyTorch's own exporter always starts. Only if the model turns out to need this package is that
attempt undone, and the model recorded. So other models export exactly as without the import.
"""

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
from .._record.patches import Function, Patches, Reroute, attempt
from .._record.snapshot import Snapshot, undone
from .._record.tensors import fresh_copy
from . import hooks, symbolics
from . import model as onnx_model
from .recording import Recording, lock, modules_of, named_modules, record, warn_about
from .request import Request, parse
from .signature import Input, axis_names, check_nesting

_OLDEST_OPSET = 9


def _roots(request: Request) -> tuple[Any, ...]:
    """What a run of the model, or PyTorch's exporter, may change."""
    given = request.given["args"], request.given["dynamic_axes"]
    return request.model, request.kwargs, *given, _compat.global_module_hooks()


def _needs_us_after_all(request: Request) -> bool:
    """PyTorch's attempt may fail before it reaches a tripwire. A plain run shows if it has one."""
    check_nesting((request.args, request.kwargs))
    args, kwargs = _compat.pytree.tree_map_only(
        torch.Tensor, fresh_copy, (request.args, request.kwargs)
    )
    try:
        with (
            undone(*_roots(request)),
            contextlib.suppress(Exception),
            request.mode(),
            attempt(probe=True),
        ):
            request.model(*args, **kwargs)
    except Reroute:
        return True
    return False


def _try_stock(request: Request, stock: Callable[[], Any]) -> Any:
    """PyTorch's own result. Raises Reroute, with all undone, if the model needs this package."""
    with (
        Snapshot(*_roots(request)) as before,
        named_modules(modules_of(request.model)),
        Patches() as patches,
    ):
        hooks.trip(patches)
        try:
            with request.mode() if request.legacy else contextlib.nullcontext(), attempt():
                return stock()
        except Reroute:
            before.restore()
            raise
        except Exception:
            before.restore()
            if _needs_us_after_all(request):
                raise Reroute from None
            raise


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


def _lower(request: Request, inputs: list[Input], opset: int) -> Any:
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
        declared = [name for name, _, _ in lowered["graph"]["inputs"]]
        request.check_axis_keys([*declared, *recording.output_names])
        _name_output_axes(lowered, recording, request.given["dynamic_axes"] or {})
        warn_about(recording)
        if request.given["verbose"]:
            print(recording.program)
    return lowered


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
        try:
            lowered = _lower(request, inputs, opset)
        except _C.ExportError:
            if _fixed(inputs) == inputs:
                raise
            lowered = _lower(request, _fixed(inputs), opset)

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


def _is_ours_from_the_start(model: Any) -> bool:
    return settings().state == "io" or settings().portable or hooks.needs_us(model)


def _exporter(legacy: bool, original: Function) -> Function:
    signature = inspect.signature(original)

    def export(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not settings().enabled or isinstance(model, torch.export.ExportedProgram):
            return original(model, *args, **kwargs)
        bound = signature.bind(model, *args, **kwargs)
        bound.apply_defaults()
        request = parse(bound.arguments, legacy)
        with lock, disabled():
            if not _is_ours_from_the_start(model):
                with contextlib.suppress(Reroute):
                    return _try_stock(request, lambda: original(model, *args, **kwargs))
            return _export(request)

    return export


def install() -> None:
    """These two hooks last as long as the process."""
    permanent = Patches()
    permanent.wrap(*_compat.LEGACY_EXPORT, functools.partial(_exporter, True))
    permanent.wrap(*_compat.DEFAULT_EXPORT, functools.partial(_exporter, False))
