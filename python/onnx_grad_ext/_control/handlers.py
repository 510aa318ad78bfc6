"""Whether the model would catch an error. If so, raising it is a branch like any other."""

from __future__ import annotations

import ast
import contextlib
import dis
import inspect
import itertools
import operator
import sys
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from .._base import caches, origin, session, source, syntax

Kinds = tuple[type, ...]


class _Known(dict[Any, Any], session.Part):
    """What leaves each place in the code, for the errors that have been asked about."""


def final_raises(block: Sequence[ast.stmt]) -> list[ast.Raise]:
    """The `raise` statements in which all ways through a block end, or none if a way does not."""
    for statement in block:
        if isinstance(statement, ast.Raise):
            return [statement]
        if isinstance(statement, ast.Assert) and getattr(statement.test, "value", 1) in (0, None):
            return [ast.Raise(ast.Name("AssertionError"))]
        if isinstance(statement, ast.If):
            sides = final_raises(statement.body), final_raises(statement.orelse)
            if all(sides):
                return sides[0] + sides[1]
        yields = any(isinstance(x, ast.Yield | ast.YieldFrom) for x in ast.walk(statement))
        if yields or syntax.jumps([statement]):
            break
    return []


def kinds_of(node: ast.AST | None, names: Mapping[str, Any]) -> Kinds:
    """The classes that an `except` or a `raise` names. BaseException stands for any other."""
    if isinstance(node, ast.Tuple):
        return tuple(kind for item in node.elts for kind in kinds_of(item, names))
    found = source.resolve(node.func if isinstance(node, ast.Call) else node, names)
    kinds = found if isinstance(found, tuple) else (found,)
    return tuple(kind if isinstance(kind, type) else BaseException for kind in kinds)


def _matches(raised: Kinds, caught: Kinds) -> bool:
    return any(a is BaseException or issubclass(a, caught) for a in raised)


def _through_try(node: Any, raised: Kinds, names: Mapping[str, Any]) -> Kinds | None:
    """What leaves a `try` whose body raises these, or None if that may be nothing."""
    leaving = raised
    for handler in node.handlers:
        if _matches(raised, kinds_of(handler.type, names)):
            if not (ends := final_raises(handler.body)):
                return None
            anew = [end.exc for end in ends if getattr(end.exc, "id", None) != handler.name]
            leaving += tuple(kind for each in anew if each for kind in kinds_of(each, names))
    return leaving


def _swallows(manager: ast.expr, raised: Kinds, names: Mapping[str, Any]) -> bool:
    if isinstance(manager, ast.IfExp):
        return any(_swallows(each, raised, names) for each in (manager.body, manager.orelse))
    maker = source.resolve(manager.func if isinstance(manager, ast.Call) else manager, names)
    if isinstance(manager, ast.Call) and maker is contextlib.suppress:
        return _matches(raised, kinds_of(ast.Tuple(manager.args), names))
    if isinstance(maker, contextlib.suppress) or maker is contextlib.ExitStack:
        return True
    if inspect.isfunction(maker) and "suppress" in maker.__code__.co_names:
        return True
    generator = getattr(maker, "__wrapped__", None)
    function = generator or inspect.getattr_static(maker, "__exit__", None)
    if not inspect.isfunction(function) or origin.is_framework(function.__code__.co_filename):
        return False
    nodes = list(ast.walk(source.definition_of(function.__code__) or ast.Pass()))
    if generator:
        tries = [node for node in nodes if isinstance(node, ast.Try)]
        return any(_through_try(node, raised, function.__globals__) is None for node in tries)
    results = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
    return any(not isinstance(each, ast.Constant) or each.value for each in results)


def _through_frame(
    frame: FrameType, position: tuple[int, int], raised: Kinds, if_unknown: bool
) -> Kinds | None:
    place = source.place_of(frame, *position)
    if place is None:
        name = frame.f_code.co_filename  # `Mapping.get` is frozen, and catches a KeyError.
        is_unknown = not origin.is_framework(name) or name == "<frozen _collections_abc>"
        return None if is_unknown and if_unknown else raised
    leaving: Kinds | None = raised
    for outer, inner in reversed(list(itertools.pairwise(place.path))):
        if not isinstance(inner, ast.stmt) or inner not in getattr(outer, "body", ()):
            continue
        if syntax.jumps(getattr(outer, "finalbody", [])):
            return None
        if leaving and getattr(outer, "handlers", None):
            leaving = _through_try(outer, leaving, place.names)
        elif leaving and isinstance(outer, ast.With):
            if any(_swallows(item.context_expr, leaving, place.names) for item in outer.items):
                return None
    return leaving


def _python_may_catch(frame: FrameType, raised: Kinds) -> bool:
    """As a `for` catches the end of an iteration, and `getattr` with a default a missing name."""
    if origin.is_framework(frame.f_code.co_filename):
        return False
    code = frame.f_code
    at_end = (IndexError,) if code.co_name == "__getitem__" else ()
    if any(issubclass(each, AttributeError) for each in raised):
        takes_one = code.co_argcount == 1 and not code.co_flags & inspect.CO_VARARGS
        may_be_property = takes_one and code not in source.pieces
        if may_be_property or code.co_name in ("__getattr__", "__getattribute__", "__get__"):
            return True
    return any(issubclass(each, (StopIteration, *at_end)) for each in raised)


@caches.per_export
def _sets_up_handlers(code: CodeType) -> bool:
    """Python 3.10 has no table of them, and starts each `try` and `with` by an instruction."""
    return any(each.opname.startswith("SETUP_") for each in dis.get_instructions(code))


_has_handlers = (
    operator.attrgetter("co_exceptiontable") if sys.version_info >= (3, 11) else _sets_up_handlers
)


def would_catch(*raised: type, if_unknown: bool = True, at: tuple[int, int] | None = None) -> bool:
    """Whether the model might go on, if one of these were raised here.

    `at` is another offset and line of the innermost frame. A wrong yes costs time. A wrong no
    makes the file fail at run time where the model would go on.
    """
    leaving: Kinds | None = raised
    known = _Known.now()
    for frame in origin.frames():
        if leaving and _has_handlers(frame.f_code):
            key = id(frame.f_code), at or frame.f_lasti, leaving, if_unknown
            if key not in known:
                position = at or (frame.f_lasti, frame.f_lineno or 0)
                known[key] = _through_frame(frame, position, leaving, if_unknown), frame.f_code
            leaving = known[key][0]
        at = None
        if leaving is None or (if_unknown and _python_may_catch(frame, leaving)):
            return True
    return False
