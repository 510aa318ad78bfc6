"""From the arguments of an export call to the graph's inputs: their names and dynamic axes."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._C import ExportError
from .._compat import children, is_script, pytree
from .._witness.job import Axes, Input

#: PyTorch's own walks over arguments recurse, and Python ends them at some hundred levels.
_DEEPEST_NESTING = 100


def check_nesting(tree: Any) -> None:
    level = [tree]
    for _ in range(_DEEPEST_NESTING):
        level = list({id(part): part for each in level for part in children(each) or ()}.values())
        if not level:
            return
    raise ExportError(
        f"cannot export this model: its arguments or results nest more than {_DEEPEST_NESTING} "
        "levels deep, or hold themselves.\nPass the tensors in a flat list."
    )


def parameter_names(script: Any) -> list[str]:
    function: Any = script.forward if isinstance(script, torch.nn.Module) else script
    return [argument.name for argument in function.schema.arguments if argument.name != "self"]


def reject_hidden_tensors(leaves: Sequence[Any], role: str) -> None:
    """An object that cannot be taken apart would leave its tensors out of the graph."""
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor) and "sparse" in str(leaf.layout):
            raise ExportError(
                f"cannot export this model: {role} is a sparse tensor, which a file cannot take or "
                "give.\nUse its indices() and its values() instead."
            )
        if isinstance(leaf, torch.Tensor | torch.nn.Module | torch.optim.Optimizer):
            continue
        inside = pytree.tree_leaves(getattr(leaf, "__dict__", None) if not callable(leaf) else None)
        if any(isinstance(part, torch.Tensor) for part in inside):
            raise ExportError(
                f"cannot export this model: {role} of type {type(leaf).__name__} holds tensors.\n"
                "Use tensors, tuples, lists and dicts, or register the type with "
                "torch.export.register_dataclass."
            )


def _bind(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by their parameters' names."""
    if is_script(model):
        return {**dict(zip(parameter_names(model), args, strict=False)), **kwargs}
    function = model.forward if isinstance(model, torch.nn.Module) else model
    try:
        signature = inspect.signature(function)
    except ValueError:  # A built-in function.
        return {"args": args, **kwargs}
    return dict(signature.bind(*args, **kwargs).arguments)


def in_parameter_order(
    model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    order = parameter_names(model) if is_script(model) else list(_bind(model, args, kwargs))
    return dict(sorted(kwargs.items(), key=lambda item: (*order, item[0]).index(item[0])))


def _default_names(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[str]:
    named = [
        (name, value)
        for name, value in _bind(model, args, {**kwargs}).items()
        if name not in kwargs
    ]
    if len(pytree.tree_leaves([value for _, value in named])) > len(pytree.tree_leaves(args)):
        named.pop()  # The function's **kwargs.
    return [
        name + "".join("_" + re.sub(r"\W", "", str(key)) for key in path)
        for name, value in [*named, *kwargs.items()]
        for path, _ in pytree.tree_flatten_with_path(value)[0]
    ]


def complete_names(given: Sequence[str] | None, defaults: Sequence[str], kind: str) -> list[str]:
    names = list(given or ())
    if len(names) > len(defaults):
        raise ExportError(
            f"cannot export this model: {len(names)} {kind} names were given for {len(defaults)} "
            f"{kind}s.\nGive at most one name for each tensor."
        )
    chosen = [name for name in names if name != ""]
    if not all(isinstance(name, str) for name in chosen):
        raise ExportError(
            f"cannot export this model: the {kind} names {names} are not all text.\n"
            "Give a list of strings."
        )
    if len(set(chosen)) < len(chosen):
        raise ExportError(
            f"cannot export this model: the {kind} names {names} repeat.\nMake them differ."
        )
    taken = set(chosen)
    names += [""] * (len(defaults) - len(names))
    for i, default in enumerate(defaults):
        # To ONNX an empty name means that there is no value.
        if not names[i]:
            while default in taken:
                default = f"{default}_{i}"
            names[i] = default
            taken.add(default)
    return names


def describe_inputs(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    *,
    input_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    numbers: bool = False,
) -> list[Input]:
    """One input for each tensor. With `numbers`, Python numbers count too, as with dynamo=False."""
    check_nesting((args, kwargs))
    leaves = pytree.tree_leaves((args, kwargs))
    reject_hidden_tensors(leaves, "an argument")
    specs = _shape_specs(model, args, kwargs, dynamic_shapes)
    positions = [
        i
        for i, leaf in enumerate(leaves)
        if isinstance(leaf, torch.Tensor)
        or (isinstance(leaf, int | float) and (numbers or _is_dynamic(specs[i])))
    ]
    defaults = _default_names(model, args, kwargs)
    names = complete_names(input_names, [defaults[i] for i in positions], "input")
    inputs = []
    for position, name in zip(positions, names, strict=True):
        leaf = leaves[position]
        if isinstance(leaf, torch.Tensor):
            spec = specs[position] or axis_names(name, (dynamic_axes or {}).get(name))
            inputs.append(_tensor_input(position, name, leaf.dim(), spec))
        elif not isinstance(leaf, bool):
            inputs.append(Input(position, name, is_number=True))
    return inputs


def axis_names(name: str, axes: Mapping[int, str] | Sequence[int] | None) -> Axes:
    """One entry of `dynamic_axes`."""
    if isinstance(axes, Mapping):
        return dict(axes)
    return {axis: f"{name}_dynamic_axes_{i + 1}" for i, axis in enumerate(axes or ())}


def _hint(dim: Any) -> str | None:
    """AUTO, DYNAMIC or STATIC, for those members of torch.export.Dim."""
    return getattr(getattr(dim, "type", None), "name", None)


def _is_dynamic(dim: Any) -> bool:
    return dim is not None and not isinstance(dim, int) and _hint(dim) != "STATIC"


def _tensor_input(position: int, name: str, rank: int, spec: Any) -> Input:
    made = Input(position, name)
    for axis, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
        if not isinstance(axis, int) or not -rank <= axis < rank:
            raise ExportError(
                f"cannot export this model: input '{name}' has {rank} axes, and no axis {axis!r}.\n"
                "Correct dynamic_axes or dynamic_shapes."
            )
        if _is_dynamic(dim):
            given = dim if isinstance(dim, str) else getattr(dim, "__name__", None)
            made.dynamic[axis % rank] = given or f"{name}_dim{axis % rank}"
            made.dims.update({} if isinstance(dim, str) else {axis % rank: dim})
            if _hint(dim) == "AUTO":
                made.optional.add(axis % rank)
    return made


def _shape_specs(
    model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], shapes: Any
) -> list[Any]:
    """The entry of `dynamic_shapes` for each leaf of the arguments."""
    if hasattr(shapes, "dynamic_shapes"):
        shapes = shapes.dynamic_shapes(model, args, kwargs)
    if not shapes:
        return _spread((args, kwargs), None)
    bound = _bind(model, args, kwargs)
    if not isinstance(shapes, Mapping):
        # Entries stand in the order of the parameters, however the keywords were given.
        if len(shapes) == len(bound) and _fits(tuple(bound.values()), shapes):
            shapes = dict(zip(bound, shapes, strict=True))
        else:
            ordered = in_parameter_order(model, args, kwargs)
            if len(shapes) != len(args) + len(ordered):
                raise _mismatch(f"it has {len(shapes)} entries for the arguments {list(bound)}")
            named = dict(zip(ordered, shapes[len(args) :], strict=True))
            return _spread(args, tuple(shapes[: len(args)])) + _spread(dict(kwargs), named)
    if unknown := set(shapes) - set(bound) - set(kwargs):
        raise _mismatch(f"it names {sorted(unknown)}, but the arguments are {list(bound)}")
    specs = []
    for name, value in bound.items():
        if (
            isinstance(value, dict)
            and name not in kwargs
            and value
            and value.keys() <= kwargs.keys()
        ):
            shapes = {**(shapes.get(name) or {}), **shapes}  # The function's **kwargs.
        elif name not in kwargs:
            specs += _spread(value, shapes.get(name))
    return specs + [
        spec for name, value in kwargs.items() for spec in _spread(value, shapes.get(name))
    ]


def _mismatch(problem: str) -> ExportError:
    return ExportError(
        f"cannot export this model: dynamic_shapes does not match the arguments: {problem}.\n"
        "Give it the arguments' structure, as for torch.export.export."
    )


def _fits(value: Any, spec: Any) -> bool:
    try:
        _spread(value, tuple(spec))
    except ExportError:
        return False
    return True


def _spread(value: Any, spec: Any) -> list[Any]:
    parts = children(value)
    if parts is None or spec is None:
        return [spec] * len(pytree.tree_leaves(value))
    if isinstance(value, Mapping) and isinstance(spec, Mapping):
        specs = [spec.get(key) for key in value]
    elif isinstance(spec, tuple | list) and len(spec) == len(parts):
        specs = list(spec)
    else:
        raise _mismatch(f"a {type(value).__name__} of {len(parts)} has the entry {spec!r}")
    return [leaf for part, each in zip(parts, specs, strict=True) for leaf in _spread(part, each)]
