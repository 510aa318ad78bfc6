"""The names and the schemas of dispatcher operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

# The dispatcher passes a dtype as its number.
_DTYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.bool),
    *(torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
)


def overloads_of(op: Any) -> list[Any]:
    """Empty for what is no operator."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    op = getattr(op, "_opoverload", op)
    return [op] if isinstance(op, torch._ops.OpOverload) else []


def name_of(overload: Any) -> str:
    return f"{overload._schema.name}.{overload._schema.overload_name or 'default'}"


def find(name: str) -> Any:
    """One overload for `library::op.overload`, and the set of all for `library::op`."""
    library, _, rest = name.partition("::")
    op, _, overload = rest.partition(".")
    packet = getattr(getattr(torch.ops, library), op)
    return getattr(packet, overload) if overload else packet


def arguments_of(overload: Any) -> list[Any]:
    return list(overload._schema.arguments)


def is_pure(overload: Any) -> bool:
    return all(argument.alias_info is None for argument in overload._schema.arguments)


def is_custom_and_writes(overload: Any) -> bool:
    return overload.namespace != "aten" and bool(overload._schema.is_mutable)


def composite_of_a_library(op: Any, args: Any, kwargs: Any) -> Any:
    """The overload that a call goes to, if its only kernel is CompositeImplicitAutograd."""
    overloads = overloads_of(op)
    name = overloads[0]._schema.name
    if overloads[0].namespace in ("aten", "prim", "profiler"):
        return None
    if len(overloads) > 1:
        overloads = [getattr(op, torch._C._jit_resolve_packet(name, *args, **kwargs) or "default")]
    keys = "CompositeImplicitAutograd CompositeExplicitAutograd CPU CUDA Autograd AutogradCPU"
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    known = torch._C._dispatch_has_kernel(overloads[0].name())
    kernels = [key for key in keys.split() if known and has(overloads[0].name(), key)]
    return overloads[0] if kernels == ["CompositeImplicitAutograd"] else None


def call_composite(overload: Any, args: Any, kwargs: Any) -> Any:
    """Runs the kernel itself, past the dispatcher, so that only the calls inside it are seen."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return torch.library.get_kernel(overload, "CPU").call_boxed(keys, *args, **kwargs)


def as_python_call(overload: Any, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The dispatcher's arguments as a Python implementation of the operator takes them."""
    args, kwargs = [], {}
    for declared, value in zip(overload._schema.arguments, values, strict=True):
        if "ScalarType" in str(declared.real_type) and isinstance(value, int):
            value = _DTYPES[value]
        if declared.kwarg_only:
            kwargs[declared.name] = value
        else:
            args.append(value)
    return args, kwargs


def returns_one_tensor(overload: Any) -> bool:
    return [str(result.type) for result in overload._schema.returns] == ["Tensor"]
