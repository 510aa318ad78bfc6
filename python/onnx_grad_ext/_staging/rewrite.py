"""Moves the staged pieces of a function into nested functions, which can be run several times.

    if c:                       def piece():
        y = x * 2                   nonlocal y
                                    if c:
                                        y = x * 2
                                H.region(site, piece, ("y",), ("y",))

    for row in x:               def piece(item):
        if stop(row):               nonlocal row
            break                   row = item
                                    if stop(row):
                                        return (BREAK, UNSET)
                                    return (GO_ON, UNSET)
                                H.loop(site, x, piece, ("row",), ())

The two tuples name the variables that the piece assigns, and those of them that are read later.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from .._base import syntax
from .._control.sites import Kind, Site, site_of

#: A constant that stands for _conversion/converted.py, so that the code needs no new global name.
HELPERS = "\0onnx_grad_ext"
#: The name of a parameter that only the functions made here have.
MARK = "<piece>"
_NAME = "<function>"
GO_ON, BREAK, RETURN = range(3)
_TAILS: tuple[Kind, ...] = ("exit", "tail")
#: These take all the items of a generator expression before anything else runs.
_TAKE_ALL = ("list", "max", "min", "sorted", "sum", "tuple")
_LAZY = "range enumerate zip reversed count itertools.count islice itertools.islice".split()


def _at(node: Any, like: Any) -> Any:
    return ast.fix_missing_locations(ast.copy_location(node, like))


def _member(name: str) -> ast.expr:
    return ast.Attribute(ast.Constant(HELPERS), name, ast.Load())


def helper(name: str, like: Any, *arguments: Any) -> Any:
    # A constant cannot be a named tuple. conversion.py makes it a Site again.
    plain: list[Any] = [tuple(each) if type(each) is Site else each for each in arguments]
    given = [each if isinstance(each, ast.AST) else ast.Constant(each) for each in plain]
    # Python places a method's call at the end of its name, if that is on another line.
    member = _at(_member(name), like)
    member.end_lineno, member.end_col_offset = member.lineno, member.col_offset
    return _at(ast.Call(member, given, []), like)  # type: ignore[arg-type]


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _store(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments(
        [], list(map(ast.arg, names)), None, [ast.arg(MARK)], [ast.Constant(None)], None, []
    )


def _signal(code: int, value: ast.expr | None = None) -> ast.Return:
    return ast.Return(ast.Tuple([ast.Constant(code), value or _member("UNSET")], ast.Load()))


def calls_in_header(node: Any) -> Iterator[ast.Call]:
    """Those that only say what a loop goes over."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) in _LAZY:
        for argument in node.args:
            yield from calls_in_header(argument)
        yield node


def _lazily(node: Any) -> Any:
    """So that `range(n)` in a loop's header does not ask for the plain number."""
    for call in list(calls_in_header(node)):
        call.func = helper("lazy", call.func, call.func)
    return node


def _end_of_loop(converted: list[Any]) -> int:
    """The position after the statement that runs a converted loop. 0 if there is none."""
    return next((i + 1 for i, x in enumerate(converted) if isinstance(x, ast.Assign)), 0)


class _Expressions(ast.NodeTransformer):
    def __init__(self, filename: str, sites: Collection[Site]) -> None:
        self._filename, self._sites = filename, sites
        self._whole: set[ast.AST] = set()
        #: For each generator expression that goes straight to a function, the function's name.
        self._takers: dict[ast.AST, str] = {}

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.Call) and len(node.args) == 1:
            if getattr(node.func, "id", None) in _TAKE_ALL:
                self._whole.add(node.args[0])
        if isinstance(node, ast.Call) and node.args and isinstance(node.func, ast.Name):
            if node.func.id in ("all", "any", "next") and isinstance(
                node.args[0], ast.GeneratorExp
            ):
                self._takers[node.args[0]] = node.func.id
        node = self.generic_visit(node)
        if isinstance(node, ast.Return | ast.Lambda):
            field, site = (
                "value" if isinstance(node, ast.Return) else "body",
                site_of(self._filename, node, "value"),
            )
            if site in self._sites:
                piece = ast.Lambda(_parameters(), getattr(node, field))
                setattr(node, field, helper("region", node, site, piece))
        elif isinstance(node, ast.ListComp | ast.GeneratorExp):
            if (site := site_of(self._filename, node, "each")) in self._sites:
                first = node.generators[0]
                items, first.iter = _lazily(first.iter), ast.Tuple([_load("<item>")], ast.Load())
                piece = ast.Lambda(
                    _parameters("<item>"), _at(ast.ListComp(node.elt, node.generators), node)
                )
                is_list = isinstance(node, ast.ListComp) or node in self._whole
                taker = self._takers.get(node) if len(node.generators) == 1 else None
                more = [_load(taker)] if taker else []
                return helper("each", node, site, items, piece, is_list, *more)
        return node


class _Variables(ast.NodeTransformer):
    """A staged variable may hold what stands for a value that only some paths have."""

    def __init__(self, names: set[str]) -> None:
        self._names = names

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in self._names:
            return helper("load", node, node)
        node = self.generic_visit(node)
        name = getattr(getattr(node, "target", None), "id", None)
        if isinstance(node, ast.AugAssign) and name in self._names:
            return [_at(_store(name, helper("load", node, _load(name))), node), node]
        if isinstance(node, ast.AnnAssign) and name in self._names:
            return _at(_store(name, node.value) if node.value else ast.Pass(), node)
        return node


class _Function:
    def __init__(self, node: Any, filename: str, sites: Collection[Site]) -> None:
        self._node, self._filename, self._sites = node, filename, sites
        self._globals = syntax.declared(node, ast.Global)
        self._outer = syntax.declared(node, ast.Nonlocal)
        self._moved: set[str] = set()
        self._yielding = self._sites_with_yields()
        self._can_emit = bool(self._yielding) and _replace_yields(node)
        # This is worked out before anything has moved.
        self._live = {
            id(each): syntax.live_after(node, each)
            for each in syntax.own_nodes(node.body)
            if any(self._site(each, kind) for kind in ("statement", "loop"))
        }
        self._in_steps = {
            id(n): syntax.reads_in_a_step(n)
            for n in syntax.own_nodes(node.body)
            if isinstance(n, syntax.LOOPS)
        }
        self._at_the_end = syntax.live_after(node, node.body[-1])

    def _site(self, node: Any, kind: Kind) -> Site | None:
        site = site_of(self._filename, node, kind) if isinstance(node, ast.stmt) else None
        return site if site in self._sites else None

    def _sites_with_yields(self) -> tuple[Any, ...]:
        nodes = list(syntax.own_nodes(self._node.body))
        if not any(isinstance(each, syntax.YIELDS) for each in nodes):
            return ()
        found = [self._site(each, "loop") for each in nodes if syntax.yields([each])]
        # A tail in a loop's body comes with that loop's site.
        found += [self._site(each, kind) for each in self._node.body for kind in _TAILS]
        return tuple(tuple(site) for site in found if site)

    def _as_producer(self) -> list[Any]:
        node = self._node
        if not self._can_emit:
            return [_at(ast.Return(helper("Producer", node.body[0], None, self._yielding)), node)]
        names, body = syntax.assigned(node.body), self._block(node.body, None, self._at_the_end)
        made = helper("Producer", node.body[0], _load(_NAME), self._yielding)
        return [self._piece(node.body[0], names, body, "<emit>"), _at(ast.Return(made), made)]

    def convert(self) -> None:
        node = self._node
        if self._yielding:
            body = self._as_producer()
        else:
            body = self._block(node.body, None, self._at_the_end)
        own = self._moved - self._globals - self._outer
        kinds = (ast.Global, self._globals), (ast.Nonlocal, self._outer)
        head: list[Any] = [kind(sorted(names)) for kind, names in kinds if names]
        # What never runs still makes these the function's own.
        head += [
            ast.If(ast.Constant(False), [_store(name, ast.Constant(None))], [])
            for name in sorted(own)
        ]
        node.body = [_at(each, node.body[0]) for each in head] + body
        _Variables(own).generic_visit(node)

    def _piece(self, like: Any, names: set[str], body: list[Any], *parameters: str) -> Any:
        self._moved |= names
        kinds = (ast.Global, self._globals), (ast.Nonlocal, names - self._globals)
        head: list[Any] = [kind(sorted(each)) for kind, each in kinds if each]
        function: Any = ast.parse("def piece(): pass").body[0]
        function.name, function.args, function.body = _NAME, _parameters(*parameters), head + body
        return _at(function, like)

    def _variables(self, names: set[str], live: set[str]) -> tuple[Any, Any]:
        own = names - self._globals - self._outer
        return tuple(sorted(own)), tuple(sorted(own & live))

    def _block(self, block: Sequence[Any], loop: Any, live: set[str] | None = None) -> list[Any]:
        """`loop` is the one whose step the block is in, if that has become a function.

        For the whole body of the function or of such a step, `live` has what is read after it.
        """
        result: list[Any] = []
        for i, statement in enumerate(block):
            tails = [site for kind in _TAILS if (site := self._site(statement, kind))]
            if live is not None and tails:
                names, own = syntax.assigned(block[i:]), self._statement(statement, loop)
                rest = self._block(block[i + 1 :], loop, live)
                for site in tails:
                    start = _end_of_loop(own) if site.kind == "exit" else 0
                    variables = self._variables(names, live)
                    call = helper("region", statement, site, _load(_NAME), *variables)
                    piece = self._piece(statement, names, own[start:] + rest)
                    own, rest = own[:start], [piece, _at(ast.Return(call), statement)]
                return result + own + rest
            result += self._statement(statement, loop)
        ends = [_at(_signal(GO_ON), loop)] if live is not None and loop else []
        return result + ends

    def _statement(self, node: Any, loop: Any) -> list[Any]:
        names, site = syntax.assigned([node]), self._site(node, "statement")
        body = self._loop(node, loop) if self._site(node, "loop") else [self._inside(node, loop)]
        if site is None:
            return body
        call = helper(
            "region", node, site, _load(_NAME), *self._variables(names, self._live[id(node)])
        )
        return [self._piece(node, names, body), _at(ast.Expr(call), node)]

    def _inside(self, node: Any, loop: Any) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return _at(ast.Pass(), node)
        if loop and isinstance(node, ast.Return):
            return _at(_signal(RETURN, node.value or ast.Constant(None)), node)
        if (
            isinstance(node, ast.Break | ast.Continue)
            and getattr(node, "leaves", None) is loop is not None
        ):
            return _at(_signal(BREAK if isinstance(node, ast.Break) else GO_ON), node)
        if not isinstance(node, (*syntax.FUNCTIONS, ast.ClassDef)):
            for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                for field in ("body", "orelse", "finalbody"):
                    if block := getattr(part, field, None):
                        setattr(part, field, self._block(block, loop))
        return node

    def _loop(self, node: Any, outer: Any) -> list[Any]:
        site, is_for = self._site(node, "loop"), isinstance(node, ast.For)
        names = syntax.assigned([*node.body, node.target if is_for else node.test])
        live = self._live[id(node)] | self._in_steps[id(node)] | syntax.reads(node.orelse)
        exits = syntax.jumps(node.body)
        _note_loop(node.body, node)
        start = [_at(ast.Assign([node.target], _load("<item>")), node)] if is_for else []
        piece = self._piece(node, names, start + self._block(node.body, node, live), "<item>")
        result = [piece]
        if is_for:
            items = _lazily(node.iter)
        else:
            returns = _at(ast.Return(node.test), node.test)
            result.append(self._piece(node, syntax.assigned([node.test]), [returns]))
            result[-1].name = "<test>"
            items = helper("as_long_as", node, _load("<test>"))
        call = helper("loop", node, site, items, _load(_NAME), *self._variables(names, live))
        result.append(_at(_store("<signal>", call), node))
        if ast.Return in exits:
            value = ast.Subscript(_load("<signal>"), ast.Constant(1), ast.Load())
            leave = _at(_signal(RETURN, value) if outer else ast.Return(value), node)
            endless = (
                not is_for and getattr(node.test, "value", None) is True and ast.Break not in exits
            )
            test = helper("ended_by", node, site, _load("<signal>"), RETURN)
            result.append(leave if endless else _at(ast.If(test, [leave], []), node))
        if node.orelse:
            test = helper("ended_by", node, site, _load("<signal>"), GO_ON)
            result.append(_at(ast.If(test, self._block(node.orelse, outer), []), node))
        return result


class _Yields(ast.NodeTransformer):
    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.Expr) and isinstance(node.value, syntax.YIELDS):
            given = node.value.value or ast.Constant(None)
            name = "emit" if isinstance(node.value, ast.Yield) else "emit_all"
            ends = helper(name, node, _load("<emit>"), given)
            return _at(ast.If(ends, [ast.Return(None)], []), node)
        return (
            node
            if isinstance(node, (*syntax.FUNCTIONS, ast.ClassDef))
            else self.generic_visit(node)
        )


def _replace_yields(function: Any) -> bool:
    """False if one gives a value, or if a handler around it would catch the consumer's errors."""
    nodes = list(syntax.own_nodes(function.body))
    plain = [x for x in nodes if isinstance(x, ast.Expr) and isinstance(x.value, syntax.YIELDS)]
    is_caught = any(getattr(x, "handlers", None) and syntax.yields(x.body) for x in nodes)
    if is_caught or len(plain) < len(syntax.yields(function.body)):
        return False
    _Yields().generic_visit(function)
    return isinstance(function, ast.FunctionDef)


def _note_loop(nodes: Any, loop: Any) -> None:
    """Notes on each `break` and `continue` of a loop that it is that loop's."""
    for node in nodes:
        if isinstance(node, ast.Break | ast.Continue):
            node.leaves = loop  # type: ignore[union-attr]
        _note_loop(
            node.orelse if isinstance(node, syntax.LOOPS) else ast.iter_child_nodes(node), loop
        )


def _spell_out_super(function: Any) -> None:
    first = [*function.args.posonlyargs, *function.args.args][:1]
    for node in syntax.own_nodes(function.body):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super":
            if first and not node.args:
                node.args = [_at(_load(name), node) for name in ("__class__", first[0].arg)]


def _own_statements(block: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    """Those that only an `if` stands around, each with its block."""
    for node in block:
        yield block, node
        if isinstance(node, ast.If):
            yield from (*_own_statements(node.body), *_own_statements(node.orelse))


def _return_afterwards(function: Any, filename: str, sites: Collection[Site]) -> None:
    """Moves the one `return` of a staged `while True` behind it, if that reads a growing list.

    A step does not have the items of earlier steps.
    """
    for block, loop in list(_own_statements(function.body)):
        is_endless = isinstance(loop, ast.While) and getattr(loop.test, "value", None) is True
        if not is_endless or site_of(filename, loop, "loop") not in sites:
            continue
        inside = list(syntax.own_nodes(loop.body))
        grown = {
            getattr(x.value, "id", "")
            for x in inside
            if isinstance(x, ast.Attribute) and x.attr == "append"
        }
        exits = [x for x in inside if isinstance(x, ast.Return | ast.Break)]
        for home, node in list(_own_statements(loop.body)):
            if exits == [node] and isinstance(node, ast.Return) and grown & syntax.reads([node]):
                home[home.index(node)] = _at(ast.Break(), node)
                block.insert(block.index(loop) + 1, node)


def stage(tree: ast.Module, filename: str, sites: Collection[Site]) -> ast.Module:
    lines = {site.line for site in sites}
    functions = [node for node in ast.walk(tree) if isinstance(node, syntax.FUNCTIONS)]
    functions = [f for f in functions if any(f.lineno <= n <= (f.end_lineno or n) for n in lines)]
    for each in functions:
        _return_afterwards(each, filename, sites)
    converters = [_Function(each, filename, sites) for each in functions]
    for each in functions:
        _spell_out_super(each)
    _Expressions(filename, sites).visit(tree)
    for converter in reversed(converters):
        converter.convert()
    return tree
