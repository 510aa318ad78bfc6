"""The states of random generators: PyTorch's, NumPy's and Python's."""

from __future__ import annotations

import functools
import pickle
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from .. import _C

OUTSIDE = (random.Random, np.random.RandomState, np.random.Generator)


def is_generator(value: Any) -> bool:
    return isinstance(value, (torch.Generator, *OUTSIDE)) and type(value) is not random.SystemRandom


def shared() -> list[Any]:
    """Those that a draw uses unless it is given another."""
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    functions: Any = random.random, np.random.rand
    return [torch.default_generator, *on_gpus, *(each.__self__ for each in functions)]


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return _C.between_draws(generator.get_state)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        _C.between_draws(lambda: generator.set_state(state))
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def fingerprint(generator: Any) -> bytes:
    """The graph has the draws of PyTorch's generators, so those count only after a seed."""
    if not isinstance(generator, torch.Generator):
        return pickle.dumps(state_of(generator))
    is_free = 0 <= _C.between_draws(generator.initial_seed) - _C.FIRST_FREE_SEED < _C.FREE_SEEDS
    return b"" if is_free else bytes(state_of(generator).numpy())


def scramble(generators: Iterable[Any], turn: int) -> None:
    """Gives each a seed that no model would choose, so that the model's own seeding shows."""
    for number, generator in enumerate(generators):
        seed = 2 * number + turn
        if isinstance(generator, torch.Generator):
            _C.between_draws(functools.partial(generator.manual_seed, _C.FIRST_FREE_SEED + seed))
        elif isinstance(generator, np.random.Generator):
            set_state(generator, type(generator.bit_generator)(_C.FIRST_FREE_SEED + seed).state)
        elif isinstance(generator, np.random.RandomState):
            # Only the default bit generator can be seeded through it.
            bits = getattr(np.random, state_of(generator)["bit_generator"])
            set_state(generator, state_of(np.random.RandomState(bits(_C.FIRST_FREE_SEED + seed))))
        else:
            generator.seed((_C.FIRST_FREE_SEED + seed) % 2**32)
