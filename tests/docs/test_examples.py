"""Runs the examples of the manual."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig

import onnx
import pytest
import torch
from contexts import CONTEXTS
from pages import ROOT, blocks, pages_with

import onnx_grad_ext
from helpers import script

#: Their C++ is compiled. Blocks on other pages are excerpts from sources that are built and tested.
LIBTORCH_PAGES = ("docs/cpp.md", "docs/custom-operators.md", "docs/torchscript.md")

PATH = os.pathsep.join([os.environ["PATH"], sysconfig.get_path("scripts")])
needs_writer = pytest.mark.skipif(
    not shutil.which("onnx-grad-export", path=PATH), reason="built without onnx and protobuf"
)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", pages_with("python"))
def test_python(page, tmp_path, monkeypatch):
    code = "\n\n".join(blocks(page, "python"))
    if page == "docs/algorithms.md":  # Outlines of the programs that tests/algorithms runs.
        compile(code, page, "exec")
        return
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    if "saliency" in page:  # With random weights, so that the test needs no network.
        import timm

        network = timm.create_model("resnet10t")
        monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    path = tmp_path / "example.py"
    path.write_text(CONTEXTS[page].replace("...", code))
    torch.manual_seed(0)
    runpy.run_path(str(path))


def test_excerpts_are_those_of_the_sources():
    def squeezed(text):
        return "".join(text.split())

    patterns = "csrc/ops/*.cpp", "csrc/primitives/*.cpp", "examples/*/*.cpp", "examples/web/*.html"
    sources = squeezed("".join(path.read_text() for each in patterns for path in ROOT.glob(each)))
    for language in ("cpp", "js"):
        for page in set(pages_with(language)) - set(LIBTORCH_PAGES):
            for paragraph in "\n".join(blocks(page, language)).split("\n\n"):
                assert squeezed(paragraph) in sources, f"{page}:\n{paragraph}"


class Trainer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.train_step(x) + self.predict(x).sum()

    def train_step(self, x):
        loss = self.predict(x).square().mean()
        slope = torch.autograd.grad([loss], [self.weight])[0]
        assert slope is not None
        with torch.no_grad():
            self.weight.sub_(0.1 * slope)
        return loss

    def predict(self, x):
        return x @ self.weight


def write_scripts():
    exec(
        blocks("docs/torchscript.md", "python")[0], {"torch": torch, "onnx_grad_ext": onnx_grad_ext}
    )
    script(Trainer()).save("trainer.pt")


def assert_written(*names):
    for name in (*names, "model.onnx", "out/train_step.onnx", "out/predict.onnx"):
        onnx.checker.check_model(name)


@needs_writer
def test_commands():
    write_scripts()
    for block in blocks("docs/cpp.md", "sh"):
        if block.startswith("onnx-grad-export"):
            subprocess.run(block, shell=True, check=True, env=os.environ | {"PATH": PATH})
    assert_written()


@needs_writer
def test_cpp(tmp_path):
    """The whole program comes first, as it is. The other blocks are functions that run after it."""
    program, *others = (block for page in LIBTORCH_PAGES for block in blocks(page, "cpp"))
    parts = [re.sub(r"int main\(\) \{(.*)\}", r"void example() {\1}", program, flags=re.S)]
    parts += ["int main() {\nexample();", *(f"{{\n{block}}}" for block in others), "}"]
    (tmp_path / "app.cpp").write_text("\n".join(parts))
    head = "cmake_minimum_required(VERSION 3.21)\nproject(app CXX)\nadd_executable(app app.cpp)\n"
    (tmp_path / "CMakeLists.txt").write_text(head + blocks("docs/cpp.md", "cmake")[0])
    prefix = f"-DCMAKE_PREFIX_PATH={onnx_grad_ext.cmake_prefix_path}"
    write_scripts()
    for command in (["cmake", "-B", "build", prefix], ["cmake", "--build", "build"], ["build/app"]):
        subprocess.run(command, check=True)
    assert_written("slope.onnx")
