"""Questions about a function's syntax tree: what it assigns, what it reads, where it jumps."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from . import caches

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.While)
COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)
_SCOPES = (*FUNCTIONS, ast.Lambda, ast.ClassDef, *COMPREHENSIONS)
YIELDS = (ast.Yield, ast.YieldFrom)
_UNMOVABLE = (ast.Await, ast.AsyncFor, ast.AsyncWith)
_NAMED = (*FUNCTIONS, ast.ClassDef, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[Any]:
    """All nodes, short of the insides of nested functions and comprehensions."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from own_nodes(ast.iter_child_nodes(node))


def assigned(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in own_nodes(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, COMPREHENSIONS):
            names.update(x.target.id for x in ast.walk(node) if isinstance(x, ast.NamedExpr))
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, _NAMED) and node.name:
            names.add(node.name)
        elif isinstance(node, ast.MatchMapping) and node.rest:
            names.add(node.rest)
    return names


@caches.per_export
def declared(function: Any, kind: Any) -> set[str]:
    body = [] if isinstance(function, ast.Lambda) else function.body
    found: list[Any] = [node for node in own_nodes(body) if type(node) is kind]
    return {name for node in found for name in node.names}


def reads(nodes: Iterable[ast.AST]) -> set[str]:
    found = [node for each in nodes for node in ast.walk(each)]
    names = [node.target for node in found if isinstance(node, ast.AugAssign)]
    names += [n for n in found if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Store)]
    return {name.id for name in names if isinstance(name, ast.Name)}


def reads_first(block: Sequence[Any], known: set[str]) -> set[str]:
    """What a block may read before it has assigned it. `known` gains what it surely assigns."""
    found: set[str] = set()
    for node in block:
        if isinstance(node, ast.With):
            found |= reads(node.items) - known
            known |= assigned(node.items)
            found |= reads_first(node.body, known)
        elif isinstance(node, ast.If):
            sides = set(known), set(known)
            found |= reads([node.test]) - known
            found |= reads_first(node.body, sides[0]) | reads_first(node.orelse, sides[1])
            known |= sides[0] & sides[1]
        elif isinstance(node, ast.For):
            found |= reads([node.iter, *node.orelse]) - known
            found |= reads_first(node.body, known | assigned([node.target]))
        elif isinstance(node, ast.While):
            found |= (reads([node.test, *node.orelse]) - known) | reads_first(node.body, set(known))
        else:
            found |= reads([node]) - known
            known |= assigned([node]) if isinstance(node, (ast.Assign, *FUNCTIONS)) else set()
    return found


def reads_in_a_step(loop: Any) -> set[str]:
    if isinstance(loop, ast.For):
        return reads_first(loop.body, assigned([loop.target]))
    return reads_first(loop.body, set()) | reads([loop.test])


def live_after(function: Any, last: Any) -> set[str]:
    """The variables that may be read once a statement is over."""
    end, nodes = (last.end_lineno, last.end_col_offset), list(own_nodes(function.body))
    later = [n for n in nodes if isinstance(n, ast.stmt) and (n.lineno, n.col_offset) >= end]
    lasting = [n for n in nodes if isinstance(n, (*FUNCTIONS, ast.Lambda, ast.GeneratorExp))]
    around = [n for n in nodes if isinstance(n, LOOPS) and n is not last and last in ast.walk(n)]
    names = reads(later).union(*map(reads_in_a_step, around))
    for scope in lasting:
        own = {node.arg for node in ast.walk(scope) if isinstance(node, ast.arg)}
        names |= reads([scope]) - own
    return names


def jumps(nodes: Iterable[ast.AST], in_loop: bool = False) -> set[type]:
    """The kinds of jump that leave these statements. At a `yield`, the consumer may leave."""
    found: set[type] = set()
    for node in nodes:
        if isinstance(node, YIELDS):
            found.add(ast.Return)
        elif isinstance(node, ast.Return) or (
            isinstance(node, ast.Break | ast.Continue) and not in_loop
        ):
            found.add(type(node))
        elif isinstance(node, LOOPS):
            found |= jumps(node.body, True) | jumps(node.orelse, in_loop)
        elif not isinstance(node, _SCOPES):
            found |= jumps(ast.iter_child_nodes(node), in_loop)
    return found


@caches.per_export
def _can_move(node: ast.AST) -> bool:
    asks = reads([node]) & {"locals", "vars", "eval", "exec"}
    return not asks and not any(isinstance(each, _UNMOVABLE) for each in own_nodes([node]))


def can_move(nodes: Sequence[ast.AST]) -> bool:
    """Whether code means the same in a nested function. For `yield`, see producers.py."""
    return all(map(_can_move, nodes))


def yields(nodes: Iterable[ast.AST]) -> list[Any]:
    return [node for node in own_nodes(nodes) if isinstance(node, YIELDS)]


def has_walrus(node: ast.AST) -> bool:
    return any(isinstance(each, ast.NamedExpr) for each in ast.walk(node))
