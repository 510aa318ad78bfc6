"""What a large model needs: narrow weights, checkpoints, and weights that a quantiser finds."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.quantization import quantize_dynamic
from test_memory import peak_bytes
from torch import nn
from torch.autograd import grad
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import onnx_grad_ext
from helpers import (
    Fn,
    check,
    check_calls,
    check_values,
    eager,
    export,
    leaf,
    needs_runtime,
    run,
    session,
)

ROWS = {0: {0: "n"}}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def gradients(net):
    def function(self, x):
        x = leaf(x)
        trained = [p for p in self.net.parameters() if p.requires_grad]
        return grad(self.net(x).square().mean(), [x, *trained])

    return Fn(function, net=net)


class Int8(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-127, 127, (256, 256), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(256, 1) / 1000)

    def forward(self, x):
        return F.linear(x, self.codes.float() * self.scales).tanh()


class Int4(nn.Module):
    """Two codes a byte, a table of values, and a scale for each group. None is a buffer."""

    def __init__(self):
        super().__init__()
        self.codes = torch.randint(256, (256, 128), dtype=torch.uint8)
        self.table, self.scales = torch.linspace(-1, 1, 16) ** 3, torch.rand(256, 8) / 4

    def forward(self, x):
        codes = torch.stack([self.codes >> 4, self.codes & 15], 2).flatten(1)
        return (x @ (self.table[codes.long()] * self.scales.repeat_interleave(32, 1))).tanh()


def through_torchao(how):
    def make():
        ao = pytest.importorskip("torchao.quantization")
        layer = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Tanh()).requires_grad_(False)
        if how == "nf4":
            layer[0].weight = nn.Parameter(ao.to_nf4(layer[0].weight.data, 64, 256), False)
        elif how == "int8":
            ao.quantize_(layer, ao.Int8WeightOnlyConfig())
        else:
            ao.quantize_(layer, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
        return layer

    return pytest.param(make, id=f"torchao-{how}")


@pytest.mark.parametrize("layer", [Int8, Int4, *map(through_torchao, ["int8", "int4", "nf4"])])
def test_integer_weights_stay_narrow_in_the_runtime(layer, tmp_path):
    inputs = [(torch.randn(n, 256),) for n in (3, 1, 0)]
    proto = check(gradients(nn.Sequential(*(layer() for _ in range(12)))), inputs, ROWS)
    as_floats = 12 * 4 * 256**2
    assert peak_bytes(proto, inputs[0], tmp_path) < as_floats / 2
    assert (tmp_path / "optimised.onnx").stat().st_size < as_floats / 2


class Checkpointed(nn.Sequential):
    options = None

    def forward(self, x):
        for block in self:
            x = x + (block(x) if self.options is None else checkpoint(block, x, **self.options))
        return x


def checkpointed(make, depth, **options):
    net = Checkpointed(*(make() for _ in range(depth)))
    net.options = options or None
    return net


def mixer():
    return nn.Sequential(
        nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)
    )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dynamic", [ROWS, None], ids=["dynamic", "fixed"])
def test_a_checkpoint_saves_memory(reentrant, dynamic, tmp_path):
    def step(self, x):
        self.zero_grad()
        self.net(x := leaf(x)).square().mean().backward()
        return x.grad, *(p.grad for p in self.parameters())

    args, peaks = (torch.randn(512, 8),), []
    for options in ({}, {"use_reentrant": reentrant}):
        proto = check(Fn(step, net=checkpointed(mixer, 12, **options)), [args], dynamic)
        peaks.append(peak_bytes(proto, args, tmp_path))
    assert peaks[1] < peaks[0] / 3


class Awkward(nn.Module):
    """Ties with a maximum, a branch, a loop, a size that the data decides, and attention."""

    def __init__(self):
        super().__init__()
        self.a, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        y = self.norm(self.a(x))
        y = y - y.amax(0) + y[y > 0].sum() / 50
        y = (y @ y.t()).softmax(1) @ x
        for _ in range(len(x)):
            y = y.sin() * 0.9
        y = checkpoint(torch.tanh, y, use_reentrant=False)
        return y * 2 if x.sum() > 0 else y.cos()


def test_checkpoints_keep_the_values_to_the_second_order():
    def function(self, x):
        (first,) = grad(self.net(x := leaf(x)).square().sum(), x, create_graph=True)
        return first, *grad(first.square().sum(), [x, *self.parameters()])

    model = Fn(function, net=checkpointed(Awkward, 2, use_reentrant=False)).double()
    check(model, [(sign * torch.rand(n, 8).double(),) for n, sign in [(3, 1), (5, -1)]], ROWS)


def test_a_checkpoint_draws_its_dropout_once():
    def function(x):
        y = checkpoint(lambda x: F.dropout(x.sin() + 2).square(), x := leaf(x), use_reentrant=False)
        return y, grad(y.sum(), x)[0]

    y, slope = run(session(export(function, (torch.rand(40, 8),), ROWS)), (torch.rand(90, 8),))
    assert 0.3 < (y == 0).mean() < 0.7
    np.testing.assert_array_equal(y == 0, slope == 0)


def test_a_training_step_with_checkpoints():
    def step(self, x):
        self.optimizer.zero_grad()
        (loss := self.net(x).square().mean()).backward()
        self.optimizer.step()
        return loss.detach()

    net = checkpointed(mixer, 3, use_reentrant=False).double()
    model = Fn(step, net=net, optimizer=torch.optim.Adam(net.parameters()))
    check_calls(model, [(torch.randn(n, 8).double(),) for n in (4, 2, 5)], ROWS)


def packed(self, x):
    lengths = torch.arange(x.size(1)) % x.size(0) + 1
    y, last = self.net(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
    return rnn.pad_packed_sequence(y)[0], last


@pytest.mark.parametrize(
    ("make", "function"),
    [
        (lambda: nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 300)), lambda s, x: s.net(x)),
        (lambda: nn.TransformerEncoderLayer(128, 4, 256), lambda self, x: self.net(x)),
        (lambda: nn.LSTM(128, 128), lambda self, x: self.net(x)[0]),
        (lambda: nn.LSTM(128, 96, 2, bidirectional=True), packed),
        (lambda: nn.Conv2d(64, 96, 3), lambda s, x: s.net(x.reshape(1, 64, -1, 4).tile(4, 8))),
    ],
    ids=["linear", "attention", "lstm", "packed", "convolution"],
)
@needs_runtime(1, 24, fault="has no kernel for its own quantised convolution")
def test_the_runtimes_quantiser_finds_the_weights(make, function, tmp_path):
    model, args = Fn(function, net=make()), (torch.randn(4, 3, 128),)
    with onnx_grad_ext.options(always=True):
        onnx.save(check(model, [args]), whole := tmp_path / "float.onnx")
    weights = sum(x.nbytes for x in model.parameters())
    quantize_dynamic(whole, small := tmp_path / "int8.onnx")
    assert whole.stat().st_size < 1.1 * weights and small.stat().st_size < 0.35 * weights
    got, want = run(ort.InferenceSession(small), args)[0], eager(model, args)[0].numpy()
    assert np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)


def test_a_weight_with_two_uses_is_still_stored_once():
    model = Fn(lambda self, x: self.net(x) @ self.net.weight, net=nn.Linear(128, 200))
    assert check_values(model, [(torch.randn(2, 128),)]).ByteSize() < 1.1 * 4 * 128 * 200


def test_a_large_lstm_passes_nan_on_and_is_never_wrong_for_an_infinity():
    model, x = Fn(lambda self, x: self.net(x)[0], net=nn.LSTM(64, 64)), torch.randn(4, 2, 64)
    nan, infinite = (x.index_fill(0, torch.tensor(2), value) for value in (torch.nan, torch.inf))
    with onnx_grad_ext.options(always=True):
        runtime = session(check(model, [(x,), (nan,)]))
        exact = export(model, (x,), keep_initializers_as_inputs=True)
    with pytest.raises(Exception, match="infinite input"):
        run(runtime, (infinite,))
    assert np.isnan(run(session(exact), (infinite,))[0][2:]).all()
