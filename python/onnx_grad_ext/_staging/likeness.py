"""Questions about the result of a branch or a loop as a Python object.

    best = short if x.sum() > 50 else long
    best is short,  id(best),  best in {short},  getattr(best, "scale", 1),  isinstance(n, int)

One new object stands for the values of all paths, and it has only one identity, class and set of
attributes. Where a question's answer would differ by the path, the next recording stages the
question together with the branch.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from .._base import origin, session
from .._base.patches import Function, Patches
from .._control import sites
from .._control.doubts import Doubts
from .._values import numbers

_MOST_SAMPLES = 8
_OF_IDENTITY = (id, operator.is_, operator.is_not)
_OF_KIND = (isinstance, type, getattr, hasattr, vars)


@dataclasses.dataclass
class Joined:
    #: Held, so that no other object gets its id.
    made: Any
    site: sites.Site
    #: The older objects that it is on some path.
    twins: list[Any]
    #: The values of the paths, if they differ from it in class or in attributes.
    unlike: list[Any]
    #: If it has twins, the values of the first paths.
    samples: list[Any]


class _Joins(dict[int, Joined], session.Part):
    """By the id of each result."""


def _kind(value: Any) -> Any:
    own = vars(value) if issubclass(type(value), torch.Tensor) else {}
    return type(numbers.example_of(value)), {name: id(each) for name, each in own.items()}


def note(made: Any, site: sites.Site, samples: Sequence[Any], older: Sequence[Any] = ()) -> None:
    """`made` stands for the samples, of which some are older than the branch or the loop."""
    joins, doubts = _Joins.now(), Doubts.now()
    earlier = [joins[id(each)] for each in samples if id(each) in joins]
    twins = [*older, *(x for each in earlier for x in each.twins)]
    unlike = [x for x in samples if _kind(x) != _kind(made)]
    unlike += [x for each in earlier for x in each.unlike]
    if twins or unlike:
        kept = [*samples, *(x for each in earlier for x in each.samples)] if twins else []
        # With repeats, each level of nesting would multiply these.
        twins = list({id(x): x for x in twins}.values())
        unlike = list({repr(_kind(x)): numbers.example_of(x) for x in unlike}.values())
        joins[id(made)] = Joined(made, site, twins, unlike, kept[:_MOST_SAMPLES])
        doubts.has_impostors = True
        asked = (*(_OF_IDENTITY if twins else ()), *(_OF_KIND if unlike else ()))
        doubts.asked_names.update(function.__name__ for function in asked)


def samples_of(made: Any) -> list[Any]:
    """What a result is on each path, if on some it is an older object."""
    joined = _Joins.now().get(id(made))
    return joined.samples if joined else []


def _fail(joined: Joined, question: str) -> NoReturn:
    problem = f"`{question}` asks about a value that is another object on each path"
    sites.fail(joined.site, problem, "Keep a flag beside the value.")


def check_identical(a: Any, b: Any) -> None:
    for one, other in ((a, b), (b, a)) if a is not b else ():
        joined = _Joins.now().get(id(one))
        if joined and any(other is each for each in joined.twins):
            _fail(joined, "is")
        if joined and type(other) is bool and bool in map(type, joined.unlike):
            _fail(joined, "is")


def _answer(function: Function, *args: Any) -> Any:
    try:
        return function(*args)
    except (AttributeError, TypeError):
        return AttributeError


def _check(function: Function, args: Sequence[Any]) -> None:
    joined = _Joins.now().get(id(args[0])) if args else None
    if function in (operator.is_, operator.is_not) and len(args) == 2:
        check_identical(*args)
    elif joined and function is id and joined.twins:
        _fail(joined, "id")
    elif joined and function in _OF_KIND:
        own = _answer(function, numbers.example_of(args[0]), *args[1:])
        if any(_answer(function, each, *args[1:]) is not own for each in joined.unlike):
            _fail(joined, function.__name__)


def checking(function: Any, replacement: Function) -> Function:
    """What converted code calls for a function, which would otherwise be `replacement`."""
    if not any(function is each for each in (*_OF_IDENTITY, *_OF_KIND)):
        return replacement

    def call(*args: Any, **kwargs: Any) -> Any:
        _check(function, args)
        return replacement(*args, **kwargs)

    return call


def _hash(original: Function, tensor: torch.Tensor) -> Any:
    joined = _Joins.now().get(id(tensor))
    if joined and joined.twins and not origin.is_framework(sites.line_at_hand()[0]):
        _fail(joined, "in")
    return original(tensor)


def install(patches: Patches) -> None:
    patches.while_listening(torch.Tensor, "__hash__", _hash)
