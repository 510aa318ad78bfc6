"""Leaves out writes to the files, databases and memory maps that were open before the run."""

from __future__ import annotations

import io
import os
import sys
from typing import Any

import numpy as np

from .. import _C
from .._base.patches import Function, Patches
from .state import Unanswered, block, current, outside, when_inside

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_COMPRESSED = {"gzip": "GzipFile", "bz2": "BZ2File", "lzma": "LZMAFile"}
_IN_PLACE = "setitem iadd isub imul itruediv ifloordiv ipow iand ior ixor".split()


def _is_outside(file: Any) -> bool:
    try:
        return bool(file.writable() and current().is_outside(file.fileno()))
    except (AttributeError, OSError, ValueError):  # It is closed, or lies in memory.
        return False


# Each of these returns NotImplemented for a file that the run has opened itself.


def _write(file: Any, data: Any) -> Any:
    return len(data) if _is_outside(file) else NotImplemented


def _flush(file: Any, *_: Any) -> Any:
    """It also serves for `close`. The buffer holds only what was written outside the run."""
    return outside(file.flush) if _is_outside(file) else NotImplemented


def _tell(file: Any) -> Any:
    return outside(file.tell) if _is_outside(file) else NotImplemented


def _move(file: Any, *_: Any) -> Any:
    return (
        block("moves about in a file that is open for writing")
        if _is_outside(file)
        else NotImplemented
    )


_METHODS: dict[str, Any] = {
    "write": _write,
    "flush": _flush,
    "close": _flush,
    "tell": _tell,
    "seek": _move,
    "truncate": _move,
    "read": _move,
    "readline": _move,
}


def _ahead_of_original(handler: Function) -> Function:
    def method(original: Function, file: Any, *args: Any, **kwargs: Any) -> Any:
        result = handler(file, *args, *kwargs.values())
        return original(file, *args, **kwargs) if result is NotImplemented else result

    return when_inside(method)


def _hook_files(patches: Patches) -> None:
    compressed = [getattr(sys.modules[x], y) for x, y in _COMPRESSED.items() if x in sys.modules]
    for kind in (*_BUFFERED, io.FileIO, *compressed):
        for name in _METHODS.keys() & vars(kind).keys():
            if kind in _BUFFERED and name in ("write", "flush", "close"):
                _C.divert_method(vars(kind)[name], _METHODS[name])
                patches.callback(_C.divert_method, vars(kind)[name], None)
            elif (kind, name) != (io.FileIO, "close"):
                patches.wrap(kind, name, _ahead_of_original(_METHODS[name]))

    def write(original: Function, descriptor: int, data: Any) -> Any:
        return len(data) if current().is_outside(descriptor) else original(descriptor, data)

    patches.wrap(os, "write", when_inside(write))


def _hook_databases(patches: Patches, sqlite3: Any) -> None:
    execute, changed = sqlite3.Cursor.execute, set()

    def outside_files(handle: Any) -> set[str]:
        cursor = sqlite3.Cursor(getattr(handle, "connection", handle))
        cursor.row_factory = None
        rows = execute(cursor, "PRAGMA database_list")
        return {path for *_, path in rows if current().was_open(os.fsencode(path))}

    def statement(original: Function, handle: Any, text: str, *args: Any) -> Any:
        files = outside_files(handle)
        if files and text.lstrip()[:6].upper() != "SELECT":
            changed.update(files)
            return Unanswered("a statement that changes a database")
        if files & changed:
            block("reads a database that it has changed")
        return original(handle, text, *args)

    def ending(original: Function, connection: Any, *args: Any) -> Any:
        """An open transaction is the user's, from before the export."""
        return None if outside_files(connection) else original(connection, *args)

    for name in ("execute", "executemany", "executescript"):
        for kind in (sqlite3.Connection, sqlite3.Cursor):
            patches.wrap(kind, name, when_inside(statement))
    for name in ("commit", "rollback", "close", "__exit__"):
        patches.wrap(sqlite3.Connection, name, when_inside(ending))


def _hook_memory_maps(patches: Patches) -> None:
    """A write to a mapped file makes no system call."""
    changed = set()

    def write(original: Function, array: Any, *args: Any) -> Any:
        if array.mode not in ("r+", "w+") or not current().was_open(
            os.fsencode(array.filename or "")
        ):
            return original(array, *args)
        changed.add(array.filename)
        return array

    def read(original: Function, array: Any, index: Any) -> Any:
        if array.filename in changed:
            block("reads a mapped file that it has changed")
        return original(array, index)

    for name in _IN_PLACE:
        patches.wrap(np.memmap, f"__{name}__", when_inside(write))
    patches.wrap(np.memmap, "__getitem__", when_inside(read))


def install(patches: Patches) -> None:
    _hook_files(patches)
    _hook_memory_maps(patches)
    if "sqlite3" in sys.modules:
        _hook_databases(patches, sys.modules["sqlite3"])
