"""Tells a recording what `torch.export.Dim` has declared of the dynamic axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .. import _C
from .._base import session
from .._witness.job import Input


def _ends(dim: Any) -> tuple[float, float]:
    low, high = getattr(dim, "min", None), getattr(dim, "max", None)
    return low or 0, high if isinstance(high, int) else math.inf


def _misfit(name: str, axis: int, size: int, problem: str) -> _C.ExportError:
    return _C.ExportError(
        f"cannot export this model: axis {axis} of '{name}' has the size {size}, which is "
        f"{problem}.\nCorrect dynamic_shapes, or the example."
    )


def check_example(inputs: Sequence[Input], values: Sequence[Any]) -> None:
    sizes = {
        name: x.shape[axis]
        for each, x in zip(inputs, values, strict=True)
        for axis, name in each.dynamic.items()
    }
    for each, x in zip(inputs, values, strict=True):
        for axis, dim in each.dims.items():
            size, (low, high) = x.shape[axis], _ends(dim)
            if not low <= size <= high:
                raise _misfit(each.name, axis, size, f"not between {low} and {high}")
            if root := getattr(dim, "root", None):
                nearest = (size - dim.fn(0)) // (dim.fn(1) - dim.fn(0))
                if dim.fn(sizes.get(root.__name__, nearest)) != size:
                    raise _misfit(each.name, axis, size, f"not {dim.__name__}")


def declare(inputs: Sequence[Input], values: Sequence[Any]) -> None:
    present = session.current()
    axes = [
        (each, x, axis) for each, x in zip(inputs, values, strict=True) for axis in each.dynamic
    ]
    named = {each.dynamic[axis]: (x, axis) for each, x, axis in axes}
    for each, x, axis in axes:
        dim = each.dims.get(axis)
        if axis in each.optional:
            present.optional_axes.add(each.dynamic[axis])
        if _ends(dim) != (0, math.inf):
            present.ranges.bound(x, axis, *_ends(dim))
        if dim is not None and (root := getattr(dim, "root", None)):
            factor, offset = int(dim.fn(1) - dim.fn(0)), int(dim.fn(0))
            present.ranges.derive(x, axis, named.get(root.__name__), factor, offset)
