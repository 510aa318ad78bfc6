"""Gives the TorchScript exporter's own graph to the tools that ask it for one.

The model is differentiated and lowered as for a file. Each ONNX node then becomes a node of a
TorchScript graph, so that none of that exporter's passes or stock symbolic functions changes it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import torch

from .._compat import is_script, legacy
from . import request as requests
from .lowering import lower, no_collections
from .model import with_weights_as_inputs
from .request import Request

#: A gradient makes these nodes with no call behind them. Each is the ATen operator of that name.
_FUNCTIONS = """Abs Atan Ceil Cos Erf Exp Floor Log Neg Reciprocal Relu Sigmoid Sign Sin Sqrt
Tanh""".split()
_SETTERS = {
    "INT": "i_",
    "FLOAT": "f_",
    "STRING": "s_",
    "INTS": "is_",
    "FLOATS": "fs_",
    "STRINGS": "ss_",
}


def parse(given: Mapping[str, Any]) -> Request:
    """The caller has put the model in its mode, and a last dict is an argument like any other."""
    own: dict[str, Any] = {"kwargs": {}, "training": None, "opset_version": legacy.opset()}
    args = tuple(given["args"]) if isinstance(given["args"], list) else given["args"]
    return requests.parse({**given, **own, "args": args}, legacy=True)


def _tensor(code: int, sizes: Any, data: npt.NDArray[Any]) -> torch.Tensor:
    made = torch.empty(list(sizes), dtype=legacy.dtype_of(code))
    made.view(-1).view(torch.uint8).numpy()[:] = data.reshape(-1).view(np.uint8)
    return made


def _as_loop(scan: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The exporter can write the blocks of If and Loop only."""
    make, info = onnx.helper.make_node, onnx.helper.make_tensor_value_info
    given = {each.name: onnx.helper.get_attribute_value(each) for each in scan.attribute}
    body, states = given["body"], len(scan.input) - given["num_scan_inputs"]
    names = "zero minus true sizes count step back go again".split()
    zero, minus, true, sizes, count, step, back, go, again = (
        f"{scan.output[0]}_{name}" for name in names
    )
    nodes = [make("Identity", [go], [again]), make("Sub", [minus, step], [back])]
    for source, row, backwards in zip(
        scan.input[states:], body.input[states:], given["scan_input_directions"], strict=True
    ):
        nodes.append(make("Gather", [source, back if backwards else step], [row.name]))
    inputs = [info(step, onnx.TensorProto.INT64, []), info(go, onnx.TensorProto.BOOL, [])]
    looped = onnx.helper.make_graph(
        [*nodes, *body.node],
        body.name,
        [*inputs, *body.input[:states]],
        [info(again, onnx.TensorProto.BOOL, []), *body.output],
        value_info=body.value_info,
    )
    constants = {zero: np.array(0), minus: np.array(-1), true: np.array(True)}
    return [
        *(
            make("Constant", [], [k], value=onnx.numpy_helper.from_array(x))
            for k, x in constants.items()
        ),
        make("Shape", [scan.input[states]], [sizes]),
        make("Gather", [sizes, zero], [count]),
        make("Loop", [count, true, *scan.input[:states]], scan.output, scan.name, body=looped),
    ]


class _Builder:
    def __init__(self, symbolics: Mapping[str, Callable[..., Any]]) -> None:
        self.graph = legacy.new_graph()
        self._symbolics = symbolics
        self._values: dict[str, Any] = {}
        self._types: dict[str, onnx.TypeProto] = {}

    def _bind(self, name: str, value: Any) -> None:
        self._values[name] = value.setDebugName(f"_{name}" if name.isdigit() else name)
        if name in self._types and (known := self._types[name].tensor_type).elem_type:
            sizes = [x.dim_value if x.HasField("dim_value") else None for x in known.shape.dim]
            value.setType(
                legacy.tensor_type(known.elem_type, sizes if known.HasField("shape") else None)
            )

    def _append(self, block: Any, kind: str, inputs: list[Any], outputs: int) -> Any:
        return self.graph.create(kind, inputs, outputs).insertBefore(block.returnNode())

    def _operand(self, block: Any, name: str) -> Any:
        if name:
            return self._values[name]
        return self._append(block, "prim::Constant", [], 1).output().setType(legacy.optional_type())

    def _add(self, block: Any, proto: onnx.NodeProto) -> None:
        inputs = [self._operand(block, name) for name in proto.input]
        symbolic = self._symbolics.get(f"aten::{proto.op_type.lower()}")
        is_ours = not proto.domain and not proto.output[0].startswith("foreign_")
        if symbolic and is_ours and proto.op_type in _FUNCTIONS:
            self._bind(proto.output[0], legacy.call_symbolic(symbolic, self.graph, block, *inputs))
            return
        kind = f"{proto.domain or 'onnx'}::{proto.op_type}"
        node = self._append(block, kind, inputs, len(proto.output))
        if proto.name:
            node.s_("onnx_name", proto.name)
        for each in sorted(proto.attribute, key=lambda each: each.name == "else_branch"):
            if each.HasField("g"):
                self.fill(node.addBlock(), each.g)
            elif each.HasField("t"):
                node.t_(each.name, _constant(each.t))
            else:
                field = onnx.AttributeProto.AttributeType.Name(each.type)
                getattr(node, _SETTERS[field])(each.name, onnx.helper.get_attribute_value(each))
        for name, value in zip(proto.output, node.outputs(), strict=True):
            if name:
                self._bind(name, value)

    def fill(self, block: Any, proto: onnx.GraphProto) -> None:
        self._types |= {x.name: x.type for x in (*proto.value_info, *proto.input, *proto.output)}
        for each in proto.input:
            self._bind(each.name, block.addInputToBlock())
        for node in proto.node:
            for part in _as_loop(node) if node.op_type == "Scan" else [node]:
                self._add(block, part)
        for each in proto.output:
            block.registerOutput(self._values[each.name])


def _constant(proto: onnx.TensorProto) -> torch.Tensor:
    return _tensor(proto.data_type, proto.dims, onnx.numpy_helper.to_array(proto))


@no_collections()
def model_to_graph(request: Request) -> tuple[Any, dict[str, torch.Tensor], Any]:
    """The graph, the values of its last inputs by name, and the model's result."""
    symbolics = legacy.users_symbolics()
    lowered, recording = lower(request, symbolics)
    builder = _Builder(symbolics)
    typed = onnx.shape_inference.infer_shapes(with_weights_as_inputs(lowered))
    builder.fill(builder.graph.block(), typed.graph)
    weights = {
        name: _tensor(code, sizes, data)
        for name, code, sizes, data in lowered["graph"]["initializers"]
        if name in lowered["weights"]
    }
    return builder.graph, weights, None if is_script(request.model) else recording.result
