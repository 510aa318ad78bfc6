"""The TorchScript exporter's own graph, and the pass on its own."""

import subprocess
import sys

import onnx
import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.nn.utils import rnn

import onnx_grad_ext
from helpers import Fn, assert_close, eager, leaf, run, script, session

exporter = pytest.importorskip("torch.onnx._internal.torchscript_exporter.utils")
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


def graph_of(model, args, axes=None):
    exporter.GLOBALS.export_onnx_opset_version = 17
    names = [f"in{i}" for i in range(len(args))]
    return exporter._model_to_graph(model, args, input_names=names, dynamic_axes=axes or {})


def check_graph(model, inputs, axes):
    graph, weights, result = graph_of(model, inputs[0], axes)
    graph.lint()
    kind = torch.onnx.OperatorExportTypes.ONNX
    content = graph._export_onnx(weights, 17, axes, False, kind, True, False, {}, True, "", {})[0]
    proto = onnx.load_from_string(content)
    onnx.checker.check_model(proto, full_check=True)
    for args in inputs:
        for got, want in zip(run(session(proto), args), eager(model, args), strict=True):
            assert_close(got, want)
    return weights, result


class Slope(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.SiLU())

    def forward(self, x):
        x = x.detach().requires_grad_()
        while x.abs().sum() < 9:
            x = x * 2
        slope = grad([self.net(x).sum()], [x])[0]
        assert slope is not None
        return slope if slope.sum() > 0 else slope.sin()


def test_the_gradient_of_an_lstm():
    def slope(self, x):
        return grad(self.net(x := leaf(x))[0].sin().sum(), x)

    model = Fn(slope, net=nn.LSTM(3, 4, bidirectional=True))
    check_graph(model, [(torch.randn(n, 2, 3),) for n in (2, 5)], {"in0": {0: "n"}})


@pytest.mark.parametrize("prepare", [lambda model: model, script])
def test_gradients_with_branches_and_loops(prepare):
    model, inputs = prepare(Slope()), [(torch.randn(n, 3),) for n in (2, 5, 1)]
    weights, result = check_graph(model, inputs, {"in0": {0: "n"}})
    assert weights["net.0.weight"].equal(model.state_dict()["net.0.weight"])
    assert (result is None) == (prepare is script)


def test_packed_sequences():
    def encode(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return rnn.pad_packed_sequence(self.gru(packed)[0])

    inputs = [
        (torch.randn(t, len(n), 3), torch.tensor(n)) for t, n in ((4, [2, 4]), (6, [5, 1, 3]))
    ]
    axes = {"in0": {0: "t", 1: "n"}, "in1": {0: "n"}}
    check_graph(Fn(encode, gru=nn.GRU(3, 2, bidirectional=True)), inputs, axes)


@pytest.mark.parametrize(
    ("name", "function"),
    [("silu", lambda x: nn.functional.silu(x).square()), ("tanh", torch.tanh), ("cos", torch.sin)],
)
def test_the_users_symbolic_for_a_built_in_operator(name, function):
    def own(g, x):
        return g.op("mine::Own", x).setType(x.type())

    torch.onnx.register_custom_op_symbolic(f"aten::{name}", own, 17)
    try:
        model = Fn(lambda x: grad(function(x := leaf(x)).sum(), x))
        graph = graph_of(model, (torch.randn(3),))[0]
    finally:
        torch.onnx.unregister_custom_op_symbolic(f"aten::{name}", 17)
    assert "mine::Own" in {node.kind() for node in graph.nodes()}


def test_an_ordinary_model_gets_the_exporters_graph():
    model, args = nn.Linear(3, 2), (torch.randn(4, 3),)
    with onnx_grad_ext.disabled():
        stock = graph_of(model, args)[0]
    assert [x.kind() for x in graph_of(model, args)[0].nodes()] == [x.kind() for x in stock.nodes()]


def test_the_pass_by_name():
    @script
    def slope(x):
        x = x.detach().requires_grad_()
        found = grad([x.sin().sum()], [x])[0]
        assert found is not None
        return found

    graph = onnx_grad_ext.rewrite(slope.graph, [torch.randn(2)], [{0: "n"}])
    assert "aten::grad" in str(slope.graph) and "aten::grad" not in str(graph)
    x = torch.randn(5)
    with torch.inference_mode():
        assert_close(torch._C._create_function_from_graph("f", graph)(x).numpy(), x.cos())
    with pytest.raises(onnx_grad_ext.ExportError, match="input"):
        onnx_grad_ext.rewrite(slope.graph, [x, x])


def test_a_pytorch_without_that_exporter():
    code = """
import sys, torch.onnx
sys.modules["torch.onnx._internal.torchscript_exporter.utils"] = None
from helpers import Fn, check, leaf
slope = Fn(lambda x: torch.autograd.grad((x := leaf(x)).sin().sum(), x))
check(slope, [(torch.randn(3),)], route="default")
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}{code}"], check=True)
