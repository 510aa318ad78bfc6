"""A model on CUDA gives the file that it gives on the CPU."""

import copy
import os
import subprocess
import sys
import threading
import traceback

import pytest
import test_autograd
import test_training
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.nn.utils import rnn

import onnx_grad_ext
from helpers import (
    ROUTES,
    Fn,
    assert_close,
    check,
    check_calls,
    export,
    leaf,
    run,
    script,
    session,
    zero_state,
)


def cuda(test):
    return pytest.mark.cuda(
        pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")(test)
    )


def slopes(self, x):
    x = leaf(x)
    y = self.net(x)
    y = y[0] if isinstance(y, tuple) else y
    return grad(y.sin().sum(), [x, *self.parameters()])


def packed_slopes(self, x, lengths):
    x = leaf(x)
    self.net.flatten_parameters()
    packed = rnn.pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False)
    y = rnn.pad_packed_sequence(self.net(packed)[0])[0]
    return grad(y.sin().sum(), [x, *self.parameters()])


def convolutional():
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2)]
    layers += [nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 2, 2, 2), nn.Upsample(scale_factor=2)]
    return Fn(slopes, net=nn.Sequential(*layers)), (torch.randn(2, 3, 12, 12),)


def attention():
    return Fn(slopes, net=nn.TransformerEncoderLayer(32, 4, 32, 0.0)), (torch.randn(6, 2, 32),)


def recurrent():
    # cuDNN has no backward for a recurrent layer in evaluation mode.
    return Fn(slopes, net=nn.GRU(4, 5, 2)).train(), (torch.randn(6, 2, 4),)


def packed():
    model = Fn(packed_slopes, net=nn.LSTM(4, 5, bidirectional=True)).train()
    return model, (torch.randn(6, 3, 4), torch.tensor([2, 6, 3]))


def on_cuda(model, args):
    return copy.deepcopy(model).cuda(), tuple(x.cuda() for x in args)


@cuda
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("build", [convolutional, attention, recurrent, packed])
def test_the_file_is_the_cpus(build, route):
    torch.manual_seed(0)
    model, args = build()
    options = {"training": torch.onnx.TrainingMode.PRESERVE}
    expected = check(model, [args], {0: {0: "n"}}, route, 1e-3, **options)
    proto = export(*on_cuda(model, args), {0: {0: "n"}}, route, **options)
    assert proto.SerializeToString() == expected.SerializeToString()


@cuda
def test_a_recurrent_layer_in_evaluation_mode():
    model, args = recurrent()
    runtime = session(export(*on_cuda(model, args), route="legacy"))
    for got, want in zip(run(runtime, args), model(*args), strict=True):
        assert_close(got, want)


@cuda
def test_moves_between_devices():
    def moving(self, x):
        x = leaf(x)
        hidden = self.net(x.to("cuda", non_blocking=True)) + torch.arange(3, device="cuda")
        hidden = hidden.cpu().mul_(2).cuda() / x.shape[0]
        return grad((hidden * x.sum().cuda()).square().sum().cpu(), x)[0].cuda()

    model = Fn(moving, net=nn.Linear(3, 3).cuda())
    check(model, [(torch.randn(n, 3),) for n in (2, 5)], {0: {0: "n"}}, "legacy")


@cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype):
    def mixed(self, x):
        x = leaf(x)
        with torch.autocast("cuda", dtype):
            loss = F.mse_loss(self.net(x).log_softmax(1), x[:, :2, 0, 0].detach())
        return loss, grad(loss, [x, self.net[0].weight])

    layers = [nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.GELU(), nn.Flatten(), nn.Linear(32, 2)]
    model = Fn(mixed, net=nn.Sequential(*layers)).cuda()
    inputs = [(torch.randn(n, 3, 4, 4, device="cuda"),) for n in (2, 5)]
    check(model, inputs, {0: {0: "n"}}, "legacy", 16 * torch.finfo(dtype).eps)


COMPOSITES = {
    "cross_entropy": lambda self, y: F.cross_entropy(y, y.argmax(1) * 0),
    "nll_loss": lambda self, y: F.nll_loss(y.log_softmax(1), y.argmax(1) * 0),
    "square": lambda self, y: y.square(),
    "norm": lambda self, y: torch.linalg.norm(y, dim=1),
    "normalize": lambda self, y: F.normalize(y),
    "interpolate": lambda self, y: F.interpolate(y[None], scale_factor=2.0, mode="linear"),
    "cosine": lambda self, y: F.cosine_similarity(y, y.roll(1, 1)),
    "einsum": lambda self, y: torch.einsum("ij,kj->ik", y, y.float()),
    "attention": lambda self, y: F.scaled_dot_product_attention(y[None], y[None], y[None]),
    "gru": lambda self, y: self.gru(y)[0],
    "variance": lambda self, y: y.var(1) + y.logsumexp(1),
    "power_of_a_size": lambda self, y: len(y) ** y.float(),
}


@cuda
@pytest.mark.parametrize("name", COMPOSITES)
def test_composites_under_autocast(name):
    def mixed(self, x):
        x = leaf(x)
        with torch.autocast("cuda"):
            y = COMPOSITES[name](self, self.net(x))
        return y, grad(y.float().sin().sum(), x)

    torch.manual_seed(0)
    model = Fn(mixed, net=nn.Linear(4, 4), gru=nn.GRU(4, 4)).train().cuda()
    inputs = [(torch.randn(n, 4, device="cuda"),) for n in (3, 5)]
    check(model, inputs, {0: {0: "n"}}, "legacy", 2e-2, **test_training.TRAINING)


def relaxing(x):
    trail = []
    while x.abs().max() > 0.1:
        x = leaf(x)
        (slope,) = grad(x.square().sum() if x.sum() > 0 else x.cosh().sum(), x)
        x = x.detach() - 0.2 * slope
        trail.append(x.norm())
    return x, torch.stack(trail)


def through_a_loop(x):
    y = x = leaf(x)
    for row in x:
        y = (y + row).sin()
    return grad(y.sum(), x)


def spectral(x):
    x = leaf(x)
    spectrum = torch.fft.rfft(x, dim=0) * torch.tensor(1 + 2j, device=x.device)
    values = torch.linalg.eigvalsh(x.T @ x + torch.arange(3, device=x.device).diag())
    return spectrum, grad(spectrum.abs().square().sum() + values.square().sum(), x)


def via_numpy(x):
    x = leaf(x)
    scale = torch.from_numpy(x.detach().cpu().numpy().mean(0)).to(x.device)
    return grad((x * scale).sin().sum() * x[0, 0].item(), x)


def transformed(x):
    return torch.func.vmap(torch.func.hessian(lambda row: row.sin().prod()))(x)


@cuda
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("function", [relaxing, through_a_loop, spectral, via_numpy, transformed])
def test_python_and_complex_numbers(function, route):
    torch.manual_seed(0)
    inputs = [(torch.randn(n, 3).cuda(),) for n in (4, 7)]
    check(function, inputs, {0: {0: "n"}}, route, 1e-3)


@cuda
def test_state_on_the_device_and_off_it():
    def step(self, x):
        self.count += 1
        with torch.autocast("cuda"):
            loss = self.net(x).float().square().mean()
        self.scaler.scale(loss).backward()
        if self.count % 2 == 0:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return loss.detach()

    torch.manual_seed(0)
    model = Fn(step, net=nn.Linear(3, 2).cuda(), count=0, scaler=torch.amp.GradScaler(init_scale=8))
    model.optimizer = torch.optim.Adam(model.parameters(), 0.1)
    calls = [(torch.randn(n, 3).cuda(),) for n in (4, 2, 5, 3, 4)]
    check_calls(model, calls, {0: {0: "n"}}, tolerance=1e-2)


@cuda
def test_dropout_draws_in_the_file():
    def noisy(x):
        x = leaf(x)
        y = F.dropout(x, 0.25)
        return y, grad(y.sum(), x)

    x = torch.ones(4000, device="cuda")
    y, slope = run(session(export(noisy, (x,))), (x,))
    assert (y == slope).all() and 0.2 < (y == 0).mean() < 0.3


@cuda
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("function", test_autograd.PROGRAMS)
def test_hooks_and_functions(function):
    net = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 3), nn.Tanh())
    inputs = [(torch.randn(n, 3, device="cuda"),) for n in (2, 5)]
    check(Fn(function, net=net).cuda(), inputs, {0: {0: "n"}}, "legacy")


@cuda
@pytest.mark.parametrize("fused", [None, True])
def test_a_training_step(fused):
    model = test_training.trainer(lambda p: torch.optim.AdamW(p, 0.01, fused=fused)).cuda()
    steps = [tuple(x.cuda() for x in args) for args in test_training.batches(5, 5, 5)]
    with onnx_grad_ext.options(state="io"):
        proto = export(model, steps[0], route="legacy", **test_training.TRAINING)
    runtime = session(proto)
    state = zero_state(runtime)
    for x, label in steps:
        feeds = {"in0": x.cpu().numpy(), "in1": label.cpu().numpy(), **state}
        loss, *following = runtime.run(None, feeds)
        state = dict(zip([v.name for v in proto.graph.input[2:]], following, strict=True))
        assert_close(loss, model(x, label))


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 3)

    def forward(self, x):
        x = x.detach().requires_grad_()
        y = self.net(x) + torch.ones(3, device=x.device)
        slope = torch.autograd.grad([y.sin().sum()], [x])[0]
        assert slope is not None
        return slope


EXPORT_WITHOUT_A_GPU = """
import sys, torch, onnx_grad_ext
from torch.jit._serialization import load
assert not torch.cuda.is_available()
model = load(sys.argv[1], map_location="cpu")
torch.onnx.export(model, (torch.ones(2, 3),), sys.argv[2], dynamo=False, input_names=["in0"])
"""


@cuda
@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_file_saved_from_cuda_exports_without_a_gpu(how, tmp_path):
    import onnx

    model, x = Scripted().cuda().eval(), torch.randn(2, 3, device="cuda")
    saved = script(model) if how == "script" else onnx_grad_ext.trace(model, (x,))
    assert_close(saved(x).detach().cpu().numpy(), model(x))
    saved.save(tmp_path / "model.pt")
    program = EXPORT_WITHOUT_A_GPU
    if how == "trace":  # It holds no gradient call any more.
        program = program.replace(
            "torch.onnx", "with onnx_grad_ext.options(portable=True): torch.onnx"
        )
    command = [sys.executable, "-c", program, tmp_path / "model.pt", tmp_path / "model.onnx"]
    subprocess.run(command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, check=True)
    assert_close(run(session(onnx.load(tmp_path / "model.onnx")), (x,))[0], model(x))


def test_the_engine_is_kept_on_the_recording_thread():
    """For CUDA tensors it would otherwise call hooks from a thread of its own."""

    def hooked(x):
        def hook(g):
            assert threading.current_thread() is threading.main_thread()
            return g * (3 if torch._C._is_multithreading_enabled() else 2)

        x = leaf(x)
        x.register_hook(hook)
        return grad(x.sum(), x)

    assert run(session(export(hooked, (torch.ones(1),))), (torch.ones(1),))[0] == 2
    assert torch._C._is_multithreading_enabled()


def noting_failures(function):
    """On a GPU such a failure would end the process's use of CUDA. The export puts back a list
    that the model reaches, so the failures are printed."""

    def call(*args):
        try:
            return function(*args)
        except (IndexError, RuntimeError) as error:
            if "_try_on_host" not in "".join(traceback.format_exception(error)):
                os.write(2, b"a kernel has failed")
            raise

    return call


@cuda
@pytest.mark.filterwarnings("ignore:onnx_grad_ext")
def test_no_bad_index_reaches_a_kernel(capfd):
    look_up = noting_failures(F.embedding)

    def run(self, x, token):
        x = leaf(x)
        y = x + look_up(torch.arange(len(x), device=x.device), self.table)  # A probe is too long.
        if token < 4:
            y = y + look_up(token, self.table)
        return grad(y.sin().sum(), x)

    model = Fn(run, table=nn.Parameter(torch.randn(4, 3)))
    export(*on_cuda(model, (torch.randn(4, 3), torch.tensor(9))), {0: {0: "n"}})
    assert "a kernel has failed" not in capfd.readouterr().err


@cuda
def test_the_older_switch_for_tensor_float_can_be_read():
    def run(x):
        x = leaf(x)
        return grad(x.sin().sum() + torch.backends.cuda.matmul.allow_tf32, x)

    torch.set_float32_matmul_precision("high")
    try:
        export(run, (torch.ones(2, device="cuda"),))
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
