"""What depends on the order of a tensor's elements in memory, which the graph does not have."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._base import origin
from .._base.patches import Function, paused
from .._control import sites
from .._control.handlers import would_catch
from .._staging.history import History
from .._staging.memos import forbid_writes
from .._values.numbers import Whole
from .sizes import product, shape_of

#: These give the tensor's own memory if its order allows, and otherwise a copy.
_MAY_COPY = frozenset(("contiguous", "flatten", "ravel", "reshape", "reshape_as"))


def _site_of(tensor: Any) -> sites.Site | None:
    """The branch or loop after which the order may differ by the path. It passes on to results."""
    layouts = History.now().layouts
    if (
        not layouts
        or not isinstance(tensor, Tensor)
        or origin.is_framework(sites.line_at_hand()[0])
    ):
        return None
    return layouts.get(tensor.numel())


def _will_ask(tensor: Tensor) -> None:
    if site := _site_of(tensor):
        problem = "the order of a tensor's elements in memory differs by the path, and is asked for"
        sites.fail(site, problem, "Call contiguous() on each path.")


def follow(function: Any, args: Any, result: Any) -> Any:
    """After a call of PyTorch's."""
    name = getattr(function, "__name__", "") if args and History.now().layouts else ""
    if name in ("view", "view_as") and would_catch(RuntimeError):
        _will_ask(args[0])
    if name in _MAY_COPY and (site := _site_of(args[0])):
        forbid_writes((args[0], result), site)
    return result


def _contiguous(func: Function, tensor: Tensor, **kwargs: Any) -> Any:
    # The binding makes no call where nothing is to be done, which a size of 1 may be the cause of.
    if not tensor.is_contiguous(**kwargs) or 1 not in tensor.shape:
        result = func(tensor, **kwargs)
    elif _C.has_fixed_sizes(tensor) or (tensor.is_leaf and tensor.requires_grad):
        result = tensor
    else:
        result = tensor.reshape_as(tensor)
    return follow(func, (tensor,), result)


def _is_contiguous(func: Function, tensor: Tensor, **kwargs: Any) -> Any:
    """A view may be so only where a size is 1. A stride that spans another axis grows with it."""
    _will_ask(tensor)
    if kwargs or _C.has_fixed_sizes(tensor) or origin.is_framework(sites.line_at_hand()[0]):
        return func(tensor, **kwargs)
    sizes, steps = tensor.shape, tensor.stride()
    shape, order = shape_of(tensor), sorted(range(len(sizes)), key=lambda i: (steps[i], -i))
    strides: dict[int, Any] = {}
    for axis in order:
        spanned = [i for i in strides if steps[i] and steps[i] * sizes[i] == steps[axis]]
        strides[axis] = strides[spanned[-1]] * shape[spanned[-1]] if spanned else steps[axis]
    fits = ((shape[i] == 1) | (strides[i] == product(shape[i + 1 :])) for i in order)
    return functools.reduce(operator.and_, fits, True) | (product(shape) == 0)


def _stride(func: Function, tensor: Tensor, dim: int | None = None) -> Any:
    _will_ask(tensor)
    if _C.has_fixed_sizes(tensor):
        return func(tensor) if dim is None else func(tensor, dim)
    shape, strides = shape_of(tensor), list(func(tensor))
    for axis, stride in enumerate(strides):
        if tensor.is_contiguous():
            strides[axis] = product(shape[axis + 1 :])
        elif stride > 1:
            with paused():
                scalar = torch.tensor(stride, device="cpu")
            problem = "the stride of a view with dynamic sizes is not followed"
            _C.poison(scalar, "Tensor.stride", problem, "Call contiguous() first.")
            strides[axis] = Whole(scalar, stride)
    return tuple(strides) if dim is None else strides[dim]


HANDLERS: dict[Any, Function] = {
    Tensor.contiguous: _contiguous,
    Tensor.is_contiguous: _is_contiguous,
    Tensor.stride: _stride,
}
