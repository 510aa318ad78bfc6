"""onnx_grad_ext.export_aten."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from helpers import ExportError, leaf, script
from onnx_grad_ext import export_aten


def train(model, data):
    loss = F.cross_entropy(model(data[0]), data[1])
    loss.backward()
    return loss


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


def check_step(model, batches, dynamic_shapes=None):
    """The saved program follows eager PyTorch over the batches, buffers included."""
    reference = copy.deepcopy(model)
    program = reloaded(export_aten(train, model, batches[0], dynamic_shapes=dynamic_shapes))
    assert all(p.grad is None for p in model.parameters())
    assert_close(model.state_dict(), reference.state_dict())
    targets = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    assert not [target for target in targets if "autograd" in target]
    step = program.module()
    for data in batches:
        reference.zero_grad()
        want = train(reference, data), {name: p.grad for name, p in reference.named_parameters()}
        assert_close(step(data), want, atol=1e-5, rtol=1e-4)
        assert_close(dict(step.state_dict()), dict(reference.state_dict()), atol=1e-5, rtol=1e-4)
    return program


def batches(*shapes):
    torch.manual_seed(0)
    return [(torch.randn(shape), torch.randint(3, shape[:1])) for shape in shapes]


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 3))


BATCH = Dim("batch")


@pytest.mark.parametrize(
    "shapes",
    [
        (({0: BATCH}, {0: BATCH}),),
        (None, ({0: BATCH}, {0: BATCH})),
        {"data": ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})},
    ],
)
def test_dynamic_batch(shapes):
    check_step(mlp(), batches((5, 4), (2, 4), (9, 4)), shapes)


def test_convolutional_network_in_training_mode():
    layers = nn.Conv2d(1, 2, 3, stride=2), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3))
    check_step(model, batches((4, 1, 9, 9), (3, 1, 9, 9)), [({0: BATCH}, {0: BATCH})])


class Sequence(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        y = self.layer(x)
        return self.head((y[0] if isinstance(y, tuple) else y).mean(1))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
        lambda: nn.GRU(4, 4, batch_first=True),
    ],
)
def test_dynamic_length(layer):
    shapes = [({0: BATCH, 1: Dim("length")}, {0: BATCH})]
    check_step(Sequence(layer()), batches((3, 5, 4), (2, 7, 4)), shapes)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: torch.linalg.solve(a, a.cos()),
        lambda a: torch.linalg.slogdet(a)[1],
        lambda a: torch.linalg.qr(a)[1],
        torch.linalg.cholesky,
        torch.linalg.eigvalsh,
        torch.linalg.svdvals,
    ],
)
def test_factorisations_of_a_dynamic_size(function):
    def step(x):
        x = leaf(x)
        y = function(x @ x.T + torch.eye(x.shape[0], dtype=x.dtype))
        return y.detach(), torch.autograd.grad(y.square().sum(), x)[0]

    small, large = torch.randn(5, 3).double(), torch.randn(20, 3).double()
    module = reloaded(export_aten(step, small, dynamic_shapes=[{0: BATCH}])).module()
    assert_close(module(large)[0], step(large))


def test_a_loop_whose_count_is_computed():
    def step(x):
        return x.cummax(0)[0]

    if torch.__version__ < "2.10":
        with pytest.raises(ExportError, match="out of dynamic_shapes"):
            export_aten(step, x := torch.randn(16, 4), dynamic_shapes=[{0: Dim.DYNAMIC}])
        assert_close(export_aten(step, x).module()(x)[0], step(x))
        return
    module = export_aten(step, torch.randn(16, 4), dynamic_shapes=[{0: Dim.DYNAMIC}]).module()
    for rows in (9, 100):
        x = torch.randn(rows, 4)
        assert_close(module(x)[0], step(x))


def test_frozen_and_unused_parameters_have_no_gradient():
    model = mlp()
    model[0].bias.requires_grad_(False)
    model[0].spare = nn.Parameter(torch.ones(2))
    check_step(model, batches((5, 4)))


def test_earlier_gradients_are_neither_added_nor_lost():
    model = mlp()
    (data,) = batches((5, 4))
    train(model, data)
    before = {name: p.grad for name, p in model.named_parameters()}
    assert_close(export_aten(train, model, data).module()(data)[1], before)
    assert all(p.grad is before[name] for name, p in model.named_parameters())


def test_several_modules_and_a_constant():
    def step(encoder, x, decoder, scale):
        y = decoder(encoder(x))
        (y.square().sum() * scale).backward()
        return {"y": y, "rows": x.shape[0]}

    encoder, decoder, x = nn.Linear(4, 2), nn.Linear(2, 4, bias=False), torch.randn(3, 4)
    result, gradients = export_aten(step, encoder, x, decoder, 0.5).module()(x, 0.5)
    assert_close(result, step(encoder, x, decoder, 0.5))
    assert list(gradients) == ["encoder.weight", "encoder.bias", "decoder.weight"]
    assert_close(gradients["decoder.weight"], decoder.weight.grad)


def test_module_with_a_gradient_penalty():
    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x):
            x = leaf(x)
            (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
            (slope.norm(dim=1) - 1).square().mean().backward()
            return slope

    model, x = Critic(), torch.randn(6, 4)
    program = export_aten(model, x[:2], dynamic_shapes={"x": {0: BATCH}})
    got = program.module()(x)
    assert_close(got, (model(x), {name: p.grad for name, p in model.named_parameters()}))


def test_scripted_branch():
    def choose(x):
        x = x.detach().requires_grad_()
        y = x.sin() if bool(x.sum() > 0) else x * x
        return torch.autograd.grad([y.sum()], [x])[0]

    step = reloaded(export_aten(script(choose), torch.ones(3))).module()
    for x in (torch.rand(3), -torch.rand(3)):
        assert_close(step(x), (choose(x), {}))


def test_unknown_name_in_dynamic_shapes():
    with pytest.raises(ExportError, match="batch"):
        export_aten(train, mlp(), batches((5, 4))[0], dynamic_shapes={"batch": None})
