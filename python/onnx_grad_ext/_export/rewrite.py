"""The JIT pass on its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from .. import _C
from .._capture.capture import lock
from .._options import settings


def rewrite(
    graph: torch.Graph,
    args: Sequence[torch.Tensor],
    dynamic_axes: Sequence[Mapping[int, str]] | None = None,
) -> torch.Graph:
    """Spells out a TorchScript graph's gradients and packing in ordinary ATen operators.

    The graph is not changed, and is itself the result if it needs no rewriting.

    Args:
        graph: That of a scripted function, or parsed IR. For a module, use `trace`.
        args: An example for each of its inputs. Pass a number as a scalar tensor.
        dynamic_axes: For each input, the names of the axes whose size may vary.

    Raises:
        ExportError: The graph does something that cannot be rewritten.
    """
    axes = dynamic_axes or [{}] * len(args)
    if len(axes) != len(args):
        raise ValueError(f"dynamic_axes has {len(axes)} entries for {len(args)} inputs")
    inputs = [(f"input_{i}", x, each) for i, (x, each) in enumerate(zip(args, axes, strict=True))]
    with lock:
        result: torch.Graph = _C.rewrite_graph(graph, inputs, settings().check)
    return result
