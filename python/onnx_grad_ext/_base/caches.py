"""Caches for what has been read from source and bytecode, which last no longer than an export."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .origin import is_library

Cached = TypeVar("Cached", bound=Callable[..., Any])
#: Each recording goes through all of the model's files, so with more it would find none cached.
_MOST_FILES = 1024
_clears: list[Callable[[], None]] = []


def per_export(function: Cached) -> Cached:
    cached = functools.lru_cache(maxsize=64 * _MOST_FILES)(function)
    _clears.append(cached.cache_clear)
    return cast(Cached, cached)


def per_file(function: Cached) -> Cached:
    """Its first argument is a file's name. What it gives for an installed library is kept."""
    kept, passing = functools.lru_cache(maxsize=_MOST_FILES)(function), per_export(function)
    return cast(Cached, lambda name, *args: (kept if is_library(name) else passing)(name, *args))


def clear() -> None:
    for each in _clears:
        each()
