"""Calls one of PyTorch's bindings, and tells the recorder which arguments are dynamic numbers.

csrc/frontends/eager/rehearsal.h shows how those are found.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from types import MethodDescriptorType, MethodWrapperType
from typing import Any

import torch

from .. import _C, _compat
from .._base import origin, session
from .._base.patches import Function, paused, refuse
from .._control import escapes
from .._control.doubts import Doubts
from .._control.handlers import would_catch
from . import bounds, numbers, placeholders
from .numbers import Truth, Whole, is_number

#: These take a bool as they take a tensor.
_ARITHMETIC = frozenset(
    form.format(name)
    for name in "add sub mul div eq ne and or xor where masked_fill fill".split()
    for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
)
#: Beside a tensor of floats, these take an int as they take a float.
_TAKE_REALS = _ARITHMETIC | {
    form.format(name)
    for name in "clamp clamp_max clamp_min clip ge gt le lerp lt pow true_divide truediv".split()
    for form in ("{}", "{}_", "__{}__")
}
#: Each raises for some matrices. With it, the one that gives a code for that as its last result.
_FACTORISATIONS: dict[Any, Function] = {
    torch.linalg.cholesky: torch.linalg.cholesky_ex,
    torch.linalg.lu_factor: torch.linalg.lu_factor_ex,
    torch.linalg.solve: torch.linalg.solve_ex,
    **dict.fromkeys((torch.linalg.inv, torch.inverse, torch.Tensor.inverse), torch.linalg.inv_ex),
}
_TEST_THEIR_VALUES = frozenset(("binary_cross_entropy", "multinomial", "bernoulli"))
#: Beside the operators that go element by element, these take a tensor of any sizes.
_TOTAL = frozenset(
    """all any clone contiguous cumsum detach diag_embed double flatten float log_softmax mean norm
    ones_like permute softmax sum t to transpose unsqueeze zeros_like""".split()
)
_ERRORS = (_compat.LinAlgError, IndexError)
_CONTAINERS = (tuple, list, torch.Size)


def replacing(function: Function, tree: Any) -> Any:
    """Applies a function to the dynamic numbers in arguments."""
    if is_number(tree):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = [replacing(function, item) for item in tree]
        if type(tree) in _CONTAINERS:
            return type(tree)(items)
        return items if isinstance(tree, list) else tuple(items)
    if type(tree) is slice:
        return slice(*replacing(function, (tree.start, tree.stop, tree.step)))
    if type(tree) is dict:
        return {key: replacing(function, value) for key, value in tree.items()}
    return tree


def _holds_number(values: Any) -> bool:
    for value in values:
        if type(value) is slice:
            value = (value.start, value.stop, value.step)
        if type(value) in numbers.TYPES or (
            isinstance(value, tuple | list) and _holds_number(value)
        ):
            return True
    return False


def _leaves(values: Any, found: list[Any]) -> list[Any]:
    for value in values:
        if isinstance(value, tuple | list):
            _leaves(value, found)
        elif type(value) in numbers.TYPES or isinstance(value, torch.Tensor):
            found.append(value)
    return found


def call_with_examples(func: Function, args: Any, kwargs: Mapping[str, Any]) -> Any:
    if _holds_number((*args, *kwargs.values())):
        args, kwargs = replacing(numbers.example_of, (args, dict(kwargs)))
    return func(*args, **kwargs)


def call(func: Function, args: Any, kwargs: Mapping[str, Any]) -> Any:
    if type(func) is MethodWrapperType:  # A property.
        return func(*args, **kwargs)
    if func in _FACTORISATIONS and would_catch(_compat.LinAlgError, if_unknown=False):
        return _factorised(func, args, kwargs)
    leaves = _leaves((*args, *kwargs.values()), [])
    others = leaves[1:] if type(func) is MethodDescriptorType else leaves
    scalars = [x for x in others if is_number(x) or (x.numel() == 1 and not escapes.is_fixed(x))]
    try:
        if session.current().depth and any(not is_number(x) and x.is_cuda for x in leaves):
            _try_on_host(func, args, kwargs, leaves)
        result = (
            _call_with(func, args, kwargs, scalars, leaves) if scalars else func(*args, **kwargs)
        )
    except (RuntimeError, IndexError, ValueError) as error:
        if session.current().depth and not would_catch(type(error)):
            operands = [x for x in leaves if not is_number(x)]
            if (results := placeholders.for_failed(func, operands)) is not None:
                return results
        if session.current().depth and any(map(_is_empty_here, leaves)):
            args, kwargs = _compat.pytree.tree_map_only(torch.Tensor, _filled, (args, dict(kwargs)))
            return call(func, args, kwargs)
        if not isinstance(error, _C.ExportError) and would_catch(type(error)):
            _keep_failure(func, args, kwargs, leaves, error)
        raise
    if isinstance(result, torch.Tensor | tuple) and would_catch(*_ERRORS, if_unknown=False):
        _note_handler(func, leaves)
    return result


def _factorised(func: Function, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """The model would catch the error, so whether there is one is a branch."""
    *results, codes = _FACTORISATIONS[func](*args, **kwargs)
    fails = codes.any()
    with paused():
        in_example = bool(fails)
    if escapes.decide(fails, in_example):
        raise _compat.LinAlgError(f"{func.__name__}: the matrix cannot be factorised")
    is_pair = func is torch.linalg.lu_factor
    return torch.return_types.linalg_lu_factor(results) if is_pair else results[0]  # type: ignore[attr-defined]


def _try_on_host(func: Function, args: Any, kwargs: Any, leaves: list[Any]) -> None:
    """In a trial an index or a probability may be out of range. On the CPU that raises, while a
    CUDA kernel would make every later call of the process fail."""
    has_index = any(not is_number(x) and x.dtype in (torch.int32, torch.int64) for x in leaves)
    if not has_index and getattr(func, "__name__", "") not in _TEST_THEIR_VALUES:
        return
    examples = replacing(numbers.example_of, (args, dict(kwargs)))
    with paused(), torch.no_grad():
        args, kwargs = _compat.pytree.tree_map_only(
            torch.Tensor, lambda x: x.to("cpu", copy=True), examples
        )
        try:
            func(*args, **kwargs)
        except RuntimeError as error:
            if "not implemented" not in str(error) and "device" not in str(error):
                raise


def _is_empty_here(x: Any) -> bool:
    return not is_number(x) and any(type(n) is tuple and n[1] == 0 for n in _C.sizes(x))


def _filled(tensor: torch.Tensor) -> torch.Tensor:
    """A side of a branch may be meant for tensors that are not empty, as the example's is."""
    if not _is_empty_here(tensor):
        return tensor
    sizes = [n if type(n) is int else max(n[1], 1) for n in _C.sizes(tensor)]
    with paused():
        stand_in = tensor.new_zeros(sizes) + tensor.sum().to(tensor.dtype)
    _C.bind_like(stand_in, tensor)
    return stand_in


def _call_with(func: Function, args: Any, kwargs: Any, scalars: list[Any], leaves: Any) -> Any:
    is_arithmetic = getattr(func, "__name__", "") in _ARITHMETIC
    among_floats = getattr(func, "__name__", "") in _TAKE_REALS and any(
        not is_number(x) and x.is_floating_point() for x in leaves
    )

    has_windows = bool(re.search("pool[123]d|conv", getattr(func, "__name__", "")))

    def prepared(x: Any) -> Any:
        if type(x) is Truth:
            return x.tensor if is_arithmetic else bool(x)
        if type(x) is Whole and has_windows and bounds.is_within(x.bounds.possible, (0, 1)):
            return int(bool(x))  # A window's padding is fixed in the graph, so this is a branch.
        return x.as_argument(among_floats=among_floats) if type(x) is Whole else x

    args, kwargs = replacing(prepared, (args, dict(kwargs)))
    given = {id(x): x for x in _leaves((*args, *kwargs.values()), []) if is_number(x)}
    given.update({id(x): x for x in scalars if not is_number(x)})
    places = {key: place for place, key in enumerate(given)}
    tensors = [x.tensor if is_number(x) else x for x in given.values()]

    def mark(x: Any) -> Any:
        return _C.mark_for(places[id(x)]) + {float: 0.5, complex: 0.5 + 1j}.get(x.kind, 0)

    def rehearse() -> None:
        marked, named = replacing(mark, (args, kwargs))
        with contextlib.suppress(Exception):
            func(*marked, **named)

    arrived, read = _C.rehearse(tensors, rehearse)
    try:
        result = call_with_examples(func, args, kwargs)
    finally:
        never_came = _C.withdraw()
    for x, has_arrived, was_read in zip(given.values(), arrived, read, strict=True):
        if (never_came or not has_arrived) and (was_read or is_number(x)):
            _keep(x if is_number(x) else numbers.item(x))
    return result


def _keep(x: Any) -> None:
    numbers.keep_all((x,))


def _fails_without_data(func: Function, args: Any, kwargs: Any) -> bool:
    examples = replacing(numbers.example_of, (args, dict(kwargs)))
    with paused():
        args, kwargs = _compat.pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), examples)
        try:
            func(*args, **kwargs)
        except Exception:
            return True
    return False


def _keep_failure(func: Function, args: Any, kwargs: Any, leaves: Any, error: Exception) -> None:
    """The model goes on after an error, which is a branch on whatever has caused it."""
    name = getattr(func, "__name__", "")
    if name == "view" and "stride" in str(error):
        return  # The layout, which the graph does not have.
    tensors = [x for x in leaves if not is_number(x)]
    if not all(map(escapes.is_fixed, tensors)) and not _fails_without_data(func, args, kwargs):
        refuse(
            f"torch.{name.replace('linalg_', 'linalg.')}",
            "it raises for the example's values, and the file would always run the `except` block",
            "Export with an example for which it does not raise.",
        )
    for x in leaves:
        for each in [x] if is_number(x) else _C.sizes(x):
            _keep(numbers.number(*each) if type(each) is tuple else each)


def _cannot_fail(func: Function, leaves: list[Any]) -> bool:
    """Whether a call that works for the example does so for all sizes and values."""
    name = getattr(func, "__name__", "").strip("_")
    tensors = [x for x in leaves if not is_number(x) and x.dim()]
    if len({tuple(_C.Item.of_tensor(x).size_identities()) for x in tensors}) > 1:
        return False
    if name in _TOTAL:
        return not any(map(is_number, leaves))
    packet = getattr(torch.ops.aten, name, None) if name else None
    forms = [getattr(packet, each) for each in packet.overloads()] if packet else []
    is_real = all(x.is_floating_point() for x in tensors)  # An integer may be divided by zero.
    return (name in _ARITHMETIC or any(torch.Tag.pointwise in x.tags for x in forms)) and is_real


def _note_handler(func: Function, leaves: list[Any]) -> None:
    """The file has no handlers, so it must fail where the model would take one."""
    varies = any(is_number(x) or not _C.has_fixed_sizes(x) or _is_index(x) for x in leaves)
    if varies and not _cannot_fail(func, leaves):
        Doubts.now().handled_lines.setdefault(origin.location())


def _is_index(x: torch.Tensor) -> bool:
    return x.dtype == torch.int64 and not escapes.is_fixed(x)
