"""`trace`: a model as TorchScript, with its gradients expanded."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Mapping
from typing import Any

import torch

from .. import _C, _compat
from .._capture.capture import capture, modules_of
from .._capture.recording import Recording
from .._capture.signature import describe_inputs, parameter_names
from .._compat import children, is_script, pytree
from .._options import disabled
from .._values.text import Text
from .._witness.job import Input
from . import faults, files, notices

#: (kind, constant, items, keys), as csrc/backends/aten/script_module.h describes.
_Nesting = tuple[Any, Any, list[Any], list[Any]]


@faults.reported()
def trace(model: Any, args: Any) -> torch.jit.ScriptModule:
    """Records a model as a ScriptModule in which every gradient is ordinary operators.

    The module saves with `module.save(path)`, and runs in plain libtorch, under inference mode,
    without this package. Every size that the model allows to change may change. The others, and
    the arguments that are no tensors, are checked when the module runs.

    Args:
        model: A module or a function, scripted or not. It is left as it was.
        args: A tuple of example arguments, or one tensor.

    Raises:
        ExportError: The model does something that a graph cannot hold.
    """
    args = args if type(args) is tuple else (args,)
    leaves = pytree.tree_leaves(args)
    inputs = []
    for x in describe_inputs(model, args, {}):
        axes = {axis: f"{x.name}_dim{axis}" for axis in range(leaves[x.position].dim())}
        inputs.append(Input(x.position, x.name, axes, optional=set(axes)))
    with disabled():
        module, messages = capture(
            model, args, {}, inputs, functools.partial(_as_module, model, args), for_libtorch=True
        )
    notices.warn(messages)
    return module


def _as_module(
    model: Any, args: tuple[Any, ...], recording: Recording
) -> tuple[torch.jit.ScriptModule, list[str]]:
    """With what there is to say about it."""
    arguments = [_nesting(each, numbers=_C.Nesting.CONSTANT) for each in args]
    compiled = _C.to_script_module(
        recording.program,
        (_C.Nesting.TUPLE, None, arguments, argument_names(model, len(args))),
        _nesting(recording.result, numbers=_C.Nesting.NUMBER),
        device_of(args, *modules_of(model).values()),
    )
    messages = _C.earlier_gradients(recording.program) + notices.about_guards(recording)
    if changed := ", ".join(recording.dropped):
        messages.append(f"forward changes {changed}, and the traced module drops that update.")
    module = _compat.wrap_cpp_module(compiled)
    vars(module)["save"] = functools.partial(_save, compiled)
    return module, messages


def _save(compiled: Any, f: str | os.PathLike[str], **kwargs: Any) -> None:
    """Writes the module, or else leaves the file as it was.

    libtorch's `save` empties the file first, and in PyTorch 2.9 it aborts if the disk is full.
    """
    with files.staged(f) as path:
        path.write_bytes(compiled.save_to_buffer(**kwargs))


def argument_names(model: Any, count: int) -> list[str]:
    """The names of the first positional parameters, made up where there are none."""
    try:
        if is_script(model):
            names = parameter_names(model)
        else:
            function = model.forward if isinstance(model, torch.nn.Module) else model
            parameters = inspect.signature(function).parameters.values()
            names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except ValueError:  # A built-in function.
        names = []
    return [names[i] if i < len(names) and names[i] != "self" else f"arg{i}" for i in range(count)]


def device_of(args: tuple[Any, ...], *modules: torch.nn.Module) -> torch.device:
    """The accelerator that the example uses, if any. Lengths and the like stay on the CPU."""
    tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
    tensors += [x for module in modules for x in module.parameters()]
    return next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))


def _nesting(value: Any, numbers: Any) -> _Nesting:
    if isinstance(value, bool | int | float):
        # A number that only run time knows claims to be one of these, so it is only asked its type.
        is_constant = numbers == _C.Nesting.CONSTANT
        sample = False if isinstance(value, bool) else 0 if isinstance(value, int) else 0.0
        return numbers, value if is_constant else sample, [], []
    if isinstance(getattr(value, "source_tensor", value), torch.Tensor):
        return _C.Nesting.TENSOR, None, [], []
    if isinstance(value, Text) and value.shown:
        raise _C.ExportError(
            "cannot trace this model: it returns text that depends on its inputs.\n"
            "Return the numbers, and format them outside."
        )
    if value is None or isinstance(value, str):
        return _C.Nesting.CONSTANT, value, [], []
    parts = children(value)
    if parts is None:
        raise _C.ExportError(
            f"cannot trace this model: TorchScript has no type for a {type(value).__name__}.\n"
            "Pass and return tensors, numbers, strings, and tuples, lists and dicts of them."
        )
    items = [_nesting(part, numbers) for part in parts]
    if isinstance(value, Mapping):
        return _C.Nesting.DICT, None, items, list(value)
    if isinstance(value, list):
        return _C.Nesting.LIST, None, items, []
    return _C.Nesting.TUPLE, None, items, list(getattr(value, "_fields", ()))
