"""Further inputs, made from the example: other values, and other sizes along the dynamic axes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._state.places import Role
from .job import Job

_LARGE_COUNT, _MANY_CALLS = 256, 10_000


def _is_large_count(value: Any) -> bool:
    if isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64):
        return value.numel() == 1 and bool(value >= _LARGE_COUNT)
    return isinstance(value, int) and value >= _LARGE_COUNT


@dataclasses.dataclass(frozen=True)
class Probe:
    size: Callable[[int], int]
    #: A bold probe moves floats by about their own size. A gentle one keeps signs and zeros.
    is_bold: bool
    factor: float = 1
    #: If given, only the axis of this name gets that size, and the others grow by one.
    only: str | None = None
    #: Large whole numbers become small ones, as they may count the steps of a loop.
    is_short: bool = False

    def of(self, job: Job, seed: int) -> Job:
        noise = torch.Generator().manual_seed(seed)
        pairs = zip(job.inputs, job.values, strict=True)
        return job.with_inputs([self._changed(x, each.dynamic, noise) for each, x in pairs])

    def _changed(self, value: Any, axes: Any, noise: torch.Generator) -> Any:
        if self.is_short and _is_large_count(value):
            return value // _LARGE_COUNT + 2
        if not isinstance(value, torch.Tensor):
            return value * 1.0625 if isinstance(value, float) else value + self.is_bold
        x = value.detach()
        for axis, name in axes.items():
            count = x.size(axis)
            if count > 0:
                # Slices are repeated in place, so that what is sorted stays so.
                size = self.size(count) if self.only in (None, name) else count + 1
                x = x.index_select(axis, torch.arange(size, device=x.device) * count // size)
        if x.is_complex():
            parts = self._changed(torch.view_as_real(x.resolve_conj()), {}, noise)
            x = torch.view_as_complex(parts.contiguous())
        if x.is_floating_point() and x.numel() > 0:
            steps = torch.randn(x.shape, generator=noise, device="cpu").to(x)
            typical = x.nan_to_num(0, 0, 0).abs().median()
            reach = (
                torch.where(typical > 0, typical, 1) if self.is_bold else x.nan_to_num(0, 0, 0) / 32
            )
            x = (x + reach * steps) * self.factor
        return x.requires_grad_(value.requires_grad)


#: From this size of a dynamic axis on, or of all inputs, a run is costly and the probe is smaller.
_LONG_AXIS, _MANY_ELEMENTS = 64, 2**16
_FRUGAL = Probe(lambda n: n // 4 if n >= 8 else n - 1 if n > 1 else 2, is_bold=True)
#: The first that is a valid input is used. Sizes such as 2 * n allow only the third and fourth.
PROBES = (
    Probe(lambda n: n + 1, is_bold=True),
    Probe(lambda n: n + 1, is_bold=False),
    Probe(lambda n: n // 2 if n >= 32 else 2 * n, is_bold=False),
    Probe(lambda n: 2 * n, is_bold=False),
    Probe(lambda n: n, is_bold=True),
    Probe(lambda n: n, is_bold=False),
)


def probes_for(job: Job) -> tuple[Probe, ...]:
    if given := [(each, x) for each, x in zip(job.inputs, job.values, strict=True) if each.dynamic]:
        sizes = {name: x.size(axis) for each, x in given for axis, name in each.dynamic.items()}
        if max(sizes.values()) < _LONG_AXIS and sum(x.numel() for _, x in given) < _MANY_ELEMENTS:
            return PROBES
        # An axis that indices or lengths refer to cannot shrink, but another may.
        longest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:2] if len(sizes) > 1 else []
        return (_FRUGAL, *(dataclasses.replace(_FRUGAL, only=name) for name in longest), *PROBES)
    moves = any(
        not isinstance(x, torch.Tensor) or x.is_floating_point() or x.is_complex()
        for x in job.values
    )
    return PROBES[-2:] if moves else ()


def shortened(probes: Sequence[Probe], job: Job, calls: int) -> Sequence[Probe]:
    """After an example of so many operator calls, the probes are first tried with few steps."""
    if calls < _MANY_CALLS or not any(map(_is_large_count, job.values)):
        return probes
    return [*(dataclasses.replace(each, is_short=True) for each in probes), *probes]


#: For a graph that only the probes can check, where a guard allows every other size.
FURTHER = Probe(lambda n: n + 2, is_bold=False)
#: For a graph with staged branches, so that more of their sides are taken.
FOR_BRANCHES = (
    Probe(lambda n: 2 * n + 1, is_bold=True, factor=4),
    Probe(lambda n: 1, is_bold=False, factor=-1),
    Probe(lambda n: n, is_bold=False, factor=1 / 16),
)


#: A larger cache would make the probe cost far more than the example. The second is for a model
#: with one dynamic axis, and fewer than _MANY_ELEMENTS in its weights and inputs.
_LARGEST_CACHE, _LARGEST_CHEAP_CACHE = 512, 2048


def _is_cheap(job: Job) -> bool:
    axes = {name for each in job.inputs for name in each.dynamic.values()}
    tensors = [*job.values, *(x for root in job.modules.values() for x in root.parameters())]
    count = sum(x.numel() for x in tensors if isinstance(x, torch.Tensor))
    return len(axes) == 1 and count < _MANY_ELEMENTS


def _cache_sizes(job: Job) -> list[int]:
    values = [x.value() for x in job.plan.with_role(Role.CACHE)] if job.plan else []
    return [n for x in values if isinstance(x, torch.Tensor) for n in x.shape]


def _largest_cache(job: Job) -> int:
    return _LARGEST_CHEAP_CACHE if _is_cheap(job) else _LARGEST_CACHE


def has_vast_cache(job: Job) -> bool:
    """Whether a table is too long to outgrow. It passes for a cache if its first entries stay."""
    return max(_cache_sizes(job), default=0) > _largest_cache(job)


def outgrowing(job: Job) -> list[Probe]:
    """Probes that are too long for the model's caches, to see whether larger ones are the same."""
    most = _largest_cache(job)
    size = 1 + max((n for n in _cache_sizes(job) if n <= most), default=0)
    is_dynamic = any(each.dynamic for each in job.inputs)
    # The second fits the old caches, which the graph then uses and the model does not.
    probes = [Probe(functools.partial(max, each), is_bold=False) for each in (size, size - 1)]
    return probes if size > 1 and is_dynamic else []
