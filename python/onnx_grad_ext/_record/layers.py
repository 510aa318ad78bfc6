"""Modules, optimizers, and the settings that a model changes as it runs."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _compat
from .._base import origin, session
from .._base.patches import Function, Patches, when_listening
from .._control import sites
from .._control.tripwires import attempt, reroute
from .._values.numbers import plain
from . import encoders, optimizers


@dataclasses.dataclass
class Modules(session.Part):
    #: The path of each module, by its id, and that of the running one.
    paths: dict[int, str] = dataclasses.field(default_factory=dict)
    running: str = ""


def _call_module(original: Function, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    modules = Modules.now()
    outer = modules.running
    modules.running = modules.paths.get(id(module), outer)
    try:
        return original(module, *args, **kwargs)
    finally:
        modules.running = outer


def _with_plain_truths(original: Function, *args: Any, **kwargs: Any) -> Any:
    """For a setting that PyTorch hands to compiled code, which would read the example's."""
    return original(*map(plain, args), **{name: plain(x) for name, x in kwargs.items()})


def _set_generator(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Inside a branch or a loop, the graph cannot draw the same numbers a second time."""
    present = session.current()
    if present.depth > present.depth_of_call and present.active:
        problem = "it sets the state of the random generator"
        sites.fail(present.active[-1].site, problem, "Draw the numbers once, and use them twice.")
    return original(*args, **kwargs)


def install(patches: Patches) -> None:
    patches.while_listening(*_compat.CALL_MODULE, _call_module)
    patches.while_listening(torch.autocast, "__init__", _with_plain_truths)
    patches.divert(torch.set_rng_state, when_listening(_set_generator))
    encoders.install(patches)
    optimizers.install(patches)
    # On CUDA this would move the weights to new memory, which changes no result.
    patches.while_listening(torch.nn.RNNBase, "flatten_parameters", lambda original, layer: None)


def _trip_on_new_state(original: Function) -> Function:
    def register(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (made := attempt()) and id(module) in made.modules:
            code = next(f.f_code for f in origin.frames() if f.f_code.co_name != "__setattr__")
            # The exporter itself swaps a model's tensors for fake ones.
            if not origin.is_framework(code.co_filename):
                reroute()
        return original(module, *args, **kwargs)

    return register


def trip(patches: Patches) -> None:
    patches.wrap(torch.nn.Module, "register_parameter", _trip_on_new_state)
    patches.wrap(torch.nn.Module, "register_buffer", _trip_on_new_state)
    patches.enter_context(register_optimizer_step_pre_hook(lambda *_: reroute()))
