"""Settings that hold for the exports inside a `with` block, on the thread that entered it."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Settings:
    enabled: bool = True
    check: bool = True
    state: str = "auto"
    portable: bool = False
    target: str = "cpu"
    strict: bool = False
    always: bool = False
    unroll: int = 128
    examples: tuple[tuple[Any, ...], ...] = ()


_DEFAULTS = Settings()
_current = contextvars.ContextVar("onnx_grad_ext.settings", default=_DEFAULTS)


def settings() -> Settings:
    return _current.get()


@contextlib.contextmanager
def _changed(**changes: Any) -> Iterator[None]:
    token = _current.set(dataclasses.replace(settings(), **changes))
    try:
        yield
    finally:
        _current.reset(token)


def disabled() -> contextlib.AbstractContextManager[None]:
    """Inside the block, `torch.onnx.export` is PyTorch's own for every model."""
    return _changed(enabled=False)


def options(
    *,
    check: bool | None = None,
    state: Literal["auto", "drop", "io"] | None = None,
    portable: bool | None = None,
    target: Literal["cpu", "gpu"] | None = None,
    strict: bool | None = None,
    always: bool | None = None,
    unroll: int | None = None,
    examples: Iterable[tuple[Any, ...]] | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Changes how the exports inside the block are made. Omitted options keep their values.

    Args:
        check: Compare the graph with eager PyTorch before writing it. On by default. A graph that
            rests on the comparison, as after `data_ptr()`, is always compared.
        state: With "io", what one call leaves for the next becomes an input NAME with an output
            NAME.next. With "drop" the file computes one call. The default, "auto", is "io" if a
            later call's outputs depend on such state.
        portable: Use only operators that TensorRT, OpenVINO and ONNX Runtime Web all have.
        target: With "gpu", use the opset and operators that ONNX Runtime has CUDA kernels for, and
            warn of what it would leave to the CPU.
        strict: Refuse a model that needs a guard, and so would fail for some valid inputs.
        always: Export with this package even if the model takes no gradient, as for its branches
            and loops.
        unroll: The most iterations of a fixed loop that are unrolled. By default 128.
        examples: Further tuples of positional arguments on which to compare with eager PyTorch.
    """
    if state not in (None, "auto", "drop", "io"):
        raise ValueError(f"state must be 'auto', 'drop' or 'io', not {state!r}")
    if target not in (None, "cpu", "gpu"):
        raise ValueError(f"target must be 'cpu' or 'gpu', not {target!r}")
    if unroll is not None and (type(unroll) is not int or unroll < 0):
        raise ValueError(f"unroll must be a number of steps, not {unroll!r}")
    flags = {"check": check, "portable": portable, "strict": strict, "always": always}
    for name, value in flags.items():
        if not isinstance(value, bool | None):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    examples = None if examples is None else tuple(examples)
    for args in examples or ():
        if not isinstance(args, tuple):
            raise TypeError(f"each of examples is a tuple, as in (x,), not a {type(args).__name__}")
    given = {**flags, "state": state, "target": target, "unroll": unroll, "examples": examples}
    return _changed(**{name: value for name, value in given.items() if value is not None})
