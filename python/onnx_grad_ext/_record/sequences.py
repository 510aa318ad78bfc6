"""What torch.nn.utils.rnn and the recurrent layers do with lengths in Python."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn.utils import rnn

from .. import _C, _compat
from .patches import Function, Patches, tripwire, unrecorded


def _pack(original: Function, input: torch.Tensor, lengths: Any, *args: Any, **kwargs: Any) -> Any:  # noqa: A002
    # PyTorch would warn that a list becomes a constant, but the recorder follows its items.
    if _C.listening() and not isinstance(lengths, torch.Tensor):
        lengths = torch.as_tensor(lengths, dtype=torch.int64, device="cpu")
    return original(input, lengths, *args, **kwargs)


def _pad(original: Function, sequences: Any, *args: Any, **kwargs: Any) -> Any:
    # PyTorch skips this while it believes that it is tracing, and then rejects other iterables.
    if _C.listening():
        sequences = tuple(sequences)
    return original(sequences, *args, **kwargs)


def install(patches: Patches) -> None:
    patches.divert(rnn.pack_padded_sequence, lambda original: functools.partial(_pack, original))
    patches.divert(rnn.pad_sequence, lambda original: functools.partial(_pad, original))
    # These turn the batch size into an int, but only to check it.
    for layer in (torch.nn.RNNBase, torch.nn.LSTM):
        patches.while_listening(layer, "check_forward_args", unrecorded)
    # On CUDA this would move the weights to new memory, which changes no result.
    patches.while_listening(torch.nn.RNNBase, "flatten_parameters", lambda original, layer: None)


def trip(patches: Patches) -> None:
    for target in _compat.PACKING:
        patches.wrap(*target, tripwire)
    # The function itself too, before it warns about lengths in a list.
    patches.divert(rnn.pack_padded_sequence, tripwire)
