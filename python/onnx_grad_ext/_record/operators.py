"""Rules that users register for operators. csrc/python/operators.cpp calls back here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _C
from .._compat import pytree, schemas
from .composites import DECOMPOSITIONS, GRADIENTS
from .mode import REPLACEMENTS, following


def register_decomposition(op: Any, function: Callable[..., Any] | None) -> None:
    """Exports an operator as the PyTorch code in `function`, which also gives its gradient.

    Args:
        op: What `torch.library.custom_op` returned, something in `torch.ops`, or "library::op".
        function: Takes the operator's arguments, makes its writes, and returns its results. None
            removes the rule.
    """
    overloads = _overloads(op, function)
    if all(map(schemas.is_custom_and_writes, overloads)):
        whole = schemas.find(schemas.name_of(overloads[0]).partition(".")[0])
        is_whole = len(schemas.overloads_of(whole)) == len(overloads)
        return _store(REPLACEMENTS, [*overloads, whole] if is_whole else overloads, function)
    names = _pure_names(overloads)
    _store(DECOMPOSITIONS, names, function)
    for name in names:
        _C.set_decomposition(name, function is not None)


def register_gradient(op: Any, function: Callable[..., Any] | None) -> None:
    """Gives an operator this gradient in exported graphs. Outside an export nothing changes.

    Args:
        op: As for `register_decomposition`.
        function: Called as `function(grad, result, *arguments)`, where the first two are tuples if
            the operator has several results. Returns one gradient, or None, for each tensor among
            the arguments. None removes the rule.
    """
    names = _pure_names(_overloads(op, function))
    _store(GRADIENTS, names, function)
    for name in names:
        _C.set_gradient(name, function is not None)


def _overloads(op: Any, function: Any) -> list[Any]:
    if isinstance(op, str):
        try:
            op = schemas.find(op)
        except AttributeError:
            raise ValueError(f"there is no operator {op!r}: name one as 'library::op'") from None
    overloads = schemas.overloads_of(op)
    if not overloads:
        raise TypeError(f"op must be a custom operator, one in torch.ops, or its name, not {op!r}")
    if function is not None and not callable(function):
        raise TypeError(f"function must be callable or None, not {function!r}")
    return overloads


def _pure_names(overloads: Sequence[Any]) -> list[str]:
    names = [schemas.name_of(each) for each in overloads if schemas.is_pure(each)]
    if not names:
        raise ValueError(f"{overloads[0]} changes or aliases an argument, so it takes no such rule")
    return names


def _store(rules: dict[Any, Any], keys: Sequence[Any], function: Any) -> None:
    for key in keys:
        if function is None:
            rules.pop(key, None)
        else:
            rules[key] = function


def _flattened(results: Any) -> list[torch.Tensor | None]:
    leaves: list[torch.Tensor | None] = pytree.tree_leaves(results)
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor | None):
            raise TypeError(f"a registered rule must return tensors, not {type(leaf).__name__}")
    return leaves


def decompose(name: str, values: Sequence[Any]) -> list[torch.Tensor | None]:
    args, kwargs = schemas.as_python_call(schemas.find(name), values)
    with following():
        return _flattened(DECOMPOSITIONS[name](*args, **kwargs))


def differentiate(
    name: str,
    gradients: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    values: Sequence[Any],
) -> list[torch.Tensor | None]:
    overload = schemas.find(name)
    args, kwargs = schemas.as_python_call(overload, values)
    is_one = schemas.returns_one_tensor(overload)
    given = (gradients[0], results[0]) if is_one else (tuple(gradients), tuple(results))
    with following():
        return _flattened(GRADIENTS[name](*given, *args, **kwargs))
