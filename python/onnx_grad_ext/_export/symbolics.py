"""Lowers an operator that has no rule: PyTorch's exporter makes a model of the one call."""

from __future__ import annotations

import contextlib
import contextvars
import io
import itertools
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import _C
from .._compat import pytree, schemas
from .._options import disabled

if TYPE_CHECKING:
    import onnx

#: Of the nodes that hold such a model, as in csrc/primitives/foreign.h.
DOMAIN = "onnx_grad_ext"

_table: contextvars.ContextVar[Mapping[Any, Any] | None] = contextvars.ContextVar(
    "onnx_grad_ext.translations", default=None
)


@contextlib.contextmanager
def translations(table: Mapping[Any, Any] | None, names: Collection[str]) -> Iterator[None]:
    """Makes an export's `custom_translation_table` known while it is lowered.

    Its operators, and those of these names, get their symbolic function even if they have a rule.
    """
    own = {schemas.name_of(each) for key in table or () for each in schemas.overloads_of(key)}
    token = _table.set(table)
    before = _C.set_translated({*names, *(name.partition(".")[0] for name in own)})
    try:
        yield
    finally:
        _C.set_translated(before)
        _table.reset(token)


class _OneCall(torch.nn.Module):
    def __init__(self, overload: Any, values: Sequence[Any]) -> None:
        super().__init__()
        self.overload = overload
        self.leaves, self.structure = pytree.tree_flatten(schemas.as_python_call(overload, values))
        self.tensors = tuple(leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor))
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return tuple(pytree.tree_leaves(self.overload(*args, **kwargs)))


def _export(call: _OneCall, dynamic: Sequence[Sequence[int]], opset: int) -> onnx.ModelProto | None:
    import onnx

    names = [f"operand_{i}" for i in range(len(call.tensors))]
    options: dict[str, Any] = {"input_names": names, "opset_version": opset}
    table = _table.get() or {}
    if any(call.overload in schemas.overloads_of(key) for key in table):
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic)
        options.update(custom_translation_table=table, dynamic_shapes=(shapes,), verbose=False)
        program = torch.onnx.export(call, call.tensors, dynamo=True, **options)
        return None if program is None else program.model_proto
    options["dynamic_axes"] = {
        name: {axis: f"{name}_{axis}" for axis in axes}
        for name, axes in zip(names, dynamic, strict=True)
    }
    file = io.BytesIO()
    try:
        torch.onnx.export(call, call.tensors, file, dynamo=False, **options)  # type: ignore[arg-type]
    except torch.onnx.errors.UnsupportedOperatorError:
        return None
    return onnx.load_from_string(file.getvalue())


def _compare(model: onnx.ModelProto, call: _OneCall) -> None:
    """Some of PyTorch's symbolic functions ignore arguments, so the model is run on the example."""
    from onnx.reference import ReferenceEvaluator

    try:
        feeds = {f"operand_{i}": x.numpy(force=True) for i, x in enumerate(call.tensors)}
        results = [torch.tensor(y) for y in ReferenceEvaluator(model).run(None, feeds)]
    except (NotImplementedError, RuntimeError, TypeError):
        return  # It has operators or dtypes that only the user's runtime knows.
    for got, want in zip(results, call(*call.tensors), strict=True):
        want = want.cpu()
        scale = want.double().nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
        tolerance = (1e-2 if want.element_size() == 2 else 1e-3) * want.is_floating_point()
        if (got.dtype, got.shape) != (want.dtype, want.shape) or not torch.allclose(
            got, want, rtol=0, atol=tolerance * scale, equal_nan=True
        ):
            raise ValueError("on the example it gives other results than the operator")


def _forget_sources(message: Any) -> None:
    """PyTorch's exporter notes stack traces, with their paths and source lines."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                _forget_sources(part)


def translate(
    name: str, values: Sequence[Any], dynamic: Sequence[Sequence[int]], opset: int
) -> bytes | None:
    """The serialised model, or None if there is no symbolic function."""
    call = _OneCall(schemas.find(name if "." in name else f"{name}.default"), values)
    with disabled(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = _export(call, dynamic, opset)
        if model is None:
            return None
        if any(entry.domain == "" and entry.version != opset for entry in model.opset_import):
            raise ValueError(f"it cannot be written in opset {opset}")
        _compare(model, call)
    _forget_sources(model)
    return bytes(model.SerializeToString())


def splice(model: onnx.ModelProto, custom_opsets: Mapping[str, int]) -> None:
    """Replaces each node that holds a model with the nodes of that model."""
    import onnx

    numbers = itertools.count()
    versions = {entry.domain: entry.version for entry in model.opset_import}

    def nodes_of(holder: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        held = onnx.load_from_string(holder.attribute[0].t.raw_data)
        for entry in held.opset_import:
            versions.setdefault(entry.domain, custom_opsets.get(entry.domain, entry.version))
        model.functions.extend(f for f in held.functions if f not in model.functions)
        if held.functions:
            model.ir_version = max(model.ir_version, held.ir_version)
        prefix = f"foreign_{next(numbers)}/"
        graph = onnx.compose.add_prefix_graph(held.graph, prefix)
        for i, name in enumerate(holder.input):
            if any(value.name == f"{prefix}operand_{i}" for value in graph.input):
                yield onnx.helper.make_node("Identity", [name], [f"{prefix}operand_{i}"])
        for tensor in graph.initializer:
            yield onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        yield from graph.node
        for value, name in zip(graph.output, holder.output, strict=True):
            yield onnx.helper.make_node("Identity", [value.name], [name])

    def visit(graph: onnx.GraphProto) -> None:
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    visit(attribute.g)
            nodes += nodes_of(node) if node.domain == DOMAIN else [node]
        del graph.node[:]
        graph.node.extend(nodes)

    visit(model.graph)
    del versions[DOMAIN]
    del model.opset_import[:]
    model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in versions.items())
