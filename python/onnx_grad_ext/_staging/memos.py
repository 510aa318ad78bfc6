"""Bypasses a dict that memoises results under a key made of sizes, as an lru_cache is bypassed.

    key = f"{x.shape}"
    if key not in PLANS:                 This counts as true, and the dict stays as it is.
        PLANS[key] = plan_for(x.shape)
    return PLANS[key](x)

The function must store in the dict once, where it has not found the key, and otherwise only look
that key up. A result that holds data or that may change is not just a cache, so its key is guarded.
"""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any

from torch import Tensor

from .. import _C
from .._base import caches, origin, session, source
from .._compat import pytree
from .._control import sites
from .._values.numbers import is_number
from .._values.text import Text


def _look_up_in(node: ast.AST) -> tuple[ast.AST, ast.AST] | None:
    """The table and the key."""
    if isinstance(node, ast.Subscript):
        return node.value, node.slice
    is_test = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn)
    return (node.comparators[0], node.left) if isinstance(node, ast.Compare) and is_test else None


def _look_up_at(place: source.Place, table: Any) -> tuple[ast.AST, ast.AST] | None:
    """Python 3.10 tells only the line, so all its look-ups in the table must be alike."""
    if source.has_columns(place.frame.f_code):
        return _look_up_in(place.path[-1])
    nodes = (x for x in ast.walk(place.path[-1]) if getattr(x, "lineno", 0) == place.frame.f_lineno)
    pairs = filter(None, map(_look_up_in, nodes))
    own = (pair for pair in pairs if source.resolve(pair[0], place.names) is table)
    found = {tuple(map(ast.unparse, pair)): pair for pair in own}
    return found.popitem()[1] if len(found) == 1 else None


def _after_a_miss(node: ast.AST, uses: list[ast.AST]) -> list[ast.stmt]:
    if isinstance(node, ast.ExceptHandler) and getattr(node.type, "id", "") == "KeyError":
        return node.body
    if isinstance(node, ast.If) and isinstance(node.test, ast.Compare) and node.test in uses:
        return node.body if isinstance(node.test.ops[0], ast.NotIn) else node.orelse
    return []


@caches.per_export
def _only_remembers(function: ast.AST, table: str, key: str) -> bool:
    nodes = list(ast.walk(function))
    uses = [x for x in nodes if tuple(map(ast.unparse, _look_up_in(x) or ())) == (table, key)]
    mentions = [x for x in nodes if isinstance(x, ast.expr) and ast.unparse(x) == table]
    writes = [x for x in uses if isinstance(getattr(x, "ctx", None), ast.Store | ast.Del)]
    late = [x for node in nodes for x in _after_a_miss(node, uses) if isinstance(x, ast.Assign)]
    return (
        len(mentions) == len(uses)
        and len(writes) == 1
        and any(writes[0] in statement.targets for statement in late)
    )


def _holds_data(value: Any) -> bool:
    tensor = value.tensor if is_number(value) else value
    return isinstance(tensor, Tensor) and bool(_C.varies(tensor) & (_C.WITH_DATA | _C.AT_RANDOM))


def forbid_writes(result: Any, site: sites.Site) -> None:
    """For tensors that eager PyTorch may share, as a cache does. A write gives up the site."""
    tensors = [x for x in pytree.tree_leaves(result) if issubclass(type(x), Tensor)]
    counts = list(map(_C.write_count, tensors))
    session.current().frozen.append((lambda: list(map(_C.write_count, tensors)) != counts, site))


class _Remembered(dict[Any, Any], session.Part):
    """What the model has stored in the dicts that are gone past."""


class Memo:
    """The dict as the running call sees it: empty, but for what that call has stored."""

    def __init__(self, site: sites.Site, frame: FrameType, table: Any, key: Text) -> None:
        shown = [_C.Item.of_scalar(tensor).identity() for tensor, _ in key.shown]
        self._site, self._key = site, (frame, id(table), str.__str__(key), *shown)

    def __contains__(self, _: Any) -> bool:
        return self._key in _Remembered.now()

    def __getitem__(self, _: Any) -> Any:
        return _Remembered.now()[self._key]

    def __setitem__(self, _: Any, value: Any) -> None:
        parts = pytree.tree_leaves([value, getattr(value, "__dict__", None)])
        if isinstance(value, list | dict | set) or any(map(_holds_data, parts)):
            sites.fail(self._site, "a dict keeps data under a key that is made of sizes")
        forbid_writes(parts, self._site)
        _Remembered.now()[self._key] = value


def stand_in(table: Any, key: Any) -> Memo | None:
    if type(key) is not Text or not isinstance(table, dict) or not key.shown:
        return None
    frame = next(origin.frames(), None)
    place = frame and source.place_of(frame)
    found = place and _look_up_at(place, table)
    if not (frame and place and found) or any(_holds_data(x) for x, _ in key.shown):
        return None
    site = sites.Site(frame.f_code.co_filename, getattr(place.path[0], "lineno", 0), 0, "run")
    if _only_remembers(place.path[0], *map(ast.unparse, found)) and sites.stage_at_once(site):
        return Memo(site, frame, table, key)
    return None
