"""Builds the compiled part with CMake. The package's metadata is in pyproject.toml.

CMAKE_ARGS adds options, CMAKE_BUILD_PARALLEL_LEVEL sets the number of jobs, and
ONNX_GRAD_EXT_BUILD_DIR says where to build.
"""

import os
import re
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


def cmake(*arguments):
    if not tool("cmake"):
        sys.exit("onnx_grad_ext is built with CMake: pip install cmake ninja first.")
    subprocess.run([tool("cmake"), *map(str, arguments)], check=True)


def jobs():
    """One for each core, and at most 8: a file that includes libtorch takes up to 2 GB."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or min(cores or 1, 8)


class BuildWithCMake(build_ext):
    def run(self):
        built_for = torch_version()
        default = Path(self.build_temp, f"torch-{built_for}")
        self.folder = Path(os.environ.get("ONNX_GRAD_EXT_BUILD_DIR", default)).resolve()
        package = Path(self.get_ext_fullpath("onnx_grad_ext._C")).resolve().parent

        cmake("-S", ROOT, "-B", self.folder, *self.options(package))
        cmake("--build", self.folder, "--parallel", jobs())
        cmake("--install", self.folder, "--prefix", package, "--component", "Unspecified")
        (package / "torch_version.txt").write_text(built_for)

    def options(self, package):
        # The command is installed among the environment's programs, away from its libraries.
        site = os.path.relpath(sysconfig.get_path("platlib"), sysconfig.get_path("scripts"))
        site = ("@loader_path/" if sys.platform == "darwin" else "$ORIGIN/") + site
        libraries = package / "lib" if self.inplace else f"{site}/onnx_grad_ext/lib"
        options = [
            "-DONNX_GRAD_EXT_PYTHON=ON",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DONNX_GRAD_EXT_COMMAND_RPATH={libraries};{site}/torch/lib",
        ]
        if ninja := tool("ninja"):
            options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
        if sys.platform == "win32":
            options.append("-DCMAKE_BUILD_TYPE=Release")
        return options + shlex.split(os.environ.get("CMAKE_ARGS", ""))


class InstallCommand(install_scripts):
    """Installs onnx-grad-export itself, where it was built: a launcher would start Python."""

    def run(self):
        super().run()
        self.run_command("build_ext")
        folder = self.get_finalized_command("build_ext").folder
        stage = folder / "command"
        shutil.rmtree(stage, ignore_errors=True)
        cmake("--install", folder, "--prefix", stage, "--component", "command")
        for program in stage.glob("bin/*"):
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
