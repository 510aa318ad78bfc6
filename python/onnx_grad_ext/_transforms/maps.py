"""vmap during a recording.

The recorder cannot see into the wrapper tensors that vmap makes. So the function runs twice: on
one sample as plain tensors, which gives the graph, and unrecorded on all of them, which gives the
example's values. The self-check then compares the two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._base import session
from .._base.patches import Patches, paused
from .._compat import pytree

#: Takes the mapped tensors, or one sample of each. Returns tensors or None.
Mappable = Callable[[list[Tensor]], Sequence[Any]]
Kinds = tuple[type, ...]


def _first_sample(whole: Tensor) -> Tensor:
    with paused(), torch.enable_grad():
        return whole[0].clone() if len(whole) else whole.sum(0).to(whole.dtype)


def map_samples(
    one: Mappable, every: Mappable, mapped: list[Tensor], separate_draws: bool = True
) -> list[Any]:
    """Records `one` as a map over the first axes, and returns what `every` computes.

    Where `every` gives None, the result is the sample's: it is not mapped.
    """
    level = _C.Map(mapped[0], separate_draws)
    session.current().maps += 1
    try:
        samples = [_first_sample(whole) for whole in mapped]
        for whole, sample in zip(mapped, samples, strict=True):
            level.enter(whole, sample)
        versions = [_C.write_count(sample) for sample in samples]
        results = one(samples)
    finally:
        session.current().maps -= 1
        level.close()

    def collect(sample: Tensor, whole: Tensor) -> Tensor:
        with paused(), torch.enable_grad():
            whole = (whole if sample.requires_grad else whole.detach()).clone()
        level.exit(sample, whole)
        return whole

    written = [i for i, sample in enumerate(samples) if _C.write_count(sample) != versions[i]]
    with paused():
        # Memory that the recorder knows must not change behind its back.
        inputs = [whole.clone() if i in written else whole for i, whole in enumerate(mapped)]
        wholes = every(inputs)
    results = [
        sample if whole is None else collect(sample, whole)
        for sample, whole in zip(results, wholes, strict=True)
    ]
    for i in written:
        mapped[i].copy_(collect(samples[i], inputs[i]))
    return results


def one_by_one(one: Mappable) -> Mappable:
    """The same values as vmap, also for code that has no batching rules."""

    def every(wholes: list[Tensor]) -> list[Any]:
        count = len(wholes[0])
        rows = [one([whole[i] for whole in wholes]) for i in range(count)]
        rows = rows or [one([_first_sample(whole) for whole in wholes])]
        columns = zip(*rows, strict=True)
        return [None if column[0] is None else torch.stack(column)[:count] for column in columns]

    return every


def _moved(tensor: Tensor, source: int, destination: int) -> Tensor:
    return tensor if source == destination else tensor.movedim(source, destination)


def _first_along(container: Any, axis: int) -> Any:
    return container[(slice(None),) * (axis % len(container.shape)) + (0,)]


def _structure(tree: Any, axes: Any, kinds: Kinds, change: Callable[[Any, int], Any]) -> Any:
    """That of the tree, once its containers of these kinds have gained or lost the mapped axis."""
    parts, outer = pytree.tree_flatten(tree, lambda x: isinstance(x, kinds))
    if not any(isinstance(x, kinds) for x in parts):
        return outer
    pairs = zip(parts, _compat.spread_over_leaves(axes, outer) or axes, strict=True)
    parts = [x if i is None or not isinstance(x, kinds) else change(x, i) for x, i in pairs]
    return pytree.tree_structure(pytree.tree_unflatten(parts, outer))


def _record_vmap(
    func: Callable[..., Any],
    real: Callable[..., Any],
    args: tuple[Any, ...],
    in_dims: Any,
    out_dims: Any,
    separate_draws: bool,
    kinds: Kinds = (),
) -> Any:
    """`real` is the whole of vmap(func).

    A library may teach vmap `kinds` of containers that have a shape, and are indexed like tensors.
    """
    leaves, structure = pytree.tree_flatten(args)
    axes_in: Any = _compat.spread_over_leaves(in_dims, structure)
    places = [i for i, axis in enumerate(axes_in) if axis is not None]
    of_sample = _structure(args, in_dims, kinds, _first_along)
    results: Any = None
    axes_out: Any = None

    def arguments(tensors: list[Tensor], like: Any) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return pytree.tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], like)

    def one(samples: list[Tensor]) -> list[Any]:
        nonlocal results
        given = func(*arguments(samples, of_sample))
        results = _structure(given, out_dims, kinds, lambda x, axis: x.unsqueeze(axis))
        return pytree.tree_leaves(given)

    def every(wholes: list[Tensor]) -> list[Any]:
        nonlocal axes_out
        restored = [_moved(x, 0, axes_in[i]) for x, i in zip(wholes, places, strict=True)]
        outputs = pytree.tree_leaves(real(*arguments(restored, structure)))
        # A lone tensor may have its axis in a tuple.
        axes_out = _compat.spread_over_leaves(out_dims, results) or out_dims
        return [
            None if x is None or axis is None else _moved(x, axis, 0)
            for x, axis in zip(outputs, axes_out, strict=True)
        ]

    mapped = [_moved(leaves[i], axes_in[i], 0) for i in places]
    outputs = map_samples(one, every, mapped, separate_draws)
    placed = [
        x if x is None or axis is None else _moved(x, 0, axis)
        for x, axis in zip(outputs, axes_out, strict=True)
    ]
    return pytree.tree_unflatten(placed, results)


def _vmap_impl(original: Callable[..., Any]) -> Callable[..., Any]:
    def vmap_impl(*args: Any, **kwargs: Any) -> Any:
        if not _C.listening():
            return original(*args, **kwargs)
        (func, in_dims, out_dims, randomness, _), inputs = args[:5], args[5:]
        with paused():
            mapped = _compat.mapped_inputs(in_dims, inputs, func)
        kinds = tuple(type(x) for x in mapped if not isinstance(x, Tensor))
        real = functools.partial(original, *args[:5], **kwargs)
        bound = functools.partial(func, **kwargs)
        return _record_vmap(
            bound, real, inputs, in_dims, out_dims, randomness == "different", kinds
        )

    return vmap_impl


def _older_vmap(original: Callable[..., Any]) -> Callable[..., Any]:
    """The vmap behind is_grads_batched and torch.autograd.functional."""

    def vmap(func: Callable[..., Any], in_dims: Any = 0, out_dims: Any = 0, **options: Any) -> Any:
        real = original(func, in_dims, out_dims, **options)
        if not _C.listening():
            return real
        return lambda *args: _record_vmap(func, real, args, in_dims, out_dims, False)

    return vmap


def install(patches: Patches) -> None:
    patches.divert(_compat.vmap_impl, _vmap_impl)
    patches.divert(_compat.older_vmap, _older_vmap)
