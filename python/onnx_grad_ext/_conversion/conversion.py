"""Rewrites a function's source, so that operations which no number can overload call converted.py.

    int(n / 2)          H.callee(int)(n / 2)
    table[n]            H.table(table)[n]
    f"{n}_rows"         H.join(H.field(n, -1, ""), "_rows")

The function keeps its lines, its variables and its frame. Only its `__code__` is another, and only
during a recording.
"""

from __future__ import annotations

import ast
import gc
import itertools
import sys
from collections.abc import Callable, Collection, Iterable
from types import CodeType, FunctionType
from typing import Any

from .._base import caches, source
from .._base.ledger import Ledger
from .._base.origin import is_framework
from .._base.patches import Patches
from .._base.session import CONVERTED
from .._control.sites import Site, staged
from .._heap.heap import Heap
from .._staging.rewrite import HELPERS, MARK, calls_in_header, helper, stage
from . import converted


def _is_helper(call: ast.Call) -> bool:
    return getattr(getattr(call.func, "value", None), "value", None) == HELPERS


def _if_named(name: str, node: Any) -> Any:
    """For an operand that may be a list of dynamic length."""
    is_named = isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
    return helper(name, node, node) if is_named or _is_load(node) else node


def _is_load(node: Any) -> bool:
    return isinstance(node, ast.Call) and _is_helper(node) and node.func.attr == "load"  # type: ignore[attr-defined]


class _Converter(ast.NodeTransformer):
    def __init__(self) -> None:
        #: The calls of `range` that a loop goes over. Python asks for their count, which stages it.
        self._counts: set[ast.Call] = set()

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.pattern | ast.arg):
            return node
        if isinstance(node, ast.For | ast.comprehension):
            calls = calls_in_header(node.iter)
            self._counts.update(x for x in calls if getattr(x.func, "id", "") == "range")
        node = self.generic_visit(node)
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            node.test = helper("test", node.test, node.test)
        elif isinstance(node, ast.BoolOp):
            node.values[:-1] = [_if_named("operand", each) for each in node.values[:-1]]
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            for side in ("left", "right"):
                if isinstance(items := getattr(node, side), ast.List | ast.Tuple):
                    setattr(node, side, helper("repeated", items, items))
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = helper("test", node.operand, node.operand)
        elif isinstance(node, ast.For | ast.comprehension):
            node.iter = helper("iterated", node.iter, node.iter)
        elif isinstance(node, ast.Call) and not _is_helper(node) and node not in self._counts:
            node.func = helper("callee", node.func, node.func)
        elif isinstance(node, ast.Subscript):
            node.value = helper("table", node.value, node.value)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            node.left = helper("template", node.left, node.left)
        elif isinstance(node, ast.Compare) and len(node.ops) == 1:
            (right,) = node.comparators
            if isinstance(node.ops[0], ast.In | ast.NotIn):
                node.comparators = [helper("table", right, right)]
            elif isinstance(right, ast.Constant) and right.value is None:
                node.left = helper("truth", node.left, node.left)
            elif isinstance(node.ops[0], ast.Eq | ast.NotEq) and not isinstance(
                right, ast.Constant
            ):
                node.left = _if_named("compared", node.left)
                node.comparators = [_if_named("compared", right)]
            elif isinstance(node.ops[0], ast.Is | ast.IsNot):
                node.left = helper("identical", node.left, node.left, right)
                node.comparators = [ast.copy_location(ast.Constant(True), right)]
        elif isinstance(node, ast.Match):
            node.subject = helper("subject", node.subject, node.subject)
        elif isinstance(node, ast.FormattedValue):
            spec = node.format_spec or ast.Constant("")
            return helper("field", node, node.value, ast.Constant(node.conversion), spec)
        elif isinstance(node, ast.JoinedStr):
            return helper("join", node, *node.values)
        return node


def _finished(code: CodeType, owner: str, sites: frozenset[Site]) -> CodeType:
    """With the real helpers, and with the function's name for each piece of it."""
    name = owner if MARK in code.co_varnames else code.co_name

    def replaced(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _finished(constant, owner if source.is_comprehension(code) else name, sites)
        if type(constant) is tuple and constant in sites:
            return Site(*constant)
        return converted if isinstance(constant, str) and constant == HELPERS else constant

    made = code.replace(co_name=name, co_consts=tuple(map(replaced, code.co_consts)))
    source.pieces.update([made] if MARK in code.co_varnames else [])
    return made


def _by_place(codes: Iterable[CodeType]) -> dict[tuple[str, int], list[CodeType]]:
    found: dict[tuple[str, int], list[CodeType]] = {}
    for code in codes:
        if MARK not in code.co_varnames and not source.is_comprehension(code):
            found.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    return found


@caches.per_file
def _convert(name: str, file: source.File, sites: frozenset[Site]) -> dict[CodeType, CodeType]:
    """For each function of a file, its converted code."""
    try:
        tree = _Converter().visit(stage(file.parse(), name, sites))
        module = _finished(source.compile_quietly(tree, file.name), "", sites)
    except (SyntaxError, RecursionError):
        return {}
    made = _by_place(source.codes_in(module))
    pairs = {
        old: new
        for place, codes in _by_place(file.codes).items()
        if len(codes) == len(made.get(place, ()))
        for old, new in zip(codes, made[place], strict=True)
        if old.co_freevars == new.co_freevars
    }
    # The inner functions come later, and so each code is noted with the nearest.
    for old, new in pairs.items():
        source.originals.update(dict.fromkeys(source.codes_in(new), old))
    return pairs


def _converted(code: CodeType, sites: Collection[Site]) -> CodeType | None:
    file = source.file_of(code)
    counterpart = file.counterpart(code) if file else None
    if file is None or counterpart is None:
        return None
    return _convert(
        file.name, file, frozenset(each for each in sites if each.file == file.name)
    ).get(counterpart)


def _identity(code: CodeType) -> object:
    """Generated functions, such as every dataclass's `__init__`, share a name and a line."""
    is_generated = code.co_filename.startswith("<") and source.file_of(code) is None
    return id(code) if is_generated else (code.co_filename, code.co_name, code.co_firstlineno)


def _with_owners(
    codes: Collection[CodeType], heap: Heap, in_file: Callable[[str], Any]
) -> list[FunctionType]:
    """The functions that run these, or that make functions which do."""
    files = {code.co_filename for code in codes}
    places = set(map(_identity, codes))
    # The collector does not list what gc.freeze() has put aside.
    return [
        each
        for each in itertools.chain(*map(in_file, files), heap.instances_of(FunctionType))
        if each.__code__.co_filename in files
        and each.__code__ not in source.originals
        and not places.isdisjoint(map(_identity, source.codes_in(each.__code__)))
    ]


class Conversions:
    """The functions that the recordings of one export run converted."""

    def __init__(self) -> None:
        self._done: set[tuple[str, CodeType]] = set()
        self._functions: dict[FunctionType, None] = {}
        self._known: dict[str, list[FunctionType]] = {}
        self._modules = 0

    def _in_file(self, name: str) -> list[FunctionType]:
        """The process is searched again only after an import."""
        if self._modules != len(sys.modules):
            objects, self._modules = gc.get_objects(), len(sys.modules)
            kinds = map({FunctionType}.__contains__, map(type, objects))
            self._known = {}
            for each in itertools.compress(objects, kinds):
                self._known.setdefault(each.__code__.co_filename, []).append(each)
        return self._known.get(name, [])

    def apply(self, patches: Patches, ledger: Ledger, heap: Heap) -> None:
        asked = set(ledger.subjects(CONVERTED))
        fresh, sites = [code for _, code in asked - self._done], staged(ledger)
        self._done |= asked
        self._functions.update(
            dict.fromkeys(_with_owners(fresh, heap, self._in_file) if fresh else ())
        )
        without_source = {}
        for function in self._functions:
            code = _converted(function.__code__, sites)
            if code is None:
                without_source[id(function.__globals__)] = function.__globals__
            else:
                patches.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = code
        for namespace in without_source.values():
            if not is_framework(namespace.get("__file__") or ""):
                converted.shadow(namespace, patches)
