"""Builds the compiled part with CMake. The package's metadata is in pyproject.toml.

CMAKE_ARGS adds options, CMAKE_BUILD_PARALLEL_LEVEL sets the number of jobs, and
ONNX_GRAD_EXT_BUILD_DIR says where to build. The build is for the installed PyTorch, unless
scripts/build-wheel lists others in ONNX_GRAD_EXT_TORCH_FOLDERS.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.install_scripts import install_scripts

ROOT = Path(__file__).resolve().parent
#: Folders that each hold a package `torch`.
TORCH_FOLDERS = list(filter(None, os.environ.get("ONNX_GRAD_EXT_TORCH_FOLDERS", "").split(":")))


def version():
    header = (ROOT / "csrc/include/onnx_grad_ext/version.h").read_text()
    return re.search(r'ONNX_GRAD_EXT_VERSION "(.+)"', header)[1]


def torch_version():
    try:
        import torch
    except ImportError:
        sys.exit("onnx_grad_ext is built against the installed PyTorch: pip install torch first.")
    return str(torch.__version__)


def tool(name):
    """An environment's own programs are not on PATH unless it has been activated."""
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))


def cmake(*arguments, **variables):
    if not tool("cmake"):
        sys.exit("onnx_grad_ext is built with CMake: pip install cmake ninja first.")
    subprocess.run([tool("cmake"), *map(str, arguments)], check=True, env=os.environ | variables)


def jobs():
    """One for each core, and at most 8: a file that includes libtorch takes up to 2 GB."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or min(cores or 1, 8)


class BuildWithCMake(build_ext):
    def run(self):
        self.prefix = Path(self.get_ext_fullpath("onnx_grad_ext._C")).resolve().parent
        # What an earlier build has left would not suit this one's common library.
        for stale in [*self.prefix.glob("torch-*"), *self.prefix.glob("lib")]:
            shutil.rmtree(stale)
        for stale in [*self.prefix.glob("_C.*so"), *self.prefix.glob("torch_version.txt")]:
            stale.unlink()
        if TORCH_FOLDERS:
            self.build_for_several()
        else:
            self.build_for_installed()

    def build_for_installed(self):
        built_for = torch_version()
        # The command is installed among the environment's programs, away from its libraries.
        site = os.path.relpath(sysconfig.get_path("platlib"), sysconfig.get_path("scripts"))
        libraries = self.prefix / "lib" if self.inplace else f"$ORIGIN/{site}/onnx_grad_ext/lib"
        self.choose_folder(f"torch-{built_for}")
        self.compile(built_for, ".", f"{libraries};$ORIGIN/{site}/torch/lib")

    def build_for_several(self):
        """The releases take turns in one build folder, so the common library is compiled once."""
        self.choose_folder("several")
        for folder in TORCH_FOLDERS:
            built_for = runpy.run_path(Path(folder, "torch", "version.py"))["__version__"]
            subfolder = f"torch-{built_for.partition('+')[0]}"
            rpath = "$ORIGIN/../lib;$ORIGIN/../../lib;$ORIGIN/../../../torch/lib"
            self.compile(built_for, subfolder, rpath, PYTHONPATH=folder)
            cmake("--install", self.folder, "--prefix", self.prefix, "--component", "command")

    def choose_folder(self, name):
        default = Path(self.build_temp, name)
        self.folder = Path(os.environ.get("ONNX_GRAD_EXT_BUILD_DIR", default)).resolve()

    def compile(self, built_for, subfolder, command_rpath, **variables):
        options = [
            "-DONNX_GRAD_EXT_PYTHON=ON",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DONNX_GRAD_EXT_SUBFOLDER={subfolder}",
            f"-DONNX_GRAD_EXT_COMMAND_RPATH={command_rpath}",
        ]
        if ninja := tool("ninja"):
            options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        cmake("-S", ROOT, "-B", self.folder, *options, **variables)
        cmake("--build", self.folder, "--parallel", jobs(), **variables)
        cmake("--install", self.folder, "--prefix", self.prefix, "--component", "Unspecified")
        (self.prefix / subfolder / "torch_version.txt").write_text(built_for)


class InstallCommand(install_scripts):
    """Installs onnx-grad-export itself, where it was built: a launcher would start Python."""

    def run(self):
        super().run()
        self.run_command("build_ext")
        folder = self.get_finalized_command("build_ext").folder
        stage = folder / "command"
        shutil.rmtree(stage, ignore_errors=True)
        cmake("--install", folder, "--prefix", stage, "--component", "command")
        programs = list(stage.glob("**/bin/*"))
        if programs and TORCH_FOLDERS:
            # Each release has its own program, so here a launcher must choose.
            programs = [ROOT / "scripts" / "launcher" / "onnx-grad-export"]
        for program in programs:
            self.mkpath(self.install_dir)
            self.outfiles.append(shutil.copy(program, self.install_dir))


class WithCommand(Distribution):
    def has_scripts(self):
        return True


setup(
    version=version(),
    distclass=WithCommand,
    scripts=[],
    ext_modules=[Extension("onnx_grad_ext._C", sources=[])],
    cmdclass={"build_ext": BuildWithCMake, "install_scripts": InstallCommand},
)
