"""Random numbers from NumPy and from Python's `random`, drawn in the graph.

Each distribution is written in uniform, normal and Gamma samples. For the example, those are taken
from the real generator so that the result is eager's own, and the two can be compared.
"""

from __future__ import annotations

import copy
import functools
import random
from collections.abc import Iterable
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _C, _compat
from .._base.patches import Function, Patches, paused, refuse
from .._control import sites
from .._control.escapes import is_fixed
from .._control.sites import Site
from .._heap import generators
from .._numpy.array import TracedArray, example, map_leaves, to_tensor
from .._staging.tables import Table
from .._values import bindings
from .._values.numbers import example_of, is_number, item, plain

ADVICE = (
    "Draw them with PyTorch, pass them in as an input, or seed the generator in forward if they "
    "are meant to be the same in every run."
)
_MAKERS = (np.random.default_rng, np.random.RandomState, random.Random)
_STATE_METHODS = ("getstate", "setstate", "get_state", "set_state")


def _real(value: Any) -> Tensor:
    return to_tensor(value, torch.float64)


class _Rules:
    """The methods have the names and the parameters of the generator's."""

    def __init__(self, generator: Any, repeatable: bool) -> None:
        self._generator, self._repeatable = generator, repeatable

    def _sample(self, shape: Any, draw: Function, normal: bool = False) -> Tensor:
        with paused():
            values = draw(tuple(map(example_of, shape)))
            sample = torch.tensor(np.asarray(values), dtype=torch.float64, device="cpu")
        sizes = [size.tensor if is_number(size) else None for size in shape]
        _C.bind_draw(sample, sizes, normal, self._repeatable)
        return sample

    def _gamma(self, alpha: Any, shape: Any, draw: Function, normalised: bool = False) -> Tensor:
        """Gamma draws, or along the last axis those of a Dirichlet distribution."""
        alpha = _real(alpha)
        if not is_fixed(alpha):
            raise TypeError("a comparison could not repeat how many numbers the generator takes")
        with paused():
            sample = torch.tensor(np.asarray(draw()), dtype=torch.float64, device="cpu")
        _C.bind_gamma_draw(sample, alpha.expand(shape), normalised, self._repeatable)
        return sample

    def _beta(self, a: Any, b: Any, shape: Any, draw: Function) -> Tensor:
        pairs = torch.stack(torch.broadcast_tensors(_real(a), _real(b)), -1)
        return self._gamma(pairs, (*shape, 2), lambda: np.stack([x := draw(), 1 - x], -1), True)[
            ..., 0
        ]

    def _below(self, count: Any, shape: Any, draw: Function) -> Tensor:
        """Whole numbers from 0 up to `count`."""
        limit = _real(count)
        share = self._sample(shape, lambda sizes: (draw(sizes) + 0.5) / limit.numpy())
        return torch.minimum((share * limit).floor(), limit - 1).long()


class _Python(_Rules):
    def random(self) -> Any:
        return item(self._sample((), lambda _: self._generator.random()))

    def uniform(self, a: Any, b: Any) -> Any:
        return a + (b - a) * self.random()

    def gauss(self, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
        return mu + sigma * item(self._sample((), lambda _: self._generator.gauss(0, 1), True))

    def normalvariate(self, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
        draw = self._generator.normalvariate
        return mu + sigma * item(self._sample((), lambda _: draw(0, 1), True))

    def gammavariate(self, alpha: Any, beta: Any) -> Any:
        draw = functools.partial(self._generator.gammavariate, example_of(alpha), 1)
        return item(self._gamma(alpha, (), draw)) * beta

    def betavariate(self, alpha: Any, beta: Any) -> Any:
        draw = functools.partial(self._generator.betavariate, example_of(alpha), example_of(beta))
        return item(self._beta(alpha, beta, (), draw))

    def randrange(self, start: Any, stop: Any = None) -> Any:
        start, stop = (0, start) if stop is None else (start, stop)
        count = stop - start
        draw = functools.partial(self._generator.randrange, example_of(count))
        return start + item(self._below(count, (), lambda _: draw()))

    def randint(self, a: Any, b: Any) -> Any:
        return self.randrange(a, b + 1)

    def choice(self, seq: Any) -> Any:
        items = list(seq) if isinstance(seq, range) else seq
        items = Table(items) if type(items) in (list, tuple) else items
        return items[self.randrange(len(seq))]


def _shape(size: Any, *parameters: Any) -> tuple[Any, ...]:
    if size is None:
        return tuple(torch.broadcast_shapes((), *(_real(each).shape for each in parameters)))
    return tuple(size) if isinstance(size, tuple | list) else (size,)


def _result(values: Tensor, size: Any, dtype: Any = None) -> Any:
    if dtype is not None:
        values = values.to(torch.from_numpy(np.zeros(0, dtype)).dtype)
    return item(values) if size is None and values.dim() == 0 else TracedArray(values)


class _NumPy(_Rules):
    def _uniform(self, shape: Any, **options: Any) -> Tensor:
        return self._sample(shape, functools.partial(self._generator.random, **options))

    def _normal(self, shape: Any, **options: Any) -> Tensor:
        draw = functools.partial(self._generator.standard_normal, **options)
        return self._sample(shape, draw, normal=True)

    def _integers(self, count: Any, shape: Any, **options: Any) -> Tensor:
        draw = getattr(self._generator, "integers", None) or self._generator.randint
        limit = _real(count).long()
        return self._below(count, shape, lambda sizes: draw(limit.numpy(), size=sizes, **options))

    def random(self, size: Any = None, dtype: Any = None) -> Any:
        options = {} if dtype is None else {"dtype": dtype}
        return _result(self._uniform(_shape(size), **options), size, dtype)

    random_sample = random

    def standard_normal(self, size: Any = None, dtype: Any = None) -> Any:
        options = {} if dtype is None else {"dtype": dtype}
        return _result(self._normal(_shape(size), **options), size, dtype)

    def rand(self, *sizes: Any) -> Any:
        return self.random(sizes or None)

    def randn(self, *sizes: Any) -> Any:
        return self.standard_normal(sizes or None)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        share = self._uniform(_shape(size, low, high))
        return _result(_real(low) + (_real(high) - _real(low)) * share, size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return _result(_real(loc) + _real(scale) * self._normal(_shape(size, loc, scale)), size)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        normal = self._normal(_shape(size, mean, sigma))
        return _result((_real(mean) + _real(sigma) * normal).exp(), size)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        draw = self._generator.standard_exponential
        share = self._sample(_shape(size, scale), lambda sizes: -np.expm1(-draw(sizes)))
        return _result(-_real(scale) * (-share).log1p(), size)

    def _drawing(self, name: str, *args: Any) -> Function:
        return lambda: getattr(self._generator, name)(*map_leaves(example, args))

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        sizes = _shape(size, shape, scale)
        drawn = self._gamma(shape, sizes, self._drawing("standard_gamma", shape, sizes))
        return _result(_real(scale) * drawn, size)

    def standard_gamma(self, shape: Any, size: Any = None) -> Any:
        return self.gamma(shape, size=size)

    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        sizes = _shape(size, a, b)
        return _result(self._beta(a, b, sizes, self._drawing("beta", a, b, sizes)).clone(), size)

    def dirichlet(self, alpha: Any, size: Any = None) -> Any:
        draw = self._drawing("dirichlet", alpha, size)
        return TracedArray(self._gamma(alpha, (*_shape(size), len(alpha)), draw, True))

    def randint(self, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
        low, high = (0, low) if high is None else (low, high)
        found = self._integers(_real(high) - _real(low), _shape(size, low, high), dtype=dtype)
        return _result(found + to_tensor(low, torch.int64), size, dtype)

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = int, endpoint: bool = False
    ) -> Any:
        low, high = (0, low) if high is None else (low, high)
        return self.randint(low, high + endpoint, size, dtype)

    def permutation(self, x: Any) -> Any:
        count = x if isinstance(x, int) else len(x)
        draw = self._generator.permutation
        order = self._sample((count,), lambda n: np.argsort(draw(*n)) / max(*n, 1)).argsort()
        return TracedArray(order if isinstance(x, int) else to_tensor(x)[order])

    def choice(self, a: Any, size: Any = None, replace: bool = True) -> Any:
        count = a if isinstance(a, int) else len(a)
        if replace:
            places = self._integers(count, _shape(size))
        elif isinstance(self._generator, np.random.RandomState) and isinstance(size, int):
            places = self.permutation(count).tensor[:size]
        else:
            raise TypeError
        return _result(places if isinstance(a, int) else to_tensor(a)[places], size)


def _with_plain_numbers(function: Function, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = bindings.replacing(plain, (args, kwargs))
    return function(*args, **kwargs)


class Draws:
    """Follows the generators that a recording's converted code draws from."""

    def __init__(self, known: Iterable[Any], patches: Patches, *, follows: bool) -> None:
        self._follows = follows
        #: For each generator that has not been seeded: itself, and the state that it was left in.
        self.free = {id(each): (each, generators.fingerprint(each)) for each in known}
        self._unrepeatable: set[int] = set()
        #: Each call of `seed`, with the generator's id and its state before.
        self.seedings: list[tuple[int, bytes]] = []
        #: Those that only some paths of a site have seeded, each with its state and that site.
        self.unsure: dict[int, tuple[Any, bytes, Site]] = {}
        #: Whether a generator has been seeded by the operating system, out of sight.
        self.has_used_entropy = False
        patches.while_listening(*_compat.ENTROPY, self._note_entropy)

    def _note_entropy(self, original: Function, *args: Any) -> Any:
        self.has_used_entropy = True
        return original(*args)

    def has_moved(self, generator: Any) -> bool:
        """Whether it has been seeded or drawn from, other than by a rule."""
        return generators.fingerprint(generator) != self.free[id(generator)][1]

    def replacement(self, function: Any) -> Function | None:
        if self._follows and any(function is maker for maker in _MAKERS):
            return functools.partial(self._make, function)
        if self.unsure and (function is copy.copy or function is copy.deepcopy):
            return lambda x, *args, **kwargs: function(self._check_readable(x), *args, **kwargs)
        generator = function.__self__ if type(function) in (MethodType, BuiltinMethodType) else None
        if not issubclass(type(generator), generators.OUTSIDE):
            return None
        if function.__name__ in ("getstate", "get_state"):
            self._check_readable(generator)
        if function.__name__ == "seed":
            return functools.partial(self._seed, function)
        is_free = self._follows and id(generator) in self.free and not self.has_moved(generator)
        draws = is_free and function.__name__ not in _STATE_METHODS
        return functools.partial(self._draw if draws else _with_plain_numbers, function)

    def _seed(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        if any(seed is not None for seed in (*args, *kwargs.values())):
            self.check_unsure()
            self.unsure.pop(id(method.__self__), None)
            self.seedings.append((id(method.__self__), generators.fingerprint(method.__self__)))
        return _with_plain_numbers(method, *args, **kwargs)

    def check_unsure(self) -> None:
        for generator, state, site in self.unsure.values():
            if generators.fingerprint(generator) != state:
                problem = "it seeds a random generator, which later code draws from"
                sites.fail(site, problem, "Set the seed outside.")

    def _check_readable(self, value: Any) -> Any:
        if id(value) in self.unsure:
            problem = "it seeds a random generator, whose state later code copies"
            sites.fail(self.unsure[id(value)][2], problem, "Set the seed outside.")
        return value

    def _make(self, maker: Function, *args: Any, **kwargs: Any) -> Any:
        if any(seed is not None for seed in (*args, *kwargs.values())):
            return _with_plain_numbers(maker, *args, **kwargs)
        made = maker(0)
        self.free[id(made)] = made, generators.fingerprint(made)
        self._unrepeatable.add(id(made))
        return made

    def _draw(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        generator = method.__self__
        with paused():
            before = generators.state_of(generator)
            real_args, real_kwargs = map_leaves(example, (args, kwargs))
            in_place = method.__name__ == "shuffle"
            answer = None if in_place else method(*real_args, **real_kwargs)
            after = generators.state_of(generator)
            generators.set_state(generator, before)
        kind = _Python if isinstance(generator, random.Random) else _NumPy
        rules = kind(generator, id(generator) not in self._unrepeatable)
        try:
            return getattr(rules, method.__name__)(*args, **kwargs)
        except (AttributeError, TypeError):
            return _unsupported(method, answer)
        finally:
            generators.set_state(generator, after)
            self.free[id(generator)] = generator, generators.fingerprint(generator)

    def refuse_unseen(self, from_known: bool) -> None:
        made = [self.free[key][0] for key in self._unrepeatable]
        if from_known or self.has_used_entropy or any(map(self.has_moved, made)):
            raise _C.ExportError(
                "cannot export this model: it draws from Python's or NumPy's random numbers inside "
                "NumPy, SciPy, compiled code or code without source, and the file would keep the "
                f"example's.\n{ADVICE}"
            )


def _unsupported(method: Any, answer: Any) -> Any:
    family = "random" if isinstance(method.__self__, random.Random) else "numpy.random"
    said = f"{family}.{method.__name__}", "the graph cannot draw these numbers", ADVICE
    if (
        not isinstance(answer, int | float | np.ndarray)
        or np.asarray(answer).dtype.kind not in "if"
    ):
        refuse(*said)
    with paused():
        tensor = torch.tensor(np.asarray(answer), device="cpu")
    _C.poison(tensor, *said)
    return TracedArray(tensor) if isinstance(answer, np.ndarray) else item(tensor)
