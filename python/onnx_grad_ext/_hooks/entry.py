"""The two functions behind `torch.onnx.export`, and PyTorch's private helpers that we share."""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torch._dynamo  # PyTorch imports it late, and it would then index our temporary hooks.
from torch.onnx import _constants
from torch.onnx._internal.torchscript_exporter import utils as _legacy
from torch.utils import _pytree as pytree

from .patches import Make, Patches

__all__ = ["DEFAULT_OPSET", "children", "hook_exporters", "pytree"]

DEFAULT_OPSET: int = _constants.ONNX_DEFAULT_OPSET

#: Never left: these hooks last as long as the process.
_permanent = Patches()


def hook_exporters(legacy: Make, default: Make) -> None:
    """`torch.onnx.export` looks both up at each call, so names imported earlier reach them too."""
    compat = importlib.import_module("torch.onnx._internal.exporter._compat")
    _permanent.wrap(_legacy, "export", legacy)
    _permanent.wrap(compat, "export_compat", default)


def children(tree: Any) -> list[Any] | None:
    """The parts of a container, one level down, or None for a leaf."""
    parts = pytree.tree_leaves(tree, is_leaf=lambda part: part is not tree)
    return None if len(parts) == 1 and parts[0] is tree else list(parts)


def is_script(model: Any) -> bool:
    return isinstance(model, torch.jit.ScriptModule | torch._C.ScriptFunction)


def parameter_names(model: Any) -> list[str]:
    """The names of a script's arguments."""
    function: Any = model.forward if isinstance(model, torch.nn.Module) else model
    return [argument.name for argument in function.schema.arguments if argument.name != "self"]


def global_module_hooks() -> list[Any]:
    """torch.export adds to these, and does not always take its hooks out when it is interrupted."""
    tables = vars(torch.nn.modules.module)
    return [
        table for name, table in tables.items() if name.startswith("_global_") and "hooks" in name
    ]
