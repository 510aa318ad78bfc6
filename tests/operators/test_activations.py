from functools import partial

import pytest
import torch
import torch.nn.functional as F
from domains import CUBE, INF, MATRIX, between, each_of, with_slopes
from named_sizes import check_row

from helpers import check, export, run, session

aten = torch.ops.aten

KINKED = {
    "relu": F.relu,
    "relu6": F.relu6,
    "aten_relu6": aten.relu6,
    "hardtanh": partial(F.hardtanh, min_val=-0.5, max_val=1),
    "hardswish": F.hardswish,
    "leaky_relu": partial(F.leaky_relu, negative_slope=0.2),
    "rrelu": F.rrelu,
    "threshold": lambda x: F.threshold(x, 0.5, -2),
    "hardshrink": F.hardshrink,
    "softshrink": F.softshrink,
    "elu": each_of(F.elu, partial(F.elu, alpha=2.0)),
    "celu": partial(F.celu, alpha=0.5),
    "selu": F.selu,
    "softplus": each_of(F.softplus, partial(F.softplus, beta=2, threshold=2)),
}
SMOOTH = {
    "sigmoid": each_of(torch.sigmoid, torch.special.expit, F.logsigmoid),
    "silu": F.silu,
    "mish": F.mish,
    "gelu": each_of(F.gelu, partial(F.gelu, approximate="tanh")),
    "glu": F.glu,
    "softmax": lambda x: (x.softmax(1), torch.special.softmax(x, 0), aten._softmax(x, 2, False)),
    "log_softmax": lambda x: (x.log_softmax(1), torch.special.log_softmax(x, -1)),
    "_log_softmax": lambda x: aten._log_softmax(x, 0, False),
    "scalar_softmax": lambda x: x.sum().softmax(0) * x,
    "_safe_softmax": lambda x: aten._safe_softmax(x.masked_fill(x < 2, -INF), -1),
    "backward_kernels": lambda x: (
        aten._softmax_backward_data(x, x.softmax(1), 1, x.dtype),
        aten._log_softmax_backward_data(x, x.log_softmax(1), 1, x.dtype),
        aten.sigmoid_backward(x, x.sigmoid()),
        aten.tanh_backward(x, x.tanh()),
        aten.native_dropout_backward(x, x > 0, 2.0),
        aten.threshold_backward(x, x.sin(), 0),
    ),
}
ROWS = KINKED | SMOOTH
KINKS = torch.tensor([-100, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 100])


@pytest.mark.parametrize("name", ROWS)
def test_activation(name):
    check_row(ROWS[name], CUBE, make=between(-7, 7), tolerance=1e-10)


def test_gradients_at_kinks():
    functions = [*KINKED.values(), F.hardsigmoid, F.logsigmoid, F.silu, F.mish]
    summed = [partial(lambda f, x: torch.atleast_2d(f(x))[-1].flatten(), f) for f in functions]
    check(each_of(*map(with_slopes, summed)), [(KINKS,)])


def test_hardsigmoid():
    check_row(F.hardsigmoid, MATRIX, make=between(-4, 4), order=1, tolerance=1e-10)


@pytest.mark.parametrize("shapes", [(CUBE, ("c",)), (MATRIX, (1,)), (("w",), ())])
def test_prelu(shapes):
    check_row(F.prelu, *shapes)


def test_rrelu_draws_slopes_in_training():
    x = -torch.ones(1000)
    proto = export(with_slopes(partial(F.rrelu, lower=0.2, upper=0.4, training=True)), (x,))
    y, slope = run(session(proto), (x,))
    assert (y == -slope).all()
    assert 0.2 <= slope.min() < 0.21 and 0.39 < slope.max() <= 0.4
