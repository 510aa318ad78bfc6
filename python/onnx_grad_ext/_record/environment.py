"""What every run of the model during an export has in common, recorded or plain."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .. import _compat
from .patches import Function, Patches


def _set(patches: Patches, owner: Any, name: str, value: Any) -> None:
    patches.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    with Patches() as patches:
        _set(patches, *_compat.IS_EXPORTING, True)
        patches.enter_context(_compat.through_the_dispatcher())
        # The observer and the recorder belong to this thread, so CUDA's backward must run on it.
        patches.enter_context(torch.autograd.set_multithreading_enabled(False))
        if torch.cuda.is_initialized():
            # TensorFloat-32 would blur the comparison with the graph.
            _set(patches, torch.backends.cuda.matmul, "fp32_precision", "ieee")
            # cuDNN has no backward for a recurrent layer in evaluation mode, nor a second one.
            patches.enter_context(_compat.without_cudnn())
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        # From a script's second call on, libtorch's own formulas miss the conjugates in a gradient.
        patches.enter_context(_compat.scripts_as_written())
        yield


class _Held:
    """A stream that holds back what one thread writes."""

    def __init__(self, stream: Any, held: list[tuple[Any, str]]) -> None:
        self._stream, self._held = stream, held
        self.thread: int | None = threading.get_ident()

    def write(self, text: str) -> Any:
        if threading.get_ident() != self.thread:
            return self._stream.write(text)
        self._held.append((self._stream, text))
        return str.__len__(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def holding_output() -> Iterator[list[tuple[Any, str]]]:
    """Yields what this thread prints in the block, each piece with the stream that it was for."""
    held: list[tuple[Any, str]] = []
    with Patches() as patches:
        for name in ("stdout", "stderr"):
            stream = _Held(getattr(sys, name), held)
            _set(patches, sys, name, stream)
            patches.callback(setattr, stream, "thread", None)  # A logger may have kept it.
        yield held


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The model runs several times, and should be heard once."""
    with holding_output(), warnings.catch_warnings(), Patches() as patches:
        warnings.simplefilter("ignore")
        thread = threading.get_ident()

        def on_other_threads(original: Function) -> Function:
            return lambda *args: threading.get_ident() == thread or original(*args)

        patches.wrap(logging.Logger, "handle", on_other_threads)
        yield
