"""The calls that convert a tensor to a NumPy array, and back."""

from __future__ import annotations

import importlib.machinery
import operator
import sys
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _C, _compat
from .._base import caches
from .._base.patches import Function, Patches, paused
from .._control import fresh
from .._control.doubts import Doubts
from .._control.tripwires import attempt, reroute
from .._values.numbers import Number, example_of, is_number
from .array import (
    DTYPES,
    TracedArray,
    call_function,
    call_ufunc,
    escape,
    is_traced,
    leaves_of,
    map_leaves,
    to_tensor,
)

# NumPy does not hand these calls to the traced values that they may be given.
_UNDISPATCHED = """arange array asanyarray asarray ascontiguousarray empty eye full linspace ones
prod take zeros empty_like full_like ones_like zeros_like"""
# Given a tensor, these try its method of the same name, and return a tensor.
_DELEGATING = """argmax argmin argsort around clip cumprod cumsum moveaxis nonzero repeat reshape
round squeeze swapaxes take transpose"""
_OPERATORS: dict[Any, Function] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}


def _unwrapped(tree: Any) -> Any:
    if not any(isinstance(x, TracedArray) for x in leaves_of(tree)):
        return tree
    return map_leaves(lambda x: x.read() if isinstance(x, TracedArray) else x, tree)


def _from_array(original: Function, array: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(array, TracedArray):
        # Autograd does not see a write through the array either.
        Doubts.now().array_aliases.append(alias := array.read().data)
        return alias
    tensor = original(array, *args, **kwargs)
    Doubts.now().shared_memory.append(tensor)
    return tensor


def _undispatched(original: Function, *args: Any, **kwargs: Any) -> Any:
    if any(map(is_traced, leaves_of((args, kwargs)))):
        return call_function(original, args, kwargs)
    made = original(*args, **kwargs)
    is_fresh = original.__name__ in fresh.MAKERS and type(made) is np.ndarray
    is_traceable = is_fresh and made.flags.owndata and made.dtype in DTYPES
    return TracedArray(to_tensor(made).clone()) if is_traceable and fresh.is_wanted() else made


def convert(kind: type, *args: Any) -> Any:
    """For np.float32(values) and its like, which NumPy hands to no traced value."""
    if len(args) != 1 or not any(map(is_traced, leaves_of(args))):
        return kind(*args)
    array: Any = np.array(args[0], dtype=kind)
    return array if array.ndim else array[()]


def _to_numpy(func: Function, tensor: Tensor, **options: Any) -> Any:
    with paused():
        array = func(tensor, **options)
    return TracedArray(tensor.detach().cpu()) if is_traced(tensor) else array


def _tensor_array(func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    with paused():
        array = func(tensor, *args, **kwargs)
    escape(tensor)
    return array


def _tensor_function(_: Tensor, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
    as_usual = getattr(function, "_implementation", function)
    if not _C.listening() or not any(map(is_traced, leaves_of((args, kwargs)))):
        return as_usual(*map_leaves(example_of, args), **map_leaves(example_of, kwargs))
    first = args[0] if args else None
    if function.__name__ not in _DELEGATING.split() or not isinstance(first, Tensor):
        return call_function(function, args, dict(kwargs))
    if first.requires_grad or function is np.nonzero:
        return as_usual(*args, **kwargs)
    return _unwrapped(call_function(function, args, dict(kwargs)))


def _tensor_ufunc(_: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    first = inputs[0]
    is_scalar = isinstance(first, np.generic | np.ndarray) and first.ndim == 0
    if (
        is_scalar
        and ufunc in _OPERATORS
        and method == "__call__"
        and not kwargs
        and not is_number(inputs[1])
    ):
        # Without this hook, `np.float64(2) * tensor` is the tensor's own operator.
        return _OPERATORS[ufunc](first.item(), inputs[1])
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if _C.listening() and any(map(is_traced, inputs)):
        result = call_ufunc(ufunc, method, inputs, kwargs)
        return _unwrapped(result) if tensors and "out" not in kwargs else result

    def plain(x: Any) -> Any:
        return example_of(x) if is_number(x) else np.asarray(x) if isinstance(x, Tensor) else x

    result = getattr(ufunc, method)(*map(plain, inputs), **map_leaves(plain, kwargs))
    return (
        torch.as_tensor(result)
        if tensors and isinstance(result, np.ndarray | np.generic)
        else result
    )


@caches.per_export
def _compiled_modules(_module_count: int) -> list[types.ModuleType]:
    loader = importlib.machinery.ExtensionFileLoader
    modules = (x for x in list(sys.modules.values()) if type(x) is types.ModuleType)
    return [x for x in modules if isinstance(vars(x).get("__loader__"), loader)]


def _hide_from_compiled_code(patches: Patches, originals: dict[str, Function]) -> None:
    """Lets extension modules go on calling NumPy's own functions.

    Cython code calls `np.empty` by name, and writes to the result without asking what it is.
    """
    plain = types.ModuleType(np.__name__)
    vars(plain).update(vars(np), **originals)
    loader = importlib.machinery.ExtensionFileLoader

    def hide(module: Any) -> None:
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is np:
                patches.set(module, name, plain)
            elif type(value) is types.FunctionType and value.__name__ in originals:
                # It has imported our function by name, during a recording.
                if getattr(value, "__wrapped__", None) is originals[value.__name__]:
                    setattr(module, name, originals[value.__name__])

    def load(original: Function) -> Function:
        def exec_module(self: Any, module: Any) -> None:
            original(self, module)
            hide(module)

        return exec_module

    for module in _compiled_modules(len(sys.modules)):
        hide(module)
    patches.wrap(loader, "exec_module", load)


HANDLERS: dict[Any, Function] = {Tensor.numpy: _to_numpy, Tensor.__array__: _tensor_array}
Number.__array_function__ = _tensor_function
Number.__array_ufunc__ = _tensor_ufunc


def install(patches: Patches) -> None:
    _hide_from_compiled_code(patches, {name: getattr(np, name) for name in _UNDISPATCHED.split()})
    patches.set(Tensor, "__array_function__", _tensor_function)
    patches.set(Tensor, "__array_ufunc__", _tensor_ufunc)
    for name in _UNDISPATCHED.split():
        patches.while_listening(np, name, _undispatched)
    patches.while_listening(torch, "from_numpy", _from_array)
    # torch.Tensor(array) and torch.FloatTensor(array) come through here.
    patches.while_listening(torch.utils.dlpack, "from_dlpack", _from_array)


def _tripping(original: Function) -> Function:
    def to_numpy(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        made = attempt()
        if made and made.journal and not made.journal.was_made(tensor):
            made.doubtful = True
        # PyTorch's exporter calls it too, on real weights.
        elif made and (made.journal or _compat.is_tracing() or _compat.is_fake(tensor)):
            reroute()
        return original(tensor, *args, **kwargs)

    return to_numpy


def trip(patches: Patches) -> None:
    patches.wrap(Tensor, "numpy", _tripping)
