"""Where and how an exported model is stored."""

import copy
import io
import os
import random
import shutil
import stat
import threading
import warnings

import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

import onnx_grad_ext
from helpers import ExportError, Fn, assert_close, leaf
from onnx_grad_ext import _native, verify
from onnx_grad_ext._export import files
from onnx_grad_ext._export import model as onnx_model

X = torch.linspace(-1, 1, 6).reshape(2, 3)
both_calls = pytest.mark.parametrize("dynamo", [False, True])
posix = pytest.mark.skipif(os.name != "posix", reason="links, modes and pipes")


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


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def retrained(model):
    other = copy.deepcopy(model)
    other.net.reset_parameters()
    return other


def test_failed_write_keeps_the_old_files(model, tmp_path):
    export(model, tmp_path / "m.onnx")
    before = contents(tmp_path)
    with pytest.raises(OSError, match="full"), files.staged_together([tmp_path / "m.onnx"]) as new:
        new.add_data("m.onnx").write_text("new")
        new.path_of(0).write_text("new")
        raise OSError("the disk is full")
    assert contents(tmp_path) == before


def test_failure_while_files_move_puts_the_old_ones_back(model, tmp_path):
    export(model, tmp_path / "m.onnx")
    before, paths = contents(tmp_path), [tmp_path / "m.onnx", tmp_path / "sub" / "late.onnx"]
    paths[1].parent.mkdir()
    with pytest.raises(OSError, match=r"late\.onnx"), files.staged_together(paths) as new:
        for path in (new.add_data("m.onnx"), new.path_of(0), new.path_of(1)):
            path.write_text("new")
        # Nothing can be moved aside, so this fails after the data has gone.
        paths[1].write_text("in the way")
        (new.path_of(1).with_name("old") / "full").mkdir(parents=True)
    shutil.rmtree(paths[1].parent)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
def test_another_model_keeps_the_data_that_it_refers_to(model, tmp_path, keep):
    export(model, tmp_path / "m.onnx")
    keep(tmp_path / "m.onnx", tmp_path / "best.bak")
    for _ in range(2):
        export(later := retrained(model), tmp_path / "m.onnx")
        assert names(tmp_path.iterdir()) == ["best.bak", "m-1.onnx.data", "m.onnx", "m.onnx.data"]
        assert verify(model, tmp_path / "best.bak", (X,)).rows
        assert verify(later, tmp_path / "m.onnx", (X,)).rows
    export(later, tmp_path / "m.onnx", external_data=False)
    assert names(tmp_path.iterdir()) == ["best.bak", "m.onnx", "m.onnx.data"]


def test_a_model_that_has_lost_its_data_gets_no_other(model, tmp_path):
    export(model, tmp_path / "m.onnx")
    for suffix in ("onnx", "onnx.data"):
        (tmp_path / f"m.{suffix}").rename(tmp_path / f"best.{suffix}")
    export(retrained(model), tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx.data").exists()


@both_calls
def test_data_goes_with_the_model_that_used_it(model, tmp_path, dynamo):
    export(model, tmp_path / "m.onnx")
    export(model, tmp_path / "m.onnx", dynamo=dynamo, external_data=False)
    assert names(tmp_path.iterdir()) == ["m.onnx"]


def test_files_that_only_begin_like_a_model_are_passed_over(model, tmp_path):
    export(model, tmp_path / "m.onnx")
    whole, noise = (tmp_path / "m.onnx").read_bytes(), random.Random(0)
    for i in range(200):
        start = whole[: noise.randrange(1, 200)]
        (tmp_path / f"other{i}").write_bytes(start + noise.randbytes(noise.randrange(100)))
    export(later := retrained(model), tmp_path / "m.onnx")
    assert verify(later, tmp_path / "m.onnx", (X,)).rows
    assert len(list(tmp_path.glob("*.data"))) == 1


@posix
def test_data_is_no_more_open_than_the_model(model, tmp_path):
    (tmp_path / "m.onnx").touch(0o600)
    export(model, tmp_path / "m.onnx")
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
    export(model, tmp_path / "new.onnx")
    assert len({path.stat().st_mode for path in tmp_path.glob("new.*")}) == 1

    (tmp_path / "m.onnx.data").chmod(0o400)
    before = contents(tmp_path)
    with pytest.raises(PermissionError, match="read-only"):
        export(retrained(model), tmp_path / "m.onnx")
    assert contents(tmp_path) == before


@posix
def test_a_link_in_the_place_of_the_data_is_not_followed(model, tmp_path):
    (tmp_path / "checkpoint").write_text("a week of training")
    (tmp_path / "m.onnx.data").symlink_to("checkpoint")
    export(model, tmp_path / "m.onnx")
    assert (tmp_path / "checkpoint").read_text() == "a week of training"
    onnx.checker.check_model(tmp_path / "m.onnx")


@posix
def test_a_linked_model_finds_its_data_by_either_path(model, tmp_path):
    (tmp_path / "v1").mkdir()
    export(model, tmp_path / "v1" / "real.onnx")
    (tmp_path / "m.onnx").symlink_to("v1/real.onnx")
    export(later := retrained(model), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").is_symlink()
    for path in ("m.onnx", "v1/real.onnx"):
        assert verify(later, tmp_path / path, (X,)).rows


@posix
def test_a_device_gets_no_data_beside_it(model, tmp_path):
    (tmp_path / "null").symlink_to(os.devnull)
    export(model, tmp_path / "null")
    assert names(tmp_path.iterdir()) == ["null"]


@posix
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
        _native.find_build(tmp_path, "2.9.1")
    for name in ("_C.so", "_C.pyd"):
        (tmp_path / name).touch()
    (tmp_path / "torch_version.txt").write_text("2.9.1+cu128")
    _native.find_build(tmp_path, "2.9.1+cpu")
    with pytest.raises(
        ImportError, match=r"(?s)2\.9\.1.*2\.11\.0.*pip install --no-build-isolation"
    ):
        _native.find_build(tmp_path, "2.11.0")


def test_import_chooses_among_the_builds_of_a_wheel(tmp_path):
    for release in ("2.9.1", "2.16.0"):
        (folder := tmp_path / f"torch-{release}").mkdir()
        (folder / "_C.so").touch()
        (folder / "torch_version.txt").write_text(f"{release}+cu130")
    assert _native.find_build(tmp_path, "2.9.1+cpu") == tmp_path / "torch-2.9.1" / "_C.so"
    with pytest.raises(ImportError, match=r"(?s)2\.9\.1, 2\.16\.0, but .* 2\.9\.0.*torch==2\.16"):
        _native.find_build(tmp_path, "2.9.0")
    with pytest.raises(ImportError, match=r"(?s)cannot load beside.*--no-build-isolation"):
        _native._load(tmp_path / "torch-2.9.1" / "_C.so")


@pytest.mark.parametrize("state", ["auto", "drop"])
@pytest.mark.parametrize("is_parameter", [False, True])
def test_a_gradient_from_before_the_export_is_warned_of(state, is_parameter):
    def step(self, x):
        (x @ self.w).sum().backward()
        return self.w.grad.clone()

    model = Fn(step, w=nn.Parameter(torch.ones(3)) if is_parameter else leaf(torch.ones(3)))
    model(X + 5)
    with onnx_grad_ext.options(state=state):
        with pytest.warns(UserWarning, match=r"\.grad held a gradient before the export"):
            export(model, None)
        model.w.grad.zero_()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            export(model, None)
    assert not any("before the export" in str(each.message) for each in said)
