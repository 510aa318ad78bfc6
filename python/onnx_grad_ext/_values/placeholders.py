"""Results for a call that fails on the example's values, on a path that those do not take.

    if len(x) < 5:
        x = torch.cat([x, torch.zeros(5 - len(x))])      # for an example of 8, zeros(-3) raises

The graph needs only the operator's rule. So the path goes on with zeros of the rule's type.
"""

from __future__ import annotations

from typing import Any

import torch

from .. import _C
from .._base.patches import Function
from . import bridges

_OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"}


def for_failed(func: Function, operands: list[torch.Tensor]) -> Any:
    """None if the call is no single operator, or would fail for all inputs."""
    name = getattr(func, "__name__", "").partition(".")[0].strip("_")
    found = _C.placeholders(f"aten::{_OPERATORS.get(name, name)}")
    tracked = [x for x in operands if x.requires_grad]
    results = [bridges.bound_copy(item, zeros, tracked) for item, zeros in found]
    if len(results) > 1:
        kind = getattr(torch.return_types, name, None)
        return kind(results) if kind else None
    return results[0] if results else None
