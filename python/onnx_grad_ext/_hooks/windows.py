"""Pooling and convolution, whose bindings would not tell the recorder of a dynamic argument."""

from __future__ import annotations

import inspect
from typing import Any

from .. import _compat
from .._record.numbers import is_number
from .._record.patches import Function, Patches

_POOLINGS = (
    "avg_pool{}d",
    "max_pool{}d",
    "max_pool{}d_with_indices",
    "adaptive_avg_pool{}d",
    "adaptive_max_pool{}d",
)
_FORWARD = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = (*_FORWARD[:5], "output_padding", "groups", "dilation")


def _pooling(axes: int) -> Function:
    """One number may stand for all axes, but the binding reads a lone tensor unseen."""

    def spread(value: Any) -> Any:
        return (value,) * axes if is_number(value) else value

    def pool(original: Function, *args: Any, **kwargs: Any) -> Any:
        named = {k: v if k == "divisor_override" else spread(v) for k, v in kwargs.items()}
        return original(*map(spread, args[:5]), *args[5:], **named)

    return pool


def _holds_number(value: Any) -> bool:
    return any(map(is_number, value)) if isinstance(value, list | tuple) else is_number(value)


def _convolution(axes: int, names: tuple[str, ...]) -> Function:
    """Calls the general form instead, whose binding tells of all arguments."""

    def convolve(original: Function, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        if not any(map(_holds_number, given.values())) or isinstance(given.get("padding"), str):
            return original(*args, **kwargs)

        def per_axis(name: str, default: int) -> Any:
            value = given.get(name, default)
            return value if isinstance(value, list | tuple) else (value,) * axes

        batched = given["input"].dim() == axes + 2
        result = _compat.convolution(
            given["input"] if batched else given["input"].unsqueeze(0),
            given["weight"],
            given.get("bias"),
            per_axis("stride", 1),
            per_axis("padding", 0),
            per_axis("dilation", 1),
            transposed=names is _TRANSPOSED,
            output_padding=per_axis("output_padding", 0),
            groups=given.get("groups", 1),
            benchmark=False,
            deterministic=False,
            cudnn_enabled=True,
            allow_tf32=False,
        )
        return result if batched else result.squeeze(0)

    return convolve


def install(patches: Patches) -> None:
    for axes in (1, 2, 3):
        replacements = {name.format(axes): _pooling(axes) for name in _POOLINGS}
        replacements[f"conv{axes}d"] = _convolution(axes, _FORWARD)
        replacements[f"conv_transpose{axes}d"] = _convolution(axes, _TRANSPOSED)
        for owner in _compat.LAYER_BINDINGS:
            for name, replacement in replacements.items():
                # F's own Python functions end in one of the bindings.
                if inspect.isbuiltin(getattr(owner, name, None)):
                    patches.while_listening(owner, name, replacement)
