"""Runs an exported file in ONNX Runtime beside eager PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import math
import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from .. import _C
from .._base import origin
from .._capture.capture import lock, modules_of
from .._capture.recording import Recording
from .._compat import pytree
from .._heap.snapshot import undone
from .._record.tensors import fresh_copy
from .._state.weights import Weights
from .program import STATE_KEY

Array = npt.NDArray[Any]

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-2}
# An output that should be zero holds only rounding errors, so each counts as at least this share
# of the largest output, or of 1 if that is less.
_SMALLEST_SHARE = 1e-2


@dataclasses.dataclass(frozen=True)
class Row:
    """One output for one set of inputs."""

    inputs: int
    output: str
    #: The largest absolute difference. Infinite where there is nothing to compare.
    error: float
    #: The largest finite magnitude in eager PyTorch's output.
    scale: float
    #: Empty if the output matches.
    problem: str = ""
    #: Where eager PyTorch's order of ties, or its signs of vectors, were changed to the file's
    #: before the comparison. A plain call of the model may then give another output.
    aligned: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        table = [("inputs", "output", "max error", "max value", "")] + [
            (str(r.inputs), r.output, f"{r.error:.2e}", f"{r.scale:.2e}", r.problem or "ok")
            for r in self.rows
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        notes = dict.fromkeys((r.inputs, each) for r in self.rows for each in r.aligned)
        lines += [f"On inputs {k}, eager PyTorch was given the file's {each}" for k, each in notes]
        return "\n".join(lines)


def verify(
    model: Any,
    path: str | os.PathLike[str] | io.BytesIO,
    *inputs: tuple[Any, ...],
    tolerance: float | None = None,
    successive: bool = False,
) -> Report:
    """Compares the file at `path`, run in ONNX Runtime, with `model` on each tuple of arguments.

    Each call starts from the model's present state and mode. The model is left as it was.

    Args:
        tolerance: The error allowed, as a share of an output's largest magnitude. By default
            1e-4 for float32, 1e-9 for float64 and 2e-2 for float16.
            Integers, sizes, dtypes, NaNs and infinities must match exactly.
        successive: Make the calls one after another, on one model, and feed each output NAME.next
            of the file back as NAME.

    Returns:
        A report with `rows`, which prints as a table of the error of each output. PyTorch leaves
        the order of ties and the signs of eigenvectors open, so the comparison uses the file's.
        The report names each line where that changed a result, also in a row's `aligned`.

    Raises:
        AssertionError: On a mismatch, with that table.
    """
    if not inputs:
        raise TypeError("verify needs inputs to compare on, as in verify(model, path, (x,))")
    for args in inputs:
        if not isinstance(args, tuple):
            raise TypeError(f"each of inputs is a tuple, as in (x,), not a {type(args).__name__}")
    session = _session(path)
    rows: list[Row] = []
    numbered = list(enumerate(inputs))
    for calls in [numbered] if successive else [[each] for each in numbered]:
        state = zeros_for(session, {*_listed_state(session), *_carried(session)})
        expected = _eager(model, [args for _, args in calls], _carried(session))
        for (k, args), (due, aligned) in zip(calls, expected, strict=True):
            found = _compare_once(session, k, args, state, due, tolerance)
            rows += [dataclasses.replace(row, aligned=aligned) for row in found]
    report = Report(tuple(rows))
    if any(row.problem for row in rows):
        hint = ""
        if getattr(model, "training", False):
            hint = "\nThe model is in training mode. If the file is not, call model.eval() first."
        raise AssertionError(f"the file does not match eager PyTorch:\n{report}{hint}")
    return report


def run_beside_graph(file: torch.onnx.ONNXProgram, recording: Recording) -> None:
    """For `verify=True`. The graph has matched the model, and the file must now match the graph."""
    own, count = len(file.model.graph.inputs), len(recording.output_names)
    # Each call is made with its state given, and the example's also as a first run.
    flags = [torch.tensor(True, device="cpu")] * (len(file.model.graph.outputs) - count)
    calls = [(inputs, [*inputs, *flags]) for inputs in recording.checked]
    own -= len(flags) + len(recording.state) + len(recording.unused)
    calls += [(inputs, inputs[:own]) for inputs in recording.checked[: len(flags)]]
    try:
        for inputs, fed in calls:
            try:
                results = file(*(_as_in_file(x).cpu() for x in fed))[:count]
            except ImportError:
                raise
            except Exception as error:  # ONNX Runtime's errors have no base class of their own.
                problem = f"ONNX Runtime cannot run the file ({' '.join(str(error).split())})"
            else:
                found = _C.find_mismatch(recording.program, inputs, list(results), None, False)
                if not isinstance(found, tuple):
                    continue
                name = recording.output_names[found[0]]
                problem = (
                    f"in ONNX Runtime, output '{name}' differs from eager PyTorch's {found[1]}"
                )
            raise _C.ExportError(
                f"cannot export this model: {problem}.\nIf the file is for another runtime, export "
                "without verify=True. Otherwise please report this."
            )
    finally:
        file.release()


def _session(path: str | os.PathLike[str] | io.BytesIO) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError("verify needs ONNX Runtime: pip install onnxruntime") from error
    if not isinstance(path, io.BytesIO) and not os.path.isfile(path):
        raise FileNotFoundError(f"there is no file '{os.fspath(path)}'")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # A failure is raised, and so need not be logged too.
    source = path.getvalue() if isinstance(path, io.BytesIO) else os.fspath(path)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def zeros_for(session: Any, names: Collection[str]) -> dict[str, Array]:
    """For the required inputs of these names, with 0 for a dynamic size."""
    zeros = {}
    for each in (x for x in session.get_inputs() if x.name in names):
        kind = each.type.removeprefix("tensor(").removesuffix(")")
        sizes = [n if isinstance(n, int) else 0 for n in each.shape]
        zeros[each.name] = np.zeros(sizes, "float32" if kind == "float" else kind)
    return zeros


def _listed_state(session: Any) -> list[str]:
    """A method may only read a piece of state, or only write it."""
    return list(json.loads(session.get_modelmeta().custom_metadata_map.get(STATE_KEY, "[]")))


def _carried(session: Any) -> list[str]:
    """The state that has an output. In files of earlier releases, its inputs are optional."""
    fed = {each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())}
    fed.update(_listed_state(session))
    names = [
        y.name.removesuffix(".next") for y in session.get_outputs() if y.name.endswith(".next")
    ]
    return [name for name in names if name in fed]


def _compare_once(
    session: Any,
    k: int,
    args: tuple[Any, ...],
    state: dict[str, Array],
    due: tuple[list[Any], dict[str, Any]],
    tolerance: float | None,
) -> list[Row]:
    """It brings `state` up to date."""
    names, carried = [output.name for output in session.get_outputs()], _carried(session)
    own = names[: len(names) - len(carried)]
    if len(due[0]) != len(own):
        problem = f"{len(own)} outputs, where the model gives {len(due[0])}"
        return [Row(k, "all", math.inf, math.nan, problem)]
    declared = session.get_inputs()
    feeds = _feeds([each for each in declared if each.name not in state], args)
    taken = (each.name for each in (*declared, *session.get_overridable_initializers()))
    feeds |= {name: state[name] for name in taken if name in state}
    try:
        results = dict(zip(names, session.run(None, feeds), strict=True))
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        return [Row(k, "all", math.inf, math.nan, " ".join(str(error).split()))]
    state.update({name: results[f"{name}.next"] for name in carried})
    expected = dict(zip(own, due[0], strict=True)) | {f"{n}.next": x for n, x in due[1].items()}
    floating = [y for y in expected.values() if torch.is_tensor(y) and y.is_floating_point()]
    floor = _SMALLEST_SHARE * min(max(map(_scale, floating), default=1) or 1, 1)
    return [
        Row(k, name, *_difference(results[name], want, tolerance, floor))
        for name, want in expected.items()
    ]


def _as_in_file(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x.detach()


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | int | float)


def _eager(model: Any, calls: Sequence[tuple[Any, ...]], carried: Sequence[str]) -> list[Any]:
    """For each call: its tensors and numbers with the weights among the state, and `aligned`."""
    calls = pytree.tree_map_only(torch.Tensor, fresh_copy, list(calls))
    results = []
    # The observer gives eager PyTorch the registered rules, and the graph's ties and signs.
    with (
        lock,
        undone(model, calls) as snapshot,
        contextlib.closing(_C.Observer(True, snapshot.meet, None)) as observer,
    ):
        aligned: dict[str, None] = {}
        observer.after_aligning(
            lambda what: aligned.setdefault(f"{what} at {origin.location().partition(':  ')[0]}")
        )
        for args in calls:
            leaves = pytree.tree_leaves(model(*args))
            leaves = [
                torch.tensor(y, dtype=torch.cdouble) if type(y) is complex else y for y in leaves
            ]
            values = list(filter(_is_value, leaves))
            weights = Weights(modules_of(model), snapshot.heap.optimizers).before
            found = values, {name: weights[name] for name in carried if name in weights}
            due = pytree.tree_map_only(
                torch.Tensor, lambda y: _as_in_file(y).to("cpu", copy=True), found
            )
            results.append((due, tuple(aligned)))
            aligned.clear()
    return results


def _feeds(declared: Sequence[Any], args: tuple[Any, ...]) -> dict[str, Array]:
    args = pytree.tree_map_only(torch.Tensor, _as_in_file, args)
    values = _values_for(declared, list(filter(_is_value, pytree.tree_leaves(args))))
    return {each.name: _to_array(x, each) for each, x in zip(declared, values, strict=True)}


def _values_for(declared: Sequence[Any], leaves: list[Any]) -> list[Any]:
    """Pairs the file's inputs with the arguments, by order.

    A file may lack an input for a number, which is then a constant, or for an unused tensor.
    """
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if len(tensors) == len(declared) and all(map(_could_be, tensors, declared)):
        return tensors
    order = range(len(leaves))
    places = _places(declared, leaves, order)
    if places is not None and places[::-1] == _places(declared[::-1], leaves, order[::-1]):
        return [leaves[i] for i in places]
    if places is None and len(declared) in (len(tensors), len(leaves)):
        # They do not fit, and ONNX Runtime will say how.
        return tensors if len(declared) == len(tensors) else leaves
    raise ValueError(
        f"cannot tell which of the {len(leaves)} tensors and numbers in the arguments are the "
        f"file's inputs {[each.name for each in declared]}. Pass a function of only those."
    )


def _places(declared: Sequence[Any], leaves: list[Any], order: Iterable[int]) -> list[int] | None:
    """For each input in turn, the next leaf that could be it."""
    remaining = iter(order)
    places = []
    for each in declared:
        places.append(next((i for i in remaining if _could_be(leaves[i], each)), -1))
    return None if -1 in places else places


def _could_be(leaf: Any, declared: Any) -> bool:
    tensor = torch.as_tensor(leaf)
    is_floating = "float" in declared.type or "double" in declared.type
    sizes = zip(declared.shape, tensor.shape, strict=False)
    return (
        tensor.is_floating_point() == is_floating
        and tensor.dim() == len(declared.shape)
        and all(a == b for a, b in sizes if isinstance(a, int))
    )


def _to_array(value: Any, declared: Any) -> Array:
    if isinstance(value, torch.Tensor):
        return value.numpy(force=True)
    return np.array(value, np.float32 if declared.type == "tensor(float)" else None)


def _scale(x: torch.Tensor) -> float:
    return x.double().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0.0


def _difference(
    result: Array, expected: Any, tolerance: float | None, floor: float
) -> tuple[float, float, str]:
    got = torch.from_numpy(np.array(result))
    # A Python number has no dtype to insist on.
    want = (
        expected if isinstance(expected, torch.Tensor) else torch.tensor(expected, dtype=got.dtype)
    )
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        found, due = (f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in (got, want))
        return math.inf, math.nan, f"{found}, where the model gives {due}"
    if want.numel() == 0:
        return 0.0, 0.0, ""
    same = (got == want) | (got.isnan() & want.isnan())
    errors = (got.double() - want.double()).abs().masked_fill(same, 0)
    error = errors.nan_to_num(math.inf, math.inf).max().item()
    scale = _scale(want)
    if not want.is_floating_point():
        return error, scale, "" if same.all() else "MISMATCH"
    if math.isinf(error):
        return error, scale, "MISMATCH in NaNs or infinities"
    share = _TOLERANCES[want.dtype] if tolerance is None else tolerance
    return error, scale, "" if error <= share * max(scale, floor) else "MISMATCH"
