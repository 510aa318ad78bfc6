"""Where in the user's program the recording is."""

from __future__ import annotations

import dis
import functools
import linecache
import os
import sys
import sysconfig
import threading
from types import FrameType
from typing import Any

import torch

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_NUMPY = tuple(f"-packages{os.sep}{name}{os.sep}" for name in ("numpy", "scipy"))
_PYTHON = sysconfig.get_paths()["stdlib"] + os.sep


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self.present = ""
        #: The globals of the functions that name int or float, and have read a tensor as a number.
        self.readers: dict[int, dict[str, Any]] = {}


scopes = _Scopes()


def _is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


@functools.cache
def is_framework(filename: str) -> bool:
    """Whether the file is PyTorch's, NumPy's, SciPy's, Python's or this package's."""
    if filename.startswith((_OURS, _TORCH, "<frozen")) or any(part in filename for part in _NUMPY):
        return True
    return filename.startswith(_PYTHON) and not _is_installed(filename)


def is_library(filename: str) -> bool:
    """Whether the file is one that the user cannot be asked to change."""
    return is_framework(filename) or _is_installed(filename)


def caller() -> FrameType:
    """The nearest frame outside this package."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=4096)
def _describe(filename: str, line: int, function: str) -> str:
    return f"{filename}:{line} in {function}:  {linecache.getline(filename, line).strip()}"


def locate() -> tuple[str, str]:
    """The user's present line, and the path of the module that is running."""
    frame = sys._getframe(0)
    while frame.f_back is not None and is_framework(frame.f_code.co_filename):
        frame = frame.f_back
    code = frame.f_code
    return _describe(code.co_filename, frame.f_lineno, code.co_name), scopes.present


def instruction() -> int:
    """Identifies the instruction that has called into C++. It is 1 for any that formats text."""
    frame = sys._getframe(1)
    code = frame.f_code
    formats = dis.opname[code.co_code[frame.f_lasti]].startswith(("FORMAT_", "CONVERT_VALUE"))
    if formats or code.co_filename.startswith(_PYTHON + "logging"):
        return 1
    if {"int", "float"} & set(code.co_names) and not code.co_filename.startswith(_OURS):
        scopes.readers[id(frame.f_globals)] = frame.f_globals
    return (id(code) << 16) % 2**63 + frame.f_lasti
