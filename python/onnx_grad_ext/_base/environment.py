"""The settings and patches that every run of the model during an export shares."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _compat
from .patches import Function, Patches


def _set(patches: Patches, owner: Any, name: str, value: Any) -> None:
    patches.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextlib.contextmanager
def _without_tensor_float() -> Iterator[None]:
    """PyTorch has an older and a newer switch, and refuses to read the older if they disagree."""
    with Patches() as patches:
        backends: Any = torch.backends
        for each in (backends.cuda.matmul, backends.mkldnn.matmul):
            _set(patches, each, "fp32_precision", each.fp32_precision)
        with contextlib.suppress(RuntimeError):
            before = torch.get_float32_matmul_precision()
            patches.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        backends.cuda.matmul.fp32_precision = "ieee"
        yield


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    with Patches() as patches:
        _set(patches, *_compat.IS_EXPORTING, True)
        patches.enter_context(_compat.through_the_dispatcher())
        # The observer and the recorder belong to this thread, so CUDA's backward must run on it.
        patches.enter_context(torch.autograd.set_multithreading_enabled(False))
        if torch.cuda.is_initialized():
            # TensorFloat-32 would blur the comparison with the graph.
            patches.enter_context(_without_tensor_float())
            # cuDNN has no backward for a recurrent layer in evaluation mode, nor a second one.
            patches.enter_context(_compat.without_cudnn())
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        # From a script's second call on, libtorch's own formulas miss the conjugates in a gradient.
        patches.enter_context(_compat.scripts_as_written())
        yield


Output = list[Callable[[], object]]


class _Held:
    """A stream that holds back what one thread writes."""

    def __init__(self, stream: Any, held: Output) -> None:
        self._stream, self._held = stream, held
        self.thread: int | None = threading.get_ident()

    def write(self, text: str) -> Any:
        if threading.get_ident() != self.thread:
            return self._stream.write(text)
        self._held.append(functools.partial(self._stream.write, text))
        return str.__len__(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def holding_output() -> Iterator[Output]:
    """Holds back what this thread prints and logs. Yields the calls that would let it out."""
    held: Output = []
    thread = threading.get_ident()

    def holding(original: Function) -> Function:
        def handle(*args: Any) -> None:
            emit = functools.partial(original, *args)
            held.append(emit) if threading.get_ident() == thread else emit()

        return handle

    with Patches() as patches:
        for name in ("stdout", "stderr"):
            stream = _Held(getattr(sys, name), held)
            _set(patches, sys, name, stream)
            patches.callback(setattr, stream, "thread", None)  # A logger may have kept it.
        patches.wrap(logging.Logger, "handle", holding)
        yield held


@contextlib.contextmanager
def heard() -> Iterator[None]:
    """For the one run whose output the user gets. That comes afterwards, outside its sandbox."""
    held: Output = []
    try:
        with holding_output() as held:
            yield
    finally:
        for emit in held:
            emit()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The model runs several times, and should be heard once."""
    with holding_output(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
