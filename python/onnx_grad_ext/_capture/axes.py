"""Chooses which numbers and optional axes, such as those of `Dim.AUTO`, become constants.

They stay free only if that costs the file no generality. A guard names the axes that it fixes. A
refusal does not, so all are fixed, and then freed one by one for as long as the export works.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence

from .._base.ledger import Ledger, Question, Reason, whether
from .._witness.job import Input
from .recording import Guard


class Axis(enum.Enum):
    FREE = enum.auto()
    SUSPECTED = enum.auto()
    FREED = enum.auto()
    FIXED = enum.auto()


AXIS = Question("fixing an axis", tuple(Axis))
NUMBERS = whether("fixing the numbers among the arguments")
QUESTIONS = AXIS, NUMBERS


def _optional(inputs: Sequence[Input]) -> list[str]:
    return sorted({name for x in inputs for axis, name in x.dynamic.items() if axis in x.optional})


def chosen(ledger: Ledger, inputs: Sequence[Input]) -> list[Input]:
    def stays(each: Input, axis: int, name: str) -> bool:
        return axis not in each.optional or ledger.choice(AXIS, name) in (Axis.FREE, Axis.FREED)

    return [
        dataclasses.replace(x, dynamic={a: n for a, n in x.dynamic.items() if stays(x, a, n)})
        for x in inputs
        if not (x.is_number and ledger.choice(NUMBERS))
    ]


def _fix_numbers(ledger: Ledger, inputs: Sequence[Input], reason: Reason) -> bool:
    return any(x.is_number for x in inputs) and ledger.advance(NUMBERS, None, reason)


def _free_one(ledger: Ledger) -> bool:
    suspects = ledger.subjects(AXIS, Axis.SUSPECTED)
    return bool(suspects) and ledger.advance(AXIS, suspects[0], Reason("it may not be to blame"))


def after_success(ledger: Ledger, inputs: Sequence[Input], guards: Sequence[Guard]) -> bool:
    """Whether the model is to be recorded with other inputs."""
    if guards and _fix_numbers(ledger, inputs, Reason(guards[0].text)):
        return True
    fixed = {name: x.text for x in guards if x.fixes_a_size for name in x.axes}
    names = [name for name in _optional(inputs) if name in fixed]
    for name in names:
        ledger.advance(AXIS, name, Reason(fixed[name]), Axis.FIXED)
    return bool(names) or _free_one(ledger)


def after_refusal(ledger: Ledger, inputs: Sequence[Input], reason: Reason) -> bool:
    """Whether other inputs are left to try."""
    if _fix_numbers(ledger, inputs, reason):
        return True
    if freed := ledger.subjects(AXIS, Axis.FREED):
        ledger.advance(AXIS, freed[-1], reason)
        _free_one(ledger)
        return True
    names = _optional(inputs)
    for name in names:
        ledger.advance(AXIS, name, reason, Axis.SUSPECTED if len(names) > 1 else Axis.FIXED)
    return bool(names)
