"""The one warning of an export, which says what the graph leaves out or assumes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence

from .. import _C
from .._capture.recording import Recording
from .._options import settings

_MOST_LISTED = 5


def _short(location: str) -> str:
    """Each file and line, and the source of the innermost."""
    lines = (line.strip().partition(":  ")[0] for line in location.splitlines())
    places = [line.partition(" in ")[0] for line in lines]
    source = location.rpartition(":  ")[2].removesuffix(":")
    where = " in ".join(map(os.path.basename, places)) or "the model's call"
    return f"{where}, `{source}`" if source else where


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_LISTED
    return "; ".join(items[:_MOST_LISTED]) + (f"; and {more} more" if more > 0 else "")


def about_guards(recording: Recording) -> list[str]:
    messages = []
    first_of_line = {guard.location: guard.text for guard in reversed(recording.guards)}
    if conditions := [f"{text} ({_short(line)})" for line, text in first_of_line.items()]:
        listed = _listed(conditions[::-1])
        messages.append(f"the file fails at run time unless {listed}.")
    if lines := _listed([_short(line) for line in recording.handled_lines]):
        messages.append(
            f"where the model would catch an error, the file fails at run time: {lines}."
        )
    if recording.needs_signs:
        messages.append(
            "an output depends on the signs of eigenvectors or singular vectors, which PyTorch "
            "leaves open, so it may differ from eager's. In the graph, each vector's first element "
            "within 10% of its largest is positive."
        )
    return messages


def about_state(recording: Recording, *, is_asked: bool) -> list[str]:
    """With `is_asked`, the caller expects the file to have state."""
    messages = []
    if recording.state and not is_asked and settings().state == "auto":
        messages.append(
            f"later calls depend on state that forward changes ({_listed(recording.state)}). Start "
            "each input NAME of the state as zeros and feed each output NAME.next back, or export "
            "a single call under "
            "onnx_grad_ext.options(state='drop')."
        )
    if recording.dropped:
        messages.append(
            f"forward changes {', '.join(recording.dropped)}, and the file drops that update. To "
            "make them inputs and outputs, export under onnx_grad_ext.options(state='io')."
        )
    return messages + _C.earlier_gradients(recording.program)


def warn(messages: Sequence[str]) -> None:
    if messages:
        # It belongs to no line of source, so Python prints it as one line.
        text = "onnx_grad_ext: " + " Also, ".join(messages)
        warnings.warn_explicit(text, UserWarning, "<export>", 1, "onnx_grad_ext")
