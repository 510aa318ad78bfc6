"""Compiled libraries that hold a file open for reading and writing, as HDF5 and dbm do.

Such a library keeps a write in its own buffer, and the system call comes only after the export.
Nothing says which object a file belongs to. So while there is such a file, a call on any compiled
object from outside Python, PyTorch and NumPy ends the run.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import gc
import io
import os
import stat
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FrameType
from typing import Any

from .. import _C, _compat
from .._base import origin
from .._base.patches import Patches
from .state import block, watch

_KNOWN = (sys.stdlib_module_names - set(_compat.DBM_MODULES)) | {
    "torch",
    "numpy",
    "scipy",
    "onnx_grad_ext",
}
_HEAP_TYPE = 1 << 9
_SQLITE_PARTS = ("-wal", "-shm", "-journal")


@functools.lru_cache(maxsize=256)
def _has_known_owner(descriptor: int, path: str, _inode: int) -> bool:
    """files.py sees to Python's own file objects, and to SQLite."""
    # Closing a second descriptor of a database would release SQLite's locks on it.
    with contextlib.suppress(OSError):
        if path.endswith(_SQLITE_PARTS) or os.pread(descriptor, 6, 0) == b"SQLite":
            return True
    files = (each for each in gc.get_objects() if type(each) is io.FileIO)
    return any(not each.closed and each.fileno() == descriptor for each in files)


def _held_files() -> Iterator[str]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # It may have been closed meanwhile.
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            is_file = stat.S_ISREG(status.st_mode) and status.st_nlink > 0
            if is_file and descriptor > 2 and flags & os.O_ACCMODE == os.O_RDWR:
                path = os.readlink(f"/proc/self/fd/{descriptor}")
                if not _has_known_owner(descriptor, path, status.st_ino):
                    yield path


@functools.lru_cache(maxsize=1024)
def _is_compiled(kind: type) -> bool:
    def is_known(each: type) -> bool:
        # A class that is written in Rust may give "builtins" as its module.
        is_misnamed = each.__module__ == "builtins" and each.__flags__ & _HEAP_TYPE
        return str(each.__module__).partition(".")[0] in _KNOWN and not is_misnamed

    def is_built_in(each: type) -> bool:
        is_dbm = each.__module__ in _compat.DBM_MODULES
        return is_dbm or type(vars(each).get("__new__")) is BuiltinFunctionType

    if is_known(kind) or kind.__name__.startswith("pybind11_detail"):  # The latter is a function.
        return False
    return any(is_built_in(x) and not is_known(x) for x in kind.__mro__)


def _on_event(path: str, frame: FrameType, event: str, function: Any) -> None:
    code = frame.f_code
    if event == "c_call":
        objects = [getattr(function, "__self__", None)]
    elif event == "call" and code.co_varnames[:1] == ("self",) and not origin.is_ours(code):
        owner = frame.f_locals.get("self")
        has_dict = type(owner).__dictoffset__ and not isinstance(owner, type)
        objects = [
            owner,
            *(object.__getattribute__(owner, "__dict__").values() if has_dict else ()),
        ]
    else:
        return
    found = next(filter(_is_compiled, map(type, objects)), None)
    if found and _C.current_sandbox() and origin.is_in_model(frame):
        name = os.path.basename(path)
        block(f"uses a compiled {found.__name__}, which may write to the open file {name}")


def install(patches: Patches) -> None:
    if (path := next(_held_files(), None)) is not None:
        before: Any = sys.getprofile()
        patches.callback(getattr(before, "enable", functools.partial(sys.setprofile, before)))
        patches.callback(watch, None)
        watch(functools.partial(_on_event, path))
