"""Portable files, and OpenVINO as a second, independent consumer."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

import onnx_grad_ext
from helpers import ExportError, Fn, assert_close, check, eager, export, leaf, operator_types

BATCH = {0: {0: "n"}}


def with_gradients(net):
    def run(self, x):
        x = leaf(x) if x.is_floating_point() else x
        free = [x] if x.requires_grad else []
        y = self.net(x).log_softmax(-1)
        return y, *grad(y.sin().sum(), [*free, *self.net.parameters()])

    return Fn(run, net=net)


def square_layers():
    net = nn.Sequential(nn.Linear(4, 4), nn.Softplus(), nn.Linear(4, 4), nn.ReLU())
    return net, [(torch.randn(n, 4),) for n in (3, 1)]


def transformer():
    net = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    return net, [(torch.randn(n, 5, 8),) for n in (3, 1)]


def convolutions():
    net = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Upsample(scale_factor=2), nn.Conv2d(4, 4, 3, 2), nn.AvgPool2d(2), nn.Flatten()),
    )
    return net, [(torch.randn(n, 2, 10, 10),) for n in (3, 1)]


def embedding():
    return nn.Embedding(5, 16), [(torch.randint(5, (n, 4)),) for n in (6, 1)]


@pytest.fixture(params=[square_layers, transformer, convolutions, embedding])
def case(request):
    torch.manual_seed(0)
    net, inputs = request.param()
    return with_gradients(net), inputs


def test_portable_files_keep_to_common_operators(case):
    with onnx_grad_ext.options(portable=True):
        proto = check(*case, BATCH)
    lacking = {"Loop", "NonZero", "Col2Im", "MaxUnpool", "Compress", "ScatterND", "LogSoftmax"}
    assert not lacking & set(operator_types(proto))
    assert all(len(node.output) == 1 for node in proto.graph.node)


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda x: x[x > 0], "NonZero"),
        (with_gradients(nn.Sequential(nn.Embedding(3, 2))), "Loop"),
    ],
)
def test_what_is_not_portable_is_named(function, operator):
    with (
        onnx_grad_ext.options(portable=True),
        pytest.raises(ExportError, match=rf"(?s)portable.*needs {operator}.*Export without"),
    ):
        export(function, (torch.tensor([0, 2, 2]),), BATCH, opset_version=13)


def test_portable_forms_have_the_same_values():
    def function(x):
        return x.round(), x.isnan(), x.long() % 3, x.amax(0), F.log_softmax(x, 0), x.new_ones(2)

    with onnx_grad_ext.options(portable=True):
        check(function, [(torch.tensor([-4.5, -0.5, 1.5, 2.5, 7.2]),)])


@pytest.mark.parametrize("portable", [False, True])
def test_openvino_agrees_with_eager(case, portable, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # Or the import reports itself.
    openvino = pytest.importorskip("openvino")
    model, inputs = case
    with onnx_grad_ext.options(portable=portable):
        proto = export(model, inputs[0], BATCH)
    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = core.compile_model(core.read_model(proto.SerializeToString()), "CPU", settings)
    for (x,) in inputs:
        got = compiled([x.numpy()]).to_tuple()
        for k, (each, want) in enumerate(zip(got, eager(model, (x,)), strict=True)):
            assert_close(each, want, label=f"output {k}")
