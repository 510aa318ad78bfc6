"""The arguments of `torch.onnx.export`, read as the exporter that was asked for reads them."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _compat
from .._C import ExportError, Sharing
from .._capture.recording import Recording
from .._capture.signature import describe_inputs, in_parameter_order
from .._state.plan import Plan
from .._witness.job import Input


@dataclasses.dataclass
class Request:
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: All arguments of the exporter, by name.
    given: Mapping[str, Any]
    legacy: bool
    #: For one of several methods: the object that it belongs to, the plan of all their state, and
    #: what tells its file about the others, once it has been recorded with these inputs.
    owner: Any = None
    plan: Plan | None = None
    share: Callable[[list[Input], Recording], Sharing] | None = None

    @contextlib.contextmanager
    def mode(self) -> Iterator[None]:
        """dynamo=False sets the training mode that it is asked for."""
        wanted = getattr(self.given.get("training"), "name", "PRESERVE")
        root = self.model if self.owner is None else self.owner
        modules = list(root.modules()) if isinstance(root, torch.nn.Module) else []
        before = [getattr(module, "training", None) for module in modules]
        if wanted != "PRESERVE" and modules and before[0] is not None:
            root.train(wanted == "TRAINING")
        try:
            yield
        finally:
            for module, training in zip(modules, before, strict=True):
                if training is not None:
                    module.training = training

    @property
    def dynamic_axes(self) -> Mapping[str, Any]:
        """`dynamic_shapes` takes its place."""
        return (self.given.get("dynamic_shapes") is None and self.given["dynamic_axes"]) or {}

    def describe_inputs(self) -> list[Input]:
        """Puts the keyword arguments in the order of the file's inputs, and describes those."""
        if self.legacy or self.dynamic_axes:
            self.kwargs = in_parameter_order(self.model, self.args, self.kwargs)
        names = self.given["input_names"]
        inputs = self._describe(names, self.dynamic_axes)
        keys = [key for key in self.dynamic_axes if key not in (self.given["output_names"] or ())]
        known = {each.name for each in inputs}
        if self.legacy or names or len(keys) != len(inputs) or known & set(keys):
            return inputs
        # Without input_names, the plain call takes the entries in order, whatever their keys.
        entries = [self.dynamic_axes[key] for key in keys]
        axes = {each.name: entry for each, entry in zip(inputs, entries, strict=True)}
        self.given = {**self.given, "dynamic_axes": axes}
        return self._describe(names, axes)

    def _describe(self, names: Sequence[str] | None, axes: Mapping[str, Any]) -> list[Input]:
        return describe_inputs(
            self.model,
            self.args,
            self.kwargs,
            input_names=names,
            dynamic_axes=axes,
            dynamic_shapes=self.given.get("dynamic_shapes"),
            numbers=self.legacy,
        )

    def ignored_arguments(self) -> list[str]:
        """What has been asked for and cannot be done, each with the reason."""
        given = self.given
        kind = getattr(given.get("operator_export_type"), "name", "ONNX")
        reasons = {
            "profile": (given.get("profile"), "it times PyTorch's own exporter"),
            "dump_exported_program": (given.get("dump_exported_program"), "there is none"),
            "operator_export_type": (kind != "ONNX", "each operator is ONNX's or a symbolic's"),
            "export_modules_as_functions": (
                given.get("export_modules_as_functions"),
                "a module's gradient is mixed with the rest",
            ),
            "autograd_inlining": (
                given.get("autograd_inlining") is False,
                "a Function's forward and backward are always recorded",
            ),
        }
        return [f"{name} has no effect: {why}." for name, (asked, why) in reasons.items() if asked]

    def check_axis_keys(self, names: Sequence[str]) -> None:
        """With a misspelt key, an axis that was meant to be dynamic would be fixed."""
        named = [*(self.given["input_names"] or ()), *names]
        unknown = [key for key in self.dynamic_axes if key not in named]
        if not unknown:
            return
        problem = f"dynamic_axes names {unknown}, but the inputs and outputs are {list(names)}"
        if not self.legacy:
            raise ExportError(f"cannot export this model: {problem}.\nUse those names.")
        warnings.warn(f"onnx_grad_ext: {problem}. Those entries have no effect.", stacklevel=2)


def _has_signature(model: Any) -> bool:
    try:
        inspect.signature(getattr(model, "forward", model))
    except ValueError:
        return False
    return True


def _with_own_example(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """An ExportableModule that is given no arguments supplies what the call leaves out."""
    model = given["model"]
    is_exportable = isinstance(model, getattr(torch.onnx, "ExportableModule", ()))
    if not is_exportable or given["args"] or given["kwargs"]:
        return given
    own = dict(zip(("args", "kwargs"), model.example_arguments(), strict=True))
    for name in ("input_names", "output_names", "dynamic_shapes"):
        if given[name] is None:
            own[name] = getattr(model, name)()
    return {**given, **own}


def parse(given: Mapping[str, Any], legacy: bool) -> Request:
    given = given if legacy else _with_own_example(given)
    model, args, kwargs = given["model"], given["args"], given["kwargs"]
    # A list is the model's one argument, except where PyTorch happens to spread it.
    by_axes = given["dynamic_axes"] is not None and given.get("dynamic_shapes") is None
    spreads = isinstance(args, list) and (_compat.is_script(model) if legacy else by_axes)
    args = tuple(args) if isinstance(args, tuple) or spreads else (args,)
    # A last dict holds keyword arguments, unless those are given apart.
    takes_dict = kwargs is None and _has_signature(model) if legacy else not kwargs
    if takes_dict and args and isinstance(args[-1], dict):
        args, kwargs = args[:-1], args[-1]
    return Request(model, args, dict(kwargs or {}), given, legacy)
