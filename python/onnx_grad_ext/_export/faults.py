"""A failure inside this package is an ExportError too, so that one `except` catches them all."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterator

from .. import _C
from .._base import origin

_FAULTS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError)


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """The model's own errors pass, and so do those that a `raise` gives for a bad call."""
    try:
        yield
    except _C.ExportError:
        raise
    except _FAULTS as error:
        codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_meant = origin.call_model.__code__ in codes or (last.line or "").startswith("raise ")
        if is_meant or not origin.is_ours(codes[-1]):
            raise
        summary = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise _C.ExportError(
            f"cannot export this model: onnx_grad_ext has failed ({summary}), at "
            f"{os.path.basename(last.filename)}:{last.lineno}.\nThis is a fault of the package, "
            "not of the model. Please report it, with the traceback above."
        ) from error
