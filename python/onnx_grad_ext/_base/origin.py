"""Where in the user's program the recording is.

A file's path decides which lines a message shows, and nothing about the graph.
"""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_NUMPY = os.path.dirname(np.__file__) + os.sep, f"-packages{os.sep}scipy{os.sep}"
_PYTHON = sysconfig.get_paths()["stdlib"] + os.sep
#: Optimizers and schedulers, and the observers of quantisation.
_WITH_STATE = os.path.join(_TORCH, "optim", ""), os.path.join(_TORCH, "ao", "quantization", "")


class _ByFile(dict[str, bool]):
    """A test of a file's name that is quick enough for each frame of each operator's call."""

    def __init__(self, test: Callable[[str], bool]) -> None:
        self._test = test

    def __missing__(self, filename: str) -> bool:
        return self.setdefault(filename, self._test(filename))


def _is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


@functools.cache
def is_framework(filename: str) -> bool:
    """Whether the file is PyTorch's, NumPy's, SciPy's, Python's or this package's."""
    if filename.startswith((_OURS, _TORCH, "<frozen")) or any(part in filename for part in _NUMPY):
        return True
    return filename.startswith(_PYTHON) and not _is_installed(filename)


def can_be_staged(filename: str) -> bool:
    """Of the frameworks' code, only what branches on its own state is staged in pieces."""
    has_state = filename.startswith(_WITH_STATE)
    return not is_framework(filename) or (has_state and not filename.endswith("lbfgs.py"))


@functools.cache
def is_library(filename: str) -> bool:
    """Whether the file is one that the user cannot be asked to change."""
    return is_framework(filename) or _is_installed(filename)


_is_plumbing = _ByFile(lambda name: name.startswith((_OURS, torch.overrides.__file__)))
_is_framework, _is_library = _ByFile(is_framework), _ByFile(is_library)


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS)


def call_model(model: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
    """The frames of the model end at this one."""
    return model(*args, **kwargs)


def is_in_model(frame: FrameType | None) -> bool:
    """False for the frames of the program that has called the export."""
    while frame is not None and frame.f_code is not call_model.__code__:
        frame = frame.f_back
    return frame is not None


def frames() -> Iterator[FrameType]:
    """The frames of the model's call that are not this package's, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    last = call_model.__code__
    while frame is not None and (code := frame.f_code) is not last:
        if not _is_plumbing[code.co_filename]:
            yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _line(filename: str, number: int, function: str) -> str:
    return f"{filename}:{number} in {function}:  {linecache.getline(filename, number).strip()}"


def describe(places: Iterable[tuple[CodeType, int]]) -> str:
    """The user's line, and below it the library's, for a stack that starts with the innermost."""
    lines: list[str] = []
    for code, number in places:
        if is_framework(code.co_filename):
            continue
        line = _line(code.co_filename, number or 0, code.co_name)
        if not _is_installed(code.co_filename):
            return "\n  ".join([line, *lines])
        lines = lines or [line]
    return "".join(lines)


def _stack() -> Iterator[tuple[CodeType, int]]:
    """Of the libraries' frames, only the innermost."""
    frame: FrameType | None = sys._getframe(1)
    skips = _is_framework
    while frame is not None:
        # The `__init__` that a dataclass of this package gets has no file of its own.
        if not skips[frame.f_code.co_filename]:
            if not (frame.f_globals.get("__file__") or "").startswith(_OURS):
                yield frame.f_code, frame.f_lineno
                skips = _is_library
        frame = frame.f_back


def location() -> str:
    return describe(_stack())


def file_and_line(location: str) -> str:
    """As in `model.py:12`, for the innermost line of a location."""
    return os.path.basename(location.rpartition("\n")[2].strip().partition(" in ")[0])
