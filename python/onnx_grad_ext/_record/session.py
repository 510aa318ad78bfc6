"""What the Python side knows of the recording that this thread is making."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from .. import _C

if TYPE_CHECKING:
    from .._staging.sites import Site, Sites


class RecordAgain(BaseException):
    """Ends a recording that has found code to convert."""


@dataclasses.dataclass
class Session:
    #: The code that has been converted, or that cannot be.
    converted: set[CodeType]
    #: The path of each module, by its id.
    module_names: dict[int, str]
    sites: Sites
    #: All the code that the model is known to have.
    codes: Callable[[], set[CodeType]]
    #: The code that is told that it is being exported, and that which cannot be helped so.
    told: set[CodeType]
    untold: set[CodeType]
    #: By file and name, the functions whose new NumPy arrays are traced: see _numpy/fresh.py.
    array_makers: set[tuple[str, str]]
    #: Makes this recording's random numbers from Python and NumPy.
    draws: Any = None
    #: The code that the next recording should run converted.
    wanted: set[CodeType] = dataclasses.field(default_factory=set)
    must_repeat: bool = False
    #: The path of the module that is running.
    scope: str = ""
    is_running: bool = True
    calls: int = 0
    #: The tensors that require no gradient, and whose `.grad` has been read.
    needless_grad_reads: list[torch.Tensor] = dataclasses.field(default_factory=list)
    #: What `.data` has given or been given.
    data_aliases: list[torch.Tensor] = dataclasses.field(default_factory=list)
    #: Those that the model has started.
    threads: list[threading.Thread] = dataclasses.field(default_factory=list)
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
    #: The ids of those in which a dynamic number has been looked for.
    searched_tables: set[int] = dataclasses.field(default_factory=set)
    #: What has been declared of the dynamic axes, and the names of those that may be fixed.
    ranges: _C.Ranges = dataclasses.field(default_factory=_C.Ranges)
    optional_axes: set[str] = dataclasses.field(default_factory=set)
    #: What the model has stored in the dicts that memos.py goes past.
    remembered: dict[Any, Any] = dataclasses.field(default_factory=dict)
    #: The tensors that share their memory with plain NumPy arrays.
    shared_memory: list[torch.Tensor] = dataclasses.field(default_factory=list)
    #: Python has had a varying tensor's memory. Only the witness can tell what has come of that.
    has_shown_memory: bool = False
    #: Python may have taken a plain value from a weight, which the graph then does not show.
    has_read_weights: bool = False
    #: How many calls of vmap are open.
    maps: int = 0

    #: The ids of the tensors whose `.grad` Python has read, and of those whose it had replaced.
    read_grads: set[int] = dataclasses.field(default_factory=set)
    replaced_grads: set[int] = dataclasses.field(default_factory=set)
    #: For each `.grad` that only some runs have, by its id: a Maybe.
    optional_grads: dict[int, Any] = dataclasses.field(default_factory=dict)
    optional_leaves: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)

    # The rest is for _staging.

    #: The open paths and loops, how many trials are open, and what their decisions have been.
    active: list[Any] = dataclasses.field(default_factory=list)
    depth: int = 0
    depth_of_call: int = 0
    #: How many trials the outermost open one has had inside it.
    trials: int = 0
    facts: dict[int, bool] = dataclasses.field(default_factory=dict)
    #: How many decisions the latest trial has come to.
    decisions: int = 0
    #: The model holds an object for which `is` may answer otherwise than in eager PyTorch.
    has_impostors: bool = False
    #: By its id, each result of a branch or a loop, the tensors that it is on some path, its site.
    twins: dict[int, tuple[torch.Tensor, list[torch.Tensor], Site]] = dataclasses.field(
        default_factory=dict
    )
    #: How many conditions have been left out since a plain value beside them settles the branch.
    settled: int = 0
    #: What the conditions of the staged branches vary with, as `_C.varies` says it.
    branches_vary: int = 0
    has_runs: bool = False
    converts_all: bool = False
    #: For each frame by its id, where it has been seen last; for each place, the returns to it.
    positions: dict[int, int] = dataclasses.field(default_factory=dict)
    laps: dict[tuple[int, int], int] = dataclasses.field(default_factory=dict)
    #: The places in the code that have been searched for long loops.
    searched: dict[tuple[int, int], CodeType] = dataclasses.field(default_factory=dict)
    #: By their ids, the tensors whose `.grad` the paths of a site do not agree on.
    lost_grads: dict[int, tuple[torch.Tensor, Site]] = dataclasses.field(default_factory=dict)
    #: The sites whose paths use different weights. In the graph all of those get a gradient.
    uneven: list[Site] = dataclasses.field(default_factory=list)
    #: By their ids, the tensors that only some paths of a site use, and those that require a
    #: gradient after only some.
    partly_used: dict[int, tuple[torch.Tensor, Site]] = dataclasses.field(default_factory=dict)
    partly_tracked: dict[int, tuple[torch.Tensor, Site]] = dataclasses.field(default_factory=dict)
    #: Says whether an object has changed that must not, for each site that needs that.
    frozen: list[tuple[Callable[[], bool], Site]] = dataclasses.field(default_factory=list)

    @property
    def is_void(self) -> bool:
        """Whether another recording will take this one's place."""
        return self.must_repeat or bool(self.wanted)

    def record_again(self) -> NoReturn:
        self.must_repeat = True
        raise RecordAgain

    def note_absent(self, *, is_run: bool = False) -> None:
        """Any code may meet a stand-in from now on, and only converted code treats it rightly."""
        self.has_runs |= is_run
        if not self.converts_all and (fresh := self.codes() - self.converted):
            self.wanted |= fresh
            raise RecordAgain
        self.converts_all = True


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
