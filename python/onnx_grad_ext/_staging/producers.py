"""Generators whose loops or branches are staged. Such a one calls its consumer in place of `yield`.

    def iterates(x):                    def iterates(x):
        while True:                         def body(emit):
            x = improve(x)                      while True:
            yield x                                 x = improve(x)
                                                    if emit(x):
    for x in iterates(x0):                              return
        if good(x):                         return Producer(body, sites)
            break

`emit` runs the body of the consumer's loop, and says whether that has ended the loop. So the
generator's loop becomes the Loop, and holds both bodies.
"""

from __future__ import annotations

import ast
import gc
from collections.abc import Callable, Iterator, Sequence
from types import GeneratorType
from typing import Any, NoReturn

from .._base import origin, session, source
from .._base.ledger import Reason
from .._control import sites
from .._control.sites import Site

Emit = Callable[[Any], Any]
_DEEPEST = 4


class Producer:
    holds = ("body", "state")

    def __init__(self, body: Callable[[Emit], object] | None, staged: Sequence[Site]) -> None:
        """`staged` has the sites that hold a `yield`. Without a body, those cannot be staged."""
        self.body, self.staged = body, [Site(*each) for each in staged]
        self.state = {"has run": False}
        if body is None:
            self._give_up("its generator takes values or errors from its consumer")

    def _give_up(self, problem: str) -> NoReturn:
        ledger = session.ledger()
        reason = Reason(problem, "Go through the generator in one `for` loop.")
        for site in () if ledger.is_void else self.staged:
            ledger.advance(sites.STAGE, site, reason, sites.Stage.GIVEN_UP)
        ledger.restart()

    def run(self, emit: Emit) -> None:
        if self.state["has run"] is not False or self.body is None:
            self._give_up("its generator is used twice")
        self.state["has run"] = True
        self.body(emit)

    def counted(self, make: Callable[[Any, Any], Any], limit: Any = None) -> Producer:
        """One that gives `make(index, item)`, and at most so many."""

        def body(emit: Emit) -> None:
            state = {"count": 0}

            def step(item: Any) -> Any:
                state["count"] += 1
                ends = emit(make(state["count"] - 1, item))
                return ends if limit is None else ends | (state["count"] >= limit)

            if limit is None or limit > 0:
                self.run(step)

        return Producer(body, self.staged)

    def __iter__(self) -> Producer:
        return self

    def __next__(self) -> NoReturn:
        if sites.ask_for_loop():
            session.ledger().restart()
        self._give_up("its generator is advanced outside a `for` loop")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(GeneratorType, name):
            raise AttributeError(name)
        self._give_up(f"its generator's {name} is used")


def _generators_in(iterator: Any, depth: int = 0) -> Iterator[Any]:
    if type(iterator) is GeneratorType:
        yield iterator
    elif depth < _DEEPEST and (type(iterator) is tuple or hasattr(type(iterator), "__next__")):
        for part in gc.get_referents(iterator):
            yield from _generators_in(part, depth + 1)


def ask_for(iterator: Any) -> None:
    """For a loop that the data ends. If it goes over a generator, that becomes a producer."""
    for generator in _generators_in(iterator):
        code = source.originals.get(generator.gi_code, generator.gi_code)
        node = source.definition_of(code) if origin.can_be_staged(code.co_filename) else None
        if isinstance(node, ast.FunctionDef):
            site = sites.site_of(code.co_filename, node.body[0], "tail")
            sites.stage([site], code, "a loop over a generator ends by the data")
