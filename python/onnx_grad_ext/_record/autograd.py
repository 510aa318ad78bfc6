"""The autograd engine, custom Functions and checkpoints."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from .. import _C, _compat
from .._base import origin, session
from .._base.patches import Function, Patches, paused, refuse, unrecorded
from .._control import escapes, sites
from .._control.tripwires import tripwire
from .._heap.heap import Heap
from .._staging import grads
from .._staging.absent import Unsure, as_in_example, load
from .._staging.grads import GradNotes
from .._staging.history import History, nodes_behind, refuse_overwritten


def _refuse_lost_grads(outputs: Sequence[torch.Tensor]) -> None:
    for node in nodes_behind(outputs) if GradNotes.now().lost_grads else ():
        grads.check_not_lost(getattr(node, "variable", None))


def grad_or_zeros(
    outputs: Any, inputs: Any, seeds: Any, create_graph: bool
) -> Sequence[torch.Tensor | None]:
    """`torch.autograd.grad` for a caller that takes None for zeros, and so needs no decision."""
    found: Sequence[torch.Tensor | None] = torch.autograd.grad(
        outputs, inputs, seeds, True, create_graph, allow_unused=True
    )
    return found


def _wants_none() -> bool:
    """Whether the caller of `torch.autograd.grad` tells an unused input's None from zeros."""
    calls = [x for x in origin.frames() if x.f_code is torch.autograd.grad.__code__]
    # The mode enters that function, so each call has two frames, and the outer shows the caller.
    call = calls[:2][-1] if calls else None
    if call is None or call.f_back is None:
        return True
    is_dense = call.f_back.f_code is grad_or_zeros.__code__ or call.f_locals["materialize_grads"]
    return not is_dense


def _unless_unused(x: torch.Tensor, gradient: Any, is_present: torch.Tensor | None) -> Any:
    """Under `allow_unused`, a gradient is None on the paths that do not use its input."""
    if is_present is None:
        return gradient
    if session.current().has_runs and _C.varies(is_present) == _C.WITH_SIZES:
        return gradient  # It is absent only for an empty list, which PyTorch does not stack.
    if not _C.is_read_by_index():
        return gradient if escapes.decide(is_present, True) else None
    # The graph then takes zeros for absent too. So the call is staged together with the branch.
    for tensor, site in History.now().partly_used.values():
        leaves = [getattr(node, "variable", None) for node in nodes_behind([tensor])]
        if any(x is each for each in (tensor, *leaves)):
            sites.fail(site, "a gradient is None on only some of its paths")
    return gradient


def _run_engine(
    original: Function,
    outputs: Sequence[Any],
    seeds: Sequence[torch.Tensor | None],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not all(isinstance(tensor, torch.Tensor) for tensor in (*outputs, *inputs)):
        refuse(
            "torch.autograd.grad",
            "an output or input is not a tensor, as a GradientEdge is not",
            "Pass the tensors themselves.",
        )
    present = session.current()
    refuse_overwritten(outputs)
    accumulates = kwargs["accumulate_grad"]
    if accumulates:
        _refuse_lost_grads(outputs)
    if accumulates and GradNotes.now().optional_grads:
        behind = (getattr(node, "variable", None) for node in nodes_behind(outputs))
        leaves = [x for x in (*behind, *outputs) if x is not None and x.is_leaf]
        grads.will_accumulate(x for x in leaves if not inputs or any(x is y for y in inputs))
    # A trial, and the run of vmap on one sample, are followed by another that goes the same way.
    retain_graph = retain_graph or present.depth > 0 or present.maps > 0

    def run() -> list[torch.Tensor | None]:
        results = original(outputs, seeds, retain_graph, create_graph, inputs, *args, **kwargs)
        return list(results or ())

    results, presences = _C.record_engine(
        list(outputs), list(seeds), list(inputs), bool(create_graph), accumulates, run
    )
    if any(args) and any(each is not None for each in presences) and _wants_none():
        results = list(map(_unless_unused, inputs, results, presences))
    return None if accumulates else tuple(results)


def _follow(values: Any) -> Any:
    for value in values if isinstance(values, tuple) else (values,):
        # A frozen wrapper, such as a quantised weight, is followed through the tensors inside it.
        is_frozen_wrapper = hasattr(value, "__tensor_flatten__") and not value.requires_grad
        if isinstance(value, torch.Tensor) and not is_frozen_wrapper and _C.listening():
            with _compat.no_torch_function():
                if value.layout is torch.strided or value.requires_grad:
                    _C.follow(value)
    return values


def _attach_backward(args: Sequence[Any], results: Any, number: int) -> None:
    """No engine can call a backward inside a branch or a loop, so it is recorded at once."""
    results = results if isinstance(results, tuple) else (results,)
    is_output = [isinstance(y, torch.Tensor) and y.grad_fn is not None for y in results]
    outputs = list(itertools.compress(results, is_output))
    if not outputs:
        return
    places = [i for i, x in enumerate(args) if isinstance(x, torch.Tensor)]
    if any(args[i] is y for i in places for y in outputs):
        sites.fail(session.current().active[-1].site, "a custom Function in it returns its input")
    _C.note_unseen(number, number + 1)

    def backward(seeds: Sequence[torch.Tensor]) -> list[Any]:
        given = iter(seeds)
        padded = [
            next(given) if wanted else torch.zeros_like(y) if isinstance(y, torch.Tensor) else None
            for y, wanted in zip(results, is_output, strict=True)
        ]
        with torch.enable_grad():
            gradients = outputs[0].grad_fn.apply(*padded)
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        return [gradients[i] for i in places]

    _C.attach_backward([args[i] for i in places], _follow(tuple(outputs)), backward)


def _register_hook(original: Function, tensor: torch.Tensor, hook: Function) -> Any:
    """Where a gradient passes a branch or a loop from outside, a hook is a backward of its own."""
    present = session.current()
    if (
        not any(present.ledger.choice(sites.HOOKED, each.site) for each in present.active)
        or tensor.is_leaf
    ):
        return original(tensor, hook)

    def backward(seeds: Sequence[torch.Tensor]) -> list[Any]:
        with paused(), _compat.no_torch_function():
            heap = Heap(hook)
        with torch.enable_grad():
            changed = hook(seeds[0])
        with paused(), _compat.no_torch_function():
            if heap.strays() or any(heap.changed_slots()):
                sites.fail(present.active[-1].site, "a gradient hook in it keeps what it sees")
        return [seeds[0] if changed is None else changed]

    _C.attach_backward([tensor], [tensor], backward)
    return _Irremovable()


class _Irremovable:
    def remove(self) -> None:
        sites.fail(session.current().active[-1].site, "a gradient hook in it is removed")


def _with_real_tensors(forward: Function) -> Function:
    """Autograd takes no stand-in among what a Function returns or keeps for its backward."""

    def settled(values: Any) -> Any:
        return tuple(map(as_in_example, values)) if type(values) is tuple else as_in_example(values)

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        results = forward(*args, **kwargs)
        if args and isinstance(context := args[0], torch.autograd.function.FunctionCtx):
            vars(context).update({name: as_in_example(x) for name, x in vars(context).items()})
            if context.to_save:
                context.to_save = settled(context.to_save)
        return settled(results)

    return call


def _hook_functions(patches: Patches) -> None:
    """The recorder sees a Function's forward, and later its backward, as they run.

    It is shown the inputs and outputs too, so that it knows those that no operator uses.
    """
    function = torch.autograd.Function
    original = vars(function)["apply"]

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is torch.utils.checkpoint.CheckpointFunction and _C.listening():
            return _without_checkpoint(*args)
        args = tuple(load(x) if type(x) is Unsure else x for x in args)
        _follow((*args, *kwargs.values()))
        first = _C.next_node_number()
        with Patches() as during:
            if session.is_open() and sites.staged(session.ledger()):
                during.set(cls, "forward", staticmethod(_with_real_tensors(cls.forward)))
            results = original.__get__(None, cls)(*args, **kwargs)
        if _C.listening() and session.current().depth > session.current().depth_of_call:
            _attach_backward(args, results, first)
        return _follow(results)

    patches.set(function, "apply", classmethod(apply))
    patches.set(
        torch.autograd.function.BackwardCFunction,
        "saved_tensors",
        property(lambda context: _follow(_compat.saved_tensors.__get__(context))),
    )


@contextlib.contextmanager
def _in_checkpoint() -> Iterator[None]:
    """The graph marks what is computed here, and the file computes it again for the gradient."""
    _C.enter_checkpoint()
    try:
        yield
    finally:
        _C.leave_checkpoint()


def _without_checkpoint(function: Function, _preserve_rng_state: bool, *args: Any) -> Any:
    """A checkpoint changes no value. A reentrant one passes a gradient only if an input has one."""
    tracked = any(isinstance(x, torch.Tensor) and x.requires_grad for x in args)
    with torch.set_grad_enabled(tracked and torch.is_grad_enabled()), _in_checkpoint():
        return function(*args)


def _no_recomputation(*_: Any, **__: Any) -> Iterator[None]:
    with _in_checkpoint():
        yield


def install(patches: Patches) -> None:
    patches.while_listening(*_compat.RUN_ENGINE, _run_engine)
    patches.while_listening(*_compat.MAKE_GRADS, unrecorded)
    _hook_functions(patches)
    patches.while_listening(torch.Tensor, "register_hook", _register_hook)
    for target in _compat.CHECKPOINT_GENERATORS:
        patches.while_listening(*target, _no_recomputation)


def trip(patches: Patches) -> None:
    # The seeds are made first in both grad and backward, which may fail under an exporter.
    patches.wrap(*_compat.MAKE_GRADS, tripwire)
    patches.wrap(*_compat.RUN_ENGINE, tripwire)
