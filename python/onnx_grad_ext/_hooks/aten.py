"""Runs a plan of ATen calls (csrc/torchscript/plan.h) so that torch.export can trace it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .. import _C
from .patches import Function

#: (parameters, instructions, results)
Routine = tuple[list[int], list[Any], list[int]]

_DTYPES = dict(enumerate((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)))
_DTYPES |= {
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    11: torch.bool,
    15: torch.bfloat16,
}


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _item(tensor: torch.Tensor) -> Any:
    return tensor.item()


#: TorchScript's own operators. In these forms, sizes stay symbolic.
_ON_NUMBERS: dict[str, Function] = {
    "aten::size.int": torch.Tensor.size,
    "aten::add.int": operator.add,
    "aten::mul.int": operator.mul,
    "aten::floordiv.int": operator.floordiv,
    "prim::max.int": torch.sym_max,
    "prim::min.int": torch.sym_min,
    "aten::eq.int": operator.eq,
    "aten::ne.int": operator.ne,
    "aten::lt.int": operator.lt,
    "aten::le.int": operator.le,
    "aten::gt.int": operator.gt,
    "aten::ge.int": operator.ge,
    "aten::Int.bool": lambda flag: torch.sym_ite(flag, 1, 0),  # type: ignore[no-untyped-call]
    "aten::Int.float": torch.sym_int,
    "aten::Float.int": torch.sym_float,
    "aten::Bool.int": functools.partial(operator.ne, 0),
    "aten::Int.Tensor": _item,
    "aten::Float.Tensor": _item,
    "aten::Bool.Tensor": _item,
    "aten::append.t": _append,
    "aten::len.t": len,
}


def _call(name: str, overload: str, values: Sequence[Any]) -> Any:
    if function := _ON_NUMBERS.get(f"{name}.{overload}"):
        return function(*values)
    namespace, _, short = name.partition("::")
    op = getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
    args, kwargs = [], {}
    for formal, value in zip(op._schema.arguments, values, strict=True):
        given = _DTYPES[value] if value is not None and "dtype" in formal.name else value
        if not formal.kwarg_only:
            args.append(given)
        elif given is not None and (formal.name not in ("layout", "memory_format")):
            kwargs[formal.name] = given
    return op(*args, **kwargs)


def _refuse(origin: tuple[str, str]) -> _C.ExportError:
    return _C.ExportError(
        f"cannot export {origin[0]}: an ATen graph has no branch or loop that is decided at run "
        f"time.\n  {origin[1]}\nFix the number of steps, or use torch.onnx.export or "
        "onnx_grad_ext.trace."
    )


def run(routine: Routine, arguments: Sequence[Any], registers: dict[int, Any]) -> list[Any]:
    parameters, instructions, results = routine
    registers.update(zip(parameters, arguments, strict=True))
    for kind, inputs, outputs, detail, origin in instructions:
        values = [registers[each] for each in inputs]
        if kind == _C.Instruction.LITERAL:
            made = [detail]
        elif kind == _C.Instruction.LIST:
            made = [values]
        elif kind == _C.Instruction.CALL:
            result = _call(*detail, values)
            made = [result] if len(outputs) == 1 else list(result or ())
        elif kind == _C.Instruction.CHECK:
            made = []
            torch._check(values[0], functools.partial(str, detail))
        elif kind == _C.Instruction.IF:
            if not isinstance(values[0], bool):
                raise _refuse(origin)
            made = run(detail[0 if values[0] else 1], (), registers)
        else:
            made = _unroll(detail[0], values, registers, origin)
        registers.update(zip(outputs, made, strict=True))
    return [registers[each] for each in results]


def _unroll(
    body: Routine, values: list[Any], registers: dict[int, Any], origin: tuple[str, str]
) -> list[Any]:
    count, proceed, *carried = values
    if not isinstance(count, int):
        raise _refuse(origin)
    for step in range(count):
        if not isinstance(proceed, bool):
            raise _refuse(origin)
        if not proceed:
            break
        proceed, *carried = run(body, [step, *carried], registers)
    return carried
