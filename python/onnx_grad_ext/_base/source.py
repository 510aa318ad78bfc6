"""The source of running code, as a syntax tree."""

from __future__ import annotations

import ast
import builtins
import collections
import dataclasses
import functools
import inspect
import itertools
import linecache
import re
import sys
import warnings
import weakref
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, ModuleType
from typing import Any

from . import bytecode, caches, origin

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
#: What a name stands for if that cannot be told without running code.
UNKNOWN: Any = object()


def key_of(code: CodeType) -> tuple[str, CodeType]:
    """For sets and dicts. The code objects of two copies of a file compare equal."""
    return code.co_filename, code


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def compile_quietly(tree: ast.Module, filename: str) -> CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code: CodeType = compile(tree, filename, "exec", flags, dont_inherit=True)
    return code


class File:
    def __init__(self, name: str, text: str) -> None:
        self.name, self.text = name, text
        self.tree = self.parse()
        self.codes = list(codes_in(compile_quietly(self.tree, name)))
        self._by_line: dict[int, list[CodeType]] = {}
        for code in self.codes:
            self._by_line.setdefault(code.co_firstlineno, []).append(code)

    def parse(self) -> ast.Module:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(self.text, self.name)

    def counterpart(self, running: CodeType) -> CodeType | None:
        """What this source compiles to in the place of running code, unless it has been edited."""
        found = self._by_line.get(running.co_firstlineno, [])
        if running in found:
            return found[found.index(running)]
        # A shell compiles a cell in parts, and pytest rewrites each assert.
        names = (name for code in codes_in(running) for name in code.co_names)
        asserts = [x for x in ast.walk(self.tree) if isinstance(x, ast.Assert)] * (
            "@pytest_ar" in names
        )
        lines = {n for x in asserts for n in range(x.lineno, (x.end_lineno or 0) + 1)}

        def outline(code: CodeType) -> Any:
            return code.co_name, code.co_freevars, bytecode.listing(code).outline(lines)

        return next((code for code in found if outline(code) == outline(running)), None)


@caches.per_file
def _file(name: str, text: str) -> File | None:
    try:
        return File(name, text) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None


#: For converted code, the code that it was made from.
originals: weakref.WeakKeyDictionary[CodeType, CodeType] = weakref.WeakKeyDictionary()
#: The converted code that is a piece of a function, and has its name.
pieces: weakref.WeakSet[CodeType] = weakref.WeakSet()


@caches.per_export
def _file_of(code: CodeType, name: str) -> File | None:
    if name == "<string>" and "-c" in sys.orig_argv[:-1]:
        text = sys.orig_argv[sys.orig_argv.index("-c") + 1]
    else:
        text = "".join(linecache.getlines(name))
    running = originals.get(code, code)
    if (file := _file(name, text)) and file.counterpart(running):
        return file
    if name.startswith("<"):
        return None
    # The module may have been reloaded, or have a loader that reads it from an archive.
    linecache.checkcache(name)
    namespaces = (getattr(each, "__dict__", {}) for each in list(sys.modules.values()))
    namespace = next((each for each in namespaces if each.get("__file__") == name), None)
    file = _file(name, "".join(linecache.getlines(name, namespace)))
    return file if file and file.counterpart(running) else None


def file_of(code: CodeType) -> File | None:
    return _file_of(code, code.co_filename)  # Code objects compare equal across files.


def _span(node: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)


def _parts(node: ast.AST) -> Iterator[Any]:
    """The nearest nodes below this one that have a position."""
    for child in ast.iter_child_nodes(node):
        if hasattr(child, "lineno"):
            yield child
        else:
            yield from _parts(child)


@caches.per_export
def _path(code: CodeType, name: str, offset: int, line: int) -> tuple[ast.AST, ...]:
    file = file_of(code)
    if file is None:
        return ()
    # Before Python 3.11 only the line is known.
    positions = code.co_positions() if sys.version_info >= (3, 11) else ()
    first, last, start, end = next(itertools.islice(positions, offset // 2, None), (None,) * 4)

    def holds(node: Any) -> bool:
        if first is None or last is None or start is None or end is None:
            return isinstance(node, ast.stmt | ast.excepthandler) and (
                node.lineno <= line <= (node.end_lineno or line)
            )
        return _span(node)[0] <= (first, start) and (last, end) <= _span(node)[1]

    path: list[ast.AST] = [file.tree]
    while len(inner := [part for part in _parts(path[-1]) if holds(part)]) == 1:
        path += inner
    return tuple(path)


@dataclasses.dataclass
class Place:
    """Where a frame is in its source."""

    frame: FrameType
    #: From the function that is running down to the smallest node around the present instruction.
    path: tuple[ast.AST, ...]

    @functools.cached_property
    def names(self) -> Mapping[str, Any]:
        return collections.ChainMap(self.frame.f_locals, self.frame.f_globals)


def has_columns(code: CodeType) -> bool:
    """Python 3.10 has none, and `-X no_debug_ranges` takes them from later releases."""
    return sys.version_info >= (3, 11) and any(x[2] is not None for x in code.co_positions())


def is_comprehension(code: CodeType) -> bool:
    return code.co_name in ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


@caches.per_export
def _loop_lines(name: str) -> frozenset[int]:
    return frozenset(
        i
        for i, line in enumerate(linecache.getlines(name), 1)
        if re.search(r"\b(for|while)\b", line)
    )


def has_loop(code: CodeType) -> bool:
    """False spares the parsing of a file."""
    lines = _loop_lines(code.co_filename)
    return code.co_filename == "<string>" or any(line in lines for *_, line in code.co_lines())


def place_of(frame: FrameType, offset: int | None = None, line: int = 0) -> Place | None:
    code = frame.f_code
    if offset is None:
        offset, line = frame.f_lasti, frame.f_lineno or 0
    path = _path(code, code.co_filename, offset, line)
    for depth in reversed(range(len(path))):
        node = path[depth]
        name = getattr(node, "name", "<lambda>")
        if isinstance(node, SCOPES) and (name == code.co_name or is_comprehension(code)):
            return Place(frame, path[depth:])
    return None


@caches.per_export
def definition_of(code: CodeType) -> Any:
    """The node of a function, or None."""
    file = file_of(code)
    found = [
        node
        for node in (ast.walk(file.tree) if file else ())
        if isinstance(node, SCOPES)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
        == code.co_firstlineno
    ]
    return found[0] if len(found) == 1 else None


def resolve(node: ast.AST | None, names: Mapping[str, Any]) -> Any:
    """What a dotted name stands for. A method is given as its function."""
    if isinstance(node, ast.Name):
        try:
            return names[node.id]
        except KeyError:
            return vars(builtins).get(node.id, UNKNOWN)
    if not isinstance(node, ast.Attribute):
        return UNKNOWN
    owner = resolve(node.value, names)
    if isinstance(owner, ModuleType):
        return getattr(owner, node.attr, UNKNOWN)
    return UNKNOWN if owner is UNKNOWN else inspect.getattr_static(owner, node.attr, UNKNOWN)


def is_in_subscript() -> bool:
    """PyTorch asks an index for its length, and only to tell it from a tuple."""
    frame = next(origin.frames(), None)
    if frame and not has_columns(frame.f_code):
        steps = bytecode.listing(frame.f_code)
        return "SUBSCR" in steps.steps[steps.running(frame)].opname
    place = frame and place_of(frame)
    return bool(place and isinstance(place.path[-1], ast.Subscript))
