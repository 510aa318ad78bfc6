"""Rewrites a function's source, so that converted.py sees what Python tells no number of.

    int(n / 2)          H.callee(int)(n / 2)
    table[n]            H.table(table)[n]
    f"{n}_rows"         H.join(H.field(n, -1, ""), "_rows")

The function keeps its lines, its variables and its frame. Only its `__code__` is another, and only
during a recording.
"""

from __future__ import annotations

import ast
import functools
import gc
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from .._record.patches import Patches
from . import converted, source

#: A constant that stands for converted.py, so that the code needs no new global name.
_HELPERS = "\0onnx_grad_ext"


def _helper(name: str, like: ast.expr, *arguments: ast.expr) -> ast.expr:
    call = ast.Call(ast.Attribute(ast.Constant(_HELPERS), name, ast.Load()), list(arguments), [])
    return ast.fix_missing_locations(ast.copy_location(call, like))


class _Converter(ast.NodeTransformer):
    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.pattern | ast.arg):
            return node
        node = self.generic_visit(node)
        if isinstance(node, ast.Call):
            node.func = _helper("callee", node.func, node.func)
        elif isinstance(node, ast.Subscript):
            node.value = _helper("table", node.value, node.value)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            node.left = _helper("template", node.left, node.left)
        elif isinstance(node, ast.Compare) and len(node.ops) == 1:
            (right,) = node.comparators
            if isinstance(node.ops[0], ast.In | ast.NotIn):
                node.comparators = [_helper("table", right, right)]
            elif isinstance(getattr(right, "value", None), bool):
                node.left = _helper("truth", node.left, node.left)
        elif isinstance(node, ast.FormattedValue):
            spec = node.format_spec or ast.Constant("")
            return _helper("field", node, node.value, ast.Constant(node.conversion), spec)
        elif isinstance(node, ast.JoinedStr):
            return _helper("join", node, *node.values)
        return node


def _with_helpers(code: CodeType) -> CodeType:
    def replaced(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _with_helpers(constant)
        return converted if isinstance(constant, str) and constant == _HELPERS else constant

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


def _by_place(codes: Iterable[CodeType]) -> dict[tuple[str, int], list[CodeType]]:
    found: dict[tuple[str, int], list[CodeType]] = {}
    for code in codes:
        found.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    return found


@functools.lru_cache(maxsize=128)
def _convert(file: source.File) -> dict[CodeType, CodeType]:
    """For each code object of a file, its converted form."""
    try:
        module = source.compile_quietly(_Converter().visit(file.parse()), file.name)
    except (SyntaxError, RecursionError):
        return {}
    made = _by_place(source.codes_in(_with_helpers(module)))
    pairs = {
        old: new
        for place, codes in _by_place(file.codes).items()
        if len(codes) == len(made.get(place, ()))
        for old, new in zip(codes, made[place], strict=True)
        if old.co_freevars == new.co_freevars
    }
    source.originals.update({new: old for old, new in pairs.items()})
    return pairs


def _converted(code: CodeType) -> CodeType | None:
    file = source.file_of(code)
    counterpart = file and file.counterpart(code)
    return _convert(file).get(counterpart) if file and counterpart else None


def _with_owners(codes: set[CodeType]) -> list[FunctionType]:
    """The functions that run these, or that make functions which do."""
    files = {code.co_filename for code in codes}
    return [
        each
        for each in gc.get_objects()
        if type(each) is FunctionType
        and each.__code__.co_filename in files
        and not codes.isdisjoint(source.codes_in(each.__code__))
    ]


class Conversions:
    """The functions that the recordings of one export run converted."""

    def __init__(self) -> None:
        #: What has been converted or cannot be, in both forms.
        self.done: set[CodeType] = set()
        self._asked: set[CodeType] = set()
        self._codes: dict[FunctionType, CodeType] = {}
        #: The globals of code that has no source.
        self._namespaces: dict[int, dict[str, Any]] = {}

    def ask(self, codes: Iterable[CodeType]) -> None:
        self._asked |= {source.originals.get(code, code) for code in codes}

    def _find_functions(self) -> None:
        fresh, self._asked = self._asked - self.done, set()
        self.done |= fresh
        for function in _with_owners(fresh) if fresh else ():
            if function.__code__ in source.originals:
                continue  # Converted code has made it.
            code = _converted(function.__code__)
            if code is None:
                self._namespaces[id(function.__globals__)] = function.__globals__
            else:
                self._codes[function] = code
                self.done.update(source.codes_in(code))

    def apply(self, patches: Patches) -> None:
        self._find_functions()
        for function, code in self._codes.items():
            patches.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = code
        for namespace in self._namespaces.values():
            converted.shadow(namespace, patches)
