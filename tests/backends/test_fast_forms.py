"""The rewrites that exist for speed give the same values."""

import itertools
import random

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.nn.utils import rnn

import onnx_grad_ext
from helpers import Fn, check, check_gradients, check_values, leaf, operator_types, run, session

BATCH = {0: {0: "n"}}


def slope_of(function, **members):
    def run(self, x, *others):
        x = leaf(x)
        return grad(function(self, x, *others).sin().sum(), x)

    return Fn(run, unused=None, **members)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize(
    ("kernel", "padding"),
    [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2), (4, 1), (5, 2), (7, 3), ((3, 4), (1, 0))],
)
def test_a_strided_gradient_by_phases(kernel, padding, groups):
    model = slope_of(
        lambda self, x: self.net(x), net=nn.Conv2d(16, 16, kernel, 2, padding, 1, groups)
    )
    inputs = [(torch.randn(2, 16, *sizes),) for sizes in itertools.product((8, 9), (10, 7))]
    proto = check(model, inputs, {0: {2: "height", 3: "width"}})
    if groups > 1 and (padding == 0 or kernel != 2 and (kernel, padding) != (3, 2)):
        assert "ConvTranspose" not in operator_types(proto)


@pytest.mark.parametrize("margin", [0, 1])
def test_a_transposed_convolution_by_phases(margin):
    check_values(nn.ConvTranspose2d(16, 16, 3, 2, 1, margin, 16), [(torch.randn(2, 16, 5, 1),)])


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(("kernel", "padding"), [(3, 1), (3, 0), ((3, 5), (1, 0))])
def test_a_wide_gradient_by_pairs_of_rows(kernel, padding, opset):
    model = slope_of(lambda self, x: self.net(x), net=nn.Conv2d(64, 80, kernel, 1, padding))
    heights = (8, 7, 3, 4, *((1, 2) if padding else ()))
    inputs = [(torch.randn(n % 3, 64, n, 5 + n % 2),) for n in heights]
    proto = check(model, inputs, {0: {0: "n", 2: "height", 3: "width"}}, opset_version=opset)
    assert operator_types(proto).count("Conv") == 9


def test_pairs_of_rows_leave_a_gradient_zero_outside_its_field():
    model = slope_of(lambda self, x: self.net(x)[:, :, 4, 2], net=nn.Conv2d(64, 64, 3, 1, 1))
    x = torch.randn(1, 64, 9, 6)
    (slope,) = run(session(check(model, [(x,)])), (x,))
    assert ((slope != 0) == (model(x)[0] != 0).numpy()).all()


def test_a_factor_for_each_channel_goes_into_the_kernel():
    net = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 6, 3, 2), nn.GroupNorm(1, 6))
    for weight in net.parameters():
        nn.init.normal_(weight)
    inputs = [(torch.randn(n, 4, 7, 6),) for n in (2, 3)]
    check(slope_of(lambda self, x: self.net(x), net=net), inputs, BATCH)


def test_the_bias_before_a_max_pooling():
    def slopes(self, x):
        return grad(F.max_pool2d(self.net(x), 3, 2, 1).sin().sum(), list(self.parameters()))

    check(Fn(slopes, net=nn.Conv2d(2, 3, 1)), [(torch.randn(n, 2, 7, 6),) for n in (2, 0)], BATCH)


def graph_of(edges, nodes, *, busy=False):
    targets = torch.randint(-nodes, nodes, (edges,)) if edges else torch.zeros(0).long()
    targets[: edges // 2 if busy else 0] = 1
    return torch.randn(nodes, 4), torch.randn(edges, 64), torch.rand(edges, 1), targets


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("edges", [40, 2100])
def test_rows_are_added_in_slots(edges, weighted):
    def total(nodes, rows, weights, targets):
        rows = rows * weights if weighted else rows
        return rows.new_zeros(len(nodes), 64).index_add(0, targets % len(nodes), rows)

    inputs = [graph_of(edges, 9), graph_of(70, 30, busy=True), graph_of(3, 9), graph_of(0, 2)]
    inputs += [graph_of(900, 100), graph_of(900, 100, busy=True), graph_of(600, 2000)]
    for value, count, nodes in (-torch.inf, 50, 20), (torch.nan, 50, 20), (torch.inf, 900, 100):
        inputs.append(graph_of(count, nodes, busy=True))
        inputs[-1][1][0, 3] = value
    axes = {0: {0: "nodes"}} | {i: {0: "edges"} for i in (1, 2, 3)}
    types = operator_types(check_values(total, inputs, axes))
    assert "NonZero" in types
    # A small example leaves the choice of the form to run time.
    assert types.count("If") == (1 if edges > 40 else 4)


def large_products(proto):
    """How many Mul nodes give a matrix of 32 columns."""
    inferred = onnx.shape_inference.infer_shapes(proto).graph
    shapes = {x.name: x.type.tensor_type.shape.dim for x in inferred.value_info}
    products = [shapes.get(node.output[0], ()) for node in inferred.node if node.op_type == "Mul"]
    return sum(len(each) == 2 and each[1].dim_value == 32 for each in products)


def test_a_factor_for_each_row_waits_for_the_sum():
    def energy(self, distance, cutoff):
        basis = distance * torch.linspace(0, 1, 32)
        return sum(layer(basis).tanh() * cutoff for layer in self.layers)

    model = slope_of(energy, layers=nn.ModuleList(nn.Linear(32, 32) for _ in range(2)))
    inputs = [(torch.randn(n, 1), torch.randn(n, 1)) for n in (300, 2, 0)]
    proto = check(model, inputs, {0: {0: "n"}, 1: {0: "n"}})
    # Forwards 3, and backwards 2 for each slope and 1 for the basis.
    assert large_products(proto) == 8


@pytest.mark.parametrize("opset", [9, 20])
def test_a_column_meets_scalars_of_its_own_rank(opset):
    def column(_, x):
        return torch.where(x > 0.5, 2.0, x * 1.000001).clamp(min=-1) ** 2 / len(x) + 1e-9

    inputs = [(torch.randn(n, 1),) for n in (200, 1, 0)]
    check(slope_of(column), inputs, BATCH, opset_version=opset)


@pytest.mark.parametrize("dtype", [torch.double, torch.cdouble])
@pytest.mark.parametrize("values", [torch.linalg.eigvalsh, torch.linalg.svdvals])
def test_values_alone_need_no_signs_of_vectors(values, dtype):
    inputs = [(torch.randn(n, 3, 3, dtype=dtype),) for n in (2, 3)]
    proto = check_gradients(lambda a: values(a + a.mH), inputs, BATCH, tolerance=1e-8)
    assert "ArgMax" not in operator_types(proto)


def random_chain(seed):
    choice = random.Random(seed).choice
    steps = [
        lambda self, y, z, c: y * c,
        lambda self, y, z, c: y * self.row,
        lambda self, y, z, c: -3 * y,
        lambda self, y, z, c: y * z,
        lambda self, y, z, c: y - z,
        lambda self, y, z, c: self.net(y),
        lambda self, y, z, c: y.tanh(),
        lambda self, y, z, c: y.sum(-1, True) * z / 32,
    ]
    chosen = [(choice(steps), choice(range(k + 1))) for k in range(9)]

    def chain(self, x, c):
        values = [x * self.row]
        for step, other in chosen:
            values.append(step(self, values[-1], values[other], c))
        return values[-1]

    return Fn(chain, net=nn.Linear(32, 32), row=nn.Parameter(torch.randn(32))).double()


@pytest.mark.parametrize("seed", range(12))
def test_factors_through_random_chains(seed):
    inputs = [(torch.randn(n, 1).double(), torch.randn(n, 1).double()) for n in (300, 3)]
    check_gradients(random_chain(seed), inputs, {0: {0: "n"}, 1: {0: "n"}}, tolerance=1e-10)


@pytest.mark.parametrize("seed", range(6))
def test_factors_in_loops_and_branches(seed):
    def descend(self, x, c, steps):
        x = leaf(x)
        y = x * self.chain.row
        for _ in range(steps):
            y = self.chain(y, c).tanh() if c.sum() > 0 else y * c
        return grad((y * c).sum(), x)

    cases = [(300, 2, 1), (3, 3, -1), (5, 0, 1), (4, 1, 1)]
    inputs = [
        (torch.randn(n, 1).double(), sign * torch.rand(n, 1).double(), torch.tensor(steps))
        for n, steps, sign in cases
    ]
    model = Fn(descend, chain=random_chain(seed))
    proto = check(model, inputs, {0: {0: "n"}, 1: {0: "n"}}, tolerance=1e-10)
    assert {"Loop", "If"} <= set(operator_types(proto))


def test_a_stored_row_goes_into_the_weight_in_a_loop():
    def descend(self, x, steps):
        for _ in range(steps):
            x = leaf(x)
            x = x - 0.01 * grad(self.net(x).sum(), x)[0]
        return x

    model = Fn(descend, net=nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 1)))
    x = torch.randn(256, 3)
    proto = check(model, [(x, torch.tensor(n)) for n in (3, 0, 5)], BATCH)
    (body,) = (node.attribute[0].g for node in proto.graph.node if node.op_type == "Loop")
    assert any(node.op_type == "Mul" and "net.0.weight" in node.input for node in body.node)


@pytest.mark.parametrize("rows", [5, 20_000])
@pytest.mark.parametrize("wraps", [False, True])
def test_few_indices_and_many_are_checked_alike(wraps, rows):
    def read(_, x, index):
        return x[index] if wraps else x.index_select(0, index)

    x, axes = torch.randn(4, 2), {0: {0: "n"}, 1: {0: "k"}}
    valid = [(torch.randn(rows, 2), torch.tensor([4, 0])), (x, torch.tensor([3, -4 * wraps, 3]))]
    valid += [(x[:n], torch.zeros(0).long()) for n in (0, 4)]
    runtime = session(check(slope_of(read), valid, axes))
    for bad in (4, -5 if wraps else -1):
        with pytest.raises(Exception, match="an.index.is.out.of.range"):
            run(runtime, (x, torch.tensor([0, bad])))


def test_the_exact_form_of_max_pooling_stays_in_its_branch():
    model = slope_of(lambda _, x: F.max_pool2d(x, 3, 2, 1))
    proto = check(model, [(torch.randn(2, 3, 9, 9),)], BATCH)
    assert "ArgMax" not in operator_types(proto, while_finite=True)
    assert operator_types(proto).count("If") == 2


@pytest.mark.parametrize("dtype", [torch.float, torch.double, torch.cdouble])
@pytest.mark.parametrize("dynamic", [False, True])
def test_cholesky_and_solves_by_blocks(dtype, dynamic):
    def solve(a, b):
        factor = torch.linalg.cholesky(a @ a.mH / a.shape[-1] + torch.eye(a.shape[-1]))
        unit = torch.linalg.solve_triangular(a / 20, b, upper=True, unitriangular=True)
        return factor, torch.cholesky_solve(b, factor), unit

    sizes = (70, 0, 1, 32, 33, 64) if dynamic else (70,)
    inputs = [(torch.randn(2, n, n, dtype=dtype), torch.randn(n, 3, dtype=dtype)) for n in sizes]
    axes = {0: {1: "n", 2: "n"}, 1: {0: "n"}} if dynamic else None
    tolerance = 1e-3 if dtype == torch.float else 1e-10
    check_gradients(solve, inputs, axes, order=1, tolerance=tolerance)


def test_blocks_do_not_spread_nan():
    a, b = torch.eye(40) + torch.randn(40, 40) / 40, torch.randn(40, 2)
    b[20, 0] = torch.nan
    check_values(lambda a, b: torch.linalg.solve_triangular(a, b, upper=False), [(a, b)])


def test_blocks_find_the_first_pivot_that_is_not_positive():
    a = torch.eye(70).repeat(3, 1, 1)
    a[1, 40, 40], a[2, 3, 3] = -1, 0
    check_values(lambda a: torch.linalg.cholesky_ex(a)[1], [(a,)])


def test_blocks_under_vmap():
    factors = torch.func.vmap(lambda a: torch.linalg.cholesky(a @ a.T + torch.eye(40)).inverse())
    check_values(factors, [(torch.randn(n, 40, 40).double(),) for n in (2, 3)], BATCH)


def test_many_tiny_products():
    inputs = [(torch.randn(n, 2, 3, 4), torch.randn(n, 2, 3, 2)) for n in (200, 1, 0)]
    proto = check_gradients(lambda a, b: a.mT @ b, inputs, {0: {0: "n"}, 1: {0: "n"}})
    assert "MatMul" not in operator_types(proto)


def low_modes(x):
    spectrum = torch.fft.rfft2(x)
    kept = torch.zeros_like(spectrum)
    kept[:, :3, :4] = spectrum[:, :3, :4] * (1 + 2j)
    kept[:, -3:, :4] = spectrum[:, -3:, :4].conj()
    return torch.fft.irfft2(kept)


@pytest.mark.parametrize(
    "function",
    [
        low_modes,
        lambda x: torch.fft.fftn(x, dim=(1, 2))[:, 5:7, 20:].abs(),
        lambda x: torch.fft.ifft(F.pad(x[..., :5], (9, 10)), dim=-1, norm="ortho")[:, ::2].imag,
        lambda x: (y := torch.fft.fft(x))[..., :2].real + y.imag.sum(-1, True),
        lambda x: torch.fft.fft2(torch.cat([x[:, :2], torch.zeros_like(x), x[:, 2:3]], 1)).real,
    ],
)
def test_transforms_of_which_little_is_needed(function):
    check_gradients(
        function, [(torch.randn(n, 16, 24).double(),) for n in (2, 3)], BATCH, tolerance=1e-10
    )


def test_zeros_times_infinity_still_reach_a_transform():
    scale = torch.ones(16).index_fill(0, torch.tensor(9), torch.inf)
    check_values(lambda x: torch.fft.fft(F.pad(x, (0, 13)) * scale).isnan(), [(torch.randn(3),)])


@pytest.mark.parametrize("n", [256, 400, 1024, 1155])
def test_transforms_side_by_side(n):
    def function(x):
        return (
            torch.fft.rfft(x),
            torch.fft.ifft(x[:, 7:] * (1 + 2j), n),
            torch.fft.irfft(x[:, :50], n),
        )

    inputs = [(torch.randn(rows, n).double(),) for rows in (3, 1)]
    check_gradients(function, inputs, BATCH, order=1, tolerance=1e-10)


def test_an_lstm_runs_once_for_its_values_and_its_gradient():
    def run(self, x, lengths):
        x = leaf(x)
        y, (h, c) = self.net(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        score = y.data.sin().sum() + (h * c).sum()
        return y.data, h, c, *grad(score, [x, *self.parameters()])

    inputs = [(torch.randn(5, 3, 2), torch.tensor(n)) for n in ([2, 5, 1], [1, 1, 1])]
    types = operator_types(check(Fn(run, net=nn.LSTM(2, 4, bidirectional=True)), inputs))
    assert (types.count("Scan"), types.count("Loop"), types.count("LSTM")) == (4, 0, 0)


def test_what_does_not_change_leaves_a_loop():
    def run(x, a, steps):
        for _ in range(steps):
            x = leaf(x)
            x = x.detach() - 0.1 * grad((x @ (a @ a.T).tanh()).cos().sum(), x)[0]
        return x

    inputs = [(torch.randn(2, 3), torch.randn(3, 3), torch.tensor(n)) for n in (3, 0, 6)]
    (loop,) = (node for node in check(run, inputs).graph.node if node.op_type == "Loop")
    assert "Tanh" not in operator_types(loop.attribute[0].g)


def test_what_could_fail_stays_in_a_loop_that_may_take_no_step():
    def run(x):
        total = x.new_zeros(2)
        for row in x:
            total = total + row * x[0] + x.amax(0)
        return total

    check_values(run, [(torch.randn(n, 2),) for n in (3, 0, 1)], BATCH)


def test_the_gradient_of_a_long_fixed_loop():
    def run(_, x):
        for step in range(9):
            x = (x * 1.1 + step).sin()
        return x

    with onnx_grad_ext.options(unroll=0):
        proto = check(slope_of(run), [(torch.randn(n, 2),) for n in (3, 0, 1)], BATCH)
    assert "Scan" in operator_types(proto)


def test_the_gradient_of_split_heads():
    def attend(_, x):
        return F.scaled_dot_product_attention(*x.unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4))

    proto = check(slope_of(attend), [(torch.randn(n, 5, 24),) for n in (2, 1)], BATCH)
    orders = [
        list(node.attribute[0].ints) for node in proto.graph.node if node.op_type == "Transpose"
    ]
    assert [1, 3, 0, 2, 4] not in orders


def test_the_gradient_of_cross_entropy_scatters_into_no_zeros():
    def loss(_, x, classes):
        return (
            F.cross_entropy(x / 3, classes, ignore_index=2)
            + x.gather(1, classes[:, None] // 2).sum()
        )

    inputs = [(torch.randn(n, 5), torch.arange(n) % 5) for n in (4, 9)]
    proto = check(slope_of(loss), inputs, {0: {0: "n"}, 1: {0: "n"}})
    assert "ConstantOfShape" not in operator_types(proto)


@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_extremes_of_rows_by_slots(reduce):
    def pooled(x, index):
        start = x.new_zeros(5, 32)
        return start.scatter_reduce(0, index[:, None].expand_as(x), x, reduce, include_self=False)

    torch.manual_seed(0)
    # One target gets more rows than it has slots, and one gets none.
    crowded = torch.tensor([0] * 30 + [1, 2, 4])
    indices = torch.randint(5, (12,)), crowded, crowded[:0]
    inputs = [(torch.randn(len(index), 32), index) for index in indices]
    axes = {0: {0: "n"}, 1: {0: "n"}}
    assert "NonZero" in operator_types(check_gradients(pooled, inputs, axes))
    inputs[1][0][[0, 29, 31], [1, 2, 3]] = torch.nan
    check_values(pooled, inputs, axes)


def test_the_gradient_of_masked_rows_adds_nothing():
    inputs = [(torch.randn(n, 4),) for n in (6, 0, 1, 9)]
    proto = check(slope_of(lambda _, x: x[x[:, 0] > 0]), inputs, BATCH)
    assert all(each.name != "reduction" for node in proto.graph.node for each in node.attribute)


def test_a_float64_product_transposes_its_small_operand():
    inputs = [(torch.randn(500, 40).double(), torch.randn(2, 40).double())]
    inputs.append(tuple(x[:0] for x in inputs[0]))
    axes = {0: {0: "n"}, 1: {0: "m"}}
    proto = check_values(
        lambda a, b: (b @ a.T, a.T @ a[:, :2], a[None].mT @ a[:, :2]), inputs, axes
    )
    assert all(node.input[0] != "in0" for node in proto.graph.node if node.op_type == "Transpose")


def test_distances_between_many_points_go_by_a_product():
    inputs = [(torch.randn(n, 3).double(), torch.randn(4, 3).double()) for n in (5, 25, 26, 0)]
    proto = check_gradients(torch.cdist, inputs, BATCH, order=1, tolerance=1e-9)
    assert "MatMul" in operator_types(proto)


@pytest.mark.parametrize("size", [33, "dynamic"])
def test_running_reductions_go_by_blocks(size):
    def running(x):
        return (1 + x / 4).cumprod(1), x.logcumsumexp(-1), x.T.cummax(0)[0], x.cumsum(1)

    lengths = (33,) if size == 33 else (70, 8, 1, 0)
    inputs = [(torch.randn(5, n),) for n in lengths]
    inputs[0][0][1, 20] = -4  # A factor of zero.
    check_gradients(running, inputs, {} if size == 33 else {0: {1: "n"}}, order=1)


def test_order_statistics_sort_only_what_they_need():
    def statistics(x):
        return x.quantile(0.9, 1), x.quantile(0.5, 1, interpolation="higher"), x.topk(2)[0]

    inputs = [(torch.randn(n, 600),) for n in (3, 1, 4)]
    check_gradients(statistics, inputs, BATCH, order=1)
    inputs[2][0][[0, 1, 2], [5, 7, 9]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    check_values(lambda x: (*statistics(x), x.median(1)[0], x.nanmedian(1)[0]), inputs, BATCH)


def test_resizing_by_a_product_keeps_an_infinity_in_its_place():
    def resized(x):
        return F.interpolate(x, (9, 7), mode="bicubic"), F.adaptive_avg_pool2d(x, 3)

    inputs = [(torch.randn(2, 3, *sizes),) for sizes in ((12, 10), (3, 1100), (5, 8))]
    axes = {0: {2: "h", 3: "w"}}
    check_gradients(resized, inputs, axes, order=1)
    inputs[2][0][0, 0, 1, 2] = torch.nan
    assert "MatMul" in operator_types(check_values(resized, inputs, axes))


def test_a_long_dynamic_transform_takes_three_stages():
    inputs = [(torch.randn(2, n),) for n in (60, 24000, 131 * 137)]
    check_gradients(torch.fft.rfft, inputs, {0: {1: "n"}}, order=1)
