"""The calls that take or give a sparse tensor, during a recording.

The model gets real sparse tensors, which PyTorch computes out of the recorder's sight. Each carries
its `Entries`, on which the rule of the call has done the same in recorded dense operators.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._base.patches import Function, paused, refuse
from .._compat import pytree
from .._values import bindings
from .._values.numbers import is_number
from . import gradients
from .entries import ATTRIBUTE, Entries, attached

_LAYOUTS = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
_ADVICE = "Call to_dense() first, or work on the tensor's indices() and values()."
_AUGMENTED = "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "set", "setitem"
#: The real tensor has the answer, whatever the sizes.
_QUESTIONS = frozenset(
    """format repr dense_dim device dim dtype element_size get_device grad grad_fn
    is_coalesced is_complex is_cpu is_cuda is_floating_point is_leaf is_meta is_mkldnn is_nested
    is_quantized is_sparse is_sparse_csr layout ndim ndimension requires_grad sparse_dim""".split()
)


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and "sparse" in str(value.layout)


def _entries_of(x: Tensor, name: str) -> Entries:
    found = attached(x)
    with paused():
        is_variable = found is None and x.requires_grad
        if x.layout not in _LAYOUTS or (x.layout != torch.sparse_coo and x.dim() != 2):
            refuse(
                name,
                "only COO tensors, and CSR and CSC matrices, are followed",
                "Call to_sparse_coo().",
            )
        if found is None and (_C.varies(x) or x.grad_fn):
            refuse(name, "its sparse operand was made where that cannot be followed", _ADVICE)
        if found is None:
            stored = x.detach().to_sparse_coo().coalesce()
            found = Entries(stored.indices().long(), stored.values(), tuple(x.shape), True)
    if is_variable:
        return found.with_values(lambda v: gradients.Refused.apply(v.detach().requires_grad_()))
    return found


# The rules. Each takes the real result, and then the call's arguments, with Entries for tensors.


def _from_coordinates(
    real: Tensor, indices: Any, values: Any, size: Any = None, **options: Any
) -> Entries:
    indices = torch.as_tensor(indices, dtype=torch.int64, device=real.device)
    values = torch.as_tensor(values, dtype=real.dtype, device=real.device)
    if size is None:
        size = (*(each.max().item() + 1 for each in indices), *values.shape[1:])
    return Entries(indices, values, tuple(size), bool(options.get("is_coalesced")))


def _from_rows(
    real: Tensor, crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **_: Any
) -> Entries:
    starts, columns = (torch.as_tensor(x, device=real.device) for x in (crow_indices, col_indices))
    values = torch.as_tensor(values, dtype=real.dtype, device=real.device)
    size = (starts.shape[0] - 1, columns.max().item() + 1) if size is None else size
    return Entries.of_rows(starts, columns, values, size)


def _to_sparse(real: Tensor, x: Any, *_: Any, **__: Any) -> Entries:
    own = x if type(x) is Entries else Entries.of_dense(x, real.sparse_dim())
    if real.layout == torch.sparse_csc:
        return own.transposed().coalesced().transposed()
    return own if real.layout == torch.sparse_coo else own.coalesced()


def _product(real: Tensor, a: Any, b: Any) -> Any:
    if type(a) is not Entries:
        flat = b.transposed().times(a.reshape(-1, a.shape[-1]).T).T
        return flat.reshape(*a.shape[:-1], b.shape[1])
    return a.times_sparse(b) if type(b) is Entries else a.times(b)


def _add_product(real: Tensor, x: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _product(real, a, b)
    return (
        product * alpha if type(beta) in (int, float) and beta == 0 else x * beta + product * alpha
    )


def _reducing_product(real: Tensor, a: Entries, b: Tensor, reduce: str = "sum") -> Any:
    if reduce == "sum":
        return _product(real, a, b)
    rows, columns = a.indices
    terms = a.values[:, None] * b[columns]
    how = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    zeros = b.new_zeros(a.shape[0], b.shape[1])
    return zeros.scatter_reduce(0, rows[:, None].expand_as(terms), terms, how, include_self=False)


def _linear(real: Tensor, x: Any, weight: Any, bias: Any = None) -> Any:
    product = _product(real, x, weight.transposed() if type(weight) is Entries else weight.T)
    return product if bias is None else product + bias


def _add(real: Tensor, a: Any, b: Any, *, alpha: Any = 1) -> Any:
    if type(a) is not Entries:
        return torch.add(a, b.dense(), alpha=alpha)
    total = a.plus(b.with_values(lambda values: values * alpha))
    return total.coalesced() if a.is_coalesced and b.is_coalesced else total


def _multiply(real: Tensor, a: Any, b: Any) -> Entries:
    a, b = (a, b) if type(a) is Entries else (b, a)
    if type(b) is Entries:
        raise TypeError("both factors are sparse")
    factor = a.read_from(b) if isinstance(b, Tensor) and b.dim() else b
    result: Entries = a.with_values(lambda values: values * factor)
    return result


def _sum(real: Tensor, x: Entries, dim: Any = None, *, dtype: Any = None) -> Any:
    axes = range(len(x.shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    return x.with_values(lambda values: values.to(real.dtype)).summed(axes)


def _log_softmax(real: Tensor, x: Entries, dim: int, dtype: Any = None) -> Entries:
    if len(x.shape) != 2 or x.values.dim() != 1:
        raise TypeError("it is no matrix")
    return x.with_values(lambda values: values.to(real.dtype)).log_softmax(dim)


def _on_values(name: str, *, is_linear: bool = False) -> Function:
    def rule(real: Tensor, x: Entries, *args: Any, **kwargs: Any) -> Entries:
        own = x if is_linear else x.coalesced()
        return own.with_values(lambda values: getattr(values, name)(*args, **kwargs))

    return rule


def _names(names: str, rule: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), rule)


def _moved(real: Tensor, x: Entries, *_: Any, **__: Any) -> Entries:
    values = x.values.to(real.device, real.dtype)
    return dataclasses.replace(x, indices=x.indices.to(real.device), values=values)


_MAKERS: dict[str, Function] = {
    "sparse_coo_tensor": _from_coordinates,
    "sparse_csr_tensor": _from_rows,
    **_names("to_sparse to_sparse_coo to_sparse_csc to_sparse_csr", _to_sparse),
}
_RULES: dict[str, Function] = {
    **_MAKERS,
    # Its parts.
    "indices": lambda real, x: x.indices,
    "values": lambda real, x: x.values,
    "crow_indices": lambda real, x: x.row_starts().to(real.dtype),
    "col_indices": lambda real, x: x.indices[1].to(real.dtype),
    "nnz": lambda real, x: x.values.shape[0],
    **_names(
        "shape size", lambda real, x, dim=None: torch.Size(x.shape) if dim is None else x.shape[dim]
    ),
    "numel": lambda real, x: torch.Size(x.shape).numel(),
    # The same matrix.
    "to_dense": lambda real, x, dtype=None: x.dense().to(real.dtype),
    "coalesce": lambda real, x: x.coalesced(),
    **_names("to type_as cpu cuda double float half", _moved),
    **_names("t T mT", lambda real, x: x.transposed() if len(x.shape) == 2 else None),
    "transpose": lambda real, x, dim0, dim1: x.transposed(dim0, dim1),
    # Arithmetic.
    **_names("mm mv matmul spmm", _product),
    "rmatmul": lambda real, b, a: _product(real, a, b),
    "sparse_mm": _reducing_product,
    **_names("addmm addmv sparse_addmm", _add_product),
    "linear": _linear,
    "add": _add,
    "sub": lambda real, a, b, *, alpha=1: _add(real, a, b, alpha=-alpha),
    **_names("mul rmul", _multiply),
    **_names("div truediv", _on_values("div", is_linear=True)),
    **{name: _on_values(name, is_linear=True) for name in ("clone", "detach", "neg")},
    **{name: _on_values(name) for name in "abs expm1 log1p pow relu sin sqrt square tanh".split()},
    "requires_grad_": lambda real, x, requires_grad=True: (
        gradients.as_leaf(x, requires_grad) if x.values.requires_grad != requires_grad else x
    ),
    "sparse_mask": lambda real, x, mask: mask.with_values(lambda _: mask.read_from(x)),
    **_names("sum sparse_sum", _sum),
    "sparse_log_softmax": _log_softmax,
    "sparse_softmax": lambda *args, **kwargs: _log_softmax(*args, **kwargs).with_values(torch.exp),
}


def _name_of(func: Any) -> str:
    """Such as "values" for `_values`, "add" for `__add__`, and "shape" for that property."""
    name: str = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", name)
    return name.strip("_") if name.endswith("__") else name.lstrip("_")


def takes_part(func: Function, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether a call takes or gives a sparse tensor. No torch function mode may be on."""
    if func is torch.autograd.grad:
        return any(attached(x) is not None for x in args[1])
    for each in (*args, *kwargs.values()):
        if isinstance(each, Tensor) and each.layout is not torch.strided:
            return _is_sparse(each)
    name = getattr(func, "__name__", "")
    return name in _MAKERS or name.endswith("spdiags")


def has_rule(func: Function) -> bool:
    return _name_of(func) in _RULES or _name_of(func) in _QUESTIONS


def _is_constant(x: Any) -> bool:
    if not isinstance(x, Tensor):
        return not is_number(x)
    return attached(x) is None and not x.requires_grad and not _C.varies(x)


def call(func: Function, args: Any, kwargs: Mapping[str, Any]) -> Any:
    if func is torch.autograd.grad:
        return gradients.differentiate(func, *args, **kwargs)
    name, first = _name_of(func), attached(args[0]) if args else None
    if name == "grad" and first is not None and len(args) == 1:
        return gradients.as_gradient(args[0], first.values.grad)
    with paused():
        real = bindings.call_with_examples(func, args, kwargs)
        leaves = pytree.tree_leaves((args, kwargs))
        sparse = set(map(id, filter(_is_sparse, leaves)))
        writes = "out" in kwargs or name.endswith("_") or name in _AUGMENTED
        is_constant = not writes and name not in _MAKERS and all(map(_is_constant, leaves))
        if name in _QUESTIONS or is_constant:
            return real
        # A call with nothing to do returns its argument, which at other sizes it might not.
        real = real.clone() if id(real) in sparse and name == "coalesce" else real
        gives_sparse = _is_sparse(real)
    if id(real) in sparse and not writes:
        return real
    title = f"torch.{name}"
    if name not in _RULES:
        refuse(title, "it is not followed for a sparse tensor", _ADVICE)
    given, named = pytree.tree_map(
        lambda x: _entries_of(x, title) if id(x) in sparse else x, (args, dict(kwargs))
    )
    try:
        result = _RULES[name](real, *given, **named)
    except (AttributeError, TypeError, ValueError) as error:
        refuse(title, f"it is not followed for these sparse arguments ({error})", _ADVICE)
    if gives_sparse != (type(result) is Entries):
        refuse(title, "it is not followed for these sparse arguments", _ADVICE)
    if not gives_sparse:
        return result
    vars(real)[ATTRIBUTE] = gradients.as_leaf(result) if kwargs.get("requires_grad") else result
    return real
