"""Draws by _standard_gamma and _sample_dirichlet, and their gradients."""

import pytest
import torch
import torch.distributions as D

from helpers import ExportError, check_values, export, export_values, leaf, run, session

COUNT = 20_000


def draws(function, *args):
    results = run(session(export(function, args, {0: {0: "n"}})), args)
    return [torch.from_numpy(each).double() for each in results]


def with_slope(distribution):
    def model(alpha):
        alpha = leaf(alpha)
        x = distribution(alpha).rsample()
        return x, torch.autograd.grad(x.sum(), alpha)[0]

    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gamma_has_its_distribution(dtype):
    alpha = torch.tensor([0.1, 0.9, 1, 3.5, 200, 1e5], dtype=dtype)
    x, slope = draws(with_slope(lambda a: D.Gamma(a, 1.0)), alpha.repeat(COUNT, 1))
    # Kolmogorov's test, which a right file fails once in a billion runs.
    shares = torch.special.gammainc(alpha.double(), x).sort(0).values
    assert (shares - torch.linspace(0, 1, COUNT)[:, None]).abs().max() < 3.4 / COUNT**0.5
    assert ((slope.mean(0) - 1).abs() < 7 * slope.std(0) / COUNT**0.5 + 1e-3).all()


def test_beta_has_its_moments():
    a = torch.tensor([0.01, 0.5, 2, 30])
    x, slope = draws(with_slope(lambda a: D.Beta(a, 1.5)), a.repeat(COUNT, 1))
    assert ((x > 0) & (x < 1)).all()
    moments = (x, a / (a + 1.5)), (slope, 1.5 / (a + 1.5) ** 2)
    for values, mean in (*moments, (x * x, a * (a + 1) / (a + 1.5) / (a + 2.5))):
        assert ((values.mean(0) - mean).abs() < 7 * values.std(0) / COUNT**0.5).all()


def test_the_slopes_are_pytorchs_in_every_region():
    def ratios(alpha, beta, x, share, expected):
        slopes = (
            torch._standard_gamma_grad(alpha, x),
            torch._dirichlet_grad(share, alpha, alpha + beta),
        )
        return torch.stack(slopes) / expected

    torch.manual_seed(0)
    alpha, beta = (torch.randn(2, 3000, dtype=torch.float64) * 1.5 + 1.5).exp()
    args = alpha, beta, D.Gamma(alpha, 1.0).sample(), D.Beta(alpha, beta).sample().clamp(max=0.999)
    check_values(ratios, [(*args, ratios(*args, 1))], tolerance=1e-6)


def test_a_seed_is_refused_where_the_parameters_vary():
    def model(alpha):
        torch.manual_seed(0)
        return D.Dirichlet(alpha).sample()

    with pytest.raises(ExportError, match="seed"):
        export_values(model, (torch.ones(3),))


def test_a_negative_concentration_is_no_valid_input():
    """Without validation PyTorch draws nonsense for it, and a probe must not be judged by that."""
    torch.manual_seed(0)
    model = with_slope(lambda a: D.Beta(a, a + 1, validate_args=False))
    runtime = session(export(model, (torch.rand(5000) * 4 + 0.2,), {0: {0: "n"}}))
    with pytest.raises(Exception, match="must not be negative"):
        run(runtime, (-torch.ones(2),))
