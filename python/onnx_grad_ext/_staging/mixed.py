"""Values that are a Python number on some paths, and a tensor without axes on the others.

best = float("inf")                 The graph has a tensor on every path. That gives the same
for row in x:                       values, but for rounding, unless the model asks which of
    best = min(best, row.sum())     the two it has, or writes to it in place.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _C, _compat
from .._base import session
from .._base.ledger import Reason
from .._base.patches import Function
from .._control import sites
from .._control.sites import Site
from .._values import numbers

_WRITES = re.compile(r"[a-z]\w*_|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor)__")
#: A Python bool is an integer to these, and a tensor of bools is not.
_COUNTS = re.compile(r"(__r?)?(add|sub|neg|invert|bitwise_not)(__)?")
#: A number has none of these, so what they give is a tensor on every path that gets there.
_ONLY_FOR_TENSORS = frozenset(("clone", "detach", "to"))


@dataclasses.dataclass
class _Mixed(session.Part):
    #: By their ids. Each has the site that has joined it.
    tensors: dict[int, tuple[Tensor, Site]] = dataclasses.field(default_factory=dict)


def is_on(site: Site) -> bool:
    ledger = session.ledger()
    return ledger.choice(sites.MIXING) and not ledger.choice(sites.UNMIXED, site)


def allow() -> None:
    """Ends the recording, unless numbers are joined with tensors already."""
    ledger = session.ledger()
    if not ledger.choice(sites.MIXING):
        ledger.reject(sites.MIXING, None, Reason("a value is a number only on some paths"))


def can_hold(dtype: torch.dtype, others: Iterable[Tensor | torch.dtype]) -> bool:
    """Whether a tensor of this dtype can stand for numbers of the other dtypes."""
    dtypes = {x if isinstance(x, torch.dtype) else x.dtype for x in others} - {dtype}
    return dtypes <= {torch.int64, torch.float64} and (
        not dtypes or dtype in (torch.float32, torch.float64)
    )


def as_tensor(number: Any, like: tuple[torch.dtype, torch.device]) -> Tensor:
    return numbers.as_tensor(number, like[0]).to(like[1], copy=True)


def note(tensor: Tensor, site: Site) -> Tensor:
    if _C.listening():
        session.current().note_absent()  # Only converted code shows a test of its type.
        _Mixed.now().tensors[id(tensor)] = tensor, site
    return tensor


def is_mixed(value: Any) -> bool:
    return id(value) in _Mixed.now().tensors


def _give_up(value: Any, problem: str) -> NoReturn:
    site = _Mixed.now().tensors[id(value)][1]
    sites.try_with(sites.UNMIXED, site, f"a value is a number only on some paths, and {problem}")


def follow(function: Any, args: Any, result: Any) -> Any:
    """After a call of PyTorch's. On numbers alone, eager PyTorch would have got a number."""
    known = _Mixed.now().tensors
    if not known or not any(id(x) in known for x in args):
        return result
    name = getattr(function, "__name__", "")
    if id(args[0]) in known and _WRITES.fullmatch(name):
        _give_up(args[0], "is written to in place")
    tensors = [x for x in args if issubclass(type(x), Tensor)]
    if type(result) is Tensor and all(id(x) in known for x in tensors):
        with _compat.no_torch_function():
            if result.dtype == torch.bool and _COUNTS.fullmatch(name):
                _give_up(tensors[0], "a truth is used as an integer")
            if result.dim() == 0 and name not in _ONLY_FOR_TENSORS:
                known[id(result)] = result, known[id(tensors[0])][1]
    return result


def replacement(function: Any, otherwise: Function) -> Function | None:
    """For the functions that tell a number from a tensor."""
    asks = any(function is x for x in (isinstance, type, hasattr, getattr, torch.is_tensor))
    if not asks or not _Mixed.now().tensors:
        return None

    def ask(value: Any, *args: Any) -> Any:
        if is_mixed(value):
            is_isinstance = function is isinstance
            if not is_isinstance or len({isinstance(x, *args) for x in (value, 0, 0.0)}) > 1:
                _give_up(value, "the model asks for its type")
        return otherwise(value, *args)

    return ask
