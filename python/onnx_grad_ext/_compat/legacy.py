"""The TorchScript exporter's graphs and symbolic functions. Only for a release that has it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch


def _part(name: str) -> Any:
    return importlib.import_module(f"torch.onnx._internal.torchscript_exporter.{name}")


def opset() -> int:
    return int(_part("_globals").GLOBALS.export_onnx_opset_version)


def users_symbolics() -> dict[str, Callable[..., Any]]:
    """The ATen operators for which one has been registered at the present opset, by name."""
    registry, found = _part("registration").registry, {}
    for name in filter(lambda name: name.startswith("aten::"), registry.all_functions()):
        group = registry.get_function_group(name)
        if (
            group._functions._overrides
            and group.get(opset()) in group._functions._overrides.values()
        ):
            found[name] = group.get(opset())
    return found


def call_symbolic(function: Callable[..., Any], graph: Any, block: Any, x: Any) -> Any:
    """For a function of one tensor. Its nodes go to the end of the block."""
    last = block.returnNode()
    context = _part("jit_utils").GraphContext(graph, block, opset(), last, {}, {}, set())
    with graph.insert_point_guard(last):
        return function(context, x)


def new_graph() -> Any:
    return torch._C.Graph()


def dtype_of(code: int) -> torch.dtype:
    """For a number of TensorProto.DataType."""
    dtype: torch.dtype = _part("_type_utils").JitScalarType.from_onnx_type(code).dtype()
    return dtype


def tensor_type(code: int, sizes: Sequence[int | None] | None) -> Any:
    made = torch._C.TensorType.get().with_dtype(dtype_of(code))
    return made if sizes is None else made.with_sizes(list(sizes))


def optional_type() -> Any:
    return torch._C.OptionalType.ofTensor()
