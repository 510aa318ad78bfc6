"""Values that leave for NumPy in the middle of forward, and come back."""

import numpy as np
import pytest
import torch
from torch import from_numpy
from torch.utils import _pytree as pytree

from helpers import ROUTES, check, export
from onnx_grad_ext import ExportError

DYNAMIC = {0: {0: "n"}}


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(n, 4),) for n in (3, 6, 2)]


def through(function):
    def model(x):
        return tuple(torch.as_tensor(y) for y in function((x * 1).numpy()))

    return model


def writes(a):
    row, copy = a[0], a.copy()
    a[a < 0] = 0
    a[:, 1] += 2
    a[1:] = a[:-1]
    row *= 3
    copy[::-1, 0] = a[:, 2]
    np.multiply(copy, a, out=copy)
    total = kept = a.sum()
    total += 1
    return a, row, copy, total, kept


def copies(a):
    flat, picked = a.T.ravel(), a[0, 0]
    cast = a.astype(np.float32)
    a += 1
    return flat, picked, cast


def made_to_size(a):
    table = np.zeros((a.shape[0], 2), np.float32)
    table[:, 0] = a[:, 1]
    return table, np.arange(a.shape[0]), np.linspace(0, 1, a.shape[0]), a / np.sqrt(a.size)


# fmt: off
CALLS = {
    "ufuncs": lambda a: (np.exp(a), np.log1p(abs(a)), np.maximum(a, 0), np.arctan2(a, 2), -a**2,
                         np.sign(a), a // 0.3, a % 0.3, (a > 0) & ~(a > 1), 1 / a, np.isnan(a)),
    "dtypes": lambda a: (a * np.ones(4), a * np.float64(2), a * 2.0, (a * 9).astype(int) / 2,
                         (a > 0).sum(), (a > 0).mean(0), a.astype(np.int32) + a, a.argmax(1) > 1.5),
    "reductions": lambda a: (a.sum(), a.mean(axis=0, keepdims=True), a.std(1), np.var(a, ddof=1),
                             a.max((0, 1)), np.min(a, -1), a.argmin(), np.ptp(a, 0), a.prod(1),
                             (a > 1).any(0), a.cumsum(), np.linalg.norm(a, axis=1),
                             np.average(a, 1, [1, 2, 3, 4]), np.count_nonzero(a > 0)),
    "order": lambda a: (np.sort(a, 0), np.argsort(a), np.median(a, 0), np.percentile(a, [10, 80]),
                        np.take_along_axis(a, a.argmax(1)[:, None], 1)),
    "indexing": lambda a: (a[-1], a[1:, None, ::2], a[a > 0], a[:, [3, 0]], a[::-1].copy(),
                           a[..., 2:0:-1].copy(), a[np.where(a > 0)], a[:, None][0, :, [1, 2]],
                           np.take(a, [0, -1], 1), a[a.sum(1).argmax()],
                           np.take(np.eye(4), a.argmax(1), axis=0)),
    "shapes": lambda a: (a.T, a.reshape(-1, 2, 2).transpose(2, 0, 1), a.reshape(a.shape[0] * 2, 2),
                         np.expand_dims(a, (0, -1)).squeeze(0), a.flatten(), np.tile(a, (2, 1)),
                         np.repeat(a, 2, 0), np.roll(a, 1, 0), np.flip(a).copy(), np.diff(a)),
    "padding": lambda a: [np.pad(a, ((1, 3), (0, 2)), mode)
                          for mode in ("constant", "edge", "wrap", "reflect", "symmetric")],
    "joining": lambda a: (np.concatenate([a, np.ones((1, 4))]), np.stack([a, -a], -1),
                          np.hstack([a, a]), *np.split(a, 2, 1), np.array([a.min(), 2, a.max()]),
                          np.asarray(a, np.float64), np.append(a, 1)),
    "products": lambda a: (a @ a.T, a.dot(np.arange(4)), np.einsum("ij,ik->jk", a, a),
                           np.outer(a[0], a)),
    "choosing": lambda a: (np.where(a > 0, a, 0.5), np.clip(a, -0.5, None), a.clip(0, a.max() / 2),
                           a.round(1), np.zeros_like(a), np.nan_to_num(a)),
    "writes": writes,
    "copies": copies,
    "made_to_size": made_to_size,
}
# fmt: on


@pytest.mark.parametrize("name", CALLS)
def test_calls_are_followed(name):
    check(through(CALLS[name]), inputs(), dynamic=DYNAMIC)


def test_every_way_back():
    def model(x):
        a = np.tanh(x.numpy())
        assert isinstance(a, np.ndarray)
        ways = (from_numpy, torch.from_numpy, torch.tensor, torch.Tensor, torch.DoubleTensor)
        return (
            *(way(a) for way in (*ways, torch.asarray, x.new_tensor)),
            torch.tensor([a.min(), a.max()]),
            x * a.max(),
            a.max() * x,
            x * a,
            x[a > 0],
        )

    check(model, inputs(), dynamic=DYNAMIC)


@pytest.mark.filterwarnings("ignore:__array")
def test_numpy_on_tensors():
    def model(x):
        stacked = torch.from_numpy(np.stack([x, np.asarray(x) + 1]))
        return np.exp(x), stacked, np.float64(2) * x, np.clip(x, 0, 1), x / np.sqrt(x.shape[0])

    check(model, inputs(), dynamic=DYNAMIC)


def test_memory_is_shared():
    def model(x):
        y = x * 1
        a = y.numpy()
        shared, copied = torch.from_numpy(a), torch.tensor(a)
        a[0] = 5
        shared.mul_(2)
        return y, shared, copied, torch.from_numpy(a + 1)

    check(model, inputs(), dynamic=DYNAMIC)


@pytest.mark.parametrize("route", ROUTES)
def test_numpy_alone_brings_a_model_to_us(route):
    check(lambda x: torch.from_numpy(np.exp(x.numpy())), inputs(), dynamic=DYNAMIC, route=route)
    assert torch.tensor([torch.tensor(1), torch.tensor(2)]).tolist() == [1, 2]


def test_no_gradient_passes():
    def model(x):
        x = x.detach().requires_grad_()
        factor = torch.from_numpy(np.sin(x.detach().numpy()))
        return torch.autograd.grad((x * factor).sum(), x)[0]

    check(model, inputs(), dynamic=DYNAMIC)


def test_results_that_do_not_matter_need_not_be_followed(capsys):
    def model(x):
        print(np.unwrap(x.numpy()), f"{x.numpy().max():.2f}")
        return torch.from_numpy(x.numpy() + 1)

    check(model, inputs(), dynamic=DYNAMIC)
    assert f"{inputs()[0][0].max():.2f}" in capsys.readouterr().out


def accumulated(a):
    total = np.zeros(4, np.float32)
    total += a[0]
    return total


def assigned(a):
    table = np.zeros(4, np.float32)
    table[:] = a[0]
    return table


def filled_in_a_loop(a):
    table, scores = np.empty((len(a), 2)), np.ones(3)
    for i, row in enumerate(a):
        table[i] = row[:2]
        scores[0] += row.max()
    scores[1] = torch.from_numpy(a).sum().item()
    scores[2] = len(a)
    return table, scores


def looked_up(a):
    return np.array([10.0, 20, 30, 40])[a.argmax(1)]


@pytest.mark.parametrize("function", [accumulated, assigned, filled_in_a_loop, looked_up])
def test_an_array_that_the_model_makes_takes_traced_values(function):
    check(through(lambda a: pytree.tree_leaves(function(a))), inputs(), dynamic=DYNAMIC)


OLDER = np.zeros(4, np.float32)


def through_a_reversed_view(a):
    a[::-1][0] = 1
    return a


def stale_reversed_view(a):
    backwards = a[::-1]
    a += 1
    return backwards.copy()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.unwrap, "numpy.unwrap"),
        (lambda a: a * np.unique(a).shape[0], "numpy.unique"),
        (lambda a: a.sum(0, where=a > 0), "numpy.sum"),
        (np.add.accumulate, "numpy.add.accumulate"),
        (np.fft.fft, "numpy.fft.fft"),
        (lambda a: np.fill_diagonal(a, 0) or a, "numpy.fill_diagonal"),
        (lambda a: np.asarray_chkfinite(a.T).T, "numpy"),
        (lambda a: np.frombuffer(a, np.float32), "compiled code"),
        (lambda a: np.add(a[0], 1, out=OLDER), "numpy.add"),
        (lambda a: OLDER[a.argmax(1)], "numpy.asarray"),
        (through_a_reversed_view, "reversed view"),
        (stale_reversed_view, "reversed view"),
    ],
)
def test_what_cannot_be_followed_is_refused(function, message):
    with pytest.raises(ExportError, match=rf"(?s){message}.*test_numpy\.py"):
        export(through(lambda a: [function(a)]), inputs()[0])
