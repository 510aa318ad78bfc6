"""Python's placeholders for values that differ in kind or length between a branch's paths."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from .. import _compat
from .._base import origin, session, source
from .._control import escapes, sites
from .._control.sites import Site
from .._values.numbers import example_of, is_number

#: A value that is never read.
UNSET: Any = object()
UNEVEN = "the items of a list of dynamic length differ in shape or dtype"


@dataclasses.dataclass
class Maybe:
    """In a variable only: None on some paths. Reading the variable decides which."""

    present: Any
    value: Any
    holds = ("value",)


class Lost:
    """The graph has no value for it. Any use makes the next recording stage its site otherwise."""

    __slots__ = ("earlier", "remedy", "site", "what")

    def __init__(
        self, site: Site, what: str = "", remedy: Callable[[], object] | None = None
    ) -> None:
        #: A use first calls the remedy, which may start something again.
        self.site, self.what, self.remedy = site, what, remedy
        #: In a list, it may stand for the items of earlier steps: see lists.py.
        self.earlier: Earlier | bool = False

    def trip(self, *_: Any, **__: Any) -> NoReturn:
        if not session.is_open():
            raise TypeError("this value is left over from an export")
        if self.remedy is not None:
            self.remedy()
        if type(self) is Piece:
            # Code that the example has not led to so far is not converted yet.
            if escapes.ask_for_conversion(past_pytorch=True):
                session.ledger().restart()
            problem = "a list of dynamic length cannot be used so"
            sites.fail(self.site, problem, "Stack its items, and compute with that tensor.")
        what = f", as it is {self.what}," if self.what else ""
        sites.fail(self.site, f"a value that no one tensor can hold{what} is used", for_good=False)

    __class__ = property(trip)

    def __getattr__(self, name: str) -> Any:
        self.trip()

    def __repr__(self) -> str:
        return "<known only at run time>"


for _name in """abs array bool call contains eq float format ge getitem gt hash index int invert
iter le len lt ne neg setitem""".split():
    setattr(Lost, f"__{_name}__", Lost.trip)
for _name in "add and floordiv matmul mod mul or pow sub truediv".split():
    setattr(Lost, f"__{_name}__", Lost.trip)
    setattr(Lost, f"__r{_name}__", Lost.trip)


class Unsure(Lost):
    """A Maybe in an attribute or an entry. Converted code decides which it is at each use."""

    __slots__ = ("maybe",)
    holds = ("maybe",)

    def __init__(self, site: Site, what: str, maybe: Maybe) -> None:
        super().__init__(site, what)
        self.maybe = maybe

    def decided(self) -> Any:
        """Other code may have taken the stand-in for something that is not None."""
        frame = next(origin.frames(), None) if session.is_open() else None
        return load(self.maybe) if frame and frame.f_code in source.originals else self.trip()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Never a tensor's, or compiled code would read this object's memory as one."""
        kind: type = self.decided().__class__
        if not issubclass(kind, torch.Tensor):
            return kind
        return self.trip() if "__class__" in next(origin.frames()).f_code.co_names else Unsure

    def __getattr__(self, name: str) -> Any:
        return getattr(self.decided(), name)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, structure = _compat.pytree.tree_flatten((args, kwargs or {}), is_leaf=is_absent)
        leaves = [load(x) if type(x) is Unsure else x for x in leaves]
        args, kwargs = _compat.pytree.tree_unflatten(leaves, structure)
        return func(*args, **kwargs)


def _deciding(function: Any, *, is_reflected: bool = False) -> Any:
    return lambda self, *others: (
        function(*others, self.decided()) if is_reflected else function(self.decided(), *others)
    )


for _name in "abs eq ge getitem gt invert le lt ne neg setitem".split():
    setattr(Unsure, f"__{_name}__", _deciding(getattr(operator, _name)))
for _function in (bool, iter, hash):
    setattr(Unsure, f"__{_function.__name__}__", _deciding(_function))
for _name in "add and floordiv matmul mod mul or pow sub truediv".split():
    _function = getattr(operator, f"__{_name}__")
    setattr(Unsure, f"__{_name}__", _deciding(_function))
    setattr(Unsure, f"__r{_name}__", _deciding(_function, is_reflected=True))
    setattr(Unsure, f"__i{_name}__", _deciding(getattr(operator, f"__i{_name}__")))


@dataclasses.dataclass(eq=False)
class Earlier:
    """What a step knows of a list that its loop appends to, as that is at the step's start."""

    length: Any
    last: Any


@dataclasses.dataclass(eq=False)
class Run:
    """Items of a list, as many as only run time knows, along the first axis of a tensor."""

    tensor: torch.Tensor
    of_numbers: bool
    site: Site
    #: Whether the items are known to have one shape. If not, the file fails where they differ.
    is_even: bool
    #: The items are joined along one axis instead, which comes first. Only `cat` can use that.
    is_joined: bool
    #: For the parts of a split, which are joined too: their length, and the axis.
    split: tuple[Any, int] | None = None
    #: Some of the items are numbers in eager PyTorch: see mixed.py.
    is_mixed: bool = False

    @property
    def count(self) -> Any:
        return self.tensor.shape[0]


@dataclasses.dataclass(eq=False)
class Records:
    """A run whose items are tuples, None or one object, in a run for each column: columns.py."""

    layout: Any
    #: Which of the items are not None. It may be left out if there are columns and no None.
    mask: Run | None
    columns: list[Run]
    site: Site
    has_holes: bool

    @property
    def count(self) -> Any:
        return (self.mask or self.columns[0]).count


class Piece(Lost):
    """The list holds one for each item of a run in the example, and at least one."""

    __slots__ = ("position", "run")

    def __init__(self, run: Run | Records, position: int) -> None:
        super().__init__(run.site)
        self.run, self.position = run, position

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """PyTorch's bindings look for this in a list, before the mode sees the call."""
        return NotImplemented


def pieces(run: Run | Records, count: int | None = None) -> list[Any]:
    session.current().note_absent(is_run=True)
    with _compat.no_torch_function():
        return [Piece(run, i) for i in range(max(run.count if count is None else count, 1))]


def is_absent(value: Any) -> bool:
    return type(value) in (Lost, Piece, Maybe, Unsure)


def load(value: Any) -> Any:
    if type(value) is Maybe:
        return value.value if value.present else None
    if type(value) is Unsure:
        return value.decided()
    return value.trip() if type(value) in (Lost, Piece) else value


def as_in_example(value: Any) -> Any:
    """For where a tensor cannot be None on only some paths. The file checks which it is."""
    if type(value) is not Unsure:
        return value
    present = value.maybe.present
    is_there = bool(example_of(present))
    if is_number(present) and escapes.matters(present.tensor):
        text = f"a custom Function's tensor is {'not ' * is_there}None, as in the example"
        escapes.assume(present.tensor, is_there, text)
    return value.maybe.value if is_there else None


def trip(items: Iterable[Any]) -> NoReturn:
    """For a use that a list with a stand-in does not allow."""
    stand_in: Lost = next(filter(is_absent, items))
    stand_in.trip()


def grouped(items: Iterable[Any]) -> list[Any]:
    """The items of a list, with a Run or Records for the pieces of each."""
    found: list[Any] = []
    position = 0
    for item in items:
        if type(item) is not Piece:
            found.append(item)
            continue
        if not found or found[-1] is not item.run or item.position <= position:
            found.append(item.run)
        position = item.position
    return found
