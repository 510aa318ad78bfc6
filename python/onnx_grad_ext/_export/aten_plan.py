"""Runs a plan of ATen calls (csrc/backends/aten/plan.h) so that torch.export can trace it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import _C, _compat
from .._base.patches import Function
from .._compat.schemas import arguments_of

#: (parameters, instructions, results)
Routine = tuple[list[int], list[Any], list[int]]

_DTYPES = dict(enumerate((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)))
_DTYPES |= {
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    9: torch.complex64,
    10: torch.complex128,
    11: torch.bool,
    15: torch.bfloat16,
}


class _Stacked(list[torch.Tensor]):
    """Stands for the list that a loop appends to. Its one item has all steps along a first axis."""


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
    "aten::lt.int": operator.lt,
    "aten::le.int": operator.le,
    "aten::gt.int": operator.gt,
    "aten::__and__.bool": operator.and_,
    "aten::__or__.bool": operator.or_,
    "aten::__not__.": torch.sym_not,
    "aten::Int.bool": lambda flag: torch.sym_ite(flag, 1, 0),
    "aten::Int.float": torch.sym_int,
    "aten::Float.int": torch.sym_float,
    "aten::Bool.int": functools.partial(operator.ne, 0),
    "aten::Int.Tensor": _item,
    "aten::Float.Tensor": _item,
    # PyTorch 2.9 cannot save the item of a bool.
    "aten::Bool.Tensor": lambda flag: flag.long().item() != 0,
    "aten::append.t": _append,
    "aten::len.t": len,
}


def _call(name: str, overload: str, values: Sequence[Any]) -> Any:
    if name == "aten::stack" and isinstance(values[0], _Stacked):
        return values[0][0]
    if function := _ON_NUMBERS.get(f"{name}.{overload}"):
        return function(*values)
    namespace, _, short = name.partition("::")
    op = getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
    args, kwargs = [], {}
    for formal, value in zip(arguments_of(op), values, strict=True):
        given = _DTYPES[value] if value is not None and "dtype" in formal.name else value
        if not formal.kwarg_only:
            args.append(given)
        elif given is not None and (formal.name not in ("layout", "memory_format")):
            kwargs[formal.name] = given
    return op(*args, **kwargs)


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
            result = _call(detail[0], detail[1], values)
            made = [result] if len(outputs) == 1 else list(result or ())
        elif kind == _C.Instruction.CHECK:
            made = []
            _compat.check(values[0], _constant_function(detail))
        elif kind == _C.Instruction.IF:
            made = _branch(values[0], detail, registers)
        else:
            made = _loop(detail[0], values, registers, origin)
        registers.update(zip(outputs, made, strict=True))
    return [registers[each] for each in results]


def _constant_function(text: str) -> Function:
    return lambda: text


def _used(routines: Sequence[Routine]) -> set[int]:
    found: set[int] = set()
    for _, instructions, results in routines:
        found.update(results)
        for kind, inputs, _, detail, _ in instructions:
            found.update(inputs)
            if kind in (_C.Instruction.IF, _C.Instruction.LOOP):
                found |= _used(detail)
    return found


def _captures(routines: Sequence[Routine], registers: dict[int, Any]) -> list[int]:
    """The outer values that torch's control operators must be handed."""
    kinds = (torch.Tensor, torch.SymInt)
    return [each for each in sorted(_used(routines)) if isinstance(registers.get(each), kinds)]


def _fresh(values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Their results must alias nothing, and have like strides."""
    return [x.clone(memory_format=torch.contiguous_format) for x in values]


def _branch(condition: Any, sides: Sequence[Routine], registers: dict[int, Any]) -> list[Any]:
    if isinstance(condition, bool):
        return run(sides[0 if condition else 1], (), dict(registers))
    leading: list[Any] = [registers.get(side[2][0]) for side in sides]
    first, second = leading
    if isinstance(first, int | torch.SymInt):
        # A choice between sizes. Where the declared ranges settle it, nothing is left of it.
        if statically_known_true(condition) or statically_known_true(torch.sym_not(condition)):
            return [first if condition else second]
        return [second + torch.sym_ite(condition, 1, 0) * (first - second)]
    captures = _captures(sides, registers)

    def side(routine: Routine) -> Function:
        def call(*given: Any) -> tuple[torch.Tensor, ...]:
            inner = registers | dict(zip(captures, given, strict=True))
            return tuple(_fresh(run(routine, (), inner)))

        return call

    operands = tuple(registers[each] for each in captures)
    return list(_compat.cond_op(condition, side(sides[0]), side(sides[1]), operands))


def _loop(
    body: Routine, values: list[Any], registers: dict[int, Any], origin: tuple[str, str]
) -> list[Any]:
    def certain(proceed: Any) -> bool:
        if not isinstance(proceed, bool):
            raise _C.ExportError(
                f"cannot export {origin[0]}: only the data says when this loop ends.\n  "
                f"{origin[1]}\nGive it a number of steps, or use onnx_grad_ext.trace."
            )
        return proceed

    count, proceed, *carried = values
    if isinstance(count, int):
        inner = dict(registers)
        for step in range(count):
            if not certain(proceed):
                break
            proceed, *carried = run(body, [step, *carried], inner)
        return carried

    certain(proceed)
    captures = _captures([body], registers)
    appends = (each for each in body[1] if each[3] == ("aten::append", "t"))
    lists = [inputs[0] for _, inputs, *_ in appends]

    def combine(*given: Any) -> list[torch.Tensor]:
        step = given[len(carried)].item()
        _compat.check(step >= 0)
        inner = registers | dict(zip(captures, given[len(carried) + 1 :], strict=True))
        inner |= {each: [] for each in lists}
        proceed, *after = run(body, [step, *given[: len(carried)]], inner)
        certain(proceed)
        return _fresh([*after, *(inner[each][0] for each in lists)])

    operands = tuple(registers[each] for each in captures)
    _compat.check(count > 0)  # As scan demands, which cannot tell for a count that is computed.
    results = _compat.scan_op(combine, _fresh(carried), [torch.arange(count)], operands)
    for each, stacked in zip(lists, results[len(carried) :], strict=True):
        registers[each] = _Stacked([stacked])
    return list(results[: len(carried)])


def export(
    module: torch.nn.Module, example: tuple[Any, ...], shapes: Any
) -> torch.export.ExportedProgram:
    attempt = functools.partial(
        torch.export.export, module, example, dynamic_shapes=shapes, strict=False
    )
    try:
        return attempt()
    except RuntimeError as error:
        if _compat.is_undecided(error):
            raise _C.ExportError(
                "cannot export this call: torch.export cannot reason about a size that is computed "
                "in a loop or from the data.\nLeave the sizes out of dynamic_shapes, or use a "
                "newer PyTorch."
            ) from error
        if not _compat.violates_constraints(error):
            raise
    # torch.export wants to know that a size such as `length - 1` is not 1. It can check that later.
    return attempt(prefer_deferred_runtime_asserts_over_guards=True)
