"""Text that shows the example's value of something that only run time knows.

It may be printed or stored freely. Where the model reads it, as a key for instance, the values in
it must be the example's.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch

from .. import _C, _compat
from .._base import origin, session, source
from .._base.patches import Function
from .._control import escapes

#: Scalars, each with the example's value. For a larger tensor that is None.
Shown = tuple[tuple[torch.Tensor, Any], ...]


class _OpenTexts(list[list[tuple[torch.Tensor, Any]]], session.Part):
    """For each piece of text that is being made, the scalars that it shows."""

    def __init__(self) -> None:
        #: By their ids, the scalars that any text of this recording has shown.
        self.shown: dict[int, tuple[torch.Tensor, Any]] = {}


def exists() -> bool:
    """Whether this recording has made any such text."""
    return bool(_OpenTexts.now().shown)


class Text(str):
    shown: Shown = ()
    #: If it is known to be a prefix, the decimal digits of a dynamic integer and a suffix: those.
    spelling: tuple[str, Any, str] | None = None

    def equals(self, other: Any) -> Any:
        """A bool or a dynamic one, or None if only the example's text could tell."""
        if self.spelling is None or not isinstance(other, str) or not _C.listening():
            return None
        prefix, number, suffix = self.spelling
        if type(other) is Text:
            is_alike = other.spelling is not None and other.spelling[::2] == (prefix, suffix)
            return number == other.spelling[1] if other.spelling and is_alike else None
        digits = f"{re.escape(prefix)}(0|-?[1-9][0-9]{{0,17}}){re.escape(suffix)}"
        return bool(found := re.fullmatch(digits, other)) and number == int(
            found[1] if found else 0
        )

    def __eq__(self, other: object) -> Any:
        return reading(str.__eq__, self, other) if (same := self.equals(other)) is None else same

    def __hash__(self) -> int:
        is_accounted_for = self.spelling and _C.listening() and session.current().is_looking_up
        return str.__hash__(self) if is_accounted_for else reading(str.__hash__, self)

    def __add__(self, other: Any) -> Any:
        return joined([self, other]) if isinstance(other, str) else NotImplemented

    def settle(self) -> None:
        for tensor, example in self.shown:
            if escapes.matters(tensor):
                escapes.keep(tensor, example)

    def __str__(self) -> str:
        return self

    def __int__(self) -> int:
        self.settle()
        return int(_bare(self))

    def __float__(self) -> float:
        self.settle()
        return float(_bare(self))

    def __radd__(self, other: Any) -> Any:
        return joined([other, self]) if isinstance(other, str) else NotImplemented

    def __deepcopy__(self, _: Any) -> Text:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return str, (_bare(self),)


def _bare(text: str) -> str:
    return str.__str__(text)


def _text(content: str, shown: Iterable[tuple[torch.Tensor, Any]]) -> str:
    made = Text(content)
    made.shown = tuple(shown)
    _OpenTexts.now().shown.update({id(each[0]): each for each in made.shown})
    return made if made.shown else _bare(content)


def show(content: str, tensor: torch.Tensor, example: Any) -> str:
    """`content` shows this tensor. Python makes plain text of it as it joins it to more."""
    if not _C.listening() or escapes.is_fixed(tensor):
        return content
    if not note(tensor, example) and escapes.matters(tensor) and not escapes.ask_for_conversion():
        frame = next(origin.frames(), None)
        if isinstance(example, int) and (frame is None or frame.f_code not in source.originals):
            escapes.keep(tensor, example)
    return _text(content, [(tensor, example)])


def derive(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Calls a function that makes text. The result shows all that went into it."""
    if not _C.listening():
        return function(*args, **kwargs)
    shown: list[tuple[torch.Tensor, Any]] = []
    for value in (*args, *kwargs.values()):
        for part in value if type(value) in (tuple, list) else (value,):
            shown += part.shown if type(part) is Text else ()
    texts = _OpenTexts.now()
    texts.append(shown)
    try:
        result = function(*args, **kwargs)
    finally:
        texts.pop()
    if texts:
        texts[-1] += shown
    made = _text(result, shown) if isinstance(result, str) else result
    if type(made) is Text and type(result) is Text:
        made.spelling = result.spelling
    return made


def passing(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """For a function such as `json.dumps`, whose result may hold any text in its arguments."""
    result = function(*args, **kwargs)
    if not isinstance(result, str):
        _settle_among(*args, *kwargs.values())
        return result
    texts = (x for x in _compat.pytree.tree_leaves((result, args, kwargs)) if type(x) is Text)
    return _text(result, [each for x in texts for each in x.shown])


def settle_all() -> None:
    """For a read that may depend on any text that has been made, as a StringIO's position does."""
    _settle_among(_text("", _OpenTexts.now().shown.values()))


def from_stream(method: Function, *args: Any) -> Any:
    """What a StringIO gives back may be any text that has been made."""
    result, shown = method(*args), list(_OpenTexts.now().shown.values())
    if type(result) is int:
        settle_all()
        return result
    return [_text(x, shown) for x in result] if type(result) is list else _text(result, shown)


def spelled(content: str, number: Any) -> str:
    """For what `show` gives for the plain digits of an integer."""
    if type(content) is Text:
        content.spelling = "", number, ""
    return content


def joined(parts: list[str]) -> Any:
    made = derive(str.join, "", parts)
    dynamic = [(i, x.spelling) for i, x in enumerate(parts) if type(x) is Text]
    if type(made) is Text and len(dynamic) == 1 and (inner := dynamic[0][1]):
        i = dynamic[0][0]
        made.spelling = "".join(parts[:i]) + inner[0], inner[1], inner[2] + "".join(parts[i + 1 :])
    return made


def note(tensor: torch.Tensor, example: Any) -> bool:
    """Whether a number is being read only to be put into text, as `%` does."""
    texts = _OpenTexts.now() if _C.listening() else []
    if texts:
        texts[-1].append((tensor, example))
    return bool(texts)


def _settle_among(*values: Any) -> None:
    for value in values:
        for each in value if type(value) in (tuple, list) else (value,):
            if type(each) is Text:
                each.settle()


def reading(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function whose result depends on what the texts among its arguments say."""
    _settle_among(*args, *kwargs.values())
    return function(*args, **kwargs)


def _reading(name: str) -> Function:
    return lambda self, *args, **kwargs: reading(getattr(str, name), self, *args, **kwargs)


def _deriving(name: str) -> Function:
    return lambda self, *args, **kwargs: derive(getattr(str, name), self, *args, **kwargs)


_DERIVING = """__format__ __getitem__ __mod__ __mul__ __rmul__ __repr__ capitalize casefold center
expandtabs format format_map ljust lower lstrip removeprefix removesuffix replace rjust rstrip strip
swapcase title upper zfill""".split()
_COMPARING = "__ne__ __lt__ __le__ __gt__ __ge__ __len__ __iter__ __contains__".split()
for _name in {*_DERIVING, *_COMPARING, *(x for x in vars(str) if x[0] != "_")} - {"maketrans"}:
    setattr(Text, _name, (_deriving if _name in _DERIVING else _reading)(_name))
