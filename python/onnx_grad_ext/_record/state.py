"""The parameters, buffers and optimizer tensors that a call changes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _C
from .._control.escapes import is_fixed
from .patches import Patches, paused


@dataclasses.dataclass
class Plan:
    """What a first recording has learnt, so that a second can make the state inputs and outputs."""

    names: list[str] = dataclasses.field(default_factory=list)
    #: What optimizers create at their first step: (optimizer, parameter, key, its initial value).
    created: list[tuple[Any, torch.Tensor, str, torch.Tensor | None]] = dataclasses.field(
        default_factory=list
    )

    def create_optimizer_state(self) -> None:
        for optimizer, parameter, key, initial in self.created:
            if initial is None:
                raise _C.ExportError(
                    f"cannot export {type(optimizer).__name__}.step: its first step makes "
                    f"'{key}' from the data, so it differs from all later ones.\n"
                    "Take one step in PyTorch before the export."
                )
            optimizer.state[parameter][key] = initial.clone()


class _FirstValues(dict[str, Any]):
    """An optimizer's state for one parameter, which remembers what each tensor started as."""

    def __init__(self) -> None:
        super().__init__()
        self.first: dict[str, torch.Tensor | None] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self and isinstance(value, torch.Tensor):
            fixed = is_fixed(value)
            with paused():
                self.first[key] = value.detach().clone() if fixed else None
        super().__setitem__(key, value)


class State:
    def __init__(
        self, modules: Mapping[str, torch.nn.Module], optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        self._modules = modules
        self._optimizers = optimizers
        self._before = self.tensors()

    def tensors(self) -> dict[str, torch.Tensor]:
        """The state as it is now, by name. Tied tensors appear under each of their names."""
        found: dict[str, torch.Tensor] = {}
        for prefix, module in self._modules.items():
            found.update(module.named_parameters(prefix, remove_duplicate=False))
            found.update(module.named_buffers(prefix, remove_duplicate=False))
        names = {id(tensor): name for name, tensor in reversed(found.items())}
        for k, optimizer in enumerate(self._optimizers):
            prefix = "optimizer" if len(self._optimizers) == 1 else f"optimizer{k}"
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            for i, parameter in enumerate(parameters):
                name = names.get(id(parameter), f"{prefix}.parameter{i}")
                found.setdefault(name, parameter)
                for key, value in optimizer.state.get(parameter, {}).items():
                    if isinstance(value, torch.Tensor):
                        found[f"{prefix}.{name}.{key}"] = value
        return found

    def declare(self, as_inputs: Sequence[str], patches: Patches) -> None:
        """Names the state to the recorder, and starts to watch what optimizers add to it."""
        for name in as_inputs:
            _C.add_weight(self._before[name], name, True)
        for name, tensor in self._before.items():
            _C.add_weight(tensor, name, False)
            if tensor.is_leaf and tensor.grad is not None:
                _C.add_weight(tensor.grad, f"{name}.grad", False)
        for optimizer in self._optimizers:
            state: Any = optimizer.state
            if hasattr(state, "default_factory"):
                patches.callback(setattr, state, "default_factory", state.default_factory)
                state.default_factory = _FirstValues
                state.update({p: _FirstValues() for p, entries in state.items() if not entries})

    def changed(self) -> dict[str, torch.Tensor]:
        """What the call has written or replaced, and what optimizers have added, each once."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in self.tensors().items():
            before = self._before.get(name)
            if before is None:
                is_changed = name.startswith("optimizer")
            else:
                is_changed = tensor is not before or _C.is_written(tensor)
            if is_changed:
                found.setdefault(id(tensor), (name, tensor))
        return dict(found.values())

    def plan(self) -> Plan:
        changed = self.changed()
        # One that comes back in another size cannot be fed to the next run.
        plan = Plan([n for n, t in changed.items() if t.shape == self._before.get(n, t).shape])
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    first = getattr(optimizer.state.get(parameter), "first", {})
                    for key, initial in first.items():
                        # Without dampening, SGD's first step is any other step, from zero.
                        from_zero = key == "momentum_buffer" and group.get("dampening") == 0
                        value = torch.zeros_like(parameter) if from_zero else initial
                        plan.created.append((optimizer, parameter, key, value))
        return plan
