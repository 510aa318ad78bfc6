"""Python branches on what only run time knows. The graph can hold just the example's side."""

from __future__ import annotations

import os
import threading
from types import FrameType
from typing import Any

import torch
from torch.distributions import Distribution, constraints

from .. import _C, _compat
from .._hooks.bytecode import is_only_a_check
from .._record import origin
from .._record.numbers import is_fixed
from .._record.patches import Function, Patches, paused, refuse


class _Guards(threading.local):
    def __init__(self) -> None:
        self.lines: list[str] = []


#: The library lines whose branch on a size the present recording has turned into a run-time check.
guards = _Guards()


def _validates_a_distribution(frame: FrameType | None) -> bool:
    """Such code branches on sizes and values only to find out whether to raise."""
    inner = frame
    while frame is not None and frame.f_globals.get("__name__") == constraints.__name__:
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") != Distribution.__module__:
        return False
    return frame is not inner or frame.f_code.co_name == _compat.VALIDATE_SAMPLE


def _decide(test: torch.Tensor, truth: bool) -> bool:
    if is_fixed(test):
        return truth
    frame = origin.caller()
    code = frame.f_code
    if is_only_a_check(frame, truth) or _validates_a_distribution(frame):
        return truth
    if _C.varies(test) & ~_C.WITH_WEIGHTS != _C.WITH_SIZES:
        refuse(
            "a Python branch",
            "its condition depends on the inputs' values, and the graph would keep the example's "
            "side",
            "Use torch.where, or script the function that branches.",
        )
    if not origin.is_library(code.co_filename):
        refuse(
            "a Python branch",
            "its condition depends on a size that is declared dynamic, and the graph would keep "
            "the example's side",
            "Remove the branch, script the function, or do not declare that axis dynamic.",
        )
    line = f"{code.co_filename}:{frame.f_lineno}"
    _C.assume(test, truth, f"the sizes take the example's branch at {os.path.basename(line)}")
    guards.lines.append(line)
    return truth


def _truth(original: Function, tensor: torch.Tensor) -> bool:
    with paused():
        truth = original(tensor)
    return _decide(tensor, truth)


def _equal(original: Function, a: torch.Tensor, b: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    with paused():
        truth: bool = original(a, b, *args, **kwargs)
    if is_only_a_check(origin.caller(), truth):
        return truth
    return bool(original(a, b, *args, **kwargs))  # The recorder refuses it unless both are fixed.


def _check(original: Function, error: type, condition: Any, *args: Any, **kwargs: Any) -> Any:
    with paused():
        truth = bool(condition) if isinstance(condition, torch.Tensor) else condition
        return original(error, truth, *args, **kwargs)


def install(patches: Patches) -> None:
    guards.lines = []
    patches.while_listening(torch.Tensor, "__bool__", _truth)
    for owner in (torch, torch.Tensor):
        patches.while_listening(owner, "equal", _equal)
        patches.while_listening(owner, "allclose", _equal)
    patches.while_listening(*_compat.CHECK_WITH, _check)
