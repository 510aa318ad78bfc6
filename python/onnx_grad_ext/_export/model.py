"""From the plain data of `_C.lower` to a protobuf, a file or an `ONNXProgram`."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import IO, Any, TypedDict

import numpy as np
import numpy.typing as npt
import onnx
import torch

from .. import _C
from . import symbolics
from .files import PathLike, staged, staged_together
from .program import ONNXProgram

# Name, element type, sizes, and the bytes, which may be those of a live parameter.
Tensor = tuple[str, int, list[int], npt.NDArray[np.uint8]]
# Name, element type, and for each axis a size, a name or None.
ValueInfo = tuple[str, int, list[int | str | None]]
# Name, the field of AttributeProto that holds the value, and the value.
Attribute = tuple[str, str, Any]
# Name, type, domain, inputs, outputs, attributes.
Node = tuple[str, str, str, list[str], list[str], list[Attribute]]
Destination = PathLike | IO[bytes]
_Store = Callable[[onnx.TensorProto, npt.NDArray[np.uint8]], None]


class Graph(TypedDict):
    name: str
    inputs: list[ValueInfo]
    outputs: list[ValueInfo]
    initializers: list[Tensor]
    nodes: list[Node]


class Lowered(TypedDict):
    opset: int
    graph: Graph
    weights: list[str]  # The initializers that are parameters or buffers.
    state: list[str]
    metadata: dict[str, str]
    checks: list[tuple[str, str]]  # The message and the source of each run-time check.
    warnings: list[str]
    passes: list[str]  # Those that have changed the graph, in order.
    bare: Lowered | None  # For export_params=False: the same, without first values of state.


_PROTOBUF_LIMIT = 2**31 - 1
# Shape inference reads small constants, and cannot do so from a data file.
_SMALLEST_EXTERNAL = 1024
# A runtime can map a tensor from the data file only if it starts on a page, on any system.
_ALIGNMENT = 65536
_LARGEST_CONSTANT_NODE = 2**20

_ATTRIBUTE_TYPES = {
    "i": onnx.AttributeProto.INT,
    "f": onnx.AttributeProto.FLOAT,
    "s": onnx.AttributeProto.STRING,
    "t": onnx.AttributeProto.TENSOR,
    "g": onnx.AttributeProto.GRAPH,
    "ints": onnx.AttributeProto.INTS,
    "floats": onnx.AttributeProto.FLOATS,
    "strings": onnx.AttributeProto.STRINGS,
}


def save_legacy(
    lowered: Lowered,
    f: Destination,
    *,
    export_params: bool = True,
    keep_initializers_as_inputs: bool | None = None,
    custom_opsets: Mapping[str, int] | None = None,
) -> None:
    """Writes the model as `torch.onnx.export(..., dynamo=False)` does.

    That is one file, unless the model is past protobuf's 2 GB.
    """
    graph = lowered["graph"]
    if keep_initializers_as_inputs or not export_params:
        graph = _weights_as_inputs(lowered, keep_values=export_params)

    if _estimated_size(graph) <= _PROTOBUF_LIMIT:
        _write(_build(lowered, graph, _store_inline, custom_opsets), f)
        return
    path = _path_for_large_model(f)
    with staged_together([path]) as files:
        location = files.add_data(os.path.basename(path))
        with location.open("wb") as data:
            model = _build(lowered, graph, _store_in(data, location.name), custom_opsets)
        files.path_of(0).write_bytes(model.SerializeToString())


def save_together(
    models: Sequence[tuple[Lowered, Mapping[str, Any]]], files: _C.StagedFiles
) -> None:
    """Writes each model as its keywords of `torch.onnx.export` say, over one file of weights."""
    with contextlib.ExitStack() as stack:
        shared: _Store | None = None
        for i, (lowered, given) in enumerate(models):
            graph = lowered["graph"]
            if given["keep_initializers_as_inputs"]:
                graph = _weights_as_inputs(lowered, keep_values=True)
            is_external = given["external_data"] or _estimated_size(graph) > _PROTOBUF_LIMIT
            if is_external and shared is None:
                location = files.add_data("weights.onnx")
                shared = _store_in(stack.enter_context(location.open("wb")), location.name)
            store = shared if is_external and shared else _store_inline
            model = _build(lowered, graph, store, given["custom_opsets"])
            files.path_of(i).write_bytes(model.SerializeToString())


def with_weights_as_inputs(lowered: Lowered) -> onnx.ModelProto:
    """It has no initializers."""
    return _build(lowered, _weights_as_inputs(lowered, keep_values=False), _store_inline)


def to_onnx_program(lowered: Lowered) -> torch.onnx.ONNXProgram:
    """The model as the default exporter returns it, sharing the weights' memory as that does."""
    import onnx_ir as ir

    # What ONNXProgram does to initializers, such as leaving them out, is meant for weights.
    graph = _constants_as_nodes(lowered, _LARGEST_CONSTANT_NODE)
    shared = {id(data) for *_, data in graph["initializers"]}

    def store(proto: onnx.TensorProto, data: npt.NDArray[np.uint8]) -> None:
        if id(data) not in shared:
            _store_inline(proto, data)

    model = ir.serde.deserialize_model(_build(lowered, graph, store))
    for name, code, sizes, data in graph["initializers"]:
        dtype = ir.DataType(code)
        elements = data.view(dtype.numpy()).reshape(sizes)
        if name.endswith(".first"):
            elements = elements.copy()  # The model's next call would change it.
        if name.endswith(".first"):
            elements = elements.copy()  # The model's next call would change it.
        if name.endswith(".first"):
            elements = elements.copy()  # The model's next call would change it.
        model.graph.initializers[name].const_value = ir.Tensor(elements, dtype=dtype, name=name)
    return ONNXProgram(model, None)


def save_program(
    program: torch.onnx.ONNXProgram,
    weights: Collection[str],
    f: Destination,
    *,
    export_params: bool = True,
    keep_initializers_as_inputs: bool | None = False,
    external_data: bool | None = True,
) -> None:
    """Writes the model as a plain `torch.onnx.export` does, and leaves the program as it was.

    Weights that are left out always become inputs, so that the file is valid. Other initializers
    are constants of the graph, and stay.
    """
    graph = program.model.graph
    inputs, initializers = list(graph.inputs), {name: graph.initializers[name] for name in weights}
    try:
        if keep_initializers_as_inputs or not export_params:
            declared = {value.name for value in inputs}
            graph.inputs.extend([v for name, v in initializers.items() if name not in declared])
        if not export_params:
            for name in initializers:
                del graph.initializers[name]
        if isinstance(f, str | os.PathLike):
            program.save(f, external_data=external_data)
        else:
            values = (value.const_value for value in graph.initializers.values())
            if sum(value.nbytes for value in values if value is not None) > _PROTOBUF_LIMIT:
                _path_for_large_model(f)
            _write(program.model_proto, f)
    finally:
        graph.inputs.clear()
        graph.inputs.extend(inputs)
        if not export_params:
            graph.initializers.update(initializers)


def _path_for_large_model(f: Destination) -> PathLike:
    if isinstance(f, str | os.PathLike):
        return f
    raise _C.ExportError(
        "cannot write a model of more than 2 GB to a file object: its weights need a file of "
        "their own.\nGive a path instead."
    )


def _write(model: onnx.ModelProto, f: Destination) -> None:
    content = model.SerializeToString()
    if isinstance(f, str | os.PathLike):
        with staged(f) as path:
            path.write_bytes(content)
    else:
        f.write(content)


def _constants_as_nodes(lowered: Lowered, largest: int = _PROTOBUF_LIMIT) -> Graph:
    graph = lowered["graph"].copy()
    weights = set(lowered["weights"])
    kept: list[Tensor] = []
    nodes: list[Node] = []
    for tensor in graph["initializers"]:
        name, *_, data = tensor
        if name in weights or data.nbytes > largest:
            kept.append(tensor)
        else:
            nodes.append(("", "Constant", "", [], [name], [("value", "t", tensor)]))
    graph["initializers"], graph["nodes"] = kept, nodes + graph["nodes"]
    return graph


def _weights_as_inputs(lowered: Lowered, *, keep_values: bool) -> Graph:
    graph = _constants_as_nodes(lowered)
    declared = {name for name, _, _ in graph["inputs"]}
    graph["inputs"] = graph["inputs"] + [
        (name, code, list(sizes))
        for name, code, sizes, _ in graph["initializers"]
        if name not in declared
    ]
    if not keep_values:
        graph["initializers"] = []
    return graph


def graphs_in(graph: Graph) -> Iterator[Graph]:
    yield graph
    for *_, attributes in graph["nodes"]:
        for _, field, value in attributes:
            if field == "g":
                yield from graphs_in(value)


def _estimated_size(graph: Graph) -> int:
    """Exact for the tensors, and generous for the rest."""
    size = 0
    for part in graphs_in(graph):
        tensors = [v for *_, found in part["nodes"] for _, field, v in found if field == "t"]
        size += sum(data.nbytes + 1024 for *_, data in tensors + part["initializers"])
        size += 1024 * len(part["nodes"])
    return size


def _store_inline(proto: onnx.TensorProto, data: npt.NDArray[np.uint8]) -> None:
    proto.raw_data = data.tobytes()


def _store_in(file: IO[bytes], location: str) -> _Store:
    """Equal tensors are stored once, also if they belong to different models."""
    offsets: dict[bytes, int] = {}

    def store(proto: onnx.TensorProto, data: npt.NDArray[np.uint8]) -> None:
        if data.nbytes < _SMALLEST_EXTERNAL:
            _store_inline(proto, data)
            return
        if (digest := hashlib.sha256(data.data).digest()) not in offsets:
            if data.nbytes >= 16 * _ALIGNMENT:
                file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets[digest] = file.tell()
            file.write(data.data)
        proto.data_location = onnx.TensorProto.EXTERNAL
        entries = {"location": location, "offset": offsets[digest], "length": data.nbytes}
        for key, value in entries.items():
            proto.external_data.add(key=key, value=str(value))

    return store


def _build(
    lowered: Lowered, graph: Graph, store: _Store, custom_opsets: Mapping[str, int] | None = None
) -> onnx.ModelProto:
    """`graph` is that of `lowered`, with its initializers where the caller wants them."""
    opset = lowered["opset"]
    if opset > onnx.defs.onnx_opset_version():
        raise _C.ExportError(
            f"cannot export to opset {opset}: onnx {onnx.__version__} knows opsets up to "
            f"{onnx.defs.onnx_opset_version()}.\nChoose a lower opset_version, or upgrade onnx."
        )
    model = onnx.ModelProto(producer_name="onnx_grad_ext", producer_version=_C.VERSION)
    onnx.helper.set_model_props(model, lowered["metadata"])
    standard = model.opset_import.add(domain="", version=opset)
    # The oldest version that will do, so that the most runtimes load the file.
    model.ir_version = onnx.helper.find_min_ir_version_for([standard])
    domains = {node[2] for part in graphs_in(graph) for node in part["nodes"]}
    for domain in sorted(domains - {"", "ai.onnx"}):
        model.opset_import.add(domain=domain, version=(custom_opsets or {}).get(domain, 1))
    _fill_graph(model.graph, graph, store)
    if symbolics.DOMAIN in domains:
        symbolics.splice(model, custom_opsets or {})
    return model


def _fill_graph(proto: onnx.GraphProto, graph: Graph, store: _Store) -> None:
    proto.name = graph["name"] or "main_graph"
    for value in graph["inputs"]:
        _fill_value(proto.input.add(), value)
    for value in graph["outputs"]:
        _fill_value(proto.output.add(), value)
    for tensor in graph["initializers"]:
        _fill_tensor(proto.initializer.add(), tensor, store)
    for name, kind, domain, inputs, outputs, attributes in graph["nodes"]:
        node = proto.node.add(
            name=name or None, op_type=kind, domain=domain or None, input=inputs, output=outputs
        )
        for attribute in attributes:
            _fill_attribute(node.attribute.add(), attribute, store)


def _fill_value(proto: onnx.ValueInfoProto, value: ValueInfo) -> None:
    proto.name, proto.type.tensor_type.elem_type, sizes = value
    shape = proto.type.tensor_type.shape
    shape.SetInParent()  # A scalar has an empty shape, rather than none.
    for size in sizes:
        axis = shape.dim.add()
        if isinstance(size, str):
            axis.dim_param = size
        elif size is not None:
            axis.dim_value = size


def _fill_tensor(proto: onnx.TensorProto, tensor: Tensor, store: _Store) -> None:
    name, proto.data_type, sizes, data = tensor
    if name:
        proto.name = name
    proto.dims.extend(sizes)
    store(proto, data)


def _fill_attribute(proto: onnx.AttributeProto, attribute: Attribute, store: _Store) -> None:
    proto.name, field, value = attribute
    proto.type = _ATTRIBUTE_TYPES[field]
    match field:
        case "i" | "f":
            setattr(proto, field, value)
        case "ints" | "floats":
            getattr(proto, field).extend(value)
        case "s":
            proto.s = value.encode()
        case "strings":
            proto.strings.extend(text.encode() for text in value)
        case "t":
            _fill_tensor(proto.t, value, store)
        case "g":
            _fill_graph(proto.g, value, store)
