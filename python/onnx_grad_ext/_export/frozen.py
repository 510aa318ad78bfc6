"""Finds what a file of PyTorch's own exporter freezes: a branch on the data, or the model's state.

If the plain run has read a tensor's value or changed the model, the call is repeated. Outputs that
differ show state, and that second call follows which tensors come from the inputs.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._base import bytecode, origin, source
from .._base.patches import Function, Patches
from .._compat import pytree
from .._control.questions import asking_code
from .._heap import generators
from .._heap.snapshot import Snapshot

_READS = ("__bool__", "__float__", "__int__", "item", "tolist")


@dataclasses.dataclass
class Frozen:
    has_read: bool = False
    #: The line of the first branch on the inputs' values.
    branch: str = ""
    has_state: bool = False

    def messages(self, *, traces: bool) -> list[str]:
        """Only the TorchScript exporter, which `traces`, writes a file for such a branch."""
        said = []
        if self.branch and traces:
            said.append(
                f"PyTorch's own file keeps only the example's outcome of the branch at "
                f"{self.branch}. To export both outcomes, use onnx_grad_ext.options(always=True)."
            )
        if self.has_state:
            said.append(
                "a second call of this model gives other outputs, and PyTorch's own file repeats "
                "the first. To carry the state, use onnx_grad_ext.options(state='io')."
            )
        return said


def _is_at_a_branch(name: str) -> bool:
    """A check that raises is none, and code that asks who runs it may skip it in a trace."""
    frame = next(origin.frames(), None)
    if frame is None or origin.is_framework(frame.f_code.co_filename) or asking_code():
        return False
    place = source.place_of(frame)
    pairs = list(itertools.pairwise(place.path)) if place else []
    tests = [outer for outer, inner in pairs if inner is getattr(outer, "test", None)]
    if not source.has_columns(frame.f_code) and (function := source.definition_of(frame.f_code)):
        deciding: list[Any] = [x for x in ast.walk(function) if hasattr(x, "test")]
        tests = [x for x in deciding if x.test.lineno <= frame.f_lineno <= x.test.end_lineno]
    if any(isinstance(x, ast.Assert) or _only_raises(x) for x in tests):
        return False
    return bool(tests) or (name == "__bool__" and bytecode.raising_answer(frame) is None)


def _only_raises(node: Any) -> bool:
    return isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)


class _Following(TorchFunctionMode):
    def __init__(self, inputs: list[Tensor], frozen: Frozen) -> None:
        super().__init__()
        self._frozen, self._derived = frozen, WeakIdKeyDictionary()
        self._derived.update(dict.fromkeys(inputs))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if any(x in self._derived for x in _tensors((args, kwargs))):
            written = args[:1] if name == "__setitem__" else ()
            self._derived.update(dict.fromkeys(_tensors((result, written))))
            if name in _READS and not self._frozen.branch and _is_at_a_branch(name):
                self._frozen.branch = origin.file_and_line(origin.location())
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


@contextlib.contextmanager
def _noting_reads(frozen: Frozen) -> Iterator[None]:
    def noting(original: Function) -> Function:
        def read(*args: Any) -> Any:
            frozen.has_read = True
            return original(*args)

        return read

    with Patches() as patches:
        for name in _READS:
            patches.wrap(Tensor, name, noting)
        yield


def _differ(first: list[Tensor], second: list[Tensor]) -> bool:
    if [(x.shape, x.dtype) for x in first] != [(x.shape, x.dtype) for x in second]:
        return True
    pairs = zip(first, second, strict=True)
    return not all(torch.allclose(a, b, 1e-4, 1e-6, equal_nan=True) for a, b in pairs)


class Calls:
    """The plain calls of one model."""

    def __init__(self, model: Any, arguments: Callable[[], Any], snapshot: Snapshot) -> None:
        self._model, self._arguments, self._snapshot = model, arguments, snapshot
        self._random = [(each, generators.state_of(each)) for each in snapshot.heap.generators]
        self._outputs: list[Tensor] = []
        self.frozen = Frozen()

    def first(self) -> None:
        with _noting_reads(self.frozen):
            self._outputs = _tensors(origin.call_model(self._model, *self._arguments()))

    def second(self, *, traces: bool) -> None:
        heap, frozen = self._snapshot.heap, self.frozen
        is_written = any(map(self._snapshot.journal.was_written, heap.tensors))
        has_changed = is_written or any(heap.changed_slots())
        if not has_changed and not (frozen.has_read and traces):
            return
        first, arguments = [y.detach().clone() for y in self._outputs], self._arguments()
        for each, state in self._random:
            generators.set_state(each, state)
        following = _Following(_tensors(arguments), frozen)
        with following if frozen.has_read and traces else contextlib.nullcontext():
            second = _tensors(origin.call_model(self._model, *arguments))
        frozen.has_state = has_changed and _differ(first, second)
