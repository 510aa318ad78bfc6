"""Exports a model, runs the file in ONNX Runtime, and compares it with eager PyTorch."""

import contextlib
import copy
import io
import json
import pickle
import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch.jit._script import script
from torch.jit._serialization import load as jit_load
from torch.jit._serialization import save as jit_save
from torch.jit._trace import trace as jit_trace
from torch.utils import _pytree as pytree

import onnx_grad_ext
from onnx_grad_ext._export.verify import zeros_for

__all__ = ["jit_load", "jit_save", "jit_trace", "script"]

#: The two calls: with dynamo=False, and plain.
ROUTES = ("legacy", "default")
#: Python 3.10 gets none after 1.23. docs/runtimes.md lists the faults of the older ones.
RUNTIME = tuple(map(int, ort.__version__.split(".")[:2]))
RUNS_EMPTY_TENSORS = RUNTIME >= (1, 30)


def needs_runtime(*version, fault):
    return pytest.mark.skipif(RUNTIME < version, reason=f"this ONNX Runtime {fault}")


class Fn(torch.nn.Module):
    """A module from a function. With members, the function gets the module first."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        self.takes_self = bool(members)
        for name, member in members.items():
            setattr(self, name, member)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args) if self.takes_self else self.function(*args)


def leaf(x):
    return x.detach().requires_grad_()


def tensors(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def copies(tree):
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), tree
    )


def as_module(model):
    is_exportable = isinstance(model, torch.nn.Module | torch._C.ScriptFunction)
    return model if is_exportable else Fn(model)


class BesideAGradient(torch.nn.Module):
    """Makes a model that takes no gradient this package's to export. No output uses this one."""

    def __init__(self, model):
        super().__init__()
        self.model = as_module(model)
        self.training = getattr(model, "training", False)

    def forward(self, *args):
        with torch.enable_grad():
            unused = torch.ones((), requires_grad=True)
            torch.autograd.grad(unused.sin(), unused)
        return self.model(*args)


def export(model, args, dynamic=None, route="legacy", **options):
    """The model as a checked ModelProto. `dynamic` is {tensor's position: {axis: name}}."""
    model, dynamic = as_module(model), dynamic or {}
    names = [f"in{i}" for i in range(len(tensors(args)))]
    axes = {f"in{i}": each for i, each in dynamic.items()} or None
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        if route != "default":
            file = io.BytesIO()
            torch.onnx.export(
                model, args, file, dynamo=False, input_names=names, dynamic_axes=axes, **options
            )
            proto = onnx.load_from_string(file.getvalue())
        else:
            if isinstance(model, torch.jit.ScriptModule | torch._C.ScriptFunction):
                options["dynamic_axes"] = axes
            elif dynamic:
                shapes = torch.export.ShapesCollection()
                for i, each in dynamic.items():
                    shapes[tensors(args)[i]] = dict.fromkeys(each, torch.export.Dim.DYNAMIC)
                options["dynamic_shapes"] = shapes.dynamic_shapes(model, args)
            proto = torch.onnx.export(model, args, input_names=names, **options).model_proto
    assert proto.producer_name == "onnx_grad_ext", "PyTorch's own exporter was left to it"
    onnx.checker.check_model(proto, full_check=True)
    return proto


def session(proto, threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    return ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])


def as_in_file(x):
    x = x.detach().cpu()
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.resolve_neg()).numpy()


def zero_state(runtime):
    """What a first run is fed as state."""
    listed = runtime.get_modelmeta().custom_metadata_map.get("onnx_grad_ext.state", "[]")
    return zeros_for(runtime, json.loads(listed))


def run(runtime, args):
    """The model's own outputs of a first run, without the state's."""
    given = {f"in{i}": as_in_file(x).copy() for i, x in enumerate(tensors(args))}
    given |= zero_state(runtime)
    own = [y.name for y in runtime.get_outputs() if not y.name.endswith(".next")]
    return runtime.run(own, {each.name: given[each.name] for each in runtime.get_inputs()})


def assert_close(got, want, tolerance=1e-4, label=""):
    """Same dtype, sizes, NaNs and infinities, and errors small against the largest magnitude."""
    want = as_in_file(want) if isinstance(want, torch.Tensor) else want
    assert (got.dtype, got.shape) == (want.dtype, want.shape), label
    if want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, err_msg=label)
        return
    scale = max(float(np.abs(want[np.isfinite(want)]).max(initial=0)), 1e-2)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, err_msg=label)


def eager(model, args):
    """The model's outputs, from a copy of it: a call may change its weights or their .grad."""
    model = as_module(model)
    if isinstance(model, torch.nn.Module):
        with contextlib.suppress(
            RuntimeError, pickle.PickleError
        ):  # It holds a non-leaf, or a script.
            model = copy.deepcopy(model)
    return [y.detach().clone() for y in tensors(model(*copies(args)))]


def check(model, inputs, dynamic=None, route="legacy", tolerance=1e-4, **options):
    """Exports on the first of `inputs`, compares on all of them, and returns the ModelProto."""
    proto = export(model, inputs[0], dynamic, route, **options)
    runtime = session(proto)
    for k, args in enumerate(inputs):
        if not RUNS_EMPTY_TENSORS and not all(x.numel() for x in tensors(args)):
            continue
        got, want = run(runtime, args), eager(model, args)
        assert len(got) == len(want)
        for j, (g, w) in enumerate(zip(got, want, strict=True)):
            assert_close(g, w, tolerance, f"inputs {k}, output {j}")
    return proto


def check_guarded(model, inputs, dynamic=None, condition="", **options):
    """The export warns, and the file is right on the first of `inputs` and fails on the others."""
    with pytest.warns(UserWarning, match=f"^onnx_grad_ext.*run time.*{condition}"):
        runtime = session(check_values(model, inputs[:1], dynamic, **options))
    for args in inputs[1:]:
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(runtime, args)


def export_values(model, *args, **options):
    return export(BesideAGradient(model), *args, **options)


def check_values(model, *args, **options):
    return check(BesideAGradient(model), *args, **options)


def with_derivatives(function, order, dense=False):
    """The function's values, then its derivatives of each order for all floating arguments.

    With `dense`, zeros stand for None. The number of results then does not depend on the inputs.
    """

    def run_all(*args):
        args = pytree.tree_map_only(
            torch.Tensor, lambda x: leaf(x) if x.is_floating_point() or x.is_complex() else x, args
        )
        free = [x for x in tensors(args) if x.requires_grad]
        level = tensors(function(*args))
        results = list(level)
        for _ in range(order):
            level = [y for y in level if y.requires_grad]
            if not level:
                break
            # Cotangents that differ from element to element, and are themselves differentiable.
            weights = [_weights(y, k) for k, y in enumerate(level)]
            found = torch.autograd.grad(
                level, free, weights, create_graph=True, allow_unused=True, materialize_grads=dense
            )
            level = [g for g in found if g is not None]
            results += level
        return results

    return run_all


def _weights(y, offset):
    if y.is_complex():
        return torch.complex(_weights(y.real, offset), _weights(y.imag, offset + 1).flip(-1))
    steps = torch.arange(y.numel(), dtype=y.dtype, device=y.device).reshape(y.shape)
    return (steps % 7 - 2.5 + offset) / 4 + y.nan_to_num(0, 0, 0).clamp(-30, 30).sigmoid()


def check_gradients(function, inputs, dynamic=None, order=2, dense=False, **options):
    return check(with_derivatives(function, order, dense), inputs, dynamic, **options)


def operator_types(graph, while_finite=False):
    """The operators of a model or a graph, those of its subgraphs too.

    `while_finite` leaves out the second side of each If, which is for infinities and NaNs.
    """
    graph = getattr(graph, "graph", graph)
    found = [node.op_type for node in graph.node]
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g") and not (while_finite and attribute.name == "else_branch"):
                found += operator_types(attribute.g, while_finite)
    return found


def in_new_process(function):
    """Calls a module's function in a new interpreter, and returns all that it has printed."""
    name = function.__module__
    code = f"import sys; sys.path = {sys.path}; import {name}; {name}.{function.__name__}()"
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", code], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout + done.stderr


ExportError = onnx_grad_ext.ExportError


def state_of(proto):
    """The model's own, without the file's flag."""
    names = [y.name.removesuffix(".next") for y in proto.graph.output if y.name.endswith(".next")]
    return [name for name in names if name != "started"]


def in_turn(proto, calls):
    """The model's own outputs for each call, with the state fed back."""
    runtime = session(proto)
    names = [y.name[:-5] for y in runtime.get_outputs() if y.name.endswith(".next")]
    state = zero_state(runtime)
    for args in calls:
        given = {f"in{i}": as_in_file(x) for i, x in enumerate(tensors(args))}
        given |= state
        results = runtime.run(None, {each.name: given[each.name] for each in runtime.get_inputs()})
        own = len(results) - len(names)
        state = dict(zip(names, results[own:], strict=True))
        yield results[:own]


def check_calls(model, calls, dynamic=None, route="legacy", tolerance=1e-7, **options):
    """Exports before the first call, and compares successive calls. It changes the model."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "onnx_grad_ext: later calls depend")
        warnings.filterwarnings("ignore", "Exporting a model while it is in training mode")
        training = {"training": torch.onnx.TrainingMode.PRESERVE}
        proto = export(model, calls[0], dynamic, route, **training, **options)
    for k, (args, got) in enumerate(zip(calls, in_turn(proto, calls), strict=True)):
        for j, (g, w) in enumerate(zip(got, tensors(model(*copies(args))), strict=True)):
            assert_close(g, w, tolerance, f"call {k}, output {j}")
    return proto
