"""Each rewrite keeps the values, and saves the work that it is meant to."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

from helpers import Fn, check, check_gradients, check_values, leaf, operator_types

ROWS = {0: {0: "n"}}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def batches(*rest):
    return [(torch.randn(n, *rest),) for n in (5, 2, 1, 0)]


def count(proto, *types):
    return sum(each in types for each in operator_types(proto))


def gradient(score, **members):
    def run(*args):
        *before, x = args
        x = leaf(x)
        return grad(score(*before, x).sum(), x)[0]

    return Fn(run, **members)


def test_the_seed_of_a_sum_is_never_built():
    model = gradient(lambda self, x: self.head(x.tanh()), head=nn.Linear(4, 3))
    proto = check(model, batches(4), ROWS)
    assert count(proto, "Expand", "Shape") == 0


def test_expansions_sink():
    def function(x):
        wide = x[:, :1, None].expand(-1, 4, 6)
        return [
            *(wide.exp() * 2, wide.permute(2, 0, 1)[1:3], wide.flatten(1), wide.reshape(-1, 8, 3)),
            *(wide.flatten(0, 1), wide.sum(1), wide.sum((0, 2)), wide.flip(0, 1), wide @ wide.mT),
            *(
                F.pad(wide, (1, 0), value=2),
                torch.cat([wide, wide * 2], 1),
                wide[:, :, :4] + x[:, None],
            ),
        ]

    check_gradients(function, batches(4), ROWS, order=1)


def test_an_expansion_to_nothing():
    check_values(lambda x: x.exp()[:, None].expand(-1, 0, 4).sum(1) + x, batches(4), ROWS)


def test_the_sum_of_no_copies_of_infinity_is_zero():
    inputs = [(torch.zeros(n), torch.tensor([math.inf])) for n in (2, 0)]
    check_values(lambda x, y: y.expand(x.shape[0]).sum(), inputs, ROWS)


def test_an_expansion_that_only_run_time_decides():
    inputs = [(torch.randn(a, 2), torch.randn(b, 2)) for a, b in ((3, 3), (1, 4), (1, 0))]
    dynamic = {0: {0: "a"}, 1: {0: "b"}}
    check_gradients(lambda a, b: (a.expand_as(b).exp(), a.expand_as(b).sum(0)), inputs, dynamic)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.permute(2, 0, 1).permute(0, 2, 1),
        lambda x: x.permute(2, 1, 0).unflatten(0, (2, 3)).permute(3, 1, 2, 0),
        lambda x: x.permute(2, 1, 0).flatten(0, 1).T,
        lambda x: x.permute(2, 0, 1).unflatten(0, (3, 2)).flatten(2)[None].permute(3, 0, 2, 1),
    ],
)
def test_permutations_merge(function):
    assert count(check_values(function, batches(4, 6), ROWS), "Transpose") == 1


def test_permutations_stay_apart_where_a_reshape_mixes_axes():
    check_values(lambda x: x.mT.reshape(x.shape[0], 4, 6).permute(2, 0, 1), batches(4, 6), ROWS)


def test_the_gradient_of_a_split_is_one_concatenation():
    def score(x):
        a, b, c = x.chunk(3, 1)
        return a * b.sin() + c.exp()

    proto = check(gradient(score), batches(6), ROWS)
    assert (count(proto, "Concat"), count(proto, "Pad", "Add")) == (1, 0)


def test_gradients_of_pieces_that_overlap_or_leave_gaps():
    def score(x):
        pieces = x[:, 0:2].sin() * x[:, 1:3] + x[:, 5:7].exp() * x[:, 5:7].T.T + x[:, 3:7:2]
        return pieces.sum() + x[1:].cos().sum() + x[:1].exp().sum() + x[:, 7].square().sum()

    check(gradient(score), batches(9), ROWS)


def test_writes_to_each_column_are_one_concatenation():
    def function(x):
        y = torch.zeros_like(x)
        for i in range(6):
            y[:, i] = x[:, i].exp() * i
        return y

    assert count(check_values(function, batches(6), ROWS), "Concat") == 1


def test_slices_move_ahead_of_products():
    def function(self, x):
        return self.last(x.sin()).tanh()[:, 2:4], (x @ x.T)[:1], x.exp().T[1::3][1:]

    proto = check_values(Fn(function, last=nn.Linear(9, 50)), batches(9), ROWS)
    assert any(n.op_type == "Slice" and n.input[0] == "model.last.bias" for n in proto.graph.node)


def test_zeros_are_not_multiplied_by_weights():
    def score(self, x):
        y = self.last(x)
        return y[:, 1:, 3:5].sin() * y.detach().sum()

    assert count(check(gradient(score, last=nn.Linear(4, 9)), batches(3, 4), ROWS), "Pad") <= 1


def test_signs_and_factors():
    def function(x):
        column = x[:, :1].exp()
        return -x * 2 * 3, x + -x.sin(), -(x / column), -x * -x.cos(), x * column * 3 * column

    check_gradients(function, batches(4), ROWS)
    assert operator_types(check_values(lambda x: -x * 2 * 3, batches(4), ROWS)) == ["Mul"]


def test_factors_that_keep_a_product_in_range_stay_in_order():
    check_values(lambda x: x * 1e30 * 1e30, [(torch.tensor([1e-30]),)])


def test_repeated_gradients_share_their_work():
    def laplacian(self, x):
        x = leaf(x)
        slope = grad(self.net(x).sum(), x, create_graph=True)[0]
        return sum(grad(slope[:, i].sum(), x, retain_graph=True)[0][:, i] for i in range(3))

    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    proto = check(Fn(laplacian, net=net), batches(3), ROWS)
    # Two layers forwards, one backwards, and one for each direction.
    assert (count(proto, "Tanh"), count(proto, "MatMul")) == (2, 6)


def test_curvature_along_a_direction_needs_no_second_trip_backwards():
    def curvature(self, x, v):
        x = leaf(x)
        slope = grad(self.net(x).sum(), x, create_graph=True)[0]
        return (grad(slope, x, v)[0] * v).sum(1)

    layers = nn.Linear(3, 8), nn.Softplus(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)
    inputs = [(torch.randn(n, 3), torch.randn(n, 3)) for n in (4, 1, 0)]
    proto = check(Fn(curvature, net=nn.Sequential(*layers)), inputs, {0: {0: "n"}, 1: {0: "n"}})
    assert count(proto, "MatMul") == 5


def test_an_index_that_is_equal_along_rows_moves_rows():
    def function(x, index):
        spread = index[:, None].expand(-1, 3)
        return x.gather(0, spread), x.scatter_add(0, spread, x[index].exp())

    inputs = [(torch.randn(4, 3), torch.randint(4, (k,))) for k in (7, 1, 0)]
    proto = check_gradients(function, inputs, {1: {0: "k"}})
    assert count(proto, "GatherElements") == 0


@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.Hardtanh])
def test_finite_gradients_are_masked_by_products(activation):
    def loss(self, labels, x):
        return F.cross_entropy(self.net(x), labels)

    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), activation(), nn.Linear(8, 3))
    labels = [[0, 2, 1], [1, -100, 0], [-100] * 3]
    inputs = [(torch.tensor(each * 512), torch.randn(1536, 4)) for each in labels]
    proto = check(gradient(loss, net=net), inputs)
    kinds = {n.op_type for n in proto.graph.node if n.name.startswith("net.2/grad")}
    assert "Where" not in kinds
    assert kinds == {"Mul"} if activation is nn.LeakyReLU else "If" in kinds


@pytest.mark.parametrize(
    "score",
    [
        lambda self, w, x: self.first(x).relu().sqrt(),
        lambda self, w, x: self.first(x).relu().log(),
        lambda self, w, x: self.first(x).relu() * w,
        lambda self, w, x: self.first(x).relu() * self.mask,
        lambda self, w, x: (self.first(x).relu() - self.first(x) * 1e3).exp(),
        lambda self, w, x: self.second(self.first(x).relu()).abs().sqrt(),
    ],
)
def test_a_mask_still_stops_infinities_and_nans(score):
    first, second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    with torch.no_grad():
        first.weight.copy_(torch.eye(2))
    mask = nn.Buffer(torch.tensor([1, math.inf]))
    x, w = torch.tensor([[1.0, -1.0], [-1.0, -2.0]]), torch.tensor([[1, math.nan], [math.inf, 1]])
    model = gradient(score, first=first, second=second, mask=mask)
    check(model, [(w, x)])
    check(model, [(w.repeat(4096, 1), x.repeat(4096, 1))])


def random_step(rng, x):
    """One operation that the rewrites know, as a function. Axis sizes may be dynamic."""
    a, b = rng.randrange(x.dim()), rng.randrange(x.dim())
    start, step, order = (
        rng.randrange(3),
        rng.choice([1, 1, 2]),
        rng.sample(range(x.dim()), x.dim()),
    )

    def cut(x, *bounds):
        return x[(slice(None),) * a + (slice(*bounds),)]

    steps = [
        lambda x: x.permute(order),
        lambda x: x.transpose(a, b).contiguous().sin(),
        lambda x: cut(x, start, None, step),
        lambda x: cut(x, None, start + 1),
        lambda x: cut(x, 1, None) * -cut(x, None, -1),
        lambda x: torch.cat([cut(x, start, None), -x, cut(x, None, 1)], a),
        lambda x: F.pad(x, (0, 0) * (x.dim() - 1 - a) + (start, 1)),
        lambda x: x.flip(a) * 0.5 - x.sum(b, keepdim=True) * 0.25,
        lambda x: x.sum(a, keepdim=True).expand_as(x),
    ]
    if x.dim() < 5:
        steps.append(lambda x: x.unsqueeze(a).expand(*x.shape[:a], start + 1, *x.shape[a:]))
        steps.append(lambda x: torch.cat([x, x * x], a).unflatten(a, (2, x.shape[a])))
    if x.dim() > 1:
        steps.append(lambda x: x.flatten(min(a, x.dim() - 2), min(a, x.dim() - 2) + 1))
        steps.append(lambda x: (x @ x.mT).tanh())
    return rng.choice(steps)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    rng = random.Random(seed)
    inputs = [
        (torch.randn(n, 4, m, dtype=torch.float64),) for n, m in ((3, 5), (1, 2), (4, 1), (0, 3))
    ]
    steps, y = [], inputs[0][0]
    while len(steps) < 8 and y.numel() < 2000:
        steps.append(random_step(rng, y))
        y = steps[-1](y)

    def function(x):
        y = x = leaf(x)
        for step in steps:
            y = step(y)
        slope = grad(y.sum() + x.sin().sum(), x, create_graph=True)[0]
        return y, slope, grad(slope[:, 1].square().sum(), x)[0]

    dynamic = [{}, {0: {0: "n"}}, {0: {0: "n", 2: "m"}}][seed % 3]
    if seed % 3 == 1:
        inputs = [(torch.randn(n, 4, 5, dtype=torch.float64),) for n in (3, 1, 0)]
    check(function, inputs if dynamic else inputs[:1], dynamic, tolerance=1e-10)
