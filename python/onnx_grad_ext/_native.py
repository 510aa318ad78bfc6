"""Loads the build of `_C` that suits this PyTorch. It must be imported before `_C` is.

A build is a folder with `_C`, `lib` and `torch_version.txt`. In an install from source that is the
package's own folder. A wheel from scripts/build-wheel has a subfolder for each release of PyTorch.
"""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import importlib.util
import json
import shlex
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import torch  # Also loads the libraries that _C links to.
from torch.torch_version import TorchVersion

_PACKAGE = Path(__file__).parent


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


def find_build(package: Path, torch_version: str) -> Path:
    """The path of `_C`. Raises an ImportError that gives the fix if there is none to load."""
    builds = {}
    for folder in (package, *package.glob("torch-*")):
        stamp = folder / "torch_version.txt"
        built_for = _release(stamp.read_text().strip() if stamp.exists() else torch_version)
        for suffix in reversed(importlib.machinery.EXTENSION_SUFFIXES):
            if (module := folder / f"_C{suffix}").exists():
                builds[built_for] = module
    if not builds:
        raise ImportError(
            f"onnx_grad_ext in {package} has not been compiled for this Python. Build it with\n"
            f"  {_rebuild_command()}"
        )
    if _release(torch_version) not in builds:
        releases = sorted(builds, key=TorchVersion)
        raise ImportError(
            f"onnx_grad_ext was built for PyTorch {', '.join(releases)}, but this is PyTorch "
            f"{torch_version}. Build it for this one with\n  {_rebuild_command()}\n"
            f"or install a PyTorch that it suits with\n  {_pip_install(f'torch=={releases[-1]}')}"
        )
    return builds[_release(torch_version)]


def _load(path: Path) -> None:
    name = f"{__package__}._C"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        # A PyTorch from conda or a Linux distribution may differ from PyPI's of the same number.
        raise ImportError(
            f"onnx_grad_ext cannot load beside this build of PyTorch {torch.__version__}: {error}\n"
            f"Build it for this one with\n  {_rebuild_command()}"
        ) from error
    sys.modules[name] = vars(sys.modules[__package__])["_C"] = module


_BUILD = find_build(_PACKAGE, str(torch.__version__))
_load(_BUILD)

#: For CMAKE_PREFIX_PATH, so that `find_package(onnx_grad_ext)` finds the libraries in this package.
cmake_prefix_path = str(_BUILD.parent / "lib" / "cmake")
