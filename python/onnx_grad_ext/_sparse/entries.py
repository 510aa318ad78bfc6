"""A sparse tensor as a list of entries, and its operations as gathers and scatters of those.

All layouts are held as coordinates. Entries at one position add up, so products need no sorting.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

ATTRIBUTE = "onnx_grad_ext_entries"


@dataclasses.dataclass(frozen=True)
class Entries:
    #: [sparse axes, entries], in int64.
    indices: Tensor
    #: [entries, *dense axes]
    values: Tensor
    shape: tuple[Any, ...]
    #: They are sorted, and no position repeats.
    is_coalesced: bool = False

    @staticmethod
    def of_dense(x: Tensor, sparse_axes: int) -> Entries:
        is_set = x != 0 if sparse_axes == x.dim() else (x != 0).flatten(sparse_axes).any(-1)
        indices = is_set.nonzero().T
        return Entries(indices, x[tuple(indices)], tuple(x.shape), True)

    @staticmethod
    def of_rows(starts: Tensor, columns: Tensor, values: Tensor, shape: Sequence[Any]) -> Entries:
        """From compressed rows."""
        rows = torch.repeat_interleave(starts.diff().long(), output_size=columns.shape[0])
        return Entries(torch.stack([rows, columns.long()]), values, tuple(shape), True)

    def with_values(self, change: Callable[[Tensor], Tensor]) -> Entries:
        return dataclasses.replace(self, values=change(self.values))

    def _groups(self) -> tuple[Tensor, Tensor]:
        """The distinct positions in order, and for each entry which of those it has."""
        sizes = self.shape[: self.indices.shape[0]]
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        keys = functools.reduce(torch.add, map(torch.mul, self.indices, strides))
        distinct, groups = torch.unique(keys, return_inverse=True)
        pairs = zip(strides, sizes, strict=True)
        return torch.stack([distinct // stride % size for stride, size in pairs]), groups

    def coalesced(self) -> Entries:
        if self.is_coalesced:
            return self
        indices, groups = self._groups()
        return Entries(indices, _added_up(self.values, groups, indices.shape[1]), self.shape, True)

    def without_repeats(self) -> Entries:
        """For entries that are equal wherever their positions are, as gradients are."""
        if self.is_coalesced:
            return self
        indices, groups = self._groups()
        places = torch.arange(groups.shape[0], device=groups.device)
        one_each = groups.new_zeros(indices.shape[1]).scatter(0, groups, places)
        return Entries(indices, self.values[one_each], self.shape, True)

    def dense(self) -> Tensor:
        zeros = self.values.new_zeros(self.shape)
        return zeros.index_put(tuple(self.indices), self.values, accumulate=True)

    def transposed(self, a: int = 0, b: int = 1) -> Entries:
        order = list(range(len(self.shape)))
        order[a], order[b] = order[b], order[a]
        indices = torch.stack([self.indices[axis] for axis in order[: self.indices.shape[0]]])
        return Entries(indices, self.values, tuple(self.shape[axis] for axis in order))

    def row_starts(self) -> Tensor:
        rows = self.indices[0]
        return _added_up(torch.ones_like(rows), rows + 1, self.shape[0] + 1).cumsum(0)

    def read_from(self, x: Tensor) -> Tensor:
        """The elements of a dense tensor at these positions."""
        return x.expand(self.shape)[tuple(self.indices)]

    def plus(self, other: Entries) -> Entries:
        indices = torch.cat([self.indices, other.indices], 1)
        return Entries(indices, torch.cat([self.values, other.values]), self.shape)

    def times(self, x: Tensor) -> Tensor:
        """The product with a dense vector, matrix or batch of matrices."""
        rows, columns = self.indices
        axis = 0 if x.dim() == 1 else x.dim() - 2
        read = x.movedim(axis, 0).index_select(0, columns)
        terms = self.values.reshape(self.values.shape[0], *[1] * (x.dim() - 1)) * read
        return _added_up(terms, rows, self.shape[0]).movedim(0, axis)

    def times_sparse(self, other: Entries) -> Entries:
        """Each entry (i, k) meets all entries (k, j) of the other."""
        other = other.coalesced()
        starts, inner = other.row_starts(), self.indices[1]
        counts = starts.diff()[inner]
        own = torch.repeat_interleave(counts)
        first = starts[inner] - (counts.cumsum(0) - counts)
        theirs = first[own] + torch.arange(own.shape[0], device=own.device)
        indices = torch.stack([self.indices[0][own], other.indices[1][theirs]])
        shape = self.shape[0], other.shape[1]
        return Entries(indices, self.values[own] * other.values[theirs], shape).coalesced()

    def summed(self, axes: Sequence[int]) -> Entries | Tensor:
        """A dense tensor if no sparse axis is left."""
        axes, count = [axis % len(self.shape) for axis in axes], self.indices.shape[0]
        dense_axes = [axis - count + 1 for axis in axes if axis >= count]
        values = self.values.sum(dense_axes) if dense_axes else self.values
        kept = [self.indices[axis] for axis in range(count) if axis not in axes]
        if not kept:
            return values.sum(0)
        shape = tuple(size for axis, size in enumerate(self.shape) if axis not in axes)
        return Entries(torch.stack(kept), values, shape).coalesced()

    def log_softmax(self, axis: int) -> Entries:
        """Of a matrix. What has no entry counts as minus infinity."""
        own, other = self.coalesced(), 1 - axis % 2
        lines, size = own.indices[other], self.shape[other]
        lowest = own.values.new_full((size,), -math.inf)
        shifted = own.values - lowest.scatter_reduce(0, lines, own.values.detach(), "amax")[lines]
        return own.with_values(
            lambda _: shifted - _added_up(shifted.exp(), lines, size)[lines].log()
        )


def attached(x: Any) -> Entries | None:
    """Those of a sparse tensor that the recorded call has made."""
    return vars(x).get(ATTRIBUTE) if isinstance(x, Tensor) else None


def _added_up(values: Tensor, groups: Tensor, count: Any) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, groups, values)
