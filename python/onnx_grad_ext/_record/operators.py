"""Rules that users register for operators. csrc/python/operators.cpp calls back here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _C
from .._compat import pytree, schemas
from .mode import following

_decompositions: dict[str, Callable[..., Any]] = {}
_gradients: dict[str, Callable[..., Any]] = {}


def register_decomposition(op: Any, function: Callable[..., Any] | None) -> None:
    """Exports an operator as the PyTorch code in `function`, which also gives its gradient.

    Args:
        op: What `torch.library.custom_op` returned, something in `torch.ops`, or "library::op".
        function: Takes the operator's arguments and returns its results. None removes the rule.
    """
    for name in _store(_decompositions, op, function):
        _C.set_decomposition(name, function is not None)


def register_gradient(op: Any, function: Callable[..., Any] | None) -> None:
    """Gives an operator this gradient in exported graphs. Outside an export nothing changes.

    Args:
        op: As for `register_decomposition`.
        function: Called as `function(grad, result, *arguments)`, where the first two are tuples if
            the operator has several results. Returns one gradient, or None, for each tensor among
            the arguments. None removes the rule.
    """
    for name in _store(_gradients, op, function):
        _C.set_gradient(name, function is not None)


def _store(
    rules: dict[str, Callable[..., Any]], op: Any, function: Callable[..., Any] | None
) -> list[str]:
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
    names = [schemas.name_of(each) for each in overloads if schemas.is_pure(each)]
    if not names:
        raise ValueError(f"{op} changes or aliases an argument, so it cannot be given a rule")
    for name in names:
        if function is None:
            rules.pop(name, None)
        else:
            rules[name] = function
    return names


def _flattened(results: Any) -> list[torch.Tensor | None]:
    leaves: list[torch.Tensor | None] = pytree.tree_leaves(results)
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor | None):
            raise TypeError(f"a registered rule must return tensors, not {type(leaf).__name__}")
    return leaves


def decompose(name: str, values: Sequence[Any]) -> list[torch.Tensor | None]:
    args, kwargs = schemas.as_python_call(schemas.find(name), values)
    with following():
        return _flattened(_decompositions[name](*args, **kwargs))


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
        return _flattened(_gradients[name](*given, *args, **kwargs))
