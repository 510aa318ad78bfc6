"""torch.autograd.functional's Jacobians and Hessians, as one batched gradient for each output."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, functional

from .. import _C, _compat
from .._base.patches import Patches, when_listening
from .._compat import pytree
from .derivatives import pull_back, standard_basis
from .maps import map_samples, one_by_one


def _rows(output: Tensor, inputs: Any, create_graph: bool) -> tuple[Tensor, ...]:
    def row(seeds: list[Tensor]) -> list[Tensor]:
        return pull_back([output], inputs, seeds, create_graph)

    if output.dim() == 0:
        return tuple(row([torch.ones_like(output)]))
    basis = list(standard_basis([output]))
    if _C.has_hooks([output], None):
        rows = one_by_one(row)(basis)  # A hook may keep what it sees of each row.
    else:
        rows = map_samples(row, one_by_one(row), basis)
    return tuple(r.reshape((*output.shape, *x.shape)) for r, x in zip(rows, inputs, strict=True))


def _by_forward_mode(func: Callable[..., Any], inputs: Any) -> Any:
    """PyTorch's own counts on its mapped function being called only once."""
    several = isinstance(inputs, tuple)
    primals = inputs if several else (inputs,)

    def columns(place: int) -> Any:
        def column(tangent: Tensor) -> Any:
            with forward_ad.dual_level():
                dual = forward_ad.make_dual(primals[place], tangent)
                outputs = func(*primals[:place], dual, *primals[place + 1 :])
                return pytree.tree_map(_tangent_of, outputs)

        def arranged(x: Tensor) -> Tensor:
            return x.movedim(0, -1).reshape((*x.shape[1:], *primals[place].shape))

        (basis,) = standard_basis([primals[place]])
        return pytree.tree_map(arranged, _compat.older_vmap(column)(basis))

    blocks = [columns(place) for place in range(len(primals))]
    return pytree.tree_map(lambda *row: row if several else row[0], *blocks)


def _tangent_of(dual: Tensor) -> Tensor:
    primal, tangent = forward_ad.unpack_dual(dual)
    return torch.zeros_like(primal) if tangent is None else tangent


def _jacobian(
    original: Callable[..., Any],
    func: Callable[..., Any],
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    if vectorize and strategy == "forward-mode" and not create_graph and not strict:
        return _by_forward_mode(func, inputs)
    if vectorize or strategy != "reverse-mode":
        return original(func, inputs, create_graph, strict, vectorize, strategy)
    with torch.enable_grad():
        several_inputs, inputs = _compat.as_tuple(inputs, "inputs", "jacobian")
        inputs = _compat.prepare_inputs(inputs, create_graph=create_graph, need_graph=True)
        several_outputs, outputs = _compat.as_tuple(func(*inputs), "outputs", "jacobian")
        _compat.check_requires_grad(outputs, "outputs", strict=strict)
        blocks = tuple(_rows(output, inputs, create_graph) for output in outputs)
        return _compat.restore_tuples(blocks, (several_outputs, several_inputs))


def _flat_basis(original: Any, tensors: Any, numels: Any) -> tuple[Tensor, ...]:
    return standard_basis([x.flatten() for x in tensors])


def install(patches: Patches) -> None:
    patches.divert(functional.jacobian, when_listening(_jacobian))
    patches.wrap(*_compat.FLAT_BASIS, when_listening(_flat_basis))
