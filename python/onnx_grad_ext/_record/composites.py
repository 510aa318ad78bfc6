"""A library's operator that is only a composite of PyTorch's own is followed inside."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .. import _C
from .._base import session
from .._base.patches import paused
from .._compat import pytree, schemas
from .._values import bindings
from .._values.numbers import plain

#: The names of the overloads for which the user has registered a rule, which goes first.
DECOMPOSITIONS: dict[str, Any] = {}
GRADIENTS: dict[str, Any] = {}


def find(func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """The overload that a call goes to, if that is such a composite."""
    if not schemas.overloads_of(func):
        return None
    with paused():  # To choose an overload, PyTorch tries to read tensors as numbers.
        overload = schemas.composite_of_a_library(func, args, kwargs)
    if overload is None:
        return None
    name = schemas.name_of(overload)
    has_rule = name in DECOMPOSITIONS or name in GRADIENTS
    return None if has_rule or _C.is_translated(name.partition(".")[0]) else overload


def call(overload: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """The recording's mode must be on."""
    # The dispatcher hands a kernel plain numbers.
    args, kwargs = bindings.replacing(plain, (args, dict(kwargs)))
    before = session.current().calls
    result = schemas.call_composite(overload, args, kwargs)
    if session.current().calls == before:
        # The kernel is compiled, so it has read the example's sizes unseen.
        for x in pytree.tree_leaves((args, kwargs)):
            bindings.replacing(plain, x.shape if isinstance(x, torch.Tensor) else ())
    return result
