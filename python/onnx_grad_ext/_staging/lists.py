"""Lets the steps of a loop read a list that they append to.

    while len(path) < 30:                The loop carries two more values, the list's length and its
        path.append(step(path[-1]))      last item. The items themselves are still stacked.

In a step the list is [what it had before the loop..., a placeholder, what this step has added...].
If a step reads more than that, the loop carries the whole list, which takes quadratic time.
"""

from __future__ import annotations

import functools
from typing import Any

from .._control import sites
from .._heap.slots import Slot
from .absent import Earlier, Lost, Piece, Records, Run, grouped, trip


def recall(items: Any, name: str) -> Any:
    """What the loop carries for the list's placeholder. If nothing yet, the next recording will."""
    first, *others = (x for x in items if type(x) is Lost)
    if first.earlier is True and not others:
        problem = "a loop reads a list that it appends to"
        sites.try_with(sites.RECALLING, first.site, problem)
    value = getattr(first.earlier, name, first)
    return trip([first]) if others or type(value) is Lost else value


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
                else total + (each.count if type(each) in (Run, Records) else 1)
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
