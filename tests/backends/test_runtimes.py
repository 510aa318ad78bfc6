"""Portable files, and OpenVINO as a second, independent consumer."""

import os
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

import onnx_grad_ext
from helpers import (
    ExportError,
    Fn,
    assert_close,
    check,
    eager,
    export,
    leaf,
    operator_types,
    script,
)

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


def test_what_is_not_portable_is_named():
    @torch.library.custom_op("portable::upper", mutates_args=())
    def upper(x: torch.Tensor) -> torch.Tensor:
        return x.triu()

    torch.onnx.register_custom_op_symbolic("portable::upper", lambda g, x: g.op("Trilu", x), 14)
    with (
        onnx_grad_ext.options(portable=True),
        pytest.raises(ExportError, match=r"(?s)portable::upper.*a portable file.*Export without"),
    ):
        export(lambda x: upper(x), (torch.ones(3, 3),))


def test_portable_forms_have_the_same_values():
    def function(x):
        return x.round(), x.isnan(), x.long() % 3, x.amax(0), F.log_softmax(x, 0), x.new_ones(2)

    with onnx_grad_ext.options(portable=True):
        check(function, [(torch.tensor([-4.5, -0.5, 1.5, 2.5, 7.2]),)])


def in_openvino(proto, monkeypatch):
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("OpenVINO loads a library with RTLD_DEEPBIND, which AddressSanitizer forbids")
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # Or the import reports itself.
    core = pytest.importorskip("openvino").Core()
    model = core.read_model(proto.SerializeToString())
    return core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


@pytest.mark.parametrize("portable", [False, True])
def test_openvino_agrees_with_eager(case, portable, monkeypatch):
    model, inputs = case
    with onnx_grad_ext.options(portable=portable):
        proto = export(model, inputs[0], BATCH)
    compiled = in_openvino(proto, monkeypatch)
    for (x,) in inputs:
        got = compiled([x.numpy()]).to_tuple()
        for k, (each, want) in enumerate(zip(got, eager(model, (x,)), strict=True)):
            assert_close(each, want, label=f"output {k}")


def test_a_portable_file_has_no_if_of_our_own(monkeypatch):
    def run(self, x):
        x = leaf(x)
        y = F.interpolate(F.max_pool2d(x, 2), (5, 4), mode="bilinear").flatten(1)
        y = (y - y.mean(0)).square().mean(0, True) + self.net(y)[0].detach().cumsum(0)
        return y, grad(y.sum(), x)[0]

    model, inputs = Fn(run, net=nn.GRU(40, 40)), [(torch.randn(n, 2, 6, 6),) for n in (3, 70)]
    with onnx_grad_ext.options(portable=True):
        proto = check(model, inputs, BATCH)
    assert "If" not in operator_types(proto)
    compiled = in_openvino(proto, monkeypatch)
    for (x,) in inputs:
        for got, want in zip(compiled([x.numpy()]).to_tuple(), model(x), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize(
    ("function", "caveat"),
    [
        (lambda x: x.double().sin(), "float64.*OpenVINO"),
        (lambda x: x.long().cumsum(0), "TensorRT.*CumSum of int64"),
    ],
)
def test_what_a_runtime_gets_wrong_is_warned_of(function, caveat):
    with onnx_grad_ext.options(portable=True), pytest.warns(match=f"^onnx_grad_ext.*{caveat}"):
        check(function, [(torch.randn(3),)], BATCH)


@pytest.mark.parametrize("options", [{"portable": True}, {"target": "gpu"}])
@pytest.mark.parametrize(
    ("net", "sizes"),
    [
        (nn.Conv3d(2, 3, (3, 2, 1), 2, 1, (2, 1, 1)), (5, 6, 7)),
        (nn.Conv2d(2, 3, 3, 2, 1), (6, 7)),
        (nn.Conv2d(2, 6, 1, (2, 3), 1), (6, 7)),
    ],
)
def test_convolutions_for_other_devices(net, sizes, options):
    inputs = [(torch.randn(2, 2, *sizes[:-1], sizes[-1] + k),) for k in range(2)]
    with onnx_grad_ext.options(**options):
        proto = check(with_gradients(net), inputs, {0: {1 + len(sizes): "width"}})
    for node in (node for node in proto.graph.node if node.op_type == "ConvTranspose"):
        (pads,) = (list(each.ints) for each in node.attribute if each.name == "pads")
        assert pads[: len(sizes)] == pads[len(sizes) :] if "target" in options else len(sizes) == 2


@pytest.mark.filterwarnings("error:onnx_grad_ext")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float, 3e-7), (torch.double, 1e-15)])
def test_forms_for_a_gpu(dtype, tolerance):
    x = torch.cat([torch.logspace(-30, 30, 500), torch.tensor([0, -2, -torch.inf, torch.nan])])
    function = lambda x, k: (x.atan(), (x.atan() / x)[:250], k.argmax(), k.argmin())
    with onnx_grad_ext.options(target="gpu"):
        proto = check(
            function, [(x.to(dtype), torch.tensor([3, 2**60, 2**60 + 1, 3]))], tolerance=tolerance
        )
    assert proto.opset_import[0].version == 18 and "Atan" not in operator_types(proto)


def test_what_a_gpu_leaves_to_the_cpu_is_warned_of():
    with (
        onnx_grad_ext.options(target="gpu"),
        pytest.warns(match="^onnx_grad_ext.*CUDA.*CPU: MatMul of int64"),
    ):
        check(lambda x: x @ x, [(torch.randint(5, (3, 3)),)])


def test_small_constants_survive_the_optimiser():
    model = Fn(lambda x: (x / (x + 1e-8), x * (1 + 2**-20) - x, 1e-9 + x, x - 1e-9))
    x = torch.tensor([0.0, 1e-8, 1])
    with onnx_grad_ext.options(always=True):
        program = torch.onnx.export(model, (x,))
    program.optimize()
    torch.testing.assert_close(program(x), model(x), rtol=1e-6, atol=0)


def test_no_fixed_reshape_follows_a_computed_one():
    """ONNX Runtime 1.30 fuses the two, and then fails to load the file."""

    def slope(self, x):
        x = leaf(x)
        return grad(self.net(x)[0].sin().sum(), x)

    graph = check(Fn(slope, net=nn.GRU(4, 5, 2)), [(torch.randn(6, 2, 4),)]).graph
    stored = {each.name for each in graph.initializer}
    reshapes = [node for node in graph.node if node.op_type == "Reshape"]
    computed = {node.output[0] for node in reshapes if node.input[1] not in stored}
    assert computed
    assert not [node for node in reshapes if node.input[0] in computed and node.input[1] in stored]


def test_nested_branches_that_a_weight_decides():
    """The inner one waits for an input, since ONNX Runtime can fail to inline both."""

    @script
    def curved(x, k):
        if k.sum() > 5:
            return x.cos()
        return (x.sin() if k.min() < -5 else x.tanh()).exp()

    def slope(self, x):
        x = leaf(x)
        return grad(curved(x, self.net.bias).square().sum(), x)[0]

    inputs = [(torch.randn(n, 3),) for n in (4, 1, 0)]
    proto = check(Fn(slope, net=nn.Linear(2, 2)), inputs, BATCH)
    assert {"If", "Slice"} <= set(operator_types(proto))
