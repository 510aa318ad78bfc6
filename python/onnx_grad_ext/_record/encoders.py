"""The fast paths of PyTorch's attention layers, which give other values than the ordinary ones.

Without gradients, a `TransformerEncoder` gives zeros where its input is padded, and its layers read
a mask of floats as one of truths. The layers choose their paths as they do in eager PyTorch. Their
fused operators have rules, so only the encoder's nested tensor needs a stand-in.
"""

from __future__ import annotations

from typing import Any

import torch

from .. import _compat
from .._base import session
from .._base.patches import Function, Patches


class _NestsError(Exception):
    """The encoder has chosen its fast path, for an input that is padded at the end only."""


def _nest(*_: Any, **__: Any) -> None:
    raise _NestsError


def _encode(
    original: Function,
    encoder: Any,
    src: torch.Tensor,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: bool | None = None,
) -> Any:
    try:
        with Patches() as patches:
            patches.while_listening(*_compat.IS_LEFT_ALIGNED, lambda *_: True)
            patches.while_listening(*_compat.NEST, _nest)
            return original(encoder, src, mask, src_key_padding_mask, is_causal)
    except _NestsError:
        pass
    # A nested tensor keeps the first items of each sequence, as many as are not padding.
    padding = src_key_padding_mask.bool()
    dropped = torch.arange(src.shape[1], device=src.device) >= (~padding).sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True):
        dropped = dropped & (dropped == padding).all()
    else:
        src_key_padding_mask = dropped
    x = src.masked_fill(dropped[..., None], 0)
    for layer in encoder.layers:
        x = layer(x, None, src_key_padding_mask, is_causal is True)
    x = x.masked_fill(dropped[..., None], 0)
    return x if encoder.norm is None else encoder.norm(x)


def _is_causal(_: Function, mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """Comparing the mask with a causal one only picks a kernel, so go by what the caller says."""
    return is_causal is True


def install(patches: Patches) -> None:
    original = torch.overrides.has_torch_function

    def has_torch_function(values: Any) -> bool:
        """The recording's mode alone would keep each layer off its fast path."""
        if not session.is_open():
            return bool(original(values))
        kinds = {type(x) for x in values if isinstance(x, torch.Tensor)}
        return _compat.any_overrides(kinds - {torch.Tensor})

    patches.set(torch.overrides, "has_torch_function", has_torch_function)
    patches.while_listening(torch.nn.TransformerEncoder, "forward", _encode)
    patches.while_listening(*_compat.DETECT_CAUSAL_MASK, _is_causal)
