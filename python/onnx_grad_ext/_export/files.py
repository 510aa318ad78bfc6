"""Writing files so that a failure leaves no partial one, and spoils none that was there."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staged(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path of the same name in a scratch folder.

    If the block succeeds, that file and any others written beside it move into place.
    """
    target = Path(destination)
    if target.is_dir():
        raise IsADirectoryError(f"cannot write the model to '{target}': it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write '{target}': there is no folder '{target.parent}'")
    # A rename is atomic only within one file system. Devices and pipes are written to instead.
    nearby = target.parent if _is_replaceable(target) else None
    with tempfile.TemporaryDirectory(prefix=".onnx_grad_ext-", dir=nearby) as folder:
        model = Path(folder, target.name)
        yield model
        # The model goes last, so that it never refers to data that is not there yet.
        files = sorted(Path(folder).iterdir(), key=lambda path: path == model)
        for written in files:
            _check_writable(target.with_name(written.name))
        for written in files:
            _move(written, target.with_name(written.name))


def _check_writable(target: Path) -> None:
    """A rename would replace a file without asking for the right to write to it."""
    if target.exists() and not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(
            errno.EACCES, "cannot write the model to a read-only file", str(target)
        )


def _is_replaceable(target: Path) -> bool:
    return (target.is_file() or not target.exists()) and os.access(target.parent, os.W_OK)


def _move(source: Path, target: Path) -> None:
    if not _is_replaceable(target):
        with source.open("rb") as reader, target.open("wb") as writer:
            shutil.copyfileobj(reader, writer)
    elif target.is_symlink():
        with staged(target.resolve()) as linked:
            shutil.move(source, linked)
    else:
        if target.exists():
            shutil.copymode(target, source)
        os.replace(source, target)
