"""`export_aten`: a training step as a torch.export program, with no autograd call left in it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _C
from .._capture.capture import capture, modules_of
from .._capture.recording import Recording
from .._capture.signature import describe_inputs
from .._compat import pytree
from .._options import disabled
from . import aten_plan, faults, notices
from .trace import argument_names, device_of

_Modules = Mapping[str, torch.nn.Module]


@faults.reported()
def export_aten(fn: Any, *args: Any, dynamic_shapes: Any = None) -> torch.export.ExportedProgram:
    """Exports a call that takes gradients as a graph of ATen operators.

    Args:
        fn: A module, or a function such as `train(model, data)` that calls `loss.backward()`.
        *args: Its example arguments. The modules among them supply the parameters, and the program
            takes the others.
        dynamic_shapes: As for `torch.export.export`. Entries for the modules may be left out.

    Returns:
        A program that gives `(result, gradients)`. `gradients` maps each parameter's name to what
        the call leaves in its `.grad`, starting from None. With several modules, each name starts
        with that of the module's argument.

    Raises:
        ExportError: The call does something that a graph cannot hold.
    """
    named = dict(zip(argument_names(fn, len(args)), args, strict=True))
    data = {name: x for name, x in named.items() if not isinstance(x, torch.nn.Module)}
    modules = _name_modules(fn, named)
    example = tuple(data.values())
    shapes = _shapes_of_data(dynamic_shapes, list(named), data)

    step = functools.partial(_step, fn, named, modules)
    inputs = describe_inputs(step, example, {}, dynamic_shapes=shapes)
    parameters = _state(modules, torch.nn.Module.named_parameters)
    earlier = {name: p.grad for name, p in parameters.items()}
    try:
        for parameter in parameters.values():
            parameter.grad = None
        with disabled():
            recording, routine, stored, device = capture(
                step,
                example,
                {},
                inputs,
                _planned,
                modules=modules,
                loops=False,
                may_fix=False,
                for_libtorch=True,
            )
    finally:
        for name, parameter in parameters.items():
            parameter.grad = earlier[name]
    messages = notices.about_guards(recording)
    if changed := ", ".join(recording.dropped):
        messages.append(f"the call changes {changed}; the program drops that update.")
    notices.warn(messages)

    plan = _Plan(routine, stored, device, [x.position for x in inputs], recording.result)
    module = _to_module(plan, modules, list(data), device_of(example, *modules.values()))
    # torch.export takes one tensor that is given twice for one input.
    example = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, example)
    return aten_plan.export(module, example, shapes)


def _name_modules(fn: Any, named: Mapping[str, Any]) -> _Modules:
    modules = {name: x for name, x in named.items() if isinstance(x, torch.nn.Module)}
    own = modules_of(fn)
    return {"": modules.popitem()[1]} if len(modules) == 1 and not own else {**own, **modules}


def _shapes_of_data(shapes: Any, names: Sequence[str], data: Mapping[str, Any]) -> Any:
    """`dynamic_shapes` as a tuple with one entry for each argument that is no module."""
    if hasattr(shapes, "dynamic_shapes"):
        return tuple(
            shapes.dynamic_shapes(_with_parameters(list(data)), tuple(data.values())).values()
        )
    if not shapes:
        return None
    if isinstance(shapes, Mapping):
        if unknown := set(shapes) - set(names):
            raise _C.ExportError(
                f"cannot export this call: dynamic_shapes names {sorted(unknown)}, but the "
                f"arguments are {list(names)}.\nUse those names, or a tuple."
            )
    elif len(shapes) == len(names):
        shapes = dict(zip(names, shapes, strict=True))
    else:
        return tuple(shapes)
    return tuple(shapes.get(name) for name in data)


def _state(modules: _Modules, members: Any) -> dict[str, torch.Tensor]:
    """Parameters or buffers. One that is tied to others has the first of its names."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for prefix, module in modules.items():
        for name, tensor in members(module, prefix):
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def _step(fn: Any, named: Mapping[str, Any], modules: _Modules, *data: Any) -> Any:
    """The user's call, then the gradients and the buffers that it leaves."""
    given = iter(data)
    result = fn(*(x if isinstance(x, torch.nn.Module) else next(given) for x in named.values()))
    parameters = _state(modules, torch.nn.Module.named_parameters)
    buffers = _state(modules, torch.nn.Module.named_buffers)
    return result, {name: p.grad for name, p in parameters.items()}, buffers


@dataclasses.dataclass
class _Plan:
    routine: aten_plan.Routine
    #: (register, name, tensor) for each weight and constant.
    stored: list[tuple[int, str, torch.Tensor]]
    device_register: int
    #: Where the inputs are among the leaves of the arguments.
    positions: list[int]
    #: What `_step` gave for the example.
    result: Any


def _with_parameters(names: Sequence[str], body: Any = None) -> torch.nn.Module:
    """A module whose forward has these parameters, which name the program's inputs."""

    def forward(self: torch.nn.Module, *args: Any) -> Any:
        return body(self, args)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in ("self", *names)])
    forward.__signature__ = signature  # type: ignore[attr-defined]
    module: torch.nn.Module = type("Step", (torch.nn.Module,), {"forward": forward})()
    return module


def _register(root: torch.nn.Module, name: str, tensor: torch.Tensor, is_parameter: bool) -> None:
    *path, last = name.split(".")
    for part in path:
        if part not in dict(root.named_children()):
            root.add_module(part, torch.nn.Module())
        root = root.get_submodule(part)
    if is_parameter:
        root.register_parameter(last, _as_parameter(tensor))
    else:
        root.register_buffer(last, tensor)


def _as_parameter(tensor: torch.Tensor) -> torch.nn.Parameter:
    """A script's parameters are plain tensors."""
    if isinstance(tensor, torch.nn.Parameter):
        return tensor
    return torch.nn.Parameter(tensor.detach(), tensor.requires_grad)


def _to_module(
    plan: _Plan, modules: _Modules, names: Sequence[str], device: torch.device
) -> torch.nn.Module:
    parameters = _state(modules, torch.nn.Module.named_parameters)
    buffers = _state(modules, torch.nn.Module.named_buffers)
    state = {**parameters, **buffers}
    held = {where: name if name in state else f"constant_{where}" for where, name, _ in plan.stored}
    leaves, structure = pytree.tree_flatten(plan.result)

    def run(self: torch.nn.Module, args: tuple[Any, ...]) -> Any:
        now = {**dict(self.named_parameters()), **dict(self.named_buffers())}
        # The graph no longer says where gradients stop, so autograd must not look into it.
        registers: dict[int, Any] = {where: now[name].detach() for where, name in held.items()}
        unchanged = {id(registers[where]): name for where, name in held.items()}
        registers[plan.device_register] = device
        given = pytree.tree_leaves(args)
        inputs = [given[position] for position in plan.positions]
        inputs = [x.detach() if isinstance(x, torch.Tensor) else torch.tensor(x) for x in inputs]
        outputs = iter(aten_plan.run(plan.routine, inputs, registers))
        values = [_like(leaf, outputs) for leaf in leaves]
        result, gradients, updated = pytree.tree_unflatten(values, structure)
        # A buffer's old value may be among the results.
        own = pytree.tree_map_only(
            torch.Tensor,
            lambda x: x.clone() if id(x) in unchanged else x.contiguous(),
            (result, gradients),
        )
        for name, value in updated.items():
            if name in buffers and unchanged.get(id(value)) != name:
                now[name].copy_(value)
        return own

    module = _with_parameters(names, run)
    for name, tensor in state.items():
        _register(module, name, tensor, name in parameters)
    for where, _, tensor in plan.stored:
        if held[where] not in state:
            module.register_buffer(held[where], tensor.to(device, copy=True), persistent=False)
    return module


def _like(example: Any, outputs: Any) -> Any:
    """The next output, for a leaf of the example's result that has one."""
    if not isinstance(getattr(example, "source_tensor", example), torch.Tensor | int | float):
        return example
    output = next(outputs)
    return example if type(example) in (bool, int, float) else output


def _planned(recording: Recording) -> tuple[Recording, Any, list[Any], Any]:
    routine, stored, device = _C.plan(recording.program)
    # Constants must outlive the recording.
    stored = [(where, name, x if name else x.clone()) for where, name, x in stored]
    return recording, routine, stored, device
