"""Objects of Python's own classes whose contents are in no attribute."""

from __future__ import annotations

import array
import contextvars
import ctypes
import dataclasses
import functools
import io
import logging
import threading
import types
import weakref
from collections.abc import Callable
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

_VIEWS: tuple[type, ...] = (frozenset, type({}.keys()), type({}.values()), type({}.items()))
_BUFFERS: tuple[Any, ...] = (
    bytearray,
    array.array,
    ctypes.Array,
    ctypes.Structure,
    ctypes.c_int.__base__,
)
_LOCK = type(threading.Lock())
_UNSET: Any = object()


@dataclasses.dataclass
class Contents:
    read: Callable[[], Any]
    write: Callable[[Any], object]
    #: If given, only these methods tell the model anything. Without them the object is a log.
    readers: tuple[str, ...] = ()


def referents(value: Any) -> list[Any] | None:
    """For an object that cannot change, but leads to others."""
    if type(value) is weakref.ref:
        return [value()]
    if type(value) is types.MappingProxyType:
        return list(value.items())
    return list(value) if type(value) in _VIEWS else None


def _of_stream(stream: io.StringIO | io.BytesIO) -> Contents:
    def write(state: Any) -> None:
        if state is not None and not stream.closed:
            stream.seek(0)
            stream.truncate()
            stream.write(state[0])
            stream.seek(state[1])

    readers = "getvalue", "getbuffer", "read", "readline", "readlines", "tell"
    return Contents(
        lambda: None if stream.closed else (stream.getvalue(), stream.tell()), write, readers
    )


def _of_variable(variable: contextvars.ContextVar[Any]) -> Contents:
    """One that had no value gets its default, since only the token of a `set` can unset it."""

    def read() -> Any:
        try:
            return variable.get()
        except LookupError:
            return _UNSET

    return Contents(read, lambda value: value is _UNSET or variable.set(value))


def _overwrite(buffer: Any, data: bytes) -> None:
    memoryview(buffer).cast("B")[:] = data


def contents_of(value: Any) -> Contents | None:
    kind = type(value)
    if issubclass(kind, bytearray | array.array):
        return Contents(lambda: value[:], lambda old: value.__setitem__(slice(None), old))
    if issubclass(kind, _BUFFERS) or (kind is memoryview and _is_writable(value)):
        return Contents(lambda: bytes(value), functools.partial(_overwrite, value))
    if kind in (io.StringIO, io.BytesIO):
        return _of_stream(value)
    if kind is contextvars.ContextVar:
        return _of_variable(value)
    if issubclass(kind, logging.Logger):
        return Contents(lambda: value.level, value.setLevel, ("level", "getEffectiveLevel"))
    # What another thread or process does to these must not be undone.
    if kind is _LOCK and threading.active_count() == 1:
        return Contents(value.locked, lambda was: value.acquire() if was else value.release())
    if issubclass(kind, SynchronizedBase):
        return Contents(lambda: bytes(value.get_obj()), lambda _: None)
    return None


def _is_writable(view: memoryview) -> bool:
    try:
        return not view.readonly and view.c_contiguous and isinstance(view.obj, _BUFFERS)
    except ValueError:  # It has been released.
        return False
