"""Writing files so that a failure leaves no partial one, and spoils none that was there."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import _C

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def staged_together(destinations: Sequence[PathLike]) -> Iterator[_C.StagedFiles]:
    """If the block succeeds, all that it has written moves into place."""
    with contextlib.closing(_C.StagedFiles(destinations)) as files:
        yield files
        files.commit()


@contextlib.contextmanager
def staged(destination: PathLike) -> Iterator[Path]:
    """Yields where to write one file."""
    with staged_together([destination]) as files:
        yield files.path_of(0)
