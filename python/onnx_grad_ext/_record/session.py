"""What the Python side knows of the recording that this thread is making."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch


class RecordAgain(BaseException):
    """Ends a recording that has found code to convert."""


@dataclasses.dataclass
class Session:
    #: The code that has been converted, or that cannot be.
    converted: set[CodeType]
    #: The path of each module, by its id.
    module_names: dict[int, str]
    #: Makes this recording's random numbers from Python and NumPy.
    draws: Any = None
    #: The code that the next recording should run converted.
    wanted: set[CodeType] = dataclasses.field(default_factory=set)
    #: The guarded code that asks whether it is being exported.
    asking: set[CodeType] = dataclasses.field(default_factory=set)
    #: The path of the module that is running.
    scope: str = ""
    is_running: bool = True
    calls: int = 0
    #: The tensors that require no gradient, and whose `.grad` has been read.
    needless_grad_reads: list[torch.Tensor] = dataclasses.field(default_factory=list)
    #: What `.data` has given or been given.
    data_aliases: list[torch.Tensor] = dataclasses.field(default_factory=list)
    #: What other threads have used, each with the line that started the thread.
    used_elsewhere: list[tuple[torch.Tensor, str]] = dataclasses.field(default_factory=list)
    #: The lines at which an operator's error would be caught.
    handled_lines: dict[str, None] = dataclasses.field(default_factory=dict)
    #: For each piece of text that is being made, the scalars that it shows.
    open_texts: list[list[tuple[torch.Tensor, Any]]] = dataclasses.field(default_factory=list)
    #: What handlers.py has found out for each place in the code.
    handlers: dict[Any, Any] = dataclasses.field(default_factory=dict)
    #: A look-up is under way whose comparisons are accounted for.
    is_looking_up: bool = False
    #: The dicts and sets that have been given a dynamic number for a key, by their ids.
    dynamic_tables: dict[int, Any] = dataclasses.field(default_factory=dict)


class _Present(threading.local):
    session: Session | None = None


_present = _Present()


def current() -> Session:
    assert _present.session is not None
    return _present.session


def is_open() -> bool:
    return _present.session is not None


@contextlib.contextmanager
def opened(session: Session) -> Iterator[Session]:
    outer, _present.session = _present.session, session
    try:
        yield session
    finally:
        _present.session = outer
