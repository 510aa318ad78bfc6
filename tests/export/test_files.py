"""Where and how an exported model is stored."""

import io
import os
import stat
import threading

import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

from helpers import ExportError, Fn, assert_close, leaf
from onnx_grad_ext import _native, verify
from onnx_grad_ext._export import files
from onnx_grad_ext._export import model as onnx_model

X = torch.linspace(-1, 1, 6).reshape(2, 3)
both_calls = pytest.mark.parametrize("dynamo", [False, True])


@pytest.fixture
def model():
    def slope(self, x):
        x = leaf(x)
        y = self.net(x * torch.tensor([1.0, 2.0, 3.0])).sin().sum()
        return torch.autograd.grad(y, x)[0]

    torch.manual_seed(0)
    return Fn(slope, net=nn.Linear(3, 400))


def export(model, f, **options):
    return torch.onnx.export(model, (X,), f, input_names=["x"], **options)


def names(items):
    return sorted(item.name for item in items)


@both_calls
def test_file_object(model, dynamo):
    file = io.BytesIO()
    export(model, file, dynamo=dynamo)
    assert verify(model, file, (X,)).rows


@pytest.mark.parametrize(
    ("options", "written"),
    [
        ({"dynamo": False}, ["m.onnx"]),
        ({}, ["m.onnx", "m.onnx.data"]),
        ({"external_data": False}, ["m.onnx"]),
    ],
)
def test_external_data(model, tmp_path, options, written):
    for _ in range(2):  # The second replaces the first.
        export(model, tmp_path / "m.onnx", **options)
    assert names(tmp_path.iterdir()) == written
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert verify(model, tmp_path / "m.onnx", (X,)).rows


def test_past_the_limit_of_protobuf(model, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_model, "_PROTOBUF_LIMIT", 2000)
    export(model, str(tmp_path / "m.onnx"), dynamo=False)
    assert names(tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert verify(model, tmp_path / "m.onnx", (X,)).rows
    for dynamo in (False, True):
        with pytest.raises(ExportError, match="Give a path"):
            export(model, io.BytesIO(), dynamo=dynamo)


@both_calls
@pytest.mark.parametrize("export_params", [False, True])
def test_weights_as_inputs(model, tmp_path, dynamo, export_params):
    path = tmp_path / "m.onnx"
    options = {"export_params": export_params, "keep_initializers_as_inputs": export_params}
    export(model, path, dynamo=dynamo, **options)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert names(graph.input) == ["net.bias", "net.weight", "x"]
    assert names(graph.initializer) == ["net.bias", "net.weight"] * export_params

    model.net.reset_parameters()
    feeds = {name: value.numpy() for name, value in {**model.state_dict(), "x": X}.items()}
    assert_close(ort.InferenceSession(path).run(None, feeds)[0], model(X))


def test_program_runs_and_saves_after_the_weights_were_left_out(model, tmp_path):
    program = export(model, tmp_path / "bare.onnx", export_params=False)
    assert isinstance(program, torch.onnx.ONNXProgram)
    assert_close(program(X)[0].numpy(), model(X))
    program.save(tmp_path / "m.onnx")
    assert verify(model, tmp_path / "m.onnx", (X,)).rows


@pytest.mark.parametrize(("opset", "ir_version"), [(11, 6), (13, 7), (17, 8), (20, 9)])
def test_oldest_format_for_the_opset(model, opset, ir_version):
    proto = export(model, None, opset_version=opset).model_proto
    assert (proto.opset_import[0].version, proto.ir_version) == (opset, ir_version)


def test_failed_write_keeps_the_old_files(tmp_path):
    (tmp_path / "m.onnx").write_text("old")
    with pytest.raises(OSError, match="full"), files.staged(tmp_path / "m.onnx") as path:
        path.write_text("new")
        path.with_name("m.onnx.data").write_text("new")
        raise OSError("the disk is full")
    assert names(tmp_path.iterdir()) == ["m.onnx"]
    assert (tmp_path / "m.onnx").read_text() == "old"


@pytest.mark.skipif(os.name != "posix", reason="links, modes and pipes")
def test_links_modes_and_pipes_survive(model, tmp_path):
    real, link, pipe = (tmp_path / name for name in ("real", "link", "pipe"))
    real.touch(0o600)
    link.symlink_to(real)
    export(model, link, dynamo=False)
    assert link.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == 0o600

    os.mkfifo(pipe)
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    export(model, pipe, dynamo=False)
    reader.join(30)
    assert received == [real.read_bytes()]


def test_missing_folder(model, tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        export(model, tmp_path / "no" / "m.onnx", dynamo=False)


def test_import_says_how_to_rebuild_for_another_pytorch(tmp_path):
    with pytest.raises(ImportError, match="has not been compiled"):
        _native.check_build(tmp_path, "2.9.1")
    for name in ("_C.so", "_C.pyd"):
        (tmp_path / name).touch()
    (tmp_path / "torch_version.txt").write_text("2.9.1+cu128")
    _native.check_build(tmp_path, "2.9.1+cpu")
    with pytest.raises(
        ImportError, match=r"(?s)2\.9\.1.*2\.11\.0.*pip install --no-build-isolation"
    ):
        _native.check_build(tmp_path, "2.11.0")
