"""Random numbers: drawn in the graph, constant if the call seeds them, or refused."""

import random

import numpy as np
import pytest
import torch

from helpers import ExportError, check_guarded, check_values, export_values, run, session

ROWS = {0: {0: "n"}}
NUMPY, PYTHON = np.random.default_rng(1), random.Random(1)

#: Each with its mean and its standard deviation.
DRAWN = {
    "randn": (lambda n: np.random.randn(n), 0, 1),
    "rand": (lambda n: np.random.rand(n, 1)[:, 0], 0.5, 12**-0.5),
    "uniform": (lambda n: np.random.uniform(1, 3, size=n), 2, 3**-0.5),
    "normal": (lambda n: NUMPY.normal(2, 0.5, (n,)), 2, 0.5),
    "float32": (lambda n: NUMPY.standard_normal(n, dtype=np.float32), 0, 1),
    "exponential": (lambda n: NUMPY.exponential(2, n), 2, 2),
    "gamma": (lambda n: np.random.gamma(4, 0.5, n), 2, 1),
    "standard_gamma": (lambda n: NUMPY.standard_gamma(0.25, n), 0.25, 0.5),
    "beta": (lambda n: NUMPY.beta(0.5, 0.5, n), 0.5, 8**-0.5),
    "dirichlet": (lambda n: np.random.dirichlet([1, 1, 2], n)[:, 2].copy(), 0.5, 20**-0.5),
    "randint": (lambda n: np.random.randint(1, 4, n), 2, (2 / 3) ** 0.5),
    "integers": (lambda n: NUMPY.integers(2, size=n, endpoint=True), 1, (2 / 3) ** 0.5),
    "choice": (lambda n: np.random.choice([-1.0, 1.0], n), 0, 1),
    "permutation": (lambda n: np.random.permutation(n) / n, 0.5, 12**-0.5),
    "a new generator": (lambda n: np.random.default_rng().random(n), 0.5, 12**-0.5),
}


@pytest.mark.parametrize("name", DRAWN)
def test_arrays_are_drawn_in_the_graph(name):
    draw, mean, deviation = DRAWN[name]
    proto = export_values(lambda x: x + torch.from_numpy(draw(len(x))), (torch.zeros(3),), ROWS)
    runtime = session(proto)
    first, second = (run(runtime, (torch.zeros(50_000),))[0] for _ in range(2))
    assert not np.array_equal(first, second)
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=0.08)


@pytest.mark.parametrize(
    ("draw", "mean"),
    [
        (random.random, 0.5),
        (lambda: random.uniform(1, 2), 1.5),
        (lambda: PYTHON.gauss(3, 0.3), 3),
        (lambda: random.randint(0, 1), 0.5),
        (lambda: random.choice([1.0, 2.0]), 1.5),
        (np.random.rand, 0.5),
        (lambda: np.random.beta(0.4, 0.4), 0.5),
        (lambda: random.betavariate(1, 3), 0.25),
        (lambda: random.gammavariate(4, 0.1), 0.4),
    ],
)
def test_numbers_are_drawn_in_the_graph(draw, mean):
    runtime = session(export_values(lambda x: x + draw(), (torch.zeros(1),)))
    values = np.concatenate([run(runtime, (torch.zeros(1),))[0] for _ in range(1000)])
    assert abs(values.mean() - mean) < 0.1 < values.std()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + np.random.gamma(x.sum().item()),
        lambda x: x * random.paretovariate(2),
        lambda x: x[random.sample(range(2), 2)],
        eval("lambda x: x * random.random()"),
    ],
)
def test_the_rest_is_refused(function):
    with pytest.raises(ExportError, match="Draw them with PyTorch"):
        export_values(function, (torch.ones(2),))


def test_a_draw_that_no_output_needs_is_no_obstacle():
    check_values(lambda x: (np.random.weibull(2), x + 1)[1], [(torch.ones(2),)])


def globally_seeded(x):
    torch.manual_seed(3)
    np.random.seed(4)
    random.seed(5)
    return torch.dropout(x, 0.5, True) + torch.rand(3) + np.random.weibull(2) + random.random()


@pytest.mark.parametrize(
    "function",
    [
        globally_seeded,
        lambda x: x + torch.randn(3, generator=torch.Generator().manual_seed(1)),
        lambda x: x + torch.from_numpy(np.random.default_rng(0).normal(size=3)),
    ],
)
def test_what_the_call_seeds_is_eagers_own(function):
    check_values(function, [(torch.randn(3),), (torch.randn(3),)])


def test_seeded_numbers_of_a_dynamic_size_are_guarded():
    def noisy(x):
        torch.manual_seed(3)
        return x + torch.randn_like(x)

    check_guarded(noisy, [(torch.ones(3),), (torch.ones(4),)], ROWS, "n == 3")
