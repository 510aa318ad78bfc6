"""The ways to get a workload's derivative, as an ONNX file or as compiled PyTorch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import onnx_grad_ext
from workloads import Laplacian, WeightGradients, Workload

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass
class Adapter:
    """How to call a file whose signature is not the model's. Neither function is timed."""

    more_inputs: Callable[[tuple[Tensor, ...]], Arrays] = lambda inputs: {}
    outputs: Callable[[list[np.ndarray]], list[np.ndarray]] = lambda results: results


def input_names(workload: Workload) -> list[str]:
    return [f"input_{i}" for i in range(len(workload.timed))]


def _export(module: torch.nn.Module, workload: Workload, path: str, **options: object) -> None:
    names = input_names(workload)
    axes = {name: axes for name, axes in zip(names, workload.dynamic, strict=True) if axes}
    torch.onnx.export(
        module, workload.timed, path, dynamo=False, input_names=names, dynamic_axes=axes, **options
    )


def ours(workload: Workload, path: str) -> Adapter:
    _export(workload.model, workload, path)
    return Adapter()


def forward(workload: Workload, path: str, **options: object) -> Adapter:
    """The score alone, by stock PyTorch: no way to its gradient can take less."""
    with onnx_grad_ext.disabled():
        _export(workload.model.score, workload, path, output_names=["score"], **options)
    return Adapter()


def make_fx(workload: Workload, path: str) -> Adapter:
    """The known workaround: record the backward pass with make_fx, and export that graph."""
    from torch._decomp import core_aten_decompositions
    from torch.fx.experimental import proxy_tensor

    # The backward of the fused attention kernel does not export.
    with onnx_grad_ext.disabled(), sdpa_kernel(SDPBackend.MATH):
        graph = proxy_tensor.make_fx(
            lambda inputs: workload.model(*inputs),
            decomposition_table=core_aten_decompositions(),
            tracing_mode="symbolic" if any(workload.dynamic) else "real",
            _allow_non_fake_inputs=True,
        )(workload.timed)
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in workload.dynamic)
        torch.onnx.export(
            graph,
            (workload.timed,),
            path,
            input_names=input_names(workload),
            dynamic_shapes=(shapes,),
            external_data=False,
        )
    return Adapter()


def onnx_ad(workload: Workload, path: str) -> Adapter:
    """Differentiates the forward's ONNX graph. Seeds and results have a last axis of directions."""
    import onnx_ad

    score = workload.model.score
    weights: Arrays = {}
    if isinstance(workload.model, WeightGradients):
        weights = {name: value.detach().numpy() for name, value in score.named_parameters()}
    forward(workload, path, export_params=not weights)
    targets = list(weights) or ["input_0"]
    model = onnx_ad.reverse(onnx.load(path), inputs=targets, layout="onnx")
    wanted = [f"adj_{name}" for name in targets]
    given = {**weights, "adj_score": np.ones(1, np.float32)}
    adapter = Adapter(lambda inputs: given, lambda results: [r[..., 0] for r in results])

    if isinstance(workload.model, Laplacian):
        model = onnx_ad.forward(model, inputs=targets, outputs=wanted, layout="onnx")
        wanted = ["fwd_adj_input_0"]

        def directions(inputs: tuple[Tensor, ...]) -> Arrays:
            points, axes = inputs[0].shape
            return {**given, "fwd_input_0": np.tile(np.eye(axes, dtype=np.float32), (points, 1, 1))}

        adapter = Adapter(directions, lambda results: [np.einsum("nii->n", results[0][:, :, 0])])

    outputs = {output.name: output for output in model.graph.output}
    del model.graph.output[:]
    model.graph.output.extend(outputs[name] for name in wanted)
    onnx.save(model, path)
    return adapter


def inductor(workload: Workload) -> Callable[[], tuple[Tensor, ...]]:
    """torch.compile cannot follow `grad`, so it gets the graph that make_fx records."""
    from torch.fx.experimental import proxy_tensor

    graph = proxy_tensor.make_fx(lambda *inputs: workload.model(*inputs))(*workload.timed)
    compiled = torch.compile(graph, dynamic=False, options={"freezing": True})
    return torch.no_grad()(lambda: compiled(*workload.timed))


CONTENDERS: dict[str, Callable[[Workload, str], Adapter]] = {
    "ours": ours,
    "make_fx": make_fx,
    "onnx-ad": onnx_ad,
    "forward": forward,
}
