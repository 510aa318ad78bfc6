"""The derivatives of torch.func. jacrev, jacfwd and hessian are PyTorch's, built on these."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _C, _compat
from .._base.patches import Function, Patches, paused, refuse, when_listening
from .._compat import pytree
from .._control.tripwires import attempt, reroute, tripwire
from . import forward_mode, jacobians, maps
from .derivatives import (
    Transform,
    pull_back,
    push_forward,
    released,
    standard_basis,
    trackable,
    tracking,
)


class _Call:
    """A function's results, and the variables among its arguments."""

    def __init__(self, func: Function, args: Any, argnums: Any, has_aux: bool) -> None:
        self.transform = Transform()
        numbers = tuple(range(len(args))) if argnums is None else argnums
        leaves, self.input_structure = pytree.tree_flatten(_compat.choose_arguments(args, numbers))
        self.inputs = [self.transform.variable(x) for x in leaves]
        chosen = pytree.tree_unflatten(self.inputs, self.input_structure)
        numbers = _compat.wrap_argnums(numbers, len(args))
        versions = [_C.write_count(x) for x in self.inputs]
        args = pytree.tree_map_only(Tensor, trackable, args)
        with tracking():
            self.value = func(*_compat.replace_arguments(args, chosen, numbers))
        if versions != [_C.write_count(x) for x in self.inputs]:
            advice = "Let it work on a clone() of the argument."
            problem = "the function writes to an argument that it is differentiated for"
            refuse("torch.func", problem, advice)
        self.aux: tuple[Any, ...] = ()
        if has_aux:
            if not isinstance(self.value, tuple) or len(self.value) != 2:
                raise RuntimeError("with has_aux, the function must return (output, aux)")
            self.value, self.aux = self.value[0], self.value[1:]
        self.outputs, self.output_structure = pytree.tree_flatten(self.value)
        _compat.check_tensor_outputs(self.outputs, "torch.func")
        self._alone = isinstance(argnums, int)

    def pull(self, seeds: Sequence[Tensor | None], create_graph: bool) -> Any:
        gradients = pull_back(self.outputs, self.inputs, seeds, create_graph)
        tree = pytree.tree_unflatten(gradients, self.input_structure)
        return tree[0] if self._alone else tree


def _grad_and_value(
    original: Function, func: Function, argnums: Any, has_aux: bool, args: Any, kwargs: Any
) -> Any:
    call = _Call(functools.partial(func, **kwargs), args, argnums, has_aux)
    if not isinstance(call.value, Tensor) or call.value.dim() != 0:
        raise RuntimeError("torch.func.grad needs a function that returns a scalar tensor")
    gradients = call.pull([None], create_graph=True)
    return call.transform.result((gradients, (call.value, *call.aux) if has_aux else call.value))


def _vjp(
    original: Function, func: Function, *primals: Any, argnums: Any = None, has_aux: bool = False
) -> Any:
    call = _Call(func, primals, argnums, has_aux)

    def pull(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        seeds, structure = pytree.tree_flatten(cotangents)
        if structure != call.output_structure:
            raise RuntimeError("the cotangents must have the structure of the function's outputs")
        create_graph = torch.is_grad_enabled() if create_graph is None else create_graph
        return released(call.pull(seeds, create_graph), create_graph)

    value, aux = call.transform.result((call.value, call.aux))
    return (value, pull, *aux)


def _jvp(original: Function, func: Function, primals: Any, tangents: Any, **options: Any) -> Any:
    call = _Call(func, primals, options["argnums"], options["has_aux"])
    with paused():
        examples = pytree.tree_leaves(original(func, primals, tangents, **options)[1])
    pushed = push_forward(call.outputs, call.inputs, pytree.tree_leaves(tangents), examples)
    tree = pytree.tree_unflatten(pushed, call.output_structure)
    return call.transform.result((call.value, tree, *call.aux))


def _linearize(original: Function, func: Function, *primals: Any) -> Any:
    def push(*tangents: Any) -> Any:
        return torch.func.jvp(func, primals, tangents)[1]

    return func(*primals), push


def _jacrev(original: Function, *args: Any, **options: Any) -> Any:
    return original(*args, **{**options, "chunk_size": None})


def _basis_in_chunks(
    original: Function, tensors: Any, numels: Any, chunk_size: int | None = None
) -> Any:
    """A graph gains nothing from chunks. Only for a size of 1 does the caller count on them."""
    if chunk_size == 1:
        return original(tensors, numels, chunk_size)
    return iter([standard_basis(tensors)])


def _refuse_functionalize(*_: Any, **__: Any) -> None:
    advice = "Call the function itself: the export turns all writes into values anyway."
    refuse("torch.func.functionalize", "its wrapper tensors cannot be followed", advice)


def install(patches: Patches) -> None:
    patches.while_listening(*_compat.GRAD_AND_VALUE, _grad_and_value)
    patches.while_listening(*_compat.VJP, _vjp)
    patches.while_listening(*_compat.JVP, _jvp)
    patches.while_listening(*_compat.BASIS_IN_CHUNKS, _basis_in_chunks)
    patches.while_listening(*_compat.FUNCTIONALIZE, _refuse_functionalize)
    patches.divert(_compat.jacrev, when_listening(_jacrev))
    patches.divert(_compat.linearize, when_listening(_linearize))
    maps.install(patches)
    jacobians.install(patches)
    forward_mode.install(patches)


def _tripping_the_tracer(original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        # The tracer cannot follow this function. The default exporter mostly can, and gets to try.
        if (made := attempt()) and made.legacy:
            reroute()
        elif made:
            made.doubtful = True
        return original(*args, **kwargs)

    return call


def trip(patches: Patches) -> None:
    for target in (_compat.GRAD_AND_VALUE, _compat.VJP, _compat.JVP):
        patches.wrap(*target, tripwire)
    patches.wrap(*_compat.VMAP, _tripping_the_tracer)
    patches.wrap(*_compat.FUNCTIONAL_CALL, _tripping_the_tracer)
    patches.wrap(forward_ad, "enter_dual_level", tripwire)
