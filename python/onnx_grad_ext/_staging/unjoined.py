"""What a path can change of older objects, and no join can represent."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import torch

from .._control import sites
from .._heap.heap import Heap
from .._heap.slots import MISSING, Slot
from .history import History


class Unjoined:
    """For one branch or loop."""

    def __init__(self, site: sites.Site, heap: Heap) -> None:
        self._site = site
        plain = (x for x in heap.tensors if type(x) is torch.Tensor)
        self._tensors = [(x, x.dim(), x.requires_grad) for x in plain]
        #: For each dict, by its id, the position of each key that a path has added.
        self._orders: dict[int, dict[Any, int]] = collections.defaultdict(dict)
        self._namespaces = heap.namespaces
        self._tracked: list[torch.Tensor] = []

    def check(self, changes: Iterable[tuple[Slot, Any]]) -> None:
        for tensor, rank, was_tracked in self._tensors:
            if tensor.dim() != rank:
                sites.fail(self._site, "it changes the rank of a tensor in place")
            self._tracked += [tensor] if tensor.requires_grad != was_tracked else []
        latest: dict[int, int] = {}
        for owner, key in (slot.key for slot, before in changes if before is MISSING):
            order = self._orders[owner]
            position = order.setdefault(key, len(order))
            if position < latest.get(owner, 0) and owner not in self._namespaces:
                sites.fail(self._site, "its paths add the keys of a dict in different orders")
            latest[owner] = position

    def finish(self) -> None:
        for tensor in self._tracked:
            History.now().partly_tracked[id(tensor), "requires_grad"] = tensor, self._site
