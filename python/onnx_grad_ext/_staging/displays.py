"""Progress bars. A recording goes through the items that one is given, and leaves the bar out.

A library's class counts as one if its `__init__` names a standard stream, and it has this:

    def __iter__(self):
        for item in self.iterable:          The first argument of `__init__`, item by item, with
            yield item                      nothing in the loop that ends it or skips an item.
            ...

If the model reads anything of the bar, the next recording has the real one.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from .._base import origin, source, syntax
from .._base.patches import Function
from .._control import sites
from .._control.sites import Site


def _passes_on(node: Any, name: str | None) -> bool:
    """Whether this gives all the items that have the name, or any name."""
    if isinstance(node, ast.For):
        (first, *rest), items, item = node.body, node.iter, getattr(node.target, "id", "")
        if (
            ast.unparse(first) != f"yield {item}"
            or syntax.jumps(rest)
            or item in syntax.reads(rest)
        ):
            return False
    elif isinstance(node, ast.YieldFrom):
        items = node.value
    else:
        return False
    names = (name, f"self.{name}") if name else (getattr(items, "id", None), "super().__iter__()")
    return ast.unparse(items) in names


def _is_transparent(function: Any, name: str) -> bool:
    node = source.definition_of(source.originals.get(function.__code__, function.__code__))
    body, extends = node.body if node else (), "super" in function.__code__.co_names
    passing = sum(_passes_on(x, None if extends else name) for x in syntax.own_nodes(body))
    return passing == len(syntax.yields(body)) > 0


@functools.lru_cache(maxsize=256)
def _items_parameter(kind: type) -> str | None:
    """None unless the class is a progress bar."""

    def methods(name: str) -> list[Any]:
        return [vars(base)[name] for base in kind.__mro__[:-1] if name in vars(base)]

    iterators, makers = methods("__iter__"), methods("__init__")
    if not iterators or not makers or not all(map(inspect.isfunction, iterators)):
        return None
    files = [each.__code__.co_filename for each in iterators]
    code = getattr(inspect.unwrap(getattr(makers[-1], "func", makers[-1])), "__code__", None)
    if code is None or any(origin.is_framework(x) or not origin.is_library(x) for x in files):
        return None
    if code.co_argcount < 2 or {"stderr", "stdout"}.isdisjoint(code.co_names):
        return None
    name: str = code.co_varnames[1]
    return name if all(_is_transparent(each, name) for each in iterators) else None


class _Unread:
    """What a bar's method gives."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def __bool__(self) -> bool:
        sites.fail(self._site, "the model reads a progress bar")


class Display:
    holds = ("items",)

    def __init__(self, kind: type, site: Site, items: Any) -> None:
        vars(self).update(_kind=kind, _site=site, items=items)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "source_tensor":
            raise AttributeError(name)
        if not callable(inspect.getattr_static(self._kind, name, None)):
            if not inspect.ismethod(getattr(self._kind, name, None)):
                sites.fail(self._site, "the model reads a progress bar")
        return lambda *_, **__: _Unread(self._site)

    def __setattr__(self, name: str, value: Any) -> None:
        """It would only be shown."""

    def __iter__(self) -> Iterator[Any]:
        sites.ask_for_loop()
        items: Iterable[Any] = self.items
        return iter(items)

    def __enter__(self) -> Display:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def replacement(kind: Any) -> Function | None:
    name = _items_parameter(kind) if issubclass(type(kind), type) else None
    site = name and sites.for_run()
    if not name or not site:
        return None
    return lambda *args, **kwargs: Display(kind, site, args[0] if args else kwargs.get(name))
