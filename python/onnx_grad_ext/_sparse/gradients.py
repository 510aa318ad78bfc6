"""Gradients for a sparse tensor that the call has made. They are those for its values."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from .._base.patches import Function, paused, refuse
from .entries import Entries, attached


def as_leaf(entries: Entries, requires_grad: bool = True) -> Entries:
    return entries.with_values(lambda values: values.detach().requires_grad_(requires_grad))


def as_gradient(x: Tensor, for_values: Tensor | None) -> Tensor | None:
    """The sparse tensor that has a gradient at each position of x."""
    entries = attached(x)
    if entries is None or for_values is None:
        return for_values
    found = entries.with_values(lambda _: for_values).without_repeats()
    made = torch.sparse_coo_tensor(found.indices, found.values, found.shape, is_coalesced=True)
    with paused():
        layout = x.layout
    return made.to_sparse(layout=layout)


def differentiate(grad: Function, outputs: Any, inputs: Any, **options: Any) -> Any:
    """For torch.autograd.grad."""
    sources = [x if (entries := attached(x)) is None else entries.values for x in inputs]
    return tuple(map(as_gradient, inputs, grad(outputs, sources, **options)))


class Refused(torch.autograd.Function):
    """For the values of a sparse tensor that is older than the call, such as a parameter."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        refuse(
            "the gradient of a sparse parameter",
            "the graph has only its indices and its values",
            "Keep the values in a dense parameter, and make the sparse tensor of them in forward.",
        )
