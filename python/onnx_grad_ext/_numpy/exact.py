"""The functions whose last digit matters, with NumPy's own steps in NumPy's own order.

`np.linspace(0, 75, 16).astype(int)` picks frames, and `a >= np.percentile(a, 70)` picks elements.
Another rounding would pick others.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

Convert = Callable[..., Tensor]

_VERSION = np.lib.NumpyVersion(np.__version__)
#: A Python number has no say in a result's dtype. Before NumPy 2 its value had.
HAS_WEAK_NUMBERS = _VERSION >= "2.0.0"


def arange(t: Convert, *bounds: Any, dtype: Any = None, device: Any = None) -> Tensor:
    start, stop, step = ([0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1])[:3]
    if all(isinstance(x, int) for x in (start, stop, step)):
        return start + step * torch.arange(max(-((start - stop) // step), 0))
    start, stop, step = (x.item() if isinstance(x, Tensor) else x for x in (start, stop, step))
    count = max(math.ceil((stop - start) / step), 0)
    return t(start) + t(torch.arange(count)) * (t(start + step) - t(start))


def linspace(
    t: Convert,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Tensor:
    working = t(0).dtype if dtype is None else torch.float64
    start, stop = torch.broadcast_tensors(t(start, working), t(stop, working))
    places = torch.arange(num).reshape(-1, *[1] * start.dim())
    intervals = t(num - 1 if endpoint else num, torch.int64).clamp(min=1)
    span = stop - start
    step = span / intervals.to(working)
    values = places.to(working) * step
    if step.dim():
        shares = places.to(working) / intervals.to(working)
        values = torch.where((step == 0).any(), shares * span, values)
    values = torch.where(places == intervals, stop, values + start)
    return values if t(0).is_floating_point() else values.floor()


def _sorted(a: Tensor) -> Tensor:
    """Along the last axis, which becomes the first. One NaN makes all of its row NaN."""
    ordered = a.sort(-1).values.movedim(-1, 0)
    return torch.where(ordered[-1].isnan(), ordered[-1], ordered)


def median(t: Convert, a: Tensor) -> Tensor:
    ordered, count = _sorted(t(a)), a.shape[-1]
    low, high = ordered[(count - 1) // 2], ordered[count // 2]
    wide = torch.promote_types(low.dtype, torch.float32)
    return torch.where(t(count % 2 == 1, torch.bool), low, (low.to(wide) + high.to(wide)) / 2)


def quantile(t: Convert, a: Tensor, q: Any, whole: int, method: str) -> Tensor:
    """Of the last axis. `whole` is the `q` of the largest element."""
    # From 2.0 to 2.3, a number `q` takes the dtype of the elements.
    is_weak = isinstance(q, int | float) and HAS_WEAK_NUMBERS and _VERSION < "2.4.0"
    q = t(q, a.dtype if is_weak and a.is_floating_point() else torch.float64)
    ordered, last = _sorted(a), t(a.shape[-1] - 1, torch.int64)
    place = last.to(q.dtype) * (q / whole)
    picks = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
    if method in picks:
        return ordered[picks[method](place).long()[None]][0]
    if method == "midpoint":
        place = (place.floor() + place.ceil()) / 2
    elif method != "linear":
        raise NotImplementedError(method)
    below = place.floor().long()[None]
    low, high = ordered[below][0], ordered[(below + 1).minimum(last)][0]
    share = (place - place.floor()).reshape((*q.shape, *[1] * (a.dim() - 1)))
    gap = t(high - low)
    return torch.where(share >= 0.5, t(high) - gap * t(1 - share), t(low) + gap * t(share))


def around(t: Convert, a: Tensor, decimals: int = 0) -> Tensor:
    if not a.is_floating_point():
        return a.clone() if decimals >= 0 else around(t, a.double(), decimals)
    return a.round(decimals=decimals) if decimals else a.round()


def cube_root(x: Tensor) -> Tensor:
    """A step of Newton's method makes the root of a cube exact."""
    wide = x.double()
    root = wide.sign() * wide.abs() ** (1 / 3)
    better = root - (root - wide / (root * root)) / 3
    return torch.where(better.isnan(), torch.where(wide.isnan(), wide, root), better)
