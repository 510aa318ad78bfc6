"""Checks that the compiled part suits this PyTorch. It must be imported before `_C` is."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import json
import shlex
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import torch  # Also loads the libraries that _C links to.

_PACKAGE = Path(__file__).parent

#: For CMAKE_PREFIX_PATH, so that `find_package(onnx_grad_ext)` finds the libraries in this package.
cmake_prefix_path = str(_PACKAGE / "lib" / "cmake")


def _release(version: str) -> str:
    """The CPU and CUDA builds of a release, as in 2.9.1+cpu, have one binary interface."""
    return version.partition("+")[0]


def _source() -> list[str]:
    """The arguments for pip that name where this package was built from."""
    try:
        record = importlib.metadata.distribution("onnx_grad_ext").read_text("direct_url.json")
    except importlib.metadata.PackageNotFoundError:
        record = None
    origin = json.loads(record or "{}")
    url = origin.get("url", "")
    if "vcs_info" in origin:
        return [f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}"]
    if origin.get("dir_info", {}).get("editable"):
        return ["-e", urllib.request.url2pathname(urllib.parse.urlparse(url).path)]
    return [url if url and not url.endswith(".whl") else "PATH_TO_ONNX_GRAD_EXT_SOURCE"]


def _pip_install(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def _rebuild_command() -> str:
    flags = ["--no-build-isolation", "--no-cache-dir", "--no-deps", "--force-reinstall"]
    return _pip_install(*flags, *_source())


def check_build(package: Path, torch_version: str) -> None:
    """Raises an ImportError that gives the fix, where loading `_C` would give a missing symbol."""
    suffixes = importlib.machinery.EXTENSION_SUFFIXES
    if not any((package / f"_C{suffix}").exists() for suffix in suffixes):
        raise ImportError(
            f"onnx_grad_ext in {package} has not been compiled for this Python. Build it with\n"
            f"  {_rebuild_command()}"
        )
    stamp = package / "torch_version.txt"
    built_for = _release(stamp.read_text().strip() if stamp.exists() else torch_version)
    if built_for != _release(torch_version):
        raise ImportError(
            f"onnx_grad_ext was built for PyTorch {built_for}, but this is PyTorch "
            f"{torch_version}. Rebuild it with\n  {_rebuild_command()}\n"
            f"or go back to that PyTorch with\n  {_pip_install(f'torch=={built_for}')}"
        )


check_build(_PACKAGE, str(torch.__version__))
