"""Modules and optimizers, and the global switches that change what they compute."""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _C, _compat
from . import origin
from .patches import Function, Patches, attempting, reroute


def _call_module(original: Function, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    outer = origin.scopes.present
    origin.scopes.present = origin.scopes.names.get(id(module), outer)
    try:
        return original(module, *args, **kwargs)
    finally:
        origin.scopes.present = outer


def _is_causal(_: Function, mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """Comparing the mask with a causal one only picks a kernel, so go by what the caller says."""
    return is_causal is True


def _one_tensor_at_a_time(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """On CUDA, optimizers default to fused kernels. The plain ones compute the same."""
    if _C.listening():
        for group in optimizer.param_groups:
            group.update({key: False for key in ("foreach", "fused") if key in group})


def uncompile(patches: Patches, functions: Iterable[types.FunctionType]) -> None:
    """What torch.compile returns refuses to run in a trace, though it is told to run eagerly."""
    for function in functions:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if "is_jit_tracing" in cells:
            _set(patches, cells["is_jit_tracing"], "cell_contents", lambda: False)


def _set(patches: Patches, owner: Any, name: str, value: Any) -> None:
    patches.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def install(patches: Patches) -> None:
    patches.while_listening(*_compat.CALL_MODULE, _call_module)
    patches.while_listening(*_compat.DETECT_CAUSAL_MASK, _is_causal)
    patches.enter_context(register_optimizer_step_pre_hook(_one_tensor_at_a_time))
    patches.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)
    _set(patches, _compat.GLOBALS, "in_onnx_export", True)
    _set(patches, _compat.GLOBALS, "autograd_inlining", False)
    # The self-check compares with the example's results, which TensorFloat-32 would blur.
    if torch.cuda.is_initialized():
        _set(patches, torch.backends.cuda.matmul, "fp32_precision", "ieee")
        # cuDNN has no backward for a recurrent layer in evaluation mode, nor a second derivative.
        patches.enter_context(_compat.without_cudnn())
    patches.enter_context(torch.compiler.set_stance("force_eager"))


def _trip_on_new_state(original: Function) -> Function:
    def register(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if attempting() and id(module) in origin.scopes.names:
            frame = origin.caller()
            if frame.f_code.co_name == "__setattr__" and frame.f_back is not None:
                frame = frame.f_back
            # The exporter itself swaps a model's tensors for fake ones.
            if not origin.is_framework(frame.f_code.co_filename):
                reroute()
        return original(module, *args, **kwargs)

    return register


def trip(patches: Patches) -> None:
    patches.wrap(torch.nn.Module, "register_parameter", _trip_on_new_state)
    patches.wrap(torch.nn.Module, "register_buffer", _trip_on_new_state)
    patches.enter_context(register_optimizer_step_pre_hook(lambda *_: reroute()))
