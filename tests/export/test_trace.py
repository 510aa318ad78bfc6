"""onnx_grad_ext.trace."""

import collections
import io
import runpy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

from helpers import (
    ExportError,
    Fn,
    assert_close,
    check,
    eager,
    jit_load,
    jit_save,
    leaf,
    script,
    tensors,
)
from onnx_grad_ext import trace


def reloaded(module):
    return jit_load(io.BytesIO(module.save_to_buffer()))


def check_trace(model, inputs):
    """Traces on the first inputs. The saved module must be right on all, also once optimised."""
    loaded = reloaded(trace(model, inputs[0]))
    assert not {"aten::grad", "aten::backward"} & set(str(loaded.graph).replace("(", " ").split())
    for args in inputs * 2:
        want = eager(model, args)
        with torch.inference_mode():
            got = tensors(loaded(*args))
        for g, w in zip(got, want, strict=True):
            assert_close(g.numpy(), w)
    return loaded


def saliency(net):
    def run(self, x):
        x = leaf(x)
        y = self.net(x)
        return y, grad(y.square().sum(), x)[0]

    return Fn(run, net=net)


def cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 3, stride=2), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))


def images():
    return [(torch.randn(n, 2, h, w),) for n, h, w in ((1, 8, 8), (3, 11, 14))]


def test_convolutional_network_at_other_sizes():
    check_trace(saliency(cnn()), images())


def test_transformer_at_other_sizes():
    torch.manual_seed(0)
    model = saliency(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    nn.init.normal_(model.net.norm2.weight)  # Or the sum of squares would be constant.
    check_trace(model, [(torch.randn(2, 3, 8),), (torch.randn(1, 6, 8),)])


def test_parameter_gradients():
    def run(self, x, labels):
        F.cross_entropy(self.linear(x), labels).backward()
        return self.linear.weight.grad, self.linear.bias.grad

    inputs = [(torch.randn(n, 3), torch.randint(4, (n,))) for n in (5, 2)]
    check_trace(Fn(run, linear=nn.Linear(3, 4)), inputs)


def looping(x, n):
    x = x.detach().requires_grad_()
    y = x
    for i in range(int(n)):
        y = y.sin() * x if i % 2 == 0 else y + x.mean(0)
    return torch.autograd.grad([(y * y).sum()], [x])[0]


def stepped():
    return [(torch.randn(n, 3), torch.tensor(steps)) for n, steps in ((2, 2), (4, 5), (3, 0))]


def test_script_with_a_loop():
    check_trace(script(looping), stepped())


def test_recurrent_layer():
    def run(self, x):
        x = leaf(x)
        return grad(self.lstm(x)[0].square().sum(), x)[0]

    inputs = [(torch.randn(4, 2, 3),), (torch.randn(7, 1, 3),)]
    check_trace(Fn(run, lstm=nn.LSTM(3, 4, bidirectional=True)), inputs)


@pytest.mark.parametrize("route", ["legacy", "default"])
def test_result_exports_to_onnx(route):
    module = reloaded(trace(saliency(cnn()), images()[0]))
    check(module, images(), {0: {0: "n", 2: "h", 3: "w"}}, route)


def test_loop_of_the_result_exports_to_onnx():
    check(reloaded(trace(script(looping), stepped()[0])), stepped(), {0: {0: "n"}}, "legacy")


def test_only_the_sizes_that_must_be_are_fixed():
    def columns(x):
        x = leaf(x)
        a, b, c = x.unbind(1)
        return grad((a.sin() + b * c).sum(), x)[0]

    loaded = check_trace(columns, [(torch.randn(2, 3),), (torch.randn(5, 3),)])
    with pytest.raises(Exception, match="size 1 of x must be 3"):
        loaded(torch.randn(2, 4))
    with pytest.raises(Exception, match="rank of x must be 2"):
        loaded(torch.randn(2, 3, 1))


Result = collections.namedtuple("Result", ["value", "parts"])


def test_arguments_and_results_keep_their_structure():
    def model(pair, table, scale, nothing):
        x = leaf(pair[0])
        y = (x * table["w"][0]).sin() * scale + pair[1]
        return {"out": Result(y, [grad(y.sum(), x)[0]]), "rows": x.shape[0], "none": nothing}

    def arguments(n):
        return (torch.randn(n, 2), torch.randn(2)), {"w": [torch.randn(n, 2)]}, 1.5, None

    loaded = check_trace(model, [arguments(2), arguments(3)])
    result = loaded(*arguments(4))
    assert (result["rows"], result["none"], len(result["out"].parts)) == (4, None, 1)
    with pytest.raises(Exception, match=r"scale must be 1\.5"):
        loaded(*arguments(2)[:2], 2.0, None)


def test_weights_are_copied_into_buffers():
    model = saliency(nn.Linear(3, 2))
    module = trace(model, torch.randn(2, 3))
    assert set(dict(module.named_buffers())) >= {"net_weight", "net_bias"}
    assert module.net_weight.data_ptr() != model.net.weight.data_ptr()
    assert not module(torch.randn(2, 3, requires_grad=True))[1].requires_grad


def test_error_of_the_model_is_not_hidden_by_fixing_sizes():
    with pytest.raises(ExportError, match="plain Python number"):
        trace(lambda x: x * float(str(x.sum().item())), torch.eye(3))


def test_runs_without_this_package(tmp_path):
    module = trace(lambda x: grad((y := leaf(x)).square().sum(), y)[0], torch.ones(2))
    module.save(str(tmp_path / "model.pt"))
    code = (
        "import sys, torch; from torch.jit._serialization import load\n"
        "with torch.inference_mode(): print(load(sys.argv[1])(torch.ones(3)).tolist())"
    )
    command = [sys.executable, "-c", code, str(tmp_path / "model.pt")]
    assert subprocess.check_output(command, text=True).strip() == "[2.0, 2.0, 2.0]"


def descent(stops):
    def run(x, steps):
        for _ in range(steps):
            x = leaf(x)
            x = x.detach() - 0.2 * grad(x.cosh().sum(), x)[0]
            if stops and x.abs().max() < 0.1:
                break
        return x

    return run


@pytest.mark.parametrize("stops", [False, True])
def test_a_counted_loop_is_saved_with_its_break(stops):
    check_trace(descent(stops), [(torch.ones(3), torch.tensor(n)) for n in (3, 0, 40)])


def test_a_gradient_through_while_is_saved():
    def halved(x):
        y = x = leaf(x)
        while y.norm() > 1:
            y = (y / 2).sin() * 1.2
        return grad(y.sum(), x)[0]

    check_trace(halved, [(torch.full((3,), value),) for value in (3.0, 0.1, 1.0)])


def definite(a):
    return a @ a.T + torch.eye(len(a), dtype=a.dtype)


def packed_steps(a):
    packed = nn.utils.rnn.pack_padded_sequence(a[:, :2, None], torch.tensor([2, 1]))
    return nn.utils.rnn.pad_packed_sequence(packed)[0]


#: Of a square matrix. Together they reach every kind of primitive, and each loop that a rule makes.
SAVED = {
    "eigh": lambda a: torch.linalg.eigh(definite(a))[1].square(),
    "svdvals": torch.linalg.svdvals,
    "solve": lambda a: torch.linalg.solve(definite(a), a) * torch.linalg.qr(a)[1].square(),
    "matrix_exp": lambda a: a.matrix_exp() + torch.linalg.cholesky(definite(a)),
    "scans": lambda a: a.cumprod(0) + a.cummax(1)[0] + a.logcumsumexp(0) + a.prod(0),
    "fourier": lambda a: torch.fft.irfft(torch.fft.rfft(a).square(), len(a)),
    "images": lambda a: F.interpolate(
        F.avg_pool2d(F.max_pool2d(F.conv2d(a[None, None], a[None, None, :2, :2]), 2, 1), 2, 1),
        scale_factor=2,
        mode="bilinear",
    ),
    "indices": lambda a: a[a > 0].sum() + a.sort()[0].scatter_add(0, a.argsort(0), a) + a.flip(0),
    "integers": lambda a: a * ((a.argsort() << 2 ^ 5) ** a.argsort(0) // 3 % 7),
    "constants": lambda a: (
        a.masked_fill(a > 1, -torch.inf).exp().clamp(1e-320, 1e300)
        + a.where(a < 9, torch.nan)
        + (a.argsort().masked_fill(a > 0, -(2**63)).amax() > 0)
    ),
    "packing": packed_steps,
}


@pytest.mark.parametrize("name", SAVED)
def test_all_that_is_traced_is_saved_and_loaded(name):
    def run(a):
        y = SAVED[name](a := leaf(a))
        return y, grad(y.sin().sum(), a)[0]

    torch.manual_seed(0)
    check_trace(run, [(torch.randn(4, 4, dtype=torch.float64),) for _ in range(2)])


@pytest.mark.parametrize(
    "name", ["torch", "ops", "forward", "save", "graph", "range", "größe", "int"]
)
def test_any_name_of_a_weight_or_an_argument_is_saved(name, tmp_path):
    source = f"""from torch import autograd, nn, ones
class Model(nn.Module):
    def forward(self, {name}):
        x = {name}.detach().requires_grad_()
        y = x * self._buffers["{name}"] * self._buffers["lambda"]
        return autograd.grad(y.cumprod(0).sum(), x)[0]
model = Model()
model._buffers["{name}"] = ones(1) * 3
model._buffers["lambda"] = ones(1) / 2
"""
    (tmp_path / "model.py").write_text(source, encoding="utf-8")
    model = runpy.run_path(str(tmp_path / "model.py"))["model"]
    trace(model, torch.ones(3)).save(tmp_path / "m.pt")
    x = torch.rand(4)
    assert_close(jit_load(tmp_path / "m.pt")(x).numpy(), model(x))


@pytest.mark.parametrize("save", [lambda m, *a, **k: m.save(*a, **k), jit_save])
def test_a_failing_save_keeps_the_file_that_was_there(save, tmp_path):
    resource = pytest.importorskip("resource")
    traced = trace(saliency(nn.Linear(300, 300)), torch.ones(300))
    (path := tmp_path / "m.pt").write_bytes(b"a week of training")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save(traced, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"a week of training"]
    save(traced, path, _extra_files={"note": "kept"})
    assert jit_load(path, _extra_files=(extra := {"note": ""})) and extra == {"note": b"kept"}
