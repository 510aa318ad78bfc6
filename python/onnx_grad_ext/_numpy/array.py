"""What Tensor.numpy() gives during a recording: an array that is still a tensor.

Each NumPy call runs twice. NumPy's own run says what the result is: its dtype, its aliasing and its
values. The rule of rules.py then computes the same in recorded PyTorch operators. Without a rule
the result is poison, which refuses the export if an output needs it.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _C
from .._base import source
from .._base.patches import Function, paused, refuse
from .._compat import pytree
from .._control import fresh
from .._control.escapes import ask_for_conversion, is_fixed, matters
from .._values.bounds import is_within
from .._values.numbers import DTYPES as PLAIN
from .._values.numbers import as_tensor, is_number, item, typed_example
from . import rules
from .exact import HAS_WEAK_NUMBERS

_ADVICE = "Write this step with PyTorch's operators, or move it out of the exported model."
DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in "bool uint8 int8 int16 int32 int64 float16 float32 float64".split()
}
#: Converted code follows a call of one of these.
_SCALAR_TYPES = [each.name for each in DTYPES]


def map_leaves(function: Function, tree: Any) -> Any:
    """Applies a function to the leaves of lists, tuples, dicts and slices."""
    if isinstance(tree, slice):
        return slice(*map(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, (tuple, list)) and not hasattr(tree, "source_tensor"):
        items = [map_leaves(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return function(tree)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves


def is_traced(value: Any) -> bool:
    if isinstance(value, TracedArray) or is_number(value):
        return True
    return isinstance(value, Tensor) and _C.varies(value) != 0


def example(value: Any) -> Any:
    """What eager code would hold. It is read-only, so that no write goes unnoticed."""
    if isinstance(value, TracedArray):
        return example(value.tensor)[() if value.scalar else ...]
    if is_number(value):
        return typed_example(value)
    if isinstance(value, Tensor):
        value = value.numpy()
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _constant(array: Any, dtype: torch.dtype | None = None) -> Tensor:
    with paused():
        return torch.from_numpy(np.array(array, order="C")).to(dtype=dtype)


def _operand(value: Any) -> Any:
    if isinstance(value, TracedArray):
        return value.read()
    if isinstance(value, np.generic):
        return value.item()
    return _constant(value) if isinstance(value, np.ndarray) else value


def to_tensor(value: Any, dtype: torch.dtype | None = None) -> Tensor:
    value = _operand(value)
    if is_number(value):
        return (value.tensor if dtype is None else as_tensor(value, dtype)).clone()
    if isinstance(value, Tensor):
        return value.to(dtype=dtype)
    if any(isinstance(x, Tensor) or is_traced(x) for x in leaves_of(value)):
        return torch.stack([to_tensor(item, dtype) for item in value])
    return _constant(value, dtype)


def _agrees(result: Any, expected: Any, operands: list[Any]) -> bool:
    found = result.numpy()
    if found.shape != expected.shape or found.dtype.kind != "f":
        return np.array_equal(found, expected)
    # Cancellation leaves the rounding errors of the operands.
    floats = [x for x in (expected, *operands) if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
    scale = max((np.abs(x[np.isfinite(x)]).max(initial=0) for x in floats), default=0)
    slack = np.finfo(found.dtype).eps ** 0.4
    return bool(np.allclose(found, expected, slack, slack * scale, equal_nan=True))


def _traced_like(tensor: Tensor, expected: Any) -> TracedArray:
    return TracedArray(tensor) if isinstance(expected, np.ndarray) else TracedScalar(tensor)


def _poisoned(name: str, problem: str, expected: Any) -> TracedArray:
    tensor = _constant(expected)
    _C.poison(tensor, name, problem, _ADVICE)
    return _traced_like(tensor, expected)


def _aliasing_as_numpy(result: Tensor, expected: Any, operands: list[Any]) -> TracedArray:
    array = _traced_like(result, expected)
    for operand in operands:
        if not isinstance(operand, TracedArray):
            continue
        with paused():
            memory = operand.tensor.numpy()
            shared = np.may_share_memory(result.numpy(), memory)
            should_be = not array.scalar and np.may_share_memory(expected, memory)
        if shared and not should_be:
            array.tensor = result.clone()
        elif should_be:
            array.copied_from = operand.copied_from + ([] if shared else [_Version(operand.tensor)])
    return array


def follow(name: str, function: Function, rule: Function | None, args: Any, kwargs: Any) -> Any:
    """function(*args, **kwargs), with traced arrays as results."""
    operands = leaves_of((args, kwargs))
    with paused():
        real_args, real_kwargs = map_leaves(example, (args, kwargs))
        try:
            answer = function(*real_args, **real_kwargs)
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            refuse(name, "it writes to an array in a way that cannot be followed", _ADVICE)
    if not _C.listening() or answer is None or isinstance(answer, (str, np.dtype, type)):
        return answer
    if rule is None and all(is_fixed(to_tensor(x)) for x in operands if is_traced(x)):
        return answer
    expected = [np.array(x)[()] if type(x) in PLAIN else x for x in pytree.tree_leaves(answer)]
    dtypes = [np.asarray(x).dtype for x in expected]
    if not all(dtype in DTYPES for dtype in dtypes):
        refuse(name, "its result has a dtype that a graph cannot hold", _ADVICE)

    problem = "this NumPy call has no counterpart in the graph"
    results = None
    if rule is not None and expected:
        try:
            convert = lambda x, dtype=DTYPES[dtypes[0]]: to_tensor(x, dtype)  # noqa: E731
            found = pytree.tree_leaves(
                rule(convert, *map_leaves(_operand, args), **map_leaves(_operand, kwargs))
            )
            results = [to_tensor(x, DTYPES[dtype]) for x, dtype in zip(found, dtypes, strict=True)]
        except _C.ExportError:
            raise
        except (
            TypeError,
            ValueError,
            IndexError,
            AttributeError,
            RuntimeError,
            OverflowError,
        ) as error:
            problem = f"NumPy cannot be followed with these arguments ({error})"
    if results is not None and name.removeprefix("numpy.") not in rules.UNSPECIFIED:
        with paused(), np.errstate(all="ignore"):
            given = leaves_of((real_args, real_kwargs))
            if not all(_agrees(*pair, given) for pair in zip(results, expected, strict=True)):
                results, problem = None, "PyTorch's counterpart differs for these arguments"

    if results is None:
        arrays = iter([_poisoned(name, problem, x) for x in expected])
    else:
        pairs = zip(results, expected, strict=True)
        arrays = iter([_aliasing_as_numpy(*pair, operands) for pair in pairs])
    return pytree.tree_map(
        lambda x: next(arrays).item() if type(x) in PLAIN else next(arrays), answer
    )


def _into(name: str, out: Any, result: Any) -> Any:
    if not isinstance(out, TracedArray):
        if fresh.ask_for_traced_arrays():
            return out
        problem = "it writes a computed value into a NumPy array that the export sees as a constant"
        refuse(name, problem, "Write `a = a + b`, or make the array with numpy.zeros_like.")
    out.writable(name).copy_(to_tensor(result))
    return out


def call_function(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name = f"{function.__module__ or 'numpy'}.{function.__name__}"
    if function in (np.shape, np.ndim, np.size) and len(args) == 1 and not kwargs:
        return getattr(TracedArray(to_tensor(args[0])), function.__name__)
    if function is np.copyto and len(args) == 2 and not kwargs:
        _into(name, args[0], args[1])
        return None
    if function is np.where and len(args) == 1:
        function, name = np.nonzero, "numpy.nonzero"
    out = kwargs.pop("out", None)
    result = follow(name, function, rules.FUNCTIONS.get(name.removeprefix("numpy.")), args, kwargs)
    return result if out is None else _into(name, out, result)


def _check_range(value: Any, dtype: torch.dtype) -> None:
    """For a number beside narrow integers. Unless it fits, NumPy 2 raises and NumPy 1 widens."""
    if dtype.is_floating_point or dtype in (torch.bool, torch.int64):
        return
    if isinstance(value, Tensor) and value.dim() == 0 and value.dtype != dtype:
        value = None if HAS_WEAK_NUMBERS else item(value)
    limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if is_number(value) and not is_within(value.bounds.possible, limits):
        fits = (value >= limits[0]) & (value <= limits[1])
        narrows = not HAS_WEAK_NUMBERS and not is_within(value.bounds.ordinary, limits)
        reason = f"the number fits NumPy's {str(dtype).removeprefix('torch.')}"
        _C.assume(as_tensor(fits, torch.bool), True, reason, narrows)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
    name = f"numpy.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}")
    if method == "at":
        refuse(name, "it writes to an array in a way that cannot be followed", _ADVICE)
    outs = kwargs.pop("out", ())
    rule = rules.UFUNCS.get(ufunc.__name__) if method == "__call__" else None

    def elementwise(convert: Function, *operands: Any, dtype: Any = None) -> Any:
        if not any(signature.endswith("d") for signature in ufunc.types):
            # A comparison: its operands do not take the dtype of its result.
            with paused():
                examples = map_leaves(example, inputs)
                typed = [np.asarray(x) if isinstance(x, (list, tuple)) else x for x in examples]
            common = np.result_type(*typed)
            # The other side may lie outside a narrow integer's range.
            is_wide = common.kind in "iu" and "shift" not in name and "bitwise" not in name
            dtype = torch.int64 if is_wide else DTYPES[common]
            convert = functools.partial(convert, dtype=dtype)
        for each in operands:
            _check_range(each, convert(0).dtype)
        assert rule is not None
        return rule(*map(convert, operands))

    # Another library's ufunc may have the name of one of NumPy's.
    known = rule is not None and getattr(np, ufunc.__name__, None) is ufunc
    result = follow(name, getattr(ufunc, method), elementwise if known else None, inputs, kwargs)
    # A scalar is immutable: `+=` gives the name a new one.
    if not outs or getattr(outs[0], "scalar", False):
        return result
    written = [_into(name, *pair) for pair in zip(outs, pytree.tree_leaves(result), strict=True)]
    return written[0] if len(written) == 1 else tuple(written)


def escape(tensor: Tensor) -> None:
    """The example's values are about to reach code that cannot be followed."""
    name, frame = "numpy.asarray", sys._getframe(1)
    while frame.f_back is not None:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] in ("numpy", "scipy"):
            name = f"{module.partition('._')[0]}.{frame.f_code.co_name}"
        elif not module.startswith("onnx_grad_ext."):
            break
        frame = frame.f_back
    if not matters(tensor) or (source.is_in_subscript() and fresh.ask_for_traced_arrays()):
        return
    if not ask_for_conversion(*_SCALAR_TYPES):
        refuse(
            name,
            "it turns a computed value into a plain NumPy array, which would be a constant",
            _ADVICE,
        )


class _Version:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, _C.write_count(tensor)

    def is_current(self) -> bool:
        return not _C.listening() or _C.write_count(self._tensor) == self._version


def _method(function: Function) -> Function:
    return lambda self, *args, **kwargs: call_function(function, (self, *args), kwargs)


def _method_with_sizes(function: Function) -> Function:
    """As in a.reshape(2, 3) and a.reshape((2, 3))."""

    def method(self: Any, *sizes: Any, **kwargs: Any) -> Any:
        return call_function(function, (self, *(sizes if len(sizes) < 2 else [sizes])), kwargs)

    return method


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """It is no subclass of ndarray, since compiled code would then read it unnoticed."""

    #: It stands for a NumPy scalar, not an array.
    scalar = False

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        #: NumPy made a view of these, as with a negative step, where PyTorch made a copy.
        self.copied_from: list[_Version] = []

    def read(self) -> Tensor:
        if not all(source.is_current() for source in self.copied_from):
            problem = "it reads a reversed view of an array that has since been written to"
            refuse("numpy.ndarray", problem, "Take a copy() of the view.")
        return self.tensor

    def writable(self, name: str) -> Tensor:
        if self.copied_from:
            refuse(name, "it writes through a reversed view", "Take a copy() of the view.")
        return self.tensor

    def _real(self) -> Any:
        with paused():
            return example(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # For the model's isinstance().
        return self.dtype.type if self.scalar else np.ndarray

    @property
    def dtype(self) -> np.dtype[Any]:
        return next(ours for ours, theirs in DTYPES.items() if theirs == self.tensor.dtype)

    shape = property(lambda self: tuple(self.tensor.shape))
    size = property(lambda self: self.tensor.numel())
    ndim = property(lambda self: self.tensor.dim())
    itemsize = property(lambda self: self.dtype.itemsize)
    #: The name under which the other hooks look for the tensor behind an object.
    source_tensor = property(read)
    real = property(lambda self: self)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-2, -1))  # noqa: N815
    device = "cpu"
    reshape = _method_with_sizes(np.reshape)
    transpose = _method_with_sizes(np.transpose)
    __copy__ = copy = _method(np.copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute '{name}'")
        if name in rules.FUNCTIONS:
            return functools.partial(_method(getattr(np, name)), self)
        if not callable(getattr(np.ndarray, name)) or name in ("tobytes", "dumps"):
            refuse(f"numpy.ndarray.{name}", "a graph has no access to an array's memory", _ADVICE)
        unbound = getattr(np.ndarray, name)
        return lambda *a, **k: follow(f"numpy.ndarray.{name}", unbound, None, (self, *a), k)

    def astype(self, dtype: Any, **options: Any) -> Any:
        def convert(array: Any) -> Any:
            return array.astype(dtype, **options)

        return follow("numpy.astype", convert, rules.FUNCTIONS["astype"], (self,), {})

    def flatten(self, order: str = "C") -> Any:
        return (self.ravel() if order == "C" else self.ravel(order)).copy()

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = call_function(np.sort, (self, *args), kwargs)

    def item(self) -> Any:
        return self.read().item()

    def tolist(self) -> Any:
        return self.read().tolist()

    def __getitem__(self, key: Any) -> Any:
        def rule(_: Function, tensor: Tensor, key: Any) -> Tensor:
            return rules.index(tensor, key)

        return follow("numpy.ndarray.__getitem__", operator.getitem, rule, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        name = "numpy.ndarray.__setitem__"
        with paused():
            expected = example(self).copy()
            expected[map_leaves(example, key)] = map_leaves(example, value)
        # NumPy allows the two sides to overlap.
        value = to_tensor(value, self.tensor.dtype).clone()
        rules.assign(self.writable(name), map_leaves(_operand, key), value)
        with paused():
            if not _agrees(self.tensor, expected, []):
                refuse(name, "PyTorch's counterpart differs for this index", _ADVICE)

    def __array_function__(self, function: Function, types: Any, args: Any, kwargs: Any) -> Any:
        return call_function(function, args, dict(kwargs))

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Tensor) for x in inputs) and _C.listening():
            return NotImplemented  # The tensor's turn: it decides the type of the result.
        return call_ufunc(ufunc, method, inputs, kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if _C.listening():
            escape(self.tensor)
        return np.array(self._real(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        # Its presence leads torch.tensor and its kin to from_dlpack, which takes the tensor back.
        return self.__array__().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()

    def __len__(self) -> int:
        return len(self._real() if _C.listening() and source.is_in_subscript() else self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.read())

    def __int__(self) -> int:
        return int(self.read())

    def __index__(self) -> int:
        return operator.index(self.read())

    def __float__(self) -> float:
        return float(self.read())

    def __array_namespace__(self, **options: Any) -> Any:
        return self._real().__array_namespace__(**options)

    def __repr__(self) -> str:
        return repr(self._real())

    def __str__(self) -> str:
        return str(self._real())

    def __format__(self, specification: str) -> str:
        return format(self._real(), specification)


class TracedScalar(TracedArray):
    """PyTorch takes a NumPy scalar wherever it takes a number."""

    scalar = True

    def __round__(self, digits: Any = None) -> Any:
        return round(self.item()) if digits is None else self.round(digits)

    def __hash__(self) -> int:
        return hash(self.item())

    @classmethod
    def __torch_function__(cls, function: Function, _: Any, args: Any, kwargs: Any = None) -> Any:
        def number(value: Any) -> Any:
            return item(value.read()) if isinstance(value, cls) else value

        return function(*map_leaves(number, args), **map_leaves(number, kwargs or {}))
