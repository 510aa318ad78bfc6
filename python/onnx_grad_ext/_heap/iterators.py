"""Iterators that are written in C, such as `itertools.cycle`, whose position is in no attribute."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import warnings
from types import WrapperDescriptorType
from typing import Any


def is_compiled(value: Any) -> bool:
    kind = type(value)
    is_stream = hasattr(kind, "readline")
    return type(getattr(kind, "__next__", None)) is WrapperDescriptorType and not is_stream


def position_of(iterator: Any) -> Any:
    """It changes when an item is taken: the object's bytes, and those of the iterators in it."""
    header = object.__basicsize__
    own = ctypes.string_at(id(iterator) + header, type(iterator).__basicsize__ - header)
    parts = gc.get_referents(iterator)
    frame = getattr(iterator, "gi_frame", None)
    inner = [position_of(x) for x in parts if is_compiled(x) and x is not iterator]
    if hasattr(iterator, "gi_frame"):
        return frame and (frame.f_lasti, list(map(id, frame.f_locals.values())), inner)
    return own, inner


def _cloned(value: Any, in_state: bool) -> Any:
    if type(value) is tuple or (in_state and type(value) is list):
        return type(value)(_cloned(each, in_state) for each in value)
    if not is_compiled(value):
        return value
    make, arguments, *state = value.__reduce__()[:3]
    made = make(*_cloned(arguments, False))
    for each in state if state != [None] else ():
        made.__setstate__(_cloned(each, True))
    return made


def clone(iterator: Any) -> Any:
    """One that will give the same items, or None if there can be none, as for a generator."""
    with contextlib.suppress(TypeError, AttributeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return _cloned(iterator, False)
    return None
