"""Operators that only make or move elements, on a matrix whose two sizes are dynamic."""

import numpy as np
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F

from helpers import check, check_gradients, check_guarded, export_values, session
from helpers import run as run_file
from onnx_grad_ext import ExportError, options

AXES = {0: {0: "n", 1: "m"}}
SIZES = [(4, 6), (5, 3), (3, 8)]
SMALL = [(1, 2), (2, 1)]
EMPTY = [(0, 3), (2, 0)]


def matrices(sizes):
    torch.manual_seed(0)
    return [(torch.randn(size),) for size in sizes]


def has_the_gradient_of_a_tall_trace():
    """Older releases of PyTorch put ones off the diagonal too."""
    tall = torch.zeros(5, 2, requires_grad=True)
    return bool(torch.autograd.grad(tall.trace(), tall)[0].sum() == 2)


TALL_TRACE = has_the_gradient_of_a_tall_trace()


def trace(x):
    return (x if TALL_TRACE else x[: x.size(1)]).trace()


def joined(parts):
    """Weighs each part differently, so that their order matters to the gradient."""
    return torch.cat([(i + 1) * part.flatten()[None] for i, part in enumerate(parts)], 1)


def written(write):
    def run(x):
        y = x.clone()
        write(y, x)
        return y

    return run


AT_ANY_SIZE = {
    "slices": lambda x: joined([x[1:], x[:-1], x[-3:, 1:-1], x[2:1], x[::2, 1::3], x[-9:9]]),
    "dynamic_bounds": lambda x: joined(
        [x[: x.size(1) - 4], x[-x.size(1) :], x[x.size(0) // 2 :], x[:, : x.size(1) - 2]]
    ),
    "views": lambda x: x.T.unsqueeze(-1).expand(-1, -1, 2).movedim((0, 2), (2, 1)).flatten(1),
    "tensor_split": lambda x: joined([*x.tensor_split(3), *x.tensor_split([1, -1], 1)]),
    "cat": lambda x: torch.cat([x, torch.tensor([]), x.sin().double()], -1),
    "stacks": lambda x: joined([torch.dstack([x, -x]), torch.hstack([x, x.sin()])]),
    "repeat": lambda x: x[:, None].repeat(2, 1, 3, 2),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    "repeat_by_counts": lambda x: x.repeat_interleave((x > 0).sum(1), 0),
    "roll": lambda x: x.roll((-1, 7), (0, 1)) + x.roll(2),
    "flip": lambda x: x.flip(0, 1).rot90(),
    "block_diag": lambda x: torch.block_diag(x, x.sum(0)),
    "meshgrid": lambda x: joined(torch.meshgrid(x.sum(0), x.sum(1), indexing="xy")),
    "triangles": lambda x: x.tril(-1) + 2 * x.triu(2),
    "diagonals": lambda x: joined([x.diagonal(1), x.diag(-2), trace(x), x.diag_embed(-1, 0, 2)]),
    "diagonal_write": written(lambda y, x: y.diagonal(1).mul_(3)),
    "constant_pad": lambda x: F.pad(x, (1, 2, 0, x.size(1) % 3), value=2.0),
    "mask": lambda x: joined([x[x > 0], x[x.sum(1) > 0], x[:, x.sum(0) > 0]]),
    "mask_fill": written(lambda y, x: y.__setitem__(x > 0, 2.0)),
    "mask_write": written(lambda y, x: y.__setitem__(x > 0, x[x > 0].sin())),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x.sin()),
    "nonzero": lambda x: x[(x > 0).nonzero(as_tuple=True)] * (x > 0).nonzero().sum(1),
    "slice_scatter": lambda x: x.slice_scatter(x[1::2].sin(), 0, 1, None, 2),
    "sort": lambda x: x.sort(0, descending=True).values * x.argsort(1),
    "arange": lambda x: x * torch.arange(x.size(1), 0, -1) + torch.arange(0.5, x.size(1) + 0.5),
    "linspace": lambda x: x * torch.linspace(-1, 2, x.size(1)) * torch.eye(*x.shape),
    "filled": lambda x: x * x.new_full(x.shape, 2.5) + torch.full((x.size(0), 1), x.size(1)),
    "triu_indices": lambda x: x[tuple(torch.triu_indices(x.size(0), x.size(1), 1))],
}
UNLESS_EMPTY = {
    "select": lambda x: x[-1] + x[0, -1] + x.narrow(0, -1, 1).view(-1),
    "advanced": lambda x: x[x.argmax(0)[:, None], torch.tensor([-1, 0])],
    "advanced_apart": lambda x: torch.stack([x, x.sin()], 1)[x.argmax(0), :, torch.tensor([-1])],
    "accumulate": lambda x: x.index_put((x.argmax(0), x.argmin(1)[:1]), x[0].sin(), True),
    "index_add": lambda x: x.index_add(0, x.argmax(0), x[:1] * x[0, :, None], alpha=2),
    "index_fill": lambda x: x.index_fill(1, x.argmax(1), x[0, 0]),
    "gather": lambda x: x.gather(1, x.argsort(1)[:, :2]),
    "gather_rows": lambda x: x.gather(0, x.argmax(0)[:, None].expand(-1, x.size(1))),
    "gather_batched_rows": lambda x: torch.stack([x, x.sin()], 2).take_along_dim(
        x.argsort(1)[..., None], 1
    ),
    "scatter": lambda x: x.scatter(1, x.argsort(1)[:, :1], x[:, -1:].sin()),
    "scatter_add_rows": lambda x: x.scatter_add(0, x.argsort(0)[:, :1].expand_as(x) // 2, x.sin()),
    "take_and_put": lambda x: x.put(x.argmax(1), x.take(x.argmin(1)), accumulate=True),
    "topk": lambda x: x.topk(x.size(1) // 2 + 1).values,
    "order_statistics": lambda x: joined([x.median(), x.median(0)[0], x.kthvalue(1, 1)[0]]),
    "quantile": lambda x: x.quantile(torch.tensor([0.3, 1.0]), 1, keepdim=True),
    "replicate": lambda x: F.pad(x[None], (2, 0, 1, 3), mode="replicate"),
    "circular": lambda x: F.pad(x[None], (1, 1, 0, 1), mode="circular"),
    "one_hot": lambda x: x * F.one_hot(x.argmax(1), x.size(1)),
    "pixel_shuffle": lambda x: F.pixel_unshuffle(
        F.pixel_shuffle(torch.stack([x, -x, x.sin(), x.cos()]), 2).mT, 2
    ),
}
UNLESS_SMALL = {
    "reflect": lambda x: F.pad(x[None], (2, -1, 1, 2), mode="reflect"),
    "crop": lambda x: F.pad(x, (-1, 2, x.size(1) - 5, 0)),
    "unfold": lambda x: joined([x.unfold(0, 3, 2), x.unfold(1, 2, 2)]),
    "chunk": lambda x: joined([*x.chunk(2, 1), *x.split([1, x.size(0) - 1])]),
    "squeeze": lambda x: x[:, None].squeeze(),
}
ROWS = [
    pytest.param(function, sizes, id=name)
    for table, sizes in (
        (AT_ANY_SIZE, SIZES + SMALL + EMPTY),
        (UNLESS_EMPTY, SIZES + SMALL),
        (UNLESS_SMALL, SIZES),
    )
    for name, function in table.items()
]


@pytest.mark.parametrize(("function", "sizes"), ROWS)
def test_value_and_derivatives(function, sizes):
    if function is AT_ANY_SIZE["constant_pad"]:
        try:
            function(torch.zeros(EMPTY[0]))
        except RuntimeError:  # Older releases of PyTorch cannot pad to an empty result.
            sizes = SIZES + SMALL
    check_gradients(function, matrices(sizes), dynamic=AXES)


@pytest.mark.parametrize("rows", [True, False])
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin"])
def test_scatter_reduce_with_ties_and_zeros(reduce, include_self, rows):
    def run(x, source):
        index = (
            (source[:, :1] > 0).long().expand_as(source) if rows else (source.flip(0) > 0).long()
        )
        return x.scatter_reduce(0, index, source, reduce, include_self=include_self)

    torch.manual_seed(0)
    inputs = [(torch.randn(3, m).round(), torch.randn(n, m).round()) for n, m in SIZES + SMALL]
    check_gradients(run, inputs, dynamic={0: {1: "m"}, 1: {0: "n", 1: "m"}}, order=1)


WITHOUT_GRADIENT = {
    "searchsorted": lambda x: torch.searchsorted(x.sort(1)[0], x.flip(0), right=True),
    "bucketize": lambda x: torch.bucketize(x, torch.tensor([-1.0, 0.0, 0.5])),
    "bincount": lambda x: x.abs().long().flatten().bincount(x.flatten(), minlength=2),
    "histc": lambda x: x.histc(4),
    "mode": lambda x: x.mode(0).values,
    "stable_sort": lambda x: x.sort(dim=1, descending=True, stable=True),
    "unique": lambda x: x.unique(return_inverse=True, return_counts=True),
    "unique_rows": lambda x: torch.stack([x[0], x[-1]]).unique(dim=1, return_inverse=True),
    "unique_consecutive": lambda x: x.unique_consecutive(return_counts=True),
}


@pytest.mark.parametrize("name", WITHOUT_GRADIENT)
def test_counting_with_ties(name):
    def run(x):
        x = x.detach().requires_grad_()
        (rounded,) = torch.autograd.grad((x * x.detach().round()).sum(), x)
        return WITHOUT_GRADIENT[name](rounded)

    check(run, matrices(SIZES + SMALL), dynamic=AXES)


def test_as_strided_in_a_contiguous_tensor():
    check_gradients(lambda x: x.as_strided((3, 4), (2, 5), 1), matrices(SIZES[:1]))


def test_a_rank_that_depends_on_the_example_is_guarded():
    check_guarded(lambda x: x.squeeze(), matrices([(1, 6), (2, 9)]), AXES)


@pytest.mark.parametrize("function", [lambda x: x.unbind(0)[0], lambda x: x.split(2, 1)[0]])
def test_one_of_a_dynamic_number_of_parts(function):
    check_gradients(function, matrices([(1, 6), (2, 9)]), dynamic=AXES)


def test_strides_at_dynamic_sizes():
    def windows(x):
        return x.as_strided((len(x), x.shape[1] - 2, 3), (x.shape[1], 1, 1))

    check_gradients(windows, matrices([(2, 6), (3, 9)]), dynamic=AXES)


def test_strides_in_a_transposed_tensor_are_refused():
    with pytest.raises(ExportError, match="as_strided.*contiguous"):
        check_gradients(lambda x: x.T.as_strided((2,), (2,)), matrices([(2, 6)]), dynamic=AXES)


def test_a_refused_operator_is_not_taken_for_zero_in_a_second_derivative():
    def run(x, seed):
        x, seed = x.detach().requires_grad_(), seed.detach().requires_grad_()
        (slope,) = torch.autograd.grad(x.T.as_strided((2,), (2,)), x, seed, create_graph=True)
        return torch.autograd.grad(slope.sum(), seed)

    with options(check=False), pytest.raises(ExportError, match="as_strided"):
        check(run, [(torch.randn(2, 3), torch.randn(2))], dynamic=AXES)


DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-2, 5, x.shape),
    "randperm": lambda x: torch.randperm(x.size(0)),
    "normal": lambda x: torch.normal(x, 2.0),
    "uniform": lambda x: x.clone().uniform_(1, 4),
    "bernoulli": lambda x: torch.bernoulli(x),
    "exponential": lambda x: x.clone().exponential_(2),
    "geometric": lambda x: x.clone().geometric_(0.4),
    "log_normal": lambda x: x.clone().log_normal_(0, 0.3),
    "cauchy": lambda x: x.clone().cauchy_(1, 2).atan(),
    "multinomial": lambda x: (x[:, None] * torch.arange(4)).multinomial(2)[:, 1],
    "multinomial_replacing": lambda x: (x[:4] * torch.arange(4)).multinomial(x.size(0), True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_the_distribution_of_eager(name):
    torch.manual_seed(0)
    ort.set_seed(0)
    runtime = session(export_values(DRAWS[name], (torch.full((5,), 0.3),), {0: {0: "n"}}))
    x = torch.full((20_000,), 0.3)
    (drawn,), expected = run_file(runtime, (x,)), DRAWS[name](x).numpy()
    assert drawn.dtype == expected.dtype
    # The largest gap between the two distribution functions. Chance exceeds 0.025 once in 100,000.
    below = [np.sort(each).searchsorted(expected, "right") for each in (drawn, expected)]
    assert np.abs(below[0] - below[1]).max() / len(x) < 0.025
    assert (drawn != run_file(runtime, (x,))[0]).any()
