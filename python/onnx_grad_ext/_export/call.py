"""What `torch.onnx.export` does once the package is imported."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import _compat
from .._base.patches import Function, Patches
from .._capture.capture import lock
from .._control.tripwires import Reroute
from .._options import disabled, settings
from . import faults, jit_graph, report
from . import model as onnx_model
from .choice import Declined, export_if_ordinary
from .lowering import lower, no_collections
from .request import Request, parse


@no_collections()
def _export(request: Request) -> Any:
    given = request.given
    storage = {name: given[name] for name in ("export_params", "keep_initializers_as_inputs")}
    if request.legacy:
        lowered, _ = lower(request)
        onnx_model.save_legacy(
            lowered["bare"] or lowered, given["f"], custom_opsets=given["custom_opsets"], **storage
        )
        return None
    with report.written(request) as page:
        lowered, recording = lower(request)
        page.describe(lowered, recording)
    program = onnx_model.to_onnx_program(lowered)
    if given["f"] is not None:
        stored = lowered["bare"] or lowered
        saved = program if stored is lowered else onnx_model.to_onnx_program(stored)
        onnx_model.save_program(
            saved, stored["weights"], given["f"], external_data=given["external_data"], **storage
        )
    return program


def _hooked(
    read: Callable[[Mapping[str, Any]], Request], own: Callable[[Request], Any], original: Function
) -> Function:
    signature = inspect.signature(original)

    def export(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not settings().enabled or isinstance(model, torch.export.ExportedProgram):
            return original(model, *args, **kwargs)
        bound = signature.bind(model, *args, **kwargs)
        bound.apply_defaults()
        request = read(bound.arguments)
        with lock, disabled():
            try:
                return export_if_ordinary(request, lambda: original(model, *args, **kwargs))
            except Reroute as reroute:
                declined = reroute.error if isinstance(reroute, Declined) else None
            try:
                with faults.reported():
                    return own(request)
            except Exception as error:
                if declined is None:
                    raise
                note = f"onnx_grad_ext has tried too: {error}"
            # From Python 3.11 on, a traceback shows these.
            declined.__notes__ = [*getattr(declined, "__notes__", ()), note]
            raise declined

    return export


def install() -> None:
    """These hooks last as long as the process."""
    permanent = Patches()
    for targets, read, own in (
        ([_compat.DEFAULT_EXPORT], functools.partial(parse, legacy=False), _export),
        (_compat.LEGACY_EXPORT, functools.partial(parse, legacy=True), _export),
        (_compat.LEGACY_GRAPH, jit_graph.parse, jit_graph.model_to_graph),
    ):
        for target in targets:
            permanent.wrap(*target, functools.partial(_hooked, read, own))
