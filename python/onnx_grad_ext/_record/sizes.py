"""What a tensor tells Python: fixed sizes and values as plain numbers, the others as Numbers."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._base import session
from .._base.patches import Function, Patches, paused, unrecorded
from .._control import escapes, sites
from .._control.handlers import would_catch
from .._values import arithmetic, bindings, functions, text
from .._values.elements import to_list
from .._values.numbers import Whole, is_number, item, plain


def _as_size(sizes: list[Any]) -> torch.Size:
    items: list[Any] = [size if type(size) is int else Whole(*size) for size in sizes]
    return torch.Size(items)


def shape_of(tensor: Tensor) -> torch.Size:
    return _as_size(_C.sizes(tensor))


def _size(func: Function, tensor: Tensor, dim: Any = None) -> Any:
    if dim is None:
        return shape_of(tensor)
    func(tensor, dim := plain(dim))  # Raises PyTorch's own error for an axis that is out of range.
    return shape_of(tensor)[dim]


def _rank(func: Function, tensor: Tensor) -> Any:
    _C.fix_rank(tensor)
    return func(tensor)


def product(sizes: Any) -> Any:
    return functools.reduce(operator.mul, sizes) if sizes else 1


def _numel(_: Function, input: Tensor) -> Any:  # noqa: A002 (torch.numel's keyword)
    return product(shape_of(input))


def _is_dynamic_along(tensor: Tensor, dim: Any = 0) -> bool:
    is_axis = type(dim) is int and -tensor.dim() <= dim < tensor.dim()
    return is_axis and type(_C.sizes(tensor)[dim]) is not int


def note_split(tensor: Tensor, size: Any, dim: Any = 0) -> None:
    """Converted code can take any number of parts."""
    if type(size) is int and _is_dynamic_along(tensor, dim):
        escapes.ask_for_conversion("split", past_pytorch=True)


def note_chunk(input: Tensor, chunks: Any, dim: Any = 0) -> None:  # noqa: A002
    if is_number(chunks):
        escapes.ask_for_conversion("chunk", past_pytorch=True)


def _unbind(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:  # noqa: A002
    """A loop over a tensor starts with this."""
    if _is_dynamic_along(input, *args, **kwargs):
        if _is_dynamic_along(input):
            sites.ask_for_loop()
        escapes.ask_for_conversion("unbind", past_pytorch=True)
    return bindings.call(func, (input, *args), kwargs)


def _item(_: Function, tensor: Tensor) -> Any:
    """A side of a branch may be meant for a tensor with one element, which the example's is not."""
    if session.current().depth and not _C.has_fixed_sizes(tensor) and tensor.numel() != 1:
        with paused():
            first = torch.cat([tensor.detach().flatten(), tensor.new_zeros(1)])[0].reshape(
                [1] * tensor.dim()
            )
        _C.bind_like(first, tensor)
        tensor = first
    return item(tensor)


def _same_size(_: Function, input: Tensor, other: Tensor) -> Any:  # noqa: A002
    if input.dim() != other.dim():
        return False
    pairs = zip(shape_of(input), shape_of(other), strict=True)
    return functools.reduce(operator.and_, (a == b for a, b in pairs), True)


def _equal(func: Function, input: Tensor, other: Tensor) -> Any:  # noqa: A002
    if not _same_size(func, input, other):
        return False
    return item(input.detach().eq(other.detach()).all())


def _all_close(_: Function, *args: Any, **kwargs: Any) -> Any:
    return item(torch.isclose(*args, **kwargs).all())


def _converting(func: Function, tensor: Tensor) -> Any:
    """For int() and its like, which must give plain values."""
    with paused():
        result = func(tensor)
    if isinstance(result, bool):
        return escapes.decide(tensor, result)
    if not escapes.is_fixed(tensor):
        value = item(tensor)
        plain(math.trunc(value) if isinstance(result, int) else value)
    return result


def _showing(func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    with paused():
        content = func(tensor, *args, **kwargs)
        is_whole = (
            tensor.dim() == 0
            and not (tensor.is_floating_point() or tensor.is_complex())
            and not tensor.is_meta
        )
        example = tensor.item() if is_whole else None
    return text.show(content, tensor, example)


def _broadcast_tensors(_: Function, *tensors: Any) -> Any:
    """PyTorch returns a tensor itself if it has the full size, which only the example may have."""
    given = list(
        tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors
    )
    shape = _as_size(_C.broadcast_sizes(given))
    return tuple(bindings.call(Tensor.expand, (x, shape), {}) for x in given)


def _broadcast_shapes(original: Function, *shapes: Any) -> Any:
    shapes = tuple((each,) if isinstance(each, int) else each for each in shapes)
    if not any(is_number(size) for each in shapes for size in each):
        return original(*shapes)
    scalar = torch.zeros(())
    return _as_size(_C.broadcast_sizes([scalar.expand(each) for each in shapes]))


def _holds(condition: Any, error: type) -> Any:
    """For an assertion that is a function."""
    if not is_number(condition):
        return condition
    if would_catch(error) or not (condition.example or session.current().depth):
        return bool(condition)
    escapes.require(condition.tensor, True, error)
    return True


def _check(original: Function, error: type, condition: Any, *args: Any, **kwargs: Any) -> Any:
    return unrecorded(original, error, _holds(condition, error), *args, **kwargs)


def _assert(func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    if not _holds(item(tensor != 0), RuntimeError):
        unrecorded(func, torch.tensor(False, device="cpu"), *args, **kwargs)


def _validate(_: Function, valid: Tensor, _message: str) -> Any:
    return _holds(item(valid.all()), ValueError)


def _all(functions: tuple[Any, ...], handler: Function) -> dict[Any, Function]:
    return dict.fromkeys(functions, handler)


def _symbolic(function: Function) -> Function:
    return lambda func, *args: function(*args) if any(map(is_number, args)) else func(*args)


HANDLERS: dict[Any, Function] = {
    Tensor.shape.__get__: lambda _, tensor: shape_of(tensor),  # type: ignore[attr-defined]
    Tensor.nbytes.__get__: lambda func, x: _numel(func, x) * x.element_size(),  # type: ignore[attr-defined]
    Tensor.size: _size,
    **_all((Tensor.dim, Tensor.ndim.__get__), _rank),  # type: ignore[attr-defined]
    Tensor.unbind: _unbind,
    torch.unbind: _unbind,
    Tensor.item: _item,
    **_all(_compat.ASSERTIONS, _assert),
    **_all(_compat.ALL_TRUE, lambda _, tensor: tensor.all()),
    Tensor.tolist: lambda _, tensor: to_list(tensor),
    **_all((Tensor.numel, Tensor.nelement, torch.numel), _numel),
    **_all((Tensor.is_same_size, torch.is_same_size), _same_size),
    **_all((Tensor.equal, torch.equal), _equal),
    **_all((Tensor.allclose, torch.allclose), _all_close),
    **_all((Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero), _converting),
    **_all((Tensor.__int__, Tensor.__index__), _converting),
    **_all((Tensor.__float__, Tensor.__complex__), _converting),
    **_all((Tensor.__repr__, Tensor.__format__), _showing),
    torch.broadcast_tensors: _broadcast_tensors,
    torch.sym_int: _symbolic(math.trunc),
    torch.sym_float: _symbolic(functions.to_float),
    torch.sym_not: _symbolic(lambda x: x == 0),
    torch.sym_max: _symbolic(functools.partial(arithmetic.extreme, largest=True)),
    torch.sym_min: _symbolic(functools.partial(arithmetic.extreme, largest=False)),
}


def install(patches: Patches) -> None:
    """No mode sees these."""
    patches.set(torch.Size, "numel", product)
    for target in [(torch, "broadcast_shapes"), *_compat.INFER_SIZE]:
        patches.while_listening(*target, _broadcast_shapes)
    patches.while_listening(*_compat.CHECK_WITH, _check)
    for target in _compat.VALIDATE_SAMPLE:
        patches.while_listening(*target, _validate)
