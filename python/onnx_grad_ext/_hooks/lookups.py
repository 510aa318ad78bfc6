"""Finds the dicts and sets that a frame is searching. Python tells a key nothing of them."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterator

import torch

from .bytecode import is_only_a_check

_BETWEEN_EXPRESSIONS = ("STORE_", "POP_", "JUMP", "RETURN_")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")


def _is_plain_key(key: object) -> bool:
    """A number, or a tuple with one, that the model has not made from a dynamic number."""
    parts = key if isinstance(key, tuple) else (key,)
    # By type(), since a dynamic number passes for an int.
    kinds = {type(part) for part in parts}
    return bool(kinds & {int, float}) and not any(issubclass(k, torch.Tensor) for k in kinds)


def _operands(frame: types.FrameType, steps: list[dis.Instruction]) -> Iterator[object]:
    """The constants, variables and attributes that these instructions load."""
    variables = {**frame.f_globals, **frame.f_locals}
    value: object = None
    for step in steps:
        if step.opname.startswith(_VARIABLES):
            for name in step.argval if isinstance(step.argval, tuple) else (step.argval,):
                yield (value := variables.get(name))
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield (value := inspect.getattr_static(value, step.argval, None))
        else:
            yield (value := step.argval if step.opname == "LOAD_CONST" else None)


@functools.lru_cache(maxsize=4096)
def _search(code: types.CodeType, offset: int) -> list[dis.Instruction]:
    """The instructions that lead up to an `in` or a `.get` at this offset. Otherwise none."""
    *before, present = (s for s in dis.get_instructions(code) if s.offset <= offset)
    inside = lambda step: not step.opname.startswith(_BETWEEN_EXPRESSIONS)
    steps = list(itertools.takewhile(inside, reversed(before)))[::-1]
    gets = "CALL" in present.opname and any(step.argval == "get" for step in steps)
    return steps if gets or present.opname == "CONTAINS_OP" else []


def might_find_a_number(frame: types.FrameType) -> bool:
    """Whether the frame branches on `in` or `.get` of a table that has numbers for keys."""
    steps = _search(frame.f_code, frame.f_lasti)
    if not steps:
        return False
    literal = any(s.opname in ("BUILD_MAP", "BUILD_CONST_KEY_MAP") and s.arg for s in steps)
    tables = (x for x in _operands(frame, steps) if isinstance(x, dict | set | frozenset))
    found = literal or any(any(map(_is_plain_key, table)) for table in tables)
    return found and not is_only_a_check(frame, True)
