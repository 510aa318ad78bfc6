"""Lets the steps of a loop read a list that they append to.

    while len(path) < 30:                The loop carries two more values, the list's length and its
        path.append(step(path[-1]))      last item. The items themselves are still stacked.

In a step the list is [what it had before the loop..., a placeholder, what this step has added...].
"""

from __future__ import annotations

import functools
from typing import Any

from .._control import sites
from .._heap.heap import Slot
from .absent import Earlier, Lost, Piece, Run, grouped


def known_of(placeholder: Lost) -> Earlier:
    """If the loop does not carry that yet, the next recording has it do so."""
    if placeholder.earlier is True:
        sites.try_with(
            sites.RECALLING, placeholder.site, "the loop reads a list that it appends to"
        )
    return placeholder.earlier or placeholder.trip()


def _length(items: list[Any], site: sites.Site) -> Any:
    total: Any = 0
    for each in grouped(items):
        if type(each) is Lost and isinstance(each.earlier, Earlier):
            total = each.earlier.length
        elif type(each) is Lost or (type(each) is Run and each.is_joined):
            return Lost(site)
        else:
            total = (
                total
                if type(total) is Lost
                else total + (each.tensor.shape[0] if type(each) is Run else 1)
            )
    return total


def _last(items: list[Any], site: sites.Site) -> Any:
    last = items[-1] if items else None
    if type(last) is Lost and isinstance(last.earlier, Earlier):
        return last.earlier.last
    return Lost(site) if type(last) is Piece else last


def recalled(items: list[Any], site: sites.Site) -> tuple[Earlier, list[Slot]]:
    """With the slots through which the loop reads those values, and sets them for a step."""
    known = Earlier(0, None)
    return known, [
        Slot(
            (id(known), name),
            functools.partial(get, items, site),
            functools.partial(setattr, known, name),
        )
        for name, get in (("length", _length), ("last", _last))
    ]
