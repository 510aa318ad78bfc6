"""The parameters, buffers and optimizer tensors of a model, by their names."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _C


class Weights:
    def __init__(
        self, modules: Mapping[str, torch.nn.Module], optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        self._modules = modules
        # A wrapper has no state of its own, or the very dict of the optimizer inside it.
        owners = {id(each.state): each for each in optimizers if "state" in vars(each)}
        self.optimizers = list(owners.values())
        self.before = self.tensors()

    def _of_modules(self) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        for prefix, module in self._modules.items():
            found.update(module.named_parameters(prefix, remove_duplicate=False))
            found.update(module.named_buffers(prefix, remove_duplicate=False))
        return found

    def optimised(self) -> Iterator[tuple[Any, torch.Tensor, str, str]]:
        """Each optimizer and parameter, with the name of that and the prefix of its entries."""
        names = {id(tensor): name for name, tensor in reversed(self._of_modules().items())}
        for k, optimizer in enumerate(self.optimizers):
            prefix = "optimizer" if len(self.optimizers) == 1 else f"optimizer{k}"
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            for i, parameter in enumerate(parameters):
                name = names.get(id(parameter), f"{prefix}.parameter{i}")
                yield optimizer, parameter, name, f"{prefix}.{name}"

    def tensors(self) -> dict[str, torch.Tensor]:
        """As they are now. Tied tensors appear under each of their names."""
        found = self._of_modules()
        for optimizer, parameter, name, prefix in self.optimised():
            found.setdefault(name, parameter)
            entries = optimizer.state.get(parameter, {})
            for key, value in entries.items() if isinstance(entries, dict) else ():
                if issubclass(type(value), torch.Tensor):
                    found[f"{prefix}.{key}"] = value
        return found

    def in_order(self, made: Sequence[str]) -> list[str]:
        """Their names, with those of the entries that optimizers are yet to make."""
        entries: dict[str, list[str]] = {}
        for name in (*self.before, *made):
            entries.setdefault(name.rpartition(".")[0], []).append(name)
        order = list(self._of_modules())
        for _, _, name, prefix in self.optimised():
            order += [name, *entries.get(prefix, ())]
        return list(dict.fromkeys(order))

    def declare(self, taken: Collection[str]) -> None:
        """Names them to the recorder, but for those whose names inputs have taken."""
        for name, tensor in self.before.items():
            if name not in taken:
                _C.add_weight(tensor, name)
            if tensor.is_leaf and tensor.grad is not None and f"{name}.grad" not in taken:
                _C.add_weight(tensor.grad, f"{name}.grad")

    def changed(self) -> dict[str, torch.Tensor]:
        """What the call has written or replaced, and what optimizers have added, each once."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in self.tensors().items():
            before = self.before.get(name)
            if before is None:
                is_changed = name.startswith("optimizer")
            else:
                is_changed = tensor is not before or _C.is_written(tensor)
            if is_changed:
                found.setdefault(id(tensor), (name, tensor))
        return dict(found.values())
