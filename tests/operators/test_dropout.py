from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from helpers import assert_close, check_gradients, export, leaf, run, session

DROPOUTS = [F.dropout, F.dropout2d, F.alpha_dropout, F.feature_alpha_dropout]


def value_and_slope(dropout, x):
    x = leaf(x)
    y = dropout(x)
    return y, torch.autograd.grad(y.sum(), x)[0]


@pytest.mark.parametrize("dropout", DROPOUTS)
def test_the_gradient_shares_the_mask(dropout):
    torch.manual_seed(0)
    model = partial(value_and_slope, partial(dropout, p=0.3, training=True))
    runtime = session(export(model, (torch.randn(2, 50, 2, 3),), {0: {0: "n"}}))
    x = torch.randn(200, 50, 2, 3)
    y, slope = run(runtime, (x,))
    kept = slope != 0
    assert abs(kept.mean() - 0.7) < 0.04
    whole_channels = (kept.all(axis=(2, 3)) == kept.any(axis=(2, 3))).all()
    assert whole_channels == (dropout in (F.dropout2d, F.feature_alpha_dropout))
    assert not np.array_equal(slope, run(runtime, (x,))[1])

    # Eager PyTorch draws another mask. Where the two agree, so must the values.
    eager_y, eager_slope = (value.detach().numpy() for value in model(x))
    same = kept == (eager_slope != 0)
    assert_close(y[same], eager_y[same])
    assert_close(slope[same], eager_slope[same])


@pytest.mark.parametrize("dropout", DROPOUTS)
@pytest.mark.parametrize(("p", "training"), [(0.5, False), (1.0, True)])
def test_nothing_random(dropout, p, training):
    x = torch.linspace(-1, 1, 24).view(2, 3, 2, 2)
    check_gradients(partial(dropout, p=p, training=training), [(x,)], order=1)
