"""onnx-grad-export, as a user runs it."""

import shutil
import subprocess
import sysconfig
import zipfile

import onnx
import pytest
import torch
from torch import nn

import onnx_grad_ext
from helpers import Fn, leaf, script
from onnx_grad_ext import verify
from state import test_methods

NAME = "onnx-grad-export"
COMMAND = shutil.which(NAME, path=sysconfig.get_path("scripts")) or shutil.which(NAME)
pytestmark = pytest.mark.skipif(COMMAND is None, reason="built without onnx and protobuf")

INPUTS = ("--input", "x:float32:batch=2,3,8,8", "--input", "label:int64:batch=2")


class Saliency(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(288, 4)
        )

    def forward(self, x, label):
        loss = nn.functional.cross_entropy(self.net(x), label)
        loss.backward()
        return loss, x.grad

    @torch.jit.export
    def scaled(self, t: torch.Tensor, power: int):
        return t**power


def example(batch):
    return leaf(torch.randn(batch, 3, 8, 8)), torch.randint(4, (batch,))


def command(*arguments):
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True, timeout=120)


def succeeds(*arguments):
    done = command(*arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = Saliency()
    script(model).save("m.pt")
    return model.eval()


@pytest.mark.parametrize(
    ("options", "opset"),
    [((), 17), (("--opset", "13"), 13), (("--opset=20", "--external-data"), 20)],
)
def test_exports_a_scripted_backward(model, tmp_path, options, opset):
    succeeds("m.pt", "m.onnx", *INPUTS, "--output", "loss", *options)
    onnx.checker.check_model("m.onnx", full_check=True)
    assert onnx.load("m.onnx").opset_import[0].version == opset
    assert (tmp_path / "m.onnx.data").exists() == ("--external-data" in options)
    report = verify(model, "m.onnx", example(1), example(5))
    assert [row.output for row in report.rows[:2]] == ["loss", "output_1"]


def test_only_an_onnx_file_is_overwritten(model, tmp_path):
    shutil.copy("m.pt", "second.pt")
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "link.onnx").symlink_to("second.pt")
    for name in ("second.pt", "notes", "link.onnx"):
        before, done = (tmp_path / name).read_bytes(), command("m.pt", name, *INPUTS)
        assert done.returncode == 2 and "no ONNX model" in done.stderr
        assert (tmp_path / name).read_bytes() == before
    for _ in range(2):
        succeeds("m.pt", "model.bin", *INPUTS)


def test_other_method_with_scalars(model):
    succeeds("m.pt", "m.onnx", "--method", "scaled", "--input", "t:float32:", "--input", "p:int64")
    assert verify(model.scaled, "m.onnx", (torch.tensor(1.5), 3)).rows


def test_what_a_gpu_leaves_to_the_cpu_is_said(model):
    class Squares(nn.Module):
        def forward(self, x):
            return x.atan(), x.long() @ x.long()

    script(Squares()).save("squares.pt")
    done = command("squares.pt", "m.onnx", "--input", "x:float32:2,2", "--target", "gpu")
    assert done.returncode == 0 and done.stderr.endswith("to the CPU: MatMul of int64.\n")
    assert "cpu or gpu" in command("squares.pt", "m.onnx", "--target", "tpu").stderr


def test_exports_what_trace_made(model):
    def curvature(self, x):
        x = leaf(x)
        (first,) = torch.autograd.grad(self.net(x).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    model = Fn(curvature, net=nn.Linear(3, 5))
    onnx_grad_ext.trace(model, (torch.randn(2, 3),)).save("traced.pt")
    succeeds("traced.pt", "m.onnx", "--input", "x:float32:n=2,3")
    assert verify(model, "m.onnx", (torch.randn(7, 3),)).rows


def test_exports_a_file_whose_weights_are_on_a_gpu(model):
    """Such a file differs only in the device that its pickle names for each storage."""
    pickled = lambda text: b"X" + len(text).to_bytes(4, "little") + text
    with zipfile.ZipFile("m.pt") as source, zipfile.ZipFile("gpu.pt", "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith("data.pkl"):
                assert pickled(b"cpu") in data
                data = data.replace(pickled(b"cpu"), pickled(b"cuda:0"))
            target.writestr(name, data)
    succeeds("gpu.pt", "m.onnx", *INPUTS)
    assert verify(model, "m.onnx", example(5)).rows


def test_help_and_version():
    assert "--input NAME:DTYPE:SIZES" in succeeds("--help")
    assert torch.__version__.partition("+")[0] in succeeds("--version")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("missing.pt", *INPUTS), "no such file"),
        (("empty.pt", *INPUTS), "is empty"),
        (("truncated.pt", *INPUTS), "truncated"),
        (("state.pt", *INPUTS), "state_dict"),
        (("m.pt", *INPUTS[:2]), "takes (x: Tensor, label: Tensor)"),
        (("m.pt", "--input", "x:float32:2,5,8,8", *INPUTS[2:]), "to have 3 channels"),
        (("m.pt", "--input", "x:float32:batch=3,3,8,8", *INPUTS[2:]), "both 3 and 2"),
        (("m.pt", "--input", "x:real:2"), "not a known dtype"),
        (("m.pt", "--input", "x:float32:batch"), "not a whole number"),
        (("m.pt", *INPUTS, "--method", "other"), "no method 'other'"),
        (("m.pt", *INPUTS, "--opset", "99"), "opset 99"),
        (("m.pt", *INPUTS, "--fast"), "unknown option --fast"),
    ],
)
def test_one_line_for_a_failure(model, tmp_path, arguments, message):
    (tmp_path / "empty.pt").touch()
    (tmp_path / "truncated.pt").write_bytes((tmp_path / "m.pt").read_bytes()[:5000])
    torch.save(model.state_dict(), "state.pt")
    (tmp_path / "m.onnx").write_text("old")
    before = sorted(tmp_path.iterdir())

    done = command(arguments[0], "m.onnx", *arguments[1:])
    assert done.returncode in (1, 2)
    (line,) = done.stderr.splitlines()
    assert message in line
    assert (tmp_path / "m.onnx").read_text() == "old"
    assert sorted(tmp_path.iterdir()) == before


class Stream(nn.Module):
    last: torch.Tensor | None

    def __init__(self):
        super().__init__()
        self.weight, self.calls, self.last = nn.Parameter(torch.ones(3)), 0, None
        self.register_buffer("keys", torch.zeros(0, 3))
        self.register_buffer("seen", torch.zeros(()))
        self.log = [0.0]

    def forward(self, x):
        x = x.detach()
        (self.weight * x).sin().sum().backward()
        self.calls += 1
        self.seen += x.size(0)
        self.log.append(float(x.sum()))
        self.keys, last = torch.cat([self.keys, x]), self.last
        self.last = x[-1]
        y = x if last is None else x - last
        return y * self.calls + self.keys.mean(0) + self.weight.grad


def test_state_goes_from_call_to_call(model):
    script(Stream()).save("s.pt")
    arguments = "s.pt", "s.onnx", "--input", "x:float32:n=2,3"
    calls = [(torch.randn(n, 3),) for n in (2, 5, 1, 3)]
    assert "NAME.next" in command(*arguments).stderr
    verify(Stream(), "s.onnx", *calls, successive=True)
    succeeds(*arguments, "--state", "io")
    assert [y.name for y in onnx.load("s.onnx").graph.output][1:3] == ["keys.next", "seen.next"]
    succeeds(*arguments, "--state=drop")
    verify(Stream(), "s.onnx", *calls)
    assert len(onnx.load("s.onnx").graph.output) == 1


def test_several_methods_share_their_weights_and_state(model, tmp_path):
    script(test_methods.Scripted()).save("s.pt")
    rows = "--input", "x:float32:n=2,3"
    methods = "--method", "forward", *rows, "--method", "predict", *rows, "--method", "reset"
    assert "no method 'late'" in command("s.pt", "out", *methods, "--method", "late").stderr
    assert "follows its --method" in command("s.pt", "out", *rows, *methods).stderr
    assert not (tmp_path / "out").exists()

    succeeds("s.pt", "out", *methods)
    taken = {"forward": 1, "predict": 1, "reset": 0}
    runtimes = test_methods.check_any_order(test_methods.Scripted(), tmp_path / "out", taken)
    assert len(runtimes["predict"].get_outputs()) == 1
    assert (tmp_path / "out" / "weights.onnx.data").stat().st_size == 4 * 3 * 300
