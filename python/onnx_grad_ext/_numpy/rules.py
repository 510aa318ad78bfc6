"""NumPy's functions, written in PyTorch's.

NumPy itself has run first, so the arguments are valid and the dtype of the result is known. A rule
takes NumPy's arguments, with tensors for arrays, after a function `t` that makes any operand a
tensor of that dtype. A call with an argument that its rule lacks is not followed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import exact

Rule = Callable[..., Any]

_SAME_NAME = """add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_not
bitwise_or bitwise_xor copysign cos cosh deg2rad divide exp exp2 expm1 fmax
fmin greater greater_equal hypot isfinite isinf isnan less less_equal log log10 log1p
log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor matmul maximum minimum
multiply negative not_equal rad2deg reciprocal sin sinh sqrt square subtract tan tanh"""


def _division(divide: Rule) -> Rule:
    """In NumPy, an integer divided by 0 is 0."""

    def rule(a: Tensor, b: Tensor) -> Any:
        if a.is_floating_point():
            return divide(a, b)
        return torch.where(b == 0, 0, divide(a, torch.where(b == 0, 1, b)))

    return rule


def _rounding(function: Rule) -> Rule:
    return lambda x: function(x) if x.is_floating_point() else x.clone()


#: By the ufunc's name. The operands are tensors of one dtype.
UFUNCS: dict[str, Rule] = {name: getattr(torch, name) for name in _SAME_NAME.split()} | {
    "absolute": lambda x: x.clone() if x.dtype == torch.bool else x.abs(),
    "cbrt": exact.cube_root,
    "ceil": _rounding(torch.ceil),
    "conjugate": torch.clone,
    "degrees": torch.rad2deg,
    "divmod": lambda a, b: (UFUNCS["floor_divide"](a, b), UFUNCS["remainder"](a, b)),
    "equal": torch.eq,
    "fabs": torch.abs,
    "float_power": torch.pow,
    "floor": _rounding(torch.floor),
    "floor_divide": _division(torch.floor_divide),
    "fmod": _division(torch.fmod),
    "heaviside": lambda x, middle: torch.where(x.isnan(), x, x.heaviside(middle)),
    "invert": torch.bitwise_not,
    "left_shift": torch.bitwise_left_shift,
    "matvec": lambda a, x: (a @ x[..., None])[..., 0],
    "positive": torch.clone,
    "power": torch.pow,
    "radians": torch.deg2rad,
    "remainder": _division(torch.remainder),
    "right_shift": torch.bitwise_right_shift,
    "rint": torch.round,
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "true_divide": torch.divide,
    "trunc": _rounding(torch.trunc),
    "vecdot": lambda a, b: (a * b).sum(-1),
    "vecmat": lambda x, a: (x[..., None, :] @ a)[..., 0, :],
}


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (tuple, list)) else [value]


def _axes(a: Tensor, axis: Any) -> list[int]:
    return list(range(a.dim())) if axis is None else sorted(i % a.dim() for i in _items(axis))


def _along(a: Tensor, axis: int | None) -> tuple[Tensor, int]:
    return (a.flatten(), 0) if axis is None else (a, axis)


def _reduce(a: Tensor, axis: Any, keep: bool, reduce: Callable[[Tensor, Any], Tensor]) -> Tensor:
    axes = _axes(a, axis)
    # To PyTorch, no axes means all of them.
    result = reduce(a, axes) if axes else reduce(a.unsqueeze(0), [0])
    return functools.reduce(torch.unsqueeze, axes, result) if keep else result


def _merged(reduce: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    """Makes a reduction over the last axis serve for several."""

    def over(a: Tensor, axes: list[int]) -> Tensor:
        others = [i for i in range(a.dim()) if i not in axes]
        return reduce(a.permute(others + axes).flatten(len(others)))

    return over


def _total(reduce: Callable[[Tensor, Any], Tensor]) -> Rule:
    return lambda t, a, axis=None, dtype=None, *, keepdims=False: _reduce(
        t(a), axis, keepdims, reduce
    )


def _extreme(reduce: Callable[[Tensor, Any], Tensor]) -> Rule:
    return lambda t, a, axis=None, *, keepdims=False: _reduce(a, axis, keepdims, reduce)


def _spread(reduce: Rule) -> Rule:
    return lambda t, a, axis=None, dtype=None, *, ddof=0, correction=0, keepdims=False: _reduce(
        t(a), axis, keepdims, lambda x, axes: reduce(x, axes, correction=ddof or correction)
    )


def _position(find: Rule) -> Rule:
    return _extreme(_merged(lambda x: find(x.int() if x.dtype == torch.bool else x, -1)))


def _quantile(whole: int) -> Rule:
    def rule(
        t: Rule, a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
    ) -> Tensor:
        a = t(a, None)
        result = _reduce(a, axis, False, _merged(lambda x: exact.quantile(t, x, q, whole, method)))
        kept = [i - a.dim() for i in reversed(_axes(a, axis))] if keepdims else []
        return functools.reduce(torch.unsqueeze, kept, result)

    return rule


def _median(t: Rule, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(t(a), axis, keepdims, _merged(lambda x: exact.median(t, x)))


def _cumulative(accumulate: Rule, identity: int) -> Rule:
    def rule(
        t: Rule, a: Any, axis: Any = None, dtype: Any = None, *, include_initial: bool = False
    ) -> Any:
        a, axis = _along(t(a), axis)
        before = [0, 0] * (a.dim() - 1 - axis % a.dim()) + [int(include_initial), 0]
        return torch.constant_pad_nd(accumulate(a, axis), before, identity)

    return rule


def _bincount(t: Rule, x: Any, weights: Any = None, minlength: Any = 0) -> Tensor:
    return torch.bincount(t(x, torch.int64), None if weights is None else t(weights), minlength)


def _average(t: Rule, a: Any, axis: Any = None, weights: Any = None) -> Tensor:
    a = t(a)
    if weights is None:
        return _reduce(a, axis, False, torch.mean)
    weights = t(weights)
    if weights.dim() != a.dim():
        weights = weights.reshape([-1 if i in _axes(a, axis) else 1 for i in range(a.dim())])
    return _reduce(a * weights, axis, False, torch.sum) / _reduce(weights, axis, False, torch.sum)


def _norm(t: Rule, x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    return torch.linalg.norm(t(x), ord, axis, keepdims)


def _clip(t: Rule, a: Any, a_min: Any = None, a_max: Any = None, **named: Any) -> Any:
    low, high = named.pop("min", a_min), named.pop("max", a_max)
    if named:
        raise NotImplementedError(", ".join(named))
    # A bound may lie outside a narrow integer's range.
    wide = t(0).dtype if t(0).is_floating_point() else torch.int64
    a = t(a, wide) if low is None else torch.maximum(t(a, wide), t(low, wide))
    return a if high is None else torch.minimum(a, t(high, wide))


def _where(t: Rule, condition: Any, *sides: Any) -> Any:
    return torch.where(t(condition, torch.bool), *map(t, sides))


def _join(join: Rule) -> Rule:
    return lambda t, tup, *, dtype=None: join([t(x) for x in tup])


def _concatenate(t: Rule, arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Tensor:
    return torch.cat([_along(t(x), axis)[0] for x in arrays], axis or 0)


def _reshape(
    t: Rule, a: Tensor, shape: Any = None, *, newshape: Any = None, copy: Any = None
) -> Tensor:
    return a.reshape(_items(newshape if shape is None else shape))


def _squeeze(t: Rule, a: Tensor, axis: Any = None) -> Tensor:
    return a.squeeze() if axis is None else a.squeeze(_items(axis))


def _expand_dims(t: Rule, a: Tensor, axis: Any) -> Tensor:
    rank = a.dim() + len(_items(axis))
    return functools.reduce(torch.unsqueeze, sorted(i % rank for i in _items(axis)), a)


def _transpose(t: Rule, a: Tensor, axes: Any = None) -> Tensor:
    return a.permute(list(reversed(range(a.dim())) if axes is None else axes))


def _repeat(t: Rule, a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    a, axis = _along(t(a), axis)
    repeats = repeats if isinstance(repeats, int) else t(repeats, torch.int64)
    return torch.repeat_interleave(a, repeats, axis)


def _take(t: Rule, a: Any, indices: Any, axis: int | None = None) -> Tensor:
    a, axis = _along(t(a), axis)
    before = (slice(None),) * (axis % a.dim())
    return index(a, (*before, t(indices, torch.int64)))


def _take_along_axis(t: Rule, arr: Any, indices: Any, axis: int | None = -1) -> Any:
    arr, axis = _along(t(arr), axis)
    return arr.take_along_dim(t(indices, torch.int64) % arr.shape[axis], axis)


def _roll(t: Rule, a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return a.roll(shift)
    shifts = shift if isinstance(shift, (tuple, list)) else [shift] * len(_items(axis))
    return a.roll(list(shifts), _items(axis))


def _split(t: Rule, ary: Tensor, indices_or_sections: Any, axis: int = 0) -> Any:
    return list(ary.tensor_split(indices_or_sections, axis))


def _pad(
    t: Rule, array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Tensor:
    widths = _items(pad_width)
    pairs = widths if isinstance(widths[0], (tuple, list)) else [widths]
    for axis in range(array.dim()):
        pair = pairs[axis % len(pairs)]
        before, after = pair[0], pair[-1]
        if mode == "constant":
            sides = [0, 0] * (array.dim() - 1 - axis) + [before, after]
            array = torch.constant_pad_nd(array, sides, constant_values)
            continue
        size = array.shape[axis]
        places = torch.arange(size + before + after) - before
        if mode == "edge":
            places = places.clamp(min=0).minimum(t(size - 1, torch.int64))
        elif mode == "wrap":
            places = places % size
        elif mode in ("reflect", "symmetric"):
            doubled = int(mode == "symmetric")  # Whether the edge is repeated.
            period = t(2 * (size - 1 + doubled), torch.int64).clamp(min=1)
            places = (places % period).minimum(period - doubled - places % period)
        else:
            raise NotImplementedError(mode)
        array = array.index_select(axis, places)
    return array


def _dot(t: Rule, a: Any, b: Any) -> Any:
    a, b = t(a), t(b)
    if a.dim() == 0 or b.dim() == 0:
        return a * b
    return a @ b if b.dim() <= 2 else torch.tensordot(a, b, ([a.dim() - 1], [b.dim() - 2]))


def _nan_to_num(
    t: Rule, x: Tensor, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    return x.nan_to_num(nan, posinf, neginf) if x.is_floating_point() else x


def _like(value: float) -> Rule:
    return lambda t, a, dtype=None, *, device=None: t(torch.full_like(a, value))


def _filled(t: Rule, shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Any:
    return t(fill_value).expand(_items(shape)).clone()


def _constant(value: int) -> Rule:
    return lambda t, shape, dtype=None, *, device=None: _filled(t, shape, value)


def _array(
    t: Rule, a: Any, dtype: Any = None, *, copy: Any = None, order: Any = None, device: Any = None
) -> Any:
    return t(a)


FUNCTIONS: dict[str, Rule] = {
    # Reductions
    "all": _extreme(_merged(lambda x: x.all(-1))),
    "amax": _extreme(torch.amax),
    "amin": _extreme(torch.amin),
    "any": _extreme(_merged(lambda x: x.any(-1))),
    "argmax": _position(torch.argmax),
    "argmin": _position(torch.argmin),
    "average": _average,
    "count_nonzero": _extreme(lambda x, axes: (x != 0).sum(axes)),
    "bincount": _bincount,
    "cumprod": _cumulative(torch.cumprod, 1),
    "cumsum": _cumulative(torch.cumsum, 0),
    "linalg.matrix_norm": lambda t, x, *, keepdims=False, ord="fro": torch.linalg.matrix_norm(
        t(x), ord, keepdim=keepdims
    ),
    "linalg.vector_norm": lambda t, x, *, axis=None, keepdims=False, ord=2: (
        torch.linalg.vector_norm(t(x), ord, axis, keepdims)
    ),
    "linalg.norm": _norm,
    "max": _extreme(torch.amax),
    "mean": _total(torch.mean),
    "median": _median,
    "min": _extreme(torch.amin),
    "nanmean": _total(torch.nanmean),
    "nansum": _total(torch.nansum),
    "percentile": _quantile(100),
    "prod": _total(_merged(lambda x: x.prod(-1))),
    "ptp": _extreme(lambda x, axes: x.amax(axes) - x.amin(axes)),
    "quantile": _quantile(1),
    "std": _spread(torch.std),
    "sum": _total(torch.sum),
    "var": _spread(torch.var),
    # Element by element
    "around": exact.around,
    "clip": _clip,
    "diff": lambda t, a, n=1, axis=-1: a.diff(n, axis),
    "nan_to_num": _nan_to_num,
    "real": lambda t, val: val,
    "round": exact.around,
    "sinc": lambda t, x: t(x).sinc(),
    "where": _where,
    # Shapes
    "atleast_1d": lambda t, a: torch.atleast_1d(a),
    "atleast_2d": lambda t, a: torch.atleast_2d(a),
    "broadcast_to": lambda t, array, shape: t(array).expand(_items(shape)),
    "expand_dims": _expand_dims,
    "flip": lambda t, m, axis=None: m.flip(_axes(m, axis)),
    "fliplr": lambda t, m: m.flip(1),
    "flipud": lambda t, m: m.flip(0),
    "matrix_transpose": lambda t, x: x.mT,
    "moveaxis": lambda t, a, source, destination: a.movedim(source, destination),
    "pad": _pad,
    "ravel": lambda t, a: a.flatten(),
    "repeat": _repeat,
    "reshape": _reshape,
    "roll": _roll,
    "squeeze": _squeeze,
    "swapaxes": lambda t, a, axis1, axis2: a.transpose(axis1, axis2),
    "tile": lambda t, a, reps: t(a).tile(_items(reps)),
    "transpose": _transpose,
    # Joining and splitting
    "append": lambda t, arr, values, axis=None: _concatenate(t, [arr, values], axis),
    "array_split": _split,
    "column_stack": _join(torch.column_stack),
    "concatenate": _concatenate,
    "dstack": _join(torch.dstack),
    "hstack": _join(torch.hstack),
    "split": _split,
    "stack": lambda t, arrays, axis=0, *, dtype=None: torch.stack([t(x) for x in arrays], axis),
    "unstack": lambda t, x, *, axis=0: x.unbind(axis),
    "vstack": _join(torch.vstack),
    # Choosing and sorting
    "argsort": lambda t, a, axis=-1, kind=None, *, stable=None: _along(a, axis)[0].argsort(
        dim=axis or 0, stable=True
    ),
    "argwhere": lambda t, a: a.nonzero(),
    "diag": lambda t, v, k=0: v.diag(k),
    "diagonal": lambda t, a, offset=0, axis1=0, axis2=1: a.diagonal(offset, axis1, axis2),
    "flatnonzero": lambda t, a: a.flatten().nonzero()[:, 0],
    "nonzero": lambda t, a: a.nonzero().unbind(1),
    "sort": lambda t, a, axis=-1, kind=None, *, stable=None: torch.sort(*_along(a, axis))[0],
    "take": _take,
    "take_along_axis": _take_along_axis,
    "tril": lambda t, m, k=0: m.tril(k),
    "triu": lambda t, m, k=0: m.triu(k),
    # Products
    "cross": lambda t, a, b: torch.linalg.cross(*torch.broadcast_tensors(t(a), t(b))),
    "dot": _dot,
    "einsum": lambda t, equation, *xs, optimize=False: torch.einsum(equation, *map(t, xs)),
    "inner": lambda t, a, b: t(a).inner(t(b)),
    "linalg.det": lambda t, a: torch.linalg.det(t(a)),
    "linalg.inv": lambda t, a: torch.linalg.inv(t(a)),
    "linalg.diagonal": lambda t, x, *, offset=0: x.diagonal(offset, -2, -1),
    "linalg.matmul": lambda t, a, b: t(a) @ t(b),
    "linalg.trace": lambda t, x, *, offset=0, dtype=None: t(x).diagonal(offset, -2, -1).sum(-1),
    "linalg.vecdot": lambda t, a, b, *, axis=-1: (
        t(a).movedim(axis, -1) * t(b).movedim(axis, -1)
    ).sum(-1),
    "outer": lambda t, a, b: t(a).flatten().outer(t(b).flatten()),
    "tensordot": lambda t, a, b, axes=2: torch.tensordot(t(a), t(b), axes),
    "trace": lambda t, a, offset=0, axis1=0, axis2=1: t(a).diagonal(offset, axis1, axis2).sum(-1),
    # New arrays
    "arange": exact.arange,
    "array": _array,
    "asanyarray": _array,
    "asarray": _array,
    "ascontiguousarray": lambda t, a, dtype=None: torch.atleast_1d(t(a)).contiguous(),
    "astype": _array,
    "copy": _array,
    "empty": _constant(0),
    "empty_like": _like(0),
    "eye": lambda t, n, m=None, *, dtype=None, device=None: torch.eye(n, n if m is None else m),
    "full": _filled,
    "full_like": lambda t, a, fill_value, dtype=None, *, device=None: (
        t(fill_value).expand_as(a).clone()
    ),
    "linspace": exact.linspace,
    "ones": _constant(1),
    "ones_like": _like(1),
    "zeros": _constant(0),
    "zeros_like": _like(0),
}
# NumPy 2's further names.
FUNCTIONS |= {"cumulative_prod": FUNCTIONS["cumprod"], "cumulative_sum": FUNCTIONS["cumsum"]}
FUNCTIONS |= {
    f"linalg.{x}": FUNCTIONS[x] for x in ("cross", "matrix_transpose", "outer", "tensordot")
}

#: Their results are not fully determined: the order of ties, or fresh memory.
UNSPECIFIED = {"argsort", "empty", "empty_like"}


def _rank_taken(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype == torch.bool:
        return entry.dim()
    return 0 if entry is None or entry is Ellipsis or isinstance(entry, bool) else 1


def _forwards(a: Tensor, key: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
    """Flips the axes that are sliced backwards, which PyTorch cannot do."""
    axis, entries = 0, []
    for entry in key:
        if isinstance(entry, slice) and entry.step is not None and entry.step < 0:
            a = a.flip(axis)
            start, stop = (None if i is None else -1 - i for i in (entry.start, entry.stop))
            entries.append(slice(start, stop, -entry.step))
        else:
            entries.append(entry)
        axis += a.dim() - sum(map(_rank_taken, key)) if entry is Ellipsis else _rank_taken(entry)
    return a, tuple(entries)


def _advanced(key: tuple[Any, ...]) -> tuple[Any, ...]:
    """Beside an array, NumPy takes an integer for an array too, which moves the result's axes."""

    def widened(entry: Any) -> Any:
        if isinstance(entry, Tensor):
            entry = entry if entry.dtype == torch.bool else entry.long()
            return entry if entry.dim() > 0 or not arrays else entry.reshape(1)
        return torch.tensor([entry]) if arrays and type(entry) is int else entry

    arrays = any(isinstance(e, list) or (isinstance(e, Tensor) and e.dim() > 0) for e in key)
    return tuple(map(widened, key))


def index(a: Tensor, key: Any) -> Tensor:
    a, key = _forwards(a, key if isinstance(key, tuple) else (key,))
    return a[_advanced(key)]


def assign(a: Tensor, key: Any, value: Tensor) -> None:
    flipped, forwards = _forwards(a, key if isinstance(key, tuple) else (key,))
    if flipped is a:
        a[_advanced(forwards)] = value
        return
    places = torch.arange(math.prod(a.shape)).reshape(a.shape)
    changed = a.flatten().clone()
    changed[index(places, key)] = value
    a.copy_(changed.reshape(a.shape))
