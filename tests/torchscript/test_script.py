"""Scripted and traced modules, at the top and inside eager models."""

import copy
import io
import math
from typing import NamedTuple, Optional

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import grad

from helpers import (
    ROUTES,
    ExportError,
    Fn,
    assert_close,
    check,
    check_values,
    export,
    export_values,
    jit_load,
    jit_save,
    jit_trace,
    leaf,
    run,
    script,
    session,
)

BATCH = {0: {0: "batch"}}


def rows(width=3):
    torch.manual_seed(0)
    return [(torch.randn(n, width),) for n in (2, 5, 1)]


def mlp():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))


class Saliency(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.eval()

    def forward(self, x):
        x = x.detach().requires_grad_()
        g = grad([self.net(x).sin().sum()], [x])[0]
        assert g is not None
        return g


@pytest.mark.parametrize("route", ROUTES)
def test_both_calls(route):
    check(script(Saliency(mlp())), rows(), BATCH, route)


@pytest.mark.parametrize("route", ROUTES)
def test_script_that_takes_a_gradient_inside_an_eager_model(route):
    model = Fn(lambda self, x: self.inner(x * 2) + 1, inner=script(Saliency(mlp())))
    check(model, rows(), BATCH, route)


def test_script_without_gradients_is_left_to_pytorch():
    file = io.BytesIO()
    torch.onnx.export(script(mlp()), rows()[0], file, dynamo=False)
    assert onnx.load_from_string(file.getvalue()).producer_name == "pytorch"


def test_saved_and_loaded():
    file = io.BytesIO()
    jit_save(script(Saliency(mlp())), file)
    check(jit_load(io.BytesIO(file.getvalue())), rows(), BATCH, "legacy")


class Reshaping(nn.Module):
    def forward(self, x):
        return (x * 0.1).view(x.size(0) * 3, 1).repeat(1, 2) / x.size(0) + torch.ones(1)


@pytest.mark.filterwarnings("ignore")
def test_traced_submodule_keeps_its_sizes_dynamic():
    check(script(Saliency(jit_trace(Reshaping(), rows()[0]))), rows(), BATCH)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        return self.layer(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


def convolutional():
    return nn.Sequential(
        nn.Unflatten(1, (1, -1)),
        nn.Conv2d(1, 2, 3, padding=1),
        nn.BatchNorm2d(2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2.0),
        nn.GroupNorm(1, 2),
        nn.Dropout(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


@pytest.mark.parametrize("net", [Attention, Recurrent, convolutional])
def test_layers_of_torch_nn(net):
    torch.manual_seed(0)
    inputs = [(torch.randn(n, length, 4),) for n, length in ((2, 4), (3, 7))]
    check(script(Saliency(net())), inputs, {0: {0: "batch", 1: "length"}}, tolerance=3e-4)


class Training(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("mean", torch.zeros(3))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.mean = self.mean + x.mean(0)
        hidden = self.linear(x - self.mean)
        hidden.retain_grad()
        F.mse_loss(hidden.tanh(), x).backward(retain_graph=True)
        seeds: list[Optional[Tensor]] = [x * self.calls]  # noqa: UP045
        torch.autograd.backward([hidden], seeds)
        return self.linear.weight.grad, self.linear.bias.grad, hidden.grad


@pytest.mark.filterwarnings("ignore")
def test_backward_and_attributes_leave_the_module_as_it_was():
    plain = Training()
    model = script(copy.deepcopy(plain))
    runtime = session(export(model, rows()[0], BATCH))
    assert (model.calls, model.linear.weight.grad) == (0, None)
    assert not model.mean.any()
    for args in rows():
        for got, want in zip(run(runtime, args), copy.deepcopy(plain)(*args), strict=True):
            assert_close(got, want)


class Pair(NamedTuple):
    value: Tensor
    scale: float


def containers(x):
    x = x.detach().requires_grad_()
    parts = {"a": x.sin(), "b": x.cos()}
    parts["c"] = parts.pop("a") * 2
    pair = Pair(torch.stack([value for _, value in parts.items()]), math.sqrt(x.size(0)))
    sizes = list(pair.value.shape)
    sizes.reverse()
    y = pair.value.permute(2, 1, 0).reshape(sizes[:1] + [-1]) * pair.scale
    unused: Optional[Tensor] = parts.get("z")  # noqa: UP045
    with torch.no_grad():
        frozen = y * y
    y = y * frozen + x.data.sum() + max(x.size(0), 3) + float(x[0, 0]) + (unused is None)
    return grad([y.sum()], [x])[0], f"{x.dim()} axes"


def views(x):
    x = x.detach().requires_grad_()
    h = x * x
    before = h[:, 1]
    h.reshape(-1)[0] = 5
    h.t().mul_(x.t())
    h.unsqueeze_(0)
    return before, h.contiguous().to(torch.float32), grad([h.sin().sum()], [x])[0]


@pytest.mark.parametrize("program", [containers, views])
def test_language(program):
    check(script(program), rows(), BATCH)


def test_sizes_pass_between_eager_code_and_a_script():
    @script
    def spread(x: Tensor, shape: list[int], scale: float = 2.0) -> tuple[Tensor, int]:
        return x.sin().expand(shape) * scale, x.size(0) + 1

    def model(x):
        x = leaf(x)
        y, count = spread(x, [x.size(0), x.size(0), 3], scale=1 / x.size(0))
        return grad(y.sum() * count, x)[0], torch.arange(count)

    check(model, rows(), BATCH)


def test_eager_gradient_through_a_loop_that_the_example_skips():
    @script
    def repeat(x, w, n):
        for _ in range(int(n)):
            x = (x * w).sin()
        return x

    def model(x, n):
        x = leaf(x)
        return grad((repeat(x * 1, x.cos(), n) * x).sum(), x)[0]

    check(model, [(x, torch.tensor(n)) for (x,), n in zip(rows(), (0, 3, 1), strict=True)], BATCH)


def test_script_backward_reaches_eager_leaves():
    @script
    def finish(y):
        y.sin().sum().backward()

    def model(self, x):
        finish(self.net(x))
        return self.net[0].weight.grad

    check(Fn(model, net=mlp()), rows(), BATCH)


def test_unsupported_operator_matters_only_if_it_is_needed():
    def program(x, use: bool):
        spectrum = torch.linalg.eigvals(x.t() @ x).abs()
        return x + spectrum if use else x * 2

    scripted = script(program)
    check_values(lambda x: scripted(x, False), rows(), BATCH)
    with pytest.raises(ExportError, match=r"(?s)eig.*test_script\.py:\d+.*spectrum ="):
        export_values(lambda x: scripted(x, True), rows()[0], BATCH)


def write_through_a_reshape(x):
    h = (x * 2).t()
    h.reshape(-1).add_(1)
    return h


def grad_of_a_plain_input(x):
    (x * torch.ones(3).requires_grad_()).sum().backward()
    return x, x.grad


def always_raises(x):
    if x.dim() != 3:
        raise ValueError("three axes, please")
    return x


@pytest.mark.parametrize(
    ("program", "problem"),
    [
        (write_through_a_reshape, "also changes another tensor"),
        (grad_of_a_plain_input, "requires_grad"),
        (always_raises, "three axes, please"),
    ],
)
def test_refusals(program, problem):
    with pytest.raises(ExportError, match=problem):
        export_values(script(program), rows()[0], BATCH)
