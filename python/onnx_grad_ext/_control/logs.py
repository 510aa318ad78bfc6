"""Tells code that can only print, warn or log from code that may change the result.

    ok = x.isfinite().all() and n > 0     `ok` is *affected*, so its uses are judged in turn:
    if not ok:                            this one can only warn,
        warnings.warn("bad input")
    return ok                             and this one is judged in the caller.

A call is known by the object that its name stands for. What is not known to be harmless is not:
a branch is then staged, and any other use of a dynamic value is guarded.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import itertools
import logging
import math
import sys
import warnings
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch

from .._base import caches, origin, source
from .._base.syntax import declared, reads
from .doubts import Doubts
from .handlers import final_raises, kinds_of, would_catch

_PURE_BUILTINS = frozenset(
    """abs all any bool dict divmod enumerate float format getattr hasattr int isinstance len list
    max min range repr reversed round set sorted str sum tuple type zip""".split()
)
_PURE_METHODS = frozenset(
    name
    for name in (*dir(torch.Tensor), *dir(str), *dir(int), *dir(float))
    if not name.endswith("_") and not name.startswith(("register_", "backward", "retain_"))
)
#: An array has these under the names of a tensor's, and changes itself.
_IN_PLACE_FOR_ARRAYS = frozenset(("sort", "resize", "put", "partition"))
_VALUES = (torch.Tensor, np.ndarray, np.generic, str, int, float, torch.Size)
_LOGGING = frozenset("debug info warning warn error exception critical log".split())
_DEEPEST_CALL = 3


def _head(statement: ast.AST) -> list[ast.AST]:
    """The parts of a statement, less the statements inside it."""
    if isinstance(statement, (*source.SCOPES, ast.ClassDef, ast.AugAssign)):
        return [statement]
    inner = ast.stmt | ast.excepthandler | ast.match_case
    return [part for part in ast.iter_child_nodes(statement) if not isinstance(part, inner)]


def _with_rest(node: ast.AST, rest: Sequence[ast.stmt] = ()) -> Iterator[tuple[Any, list[Any]]]:
    """Each statement of a function, with those that follow it in its block and around an `if`."""
    for _, block in ast.iter_fields(node):
        for i, part in enumerate(block if isinstance(block, list) else ()):
            if isinstance(part, ast.stmt):
                following = [*block[i + 1 :], *(rest if isinstance(node, ast.If) else ())]
                yield part, following
                if not isinstance(part, source.SCOPES):
                    yield from _with_rest(part, following)
            elif isinstance(part, ast.excepthandler | ast.match_case):
                yield from _with_rest(part)


@caches.per_export
def _tried(function: Any) -> set[ast.AST]:
    """The nodes in the body of a `try` that may go on after an error."""
    tries = [node for node in ast.walk(function) if isinstance(node, ast.Try)]
    tries = [x for x in tries if not all(final_raises(handler.body) for handler in x.handlers)]
    return {node for each in tries for part in each.body for node in ast.walk(part)}


def _only_changes_layout(statement: ast.stmt) -> bool:
    """Libraries write `x = x.contiguous()` for some sizes. It keeps all values."""
    if not isinstance(statement, ast.Assign) or not isinstance(statement.targets[0], ast.Name):
        return False
    name = statement.targets[0].id
    return ast.unparse(statement) == f"{name} = {name}.contiguous()"


class _Judge:
    """Of one function. `callee` is the frame whose result is in question, if any."""

    def __init__(
        self, function: Any, names: Mapping[str, Any], callee: FrameType | None, depth: int = 0
    ) -> None:
        self._function, self._names, self._callee, self._depth = function, names, callee, depth
        self._affected: set[str] = set()
        #: Whether the function's result is affected.
        self.returns = False

    def _logs(self, call: ast.Call) -> bool:
        function = source.resolve(call.func, self._names)
        if function is builtins.print:
            files = [source.resolve(k.value, self._names) for k in call.keywords if k.arg == "file"]
            return all(file is sys.stdout or file is sys.stderr for file in files)
        if function is warnings.warn or not isinstance(call.func, ast.Attribute):
            return function is warnings.warn
        owner = call.func.value
        if isinstance(owner, ast.Call):
            return source.resolve(owner.func, self._names) is logging.getLogger
        found = source.resolve(owner, self._names)
        if found is logging or isinstance(found, logging.Logger | logging.LoggerAdapter):
            return call.func.attr.partition("_")[0] in _LOGGING
        return call.func.attr in ("write", "flush") and (found is sys.stdout or found is sys.stderr)

    def _is_value(self, node: ast.AST) -> bool:
        """Whether an expression gives a tensor, a number or a text, whose methods are known."""
        if (found := source.resolve(node, self._names)) is not source.UNKNOWN:
            if not isinstance(node, ast.Attribute) or not hasattr(type(found), "__get__"):
                return isinstance(found, _VALUES) or found is torch or found is torch.linalg
        if isinstance(node, ast.Attribute | ast.Subscript):
            return self._is_value(node.value)
        if isinstance(node, ast.Call):
            return isinstance(node.func, ast.Attribute) and self._is_value(node.func.value)
        if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare):
            return all(
                self._is_value(x) for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr)
            )
        return isinstance(node, ast.Constant | ast.JoinedStr)

    def _is_harmless(self, call: ast.Call) -> bool:
        name = getattr(call.func, "attr", getattr(call.func, "id", ""))
        function = source.resolve(call.func, self._names)
        if self._logs(call) or (self._callee and self._callee.f_code.co_name == name):
            return True
        if name.endswith("_") or any(k.arg in ("out", "inplace") for k in call.keywords):
            return False
        if isinstance(call.func, ast.Attribute):
            owner = source.resolve(call.func.value, self._names)
            if owner in (math, torch, torch.linalg, np) if isinstance(owner, ModuleType) else False:
                return not name.startswith(("set_", "use_", "manual_", "seed", "save", "copyto"))
            if self._is_value(call.func.value):
                return name in _PURE_METHODS - _IN_PLACE_FOR_ARRAYS
            if type(owner) is dict:
                return name in ("items", "keys", "get")
        if name in _PURE_BUILTINS and function is vars(builtins)[name]:
            return True
        function = inspect.unwrap(function) if callable(function) else function
        if function is logging.getLogger or getattr(function, "__module__", None) == "math":
            return True
        if not inspect.isfunction(function) or self._depth == _DEEPEST_CALL:
            return False
        definition = source.definition_of(function.__code__)
        hidden = dict.fromkeys(function.__code__.co_varnames, source.UNKNOWN)
        inner = _Judge(definition, ChainMap(hidden, function.__globals__), None, self._depth + 1)
        return definition is not None and inner.has_no_effect(_body(definition))

    def _computes_only(self, nodes: Iterable[ast.AST]) -> bool:
        for node in (node for each in nodes for node in ast.walk(each)):
            if isinstance(node, ast.Yield | ast.YieldFrom | ast.Await | ast.NamedExpr):
                return False
            if isinstance(node, ast.Call) and not self._is_harmless(node):
                return False
        return True

    def _assigns_locals(self, targets: Iterable[ast.expr]) -> bool:
        nodes = [node for target in targets for node in ast.walk(target)]
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        self._affected |= names
        outer = declared(self._function, ast.Global) | declared(self._function, ast.Nonlocal)
        return not names & outer and not any(
            isinstance(node, ast.Attribute | ast.Subscript) for node in nodes
        )

    def _ends_the_call(self, statement: ast.Raise) -> bool:
        # The stack shows only the handlers around the present line.
        is_tried = statement in _tried(self._function)
        return not is_tried and not would_catch(*kinds_of(statement.exc, self._names))

    def has_no_effect(self, block: Sequence[ast.stmt]) -> bool:
        """Whether it matters not if a block runs, but for the names that it notes as affected."""
        return all(_only_changes_layout(each) or self._is_idle(each) for each in block)

    def _is_idle(self, statement: Any) -> bool:
        if isinstance(statement, ast.Pass | ast.Import | ast.ImportFrom):
            return True
        if not self._computes_only(_head(statement)):
            return False
        if isinstance(statement, ast.If | ast.For):
            targets = [statement.target] if isinstance(statement, ast.For) else []
            sides = statement.body, statement.orelse
            return self._assigns_locals(targets) and all(map(self.has_no_effect, sides))
        if isinstance(statement, ast.AugAssign):  # It may write to a tensor that others hold.
            is_text = isinstance(statement.value, ast.JoinedStr) or isinstance(
                getattr(statement.value, "value", None), str
            )
            return is_text and self._assigns_locals([statement.target])
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            given: Any = statement
            return self._assigns_locals(getattr(given, "targets", None) or [given.target])
        self.returns |= isinstance(statement, ast.Return)
        return isinstance(statement, ast.Return | ast.Expr)

    def _takes_it(self, statement: Any, rest: Sequence[ast.stmt]) -> bool:
        """Whether a statement's head may be affected."""
        if isinstance(statement, ast.Raise):
            return self._ends_the_call(statement)
        if not isinstance(statement, ast.If):
            return self._is_idle(statement)
        if any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement.test)):
            return False
        if not self._is_idle(statement):
            return False
        # After an early return, the test decides whether the rest of the function runs.
        if not any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return True
        return (rest or [statement])[-1] is self._function.body[-1] and self.has_no_effect(rest)

    def _truth_of(self, node: ast.AST) -> bool | None:
        """Of a plain bool, or of a comparison with None."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            truth = self._truth_of(node.operand)
            return None if truth is None else not truth
        if isinstance(node, ast.Compare) and ast.unparse(node).endswith(
            (" is None", " is not None")
        ):
            value = source.resolve(node.left, self._names)
            if (
                len(node.ops) == 1
                and value is not source.UNKNOWN
                and not hasattr(type(value), "__get__")
            ):
                return (value is None) == isinstance(node.ops[0], ast.Is)
        value = source.resolve(node, self._names)
        return value if type(value) is bool else None

    def _is_settled_anyway(self, path: Sequence[ast.AST]) -> bool:
        """As `n > 1 and causal` is, if `causal` is False."""
        tests = [node.test for node in path if isinstance(node, ast.If | ast.While | ast.IfExp)]
        last = path[-1].test if isinstance(path[-1], ast.If | ast.While) else None
        for node in (*path, last):
            if not isinstance(node, ast.BoolOp) or not self._computes_only([node]):
                continue
            truths = [self._truth_of(each) for each in node.values]
            pairs = zip(node.values, truths, strict=True)
            are_bools = all(isinstance(each, ast.Compare) or t is not None for each, t in pairs)
            if isinstance(node.op, ast.Or) in truths and (are_bools or node in tests):
                return True
        return False

    def allows(self, path: Sequence[ast.AST]) -> bool:
        """Whether a value may differ at the end of this path, and change at most the result."""
        if isinstance(self._function, ast.Lambda):
            return self.has_no_effect(_body(self._function))
        statements = dict(_with_rest(self._function))
        first = next((node for node in reversed(path) if node in statements), None)
        if self._is_settled_anyway(path):
            Doubts.now().settled += 1
            return True
        judged, waiting = set(), [first]
        while first and waiting:
            if not all(self._takes_it(each, statements[each]) for each in waiting):
                return False
            judged.update(waiting)
            waiting = [
                each
                for each in (statements if self._affected else ())
                if each not in judged and reads(_head(each)) & self._affected
            ]
        return first is not None


def _body(function: Any) -> list[ast.stmt]:
    return [ast.Return(function.body)] if isinstance(function, ast.Lambda) else function.body


def is_only_logged() -> bool:
    """Whether the result would be the same, were the value at hand another."""
    frames = list(origin.frames())
    if any(frame.f_globals.get("__name__") in ("logging", "warnings") for frame in frames):
        return True
    is_judged = False  # The function that a piece belongs to is judged with the piece.
    for callee, frame in itertools.pairwise([None, *frames]):
        assert frame is not None
        is_judged = callee is not None and callee.f_code in source.pieces and is_judged
        if source.is_comprehension(frame.f_code) or is_judged:
            continue
        place = source.place_of(frame)
        if place is None:
            return False
        judge = _Judge(place.path[0], place.names, callee)
        if not judge.allows(place.path):
            return False
        if not judge.returns:
            return True
        is_judged = True
    return False
