"""The derivatives of torch.func, written with torch.autograd.grad on plain tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._base.patches import paused, refuse
from .._compat import pytree
from .._record.autograd import grad_or_zeros
from .._staging.history import nodes_behind
from .._values.numbers import example_of

_LARGEST_BASIS = 2**28
# Marks a leaf whose transform is over. To the model, nothing requires a gradient because of it.
_RETIRED = "_onnx_grad_ext_retired"


def tracking() -> Any:
    """Turns autograd on, as a transform does even under inference mode."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else torch.enable_grad()


def trackable(tensor: Tensor) -> Tensor:
    """Autograd cannot save a tensor that was made under inference mode."""
    with tracking():
        return tensor.clone() if tensor.is_inference() else tensor


def _reaches_a_live_leaf(tensor: Tensor) -> bool:
    if tensor.grad_fn is None:
        return not hasattr(tensor, _RETIRED)
    leaves = (node.variable for node in nodes_behind([tensor]) if hasattr(node, "variable"))
    return any(not hasattr(leaf, _RETIRED) for leaf in leaves)


class Transform:
    """One derivative. It is invisible from outside, but gradients from there pass through it."""

    def __init__(self) -> None:
        self.outer_grad_mode = torch.is_grad_enabled()
        self._leaves: list[Tensor] = []

    def variable(self, tensor: Any) -> Tensor:
        """A tensor of the same value, to differentiate with respect to."""
        if not isinstance(tensor, Tensor):
            raise ValueError(f"a transform differentiates for tensors, not for {type(tensor)}")
        if tensor.requires_grad and self.outer_grad_mode:
            with tracking():
                return tensor.clone()
        with tracking():
            self._leaves.append(trackable(tensor).detach().requires_grad_())
        return self._leaves[-1]

    def result(self, tree: Any) -> Any:
        """Ends the transform. Its results require a gradient only for the sake of others."""
        for leaf in self._leaves:
            setattr(leaf, _RETIRED, True)
        return released(tree, self.outer_grad_mode)


def released(tree: Any, grad_mode: bool) -> Any:
    def release(tensor: Tensor) -> Tensor:
        needed = not tensor.requires_grad or (grad_mode and _reaches_a_live_leaf(tensor))
        return tensor if needed else tensor.detach()

    # Unrecorded, these may be vmap's wrappers, which hide their history.
    return pytree.tree_map_only(Tensor, release, tree) if _C.listening() else tree


def _gradients(
    outputs: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    create_graph: bool,
) -> Sequence[Tensor | None]:
    live = [
        (y, g) for y, g in zip(outputs, seeds, strict=True) if y is not None and y.requires_grad
    ]
    if not live or not inputs:
        return [None] * len(inputs)
    ys: Any = [y for y, _ in live]
    gs: Any = [g for _, g in live]
    with tracking():
        return grad_or_zeros(ys, inputs, gs, create_graph)


def _or_zeros(tensors: Sequence[Tensor | None], likes: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(tensors, likes, strict=True)
    return [torch.zeros_like(like) if x is None else x for x, like in pairs]


def pull_back(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    create_graph: bool,
) -> list[Tensor]:
    return _or_zeros(_gradients(outputs, inputs, seeds, create_graph), inputs)


def push_forward(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    tangents: Sequence[Tensor],
    examples: Sequence[Tensor],
) -> list[Tensor]:
    """The pullback is linear in its seeds, so its own pullback is the forward derivative.

    The results hold `examples`, which PyTorch's forward mode gave. That mode ignores no_grad and
    has its own rule in a Function. The first is refused, and the witness finds the second.
    """
    _C.refuse_cuts(outputs, inputs)
    with tracking(), _compat.without_forward_mode():
        if not _C.has_functions(outputs):
            with paused():
                pairs = zip(examples, outputs, strict=True)
                results = [example.to(y.dtype, copy=True) for example, y in pairs]
            _C.push_forward(outputs, inputs, tangents, results)
            return _in_dtypes_of(examples, results)
        # Only the engine can call a Function's backward.
        seeds = [torch.ones_like(y).requires_grad_() for y in outputs]
        pushed = _gradients(_gradients(outputs, inputs, seeds, True), seeds, tangents, True)
        results = [tangent.clone() for tangent in _or_zeros(pushed, outputs)]
    for seed in seeds:
        setattr(seed, _RETIRED, True)
    with paused():
        for result, example in zip(results, examples, strict=True):
            result.data.copy_(example.detach())
    return _in_dtypes_of(examples, results)


def _in_dtypes_of(examples: Sequence[Tensor], tangents: Sequence[Tensor]) -> list[Tensor]:
    """In PyTorch, the tangent of a float32 scalar times a Python float is a float64."""
    with tracking():
        return [x.to(example.dtype) for example, x in zip(examples, tangents, strict=True)]


def standard_basis(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The rows of one identity matrix, cut into pieces of the tensors' shapes."""
    counts = [x.numel() for x in tensors]
    total = sum(counts[1:], counts[0])
    if example_of(total) ** 2 > _LARGEST_BASIS:
        refuse(
            "a Jacobian",
            f"its {example_of(total):,} rows are computed at once, from an identity matrix of more "
            f"than {_LARGEST_BASIS:,} elements",
            "Export with a smaller example, and declare that axis dynamic. If the samples of a "
            "batch are independent, take vmap of the Jacobian of one.",
        )
    pieces, start = [], 0
    for x, count in zip(tensors, counts, strict=True):
        rows = torch.arange(total, device=x.device).unsqueeze(1)
        ones = rows == torch.arange(count, device=x.device) + start
        pieces.append(ones.to(x.dtype).reshape((total, *x.shape)))
        start = start + count
    return tuple(pieces)
