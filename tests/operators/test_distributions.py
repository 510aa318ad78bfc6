"""torch.distributions and torch.masked, which PyTorch writes in Python."""

import pytest
import torch
import torch.distributions as D
from named_sizes import check_row

import onnx_grad_ext
from helpers import assert_close, export_values, run, session


def multivariate(a, b):
    covariance = b.T @ b + torch.eye(3)
    return D.MultivariateNormal(a[0], covariance).log_prob(a)


ROWS = {
    "normal": lambda a, b: (
        D.Normal(a, b.exp()).cdf(b),
        D.Normal(a, b.exp()).icdf(b.sigmoid()),
        D.kl_divergence(D.Normal(a, b.exp()), D.Normal(b, a.exp())),
    ),
    "gamma": lambda a, b: (
        D.Beta(a.exp(), b.exp()).log_prob(a.sigmoid()),
        D.Dirichlet(a.exp()).entropy(),
    ),
    "discrete": lambda a, b: (
        D.Categorical(logits=a).log_prob(b.argmax(-1)),
        D.Bernoulli(logits=a).log_prob((b > 0).float()),
    ),
    "von_mises": lambda a, b: D.VonMises(a, b.exp()).log_prob(b),
    "multivariate": multivariate,
    "masked": lambda a, b: (
        torch.masked.sum(a, 1, mask=b > 0),
        torch.masked.softmax(a, 1, mask=b >= b[:, :1]),
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_first_derivatives(name):
    check_row(ROWS[name], ("n", 3), ("n", 3), order=1)


def test_validation_is_a_run_time_check_and_no_guard():
    def density(x):
        return D.Gamma(x.exp(), 2.0).log_prob(x)

    with onnx_grad_ext.options(strict=True):
        runtime = session(export_values(density, (torch.rand(3),), {0: {0: "n"}}))
    assert_close(run(runtime, (torch.ones(1),))[0], density(torch.ones(1)))
    with pytest.raises(Exception, match="raises no ValueError"):
        run(runtime, (-torch.ones(2),))
