"""Each pass that finds a cheaper algorithm: that it is used, and that the values are eager's."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import functional, grad
from torch.func import functional_call, hessian, jacfwd, jacrev, vmap

import onnx_grad_ext
from helpers import (
    Fn,
    assert_close,
    check,
    eager,
    export,
    leaf,
    operator_types,
    run,
    session,
    tensors,
)

ROWS = {0: {0: "rows"}}


@pytest.fixture
def checked(tmp_path):
    """Compares the file with eager PyTorch, and gives the passes that the report lists."""
    folders = (tmp_path / str(k) for k in itertools.count())

    def passes(model, inputs, dynamic=ROWS, tolerance=1e-4, **options):
        folder = next(folders)
        check(
            model,
            inputs,
            dynamic,
            "default",
            tolerance,
            report=True,
            artifacts_dir=folder,
            **options,
        )
        page = next(folder.iterdir()).read_text()
        section = page.partition("## Passes that changed the graph")[2].partition("##")[0]
        return set(re.findall(r"^\| ([a-z ]+) \|$", section, re.MULTILINE))

    return passes


def mlp(*widths, activation=nn.Tanh):
    layers = [m for pair in itertools.pairwise(widths) for m in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def frozen(function, net):
    return Fn(function, net=net).requires_grad_(False)


def rows(*shape, counts=(32, 3, 1)):
    return [(torch.randn(n, *shape),) for n in counts]


def laplacian(f, x):
    x = leaf(x)
    slope = grad(f(x).sum(), x, create_graph=True)[0]
    return sum(grad(slope[:, i].sum(), x, retain_graph=True)[0][:, i] for i in range(x.shape[1]))


def nested_laplacian(f, x):
    x = leaf(x)
    slope = grad(f(x.flatten(1)).sum(), x, create_graph=True)[0]
    places = itertools.product(range(x.shape[1]), range(x.shape[2]))
    return sum(grad(slope[:, i, k].sum(), x, retain_graph=True)[0][:, i, k] for i, k in places)


def by_rows(f, x):
    x = leaf(x)
    y = f(x)
    return torch.stack([grad(y[:, i].sum(), x, retain_graph=True)[0] for i in range(y.shape[1])], 1)


def by_identity(f, x):
    x = leaf(x)
    y = f(x)
    return torch.stack([grad(y, x, seed, retain_graph=True)[0] for seed in torch.eye(len(y))])


def by_written_seeds(f, x):
    x, columns = leaf(x), []
    y = f(x)
    for i in range(y.shape[1]):
        seed = torch.zeros_like(y)
        seed[:, i] = 2
        columns.append(grad(y, x, seed, retain_graph=True)[0])
    return torch.stack(columns, 1)


def trace_by_products(f, x):
    slope = torch.func.grad(lambda p: f(p).sum())
    entry = lambda p, e: torch.func.jvp(slope, (p,), (e,))[1] @ e
    return vmap(vmap(entry, (None, 0)), (0, None))(x, torch.eye(x.shape[1])).sum(1)


def stencil(conv=nn.Conv1d, **options):
    return nn.Sequential(
        conv(1, 16, 3, padding=1, **options), nn.Tanh(), conv(16, 1, 3, padding=1, **options)
    )


def clipped(self, x):
    def loss(weights, sample):
        return functional_call(self.net, weights, sample).sin().sum()

    weights = {name: weight.detach() for name, weight in self.net.named_parameters()}
    each = list(vmap(torch.func.grad(loss), (None, 0))(weights, x).values())
    scale = 1 / torch.cat([g.flatten(1) for g in each], 1).norm(dim=1).clamp(min=0.5)
    return [torch.einsum("b,b...->...", scale, g) for g in each]


def particles():
    def amplitude(self, x):
        return self.together(self.alone(x.unflatten(1, (-1, 3))).tanh().mean(1))

    return Fn(amplitude, alone=mlp(3, 32, 32), together=mlp(32, 16, 1))


def of_grid(f):
    return lambda v: f(v[None, None])[0, 0]


#: name: (the model, its inputs, passes that must change it)
PROGRAMS = {
    "tall": lambda: (
        frozen(lambda m, z: vmap(jacrev(m.net))(z), mlp(2, 32, 64)),
        rows(2),
        {"directions"},
    ),
    "wide": lambda: (
        frozen(lambda m, z: vmap(jacfwd(m.net))(z), mlp(64, 32, 2)),
        rows(64),
        {"directions"},
    ),
    "tall by a loop": lambda: (
        frozen(lambda m, z: by_rows(m.net, z), mlp(2, 32, 24)),
        rows(2, counts=(32, 1, 0)),
        {"roll", "directions"},
    ),
    "tall by an identity": lambda: (
        frozen(lambda m, z: by_identity(m.net, z.sum(0)), mlp(2, 256, 256, 40)),
        rows(2),
        {"roll", "directions"},
    ),
    "tall by written seeds": lambda: (
        frozen(lambda m, z: by_written_seeds(m.net, z), mlp(2, 32, 24)),
        rows(2),
        {"roll", "directions"},
    ),
    "trace by products": lambda: (
        frozen(lambda m, x: trace_by_products(m.net, x), mlp(24, 64, 64, 64, 1)),
        rows(24),
        {"diagonals"},
    ),
    "times a vector": lambda: (
        frozen(lambda m, x: vmap(jacrev(m.net))(x) @ x.cos()[..., None], mlp(32, 32, 32)),
        rows(32),
        {"uses", "directions"},
    ),
    "a vector times": lambda: (
        frozen(lambda m, x: x.cos()[:, None] @ vmap(jacrev(m.net))(x), mlp(32, 32, 32)),
        rows(32),
        {"uses"},
    ),
    "one row": lambda: (
        frozen(lambda m, x: vmap(jacrev(m.net))(x)[:, 3], mlp(32, 32, 32)),
        rows(32),
        {"uses"},
    ),
    "blocks of a batch": lambda: (
        frozen(lambda m, x: functional.jacobian(m.net, x).diagonal(0, 0, 2), mlp(4, 32, 3)),
        rows(4),
        {"uses", "colours"},
    ),
    "tall blocks by indexing": lambda: (
        frozen(
            lambda m, x: jacrev(m.net)(x)[torch.arange(len(x)), :, torch.arange(len(x))],
            mlp(2, 32, 32, 24),
        ),
        rows(2),
        {"uses", "colours", "directions"},
    ),
    "trace": lambda: (
        frozen(
            lambda m, x: torch.einsum("bii->b", vmap(hessian(lambda p: m.net(p).sum()))(x)),
            mlp(16, 32, 32, 1, activation=nn.SiLU),
        ),
        rows(16),
        {"uses", "diagonals"},
    ),
    "diagonal": lambda: (
        frozen(
            lambda m, x: vmap(hessian(lambda p: m.net(p).sum()))(x).diagonal(0, 1, 2),
            mlp(16, 64, 64, 64, 1),
        ),
        rows(16),
        {"uses", "diagonals"},
    ),
    "particles": lambda: (
        frozen(lambda m, x: laplacian(m.net, x), particles()),
        rows(18, counts=(32, 1, 0)),
        {"roll", "diagonals", "colours"},
    ),
    "particles by nested loops": lambda: (
        frozen(lambda m, x: nested_laplacian(m.net, x), particles()),
        rows(6, 3, counts=(32, 1, 0)),
        {"roll"},
    ),
    "band": lambda: (
        frozen(lambda m, u: jacrev(of_grid(m.net))(u), stencil()),
        rows(counts=(100, 7, 2, 1)),
        {"colours"},
    ),
    "periodic Hessian": lambda: (
        frozen(
            lambda m, u: hessian(lambda v: of_grid(m.net)(v * v.roll(1)).sum())(u),
            stencil(padding_mode="circular"),
        ),
        rows(counts=(200, 23, 11, 5, 2, 1)),
        {"colours"},
    ),
    "clipped": lambda: (Fn(clipped, net=mlp(64, 48, 32)), rows(64), {"outer products"}),
    "clipped sequences": lambda: (
        Fn(clipped, net=mlp(128, 96, 64)),
        rows(3, 128),
        {"outer products", "fallbacks"},
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_cheaper_algorithm_gives_eager_values(name, checked):
    model, inputs, passes = PROGRAMS[name]()
    assert checked(model, inputs) >= passes


@pytest.mark.parametrize("name", ["tall", "particles", "periodic Hessian", "clipped sequences"])
def test_trace_and_export_aten_take_it_too(name):
    model, inputs, _ = PROGRAMS[name]()
    traced = onnx_grad_ext.trace(model, inputs[0])
    program = onnx_grad_ext.export_aten(model, *inputs[0]).module()
    for args, got in ((inputs[1], traced(*inputs[1])), (inputs[0], program(*inputs[0])[0])):
        for g, want in zip(tensors(got), eager(model, args), strict=True):
            assert_close(g.detach().numpy(), want)


@pytest.mark.parametrize("name", ["tall", "particles", "periodic Hessian"])
@pytest.mark.parametrize("options", [{"portable": True}, {"target": "gpu"}], ids=str)
def test_files_without_branches_stay_so(name, options):
    model, inputs, _ = PROGRAMS[name]()
    with onnx_grad_ext.options(**options):
        assert "If" not in operator_types(check(model, inputs[:2], ROWS))


@pytest.mark.parametrize("name", ["tall", "periodic Hessian"])
def test_an_old_opset(name):
    model, inputs, _ = PROGRAMS[name]()
    check(model, inputs, ROWS, opset_version=11)


@pytest.mark.parametrize(
    ("conv", "sizes"),
    [(nn.Conv2d, [(16, 18), (3, 7), (1, 1)]), (nn.Conv3d, [(7, 7, 7), (2, 6, 3)])],
)
def test_stencils_in_more_dimensions(conv, sizes, checked):
    model = frozen(
        lambda m, u: jacrev(of_grid(m.net))(u),
        nn.Sequential(conv(1, 4, 3, padding=1), nn.Tanh(), conv(4, 1, 1)),
    )
    dynamic = {0: dict(enumerate("xyz"[: len(sizes[0])]))}
    assert "colours" in checked(model, [(torch.randn(size),) for size in sizes], dynamic)


def test_a_jacobian_in_a_loop(checked):
    def newton(self, u, steps):
        for _ in range(steps):
            u = u - 0.1 * jacrev(of_grid(self.net))(u).square().sum(0)
        return u

    inputs = [(torch.randn(n), torch.tensor(steps)) for n, steps in ((100, 2), (6, 3), (9, 0))]
    assert "colours" in checked(frozen(newton, stencil()), inputs)


def test_an_infinity_that_reverse_mode_masks_stays_masked(checked):
    model = frozen(lambda m, z: vmap(jacrev(lambda p: m.net(p.relu().sqrt())))(z), mlp(2, 32, 64))
    inputs = [(torch.rand(32, 2) + 0.1,), (torch.tensor([[-1.0, 2], [3, 0], [1, 1]]),)]
    assert eager(model, inputs[1])[0].isfinite().all()
    assert "directions" in checked(model, inputs)


def test_a_nan_stays_in_its_sample(checked):
    model, inputs, _ = PROGRAMS["trace"]()
    inputs[1][0][1, 2] = torch.nan
    assert "diagonals" in checked(model, inputs)


def test_a_structural_zero_stays_zero():
    model = Fn(lambda u: jacrev(lambda v: v.sqrt().tanh().exp().sin().cos() * v.roll(1))(u))
    u = torch.rand(200) + 0.5
    runtime = session(export(model, (u,), ROWS))
    u[7] = 0
    (got,), (want,) = run(runtime, (u,)), eager(model, (u,))
    assert want[100, 7].isnan() and got[100, 7] == 0
    assert_close(got[:, 8:], want[:, 8:])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return 2 * g.flip(-1)


def hooked(hook):
    def layer(h):
        h.register_hook(hook)
        return h

    return layer


def cut(h):
    with torch.no_grad():
        scale = h.sin()
    return h * scale


@pytest.mark.parametrize(
    "layer",
    [Doubled.apply, cut, hooked(lambda g: 3 * g), hooked(lambda g: g.clamp(-0.05, 0.05))],
    ids=["backward", "no_grad", "linear hook", "clamping hook"],
)
def test_the_users_reverse_mode_defines_the_matrix(layer, checked):
    model = frozen(lambda m, z: by_rows(lambda x: m.net[2](layer(m.net[:2](x))), z), mlp(2, 32, 24))
    checked(model, rows(2))


def test_tokens_whose_gradients_cancel(checked):
    def norms(self, x):
        def loss(weight, sample):
            y = F.linear(sample, weight)
            return (y[0] - y[1]).sum()

        return (
            vmap(torch.func.grad(loss), (None, 0))(self.net.weight, x).flatten(1).norm(dim=1) * 1e3
        )

    close = torch.randn(4, 1, 128) + 1e-4 * torch.randn(4, 2, 128)
    inputs = [(torch.randn(32, 2, 128),), (close,)]
    assert "outer products" in checked(Fn(norms, net=nn.Linear(128, 96)), inputs, tolerance=1e-3)


def test_a_norm_whose_factors_are_far_out_of_range(checked):
    def norms(self, x):
        loss = lambda weight, sample: F.linear(sample * 1e25, weight) @ sample[:96] * 1e-25
        return vmap(torch.func.grad(loss), (None, 0))(self.net.weight, x).square().sum((1, 2))

    assert "outer products" in checked(Fn(norms, net=nn.Linear(128, 96)), rows(128))


def test_a_check_outside_the_used_part_still_fails():
    def first_row(self, x, index):
        return vmap(jacrev(lambda p: torch.cat([self.net(p), p[index]])))(x)[:, 0]

    model, x = frozen(first_row, mlp(32, 32, 32)), torch.randn(32, 32)
    runtime = session(check(model, [(x, torch.tensor([3, 4]))], ROWS))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(runtime, (x, torch.tensor([3, 40])))


def vocabulary_loss(self, h, labels):
    h = leaf(h)
    loss = F.cross_entropy(self.net(h), labels)
    return loss.detach(), grad(loss, [h, *self.net.parameters()])


def test_tiles_give_rows_and_sums(checked):
    inputs = [(torch.randn(n, 8), torch.randint(3000, (n,))) for n in (1200, 333, 7, 1, 0)]
    inputs[1][1][::3] = -100
    model, dynamic = Fn(vocabulary_loss, net=nn.Linear(8, 3000)), {0: {0: "n"}, 1: {0: "n"}}
    assert "tiles" in checked(model, inputs, dynamic)
    runtime = session(export(model, inputs[0], dynamic))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(runtime, (inputs[0][0], inputs[0][1].index_fill(0, torch.tensor(1199), 3000)))
    with onnx_grad_ext.options(target="gpu"):
        assert "Loop" not in operator_types(export(model, inputs[0], dynamic))


@pytest.mark.parametrize(
    "mix",
    [
        lambda y: y - y.mean(0),
        lambda y: y.softmax(0).softmax(1),
        lambda y: y.roll(1, 0) * y,
        lambda y: y[:, : len(y)] @ y,
        lambda y: y + torch.arange(len(y))[:, None] / 100,
    ],
)
def test_tiles_where_rows_meet(mix, checked):
    def slope(self, x):
        x = leaf(x)
        return grad(mix(self.net(x).tanh()).sin().sum(), x)

    checked(frozen(slope, nn.Linear(4, 3000)), rows(4, counts=(700, 37)))


def test_no_tiles_of_a_few_columns(checked):
    """Only the columns of a sparse product do not mix, and copying a few of them is slow."""
    entries = torch.randint(2000, (2, 200_000)), torch.randn(200_000)
    matrix = torch.sparse_coo_tensor(*entries, check_invariants=True).coalesce()

    def slope(x):
        x = leaf(x)
        return grad(torch.sparse.mm(matrix, x).sin().sum(), x)

    assert "tiles" not in checked(Fn(slope), [(torch.randn(2000, 64) / 10,)], {}, 1e-3)


def simulation(speed, u, source):
    speed, source, v, seen = leaf(speed), leaf(source), torch.zeros_like(u), []
    for t in range(source.shape[0]):
        v = v + 0.1 * speed * (u.roll(1) - u) - 0.01 * u.tanh() + source[t]
        u = u + 0.1 * v
        seen.append(u[:2])
    return grad(torch.stack(seen).sin().sum() + u.square().mean(), (speed, source))


def test_a_long_loop_keeps_checkpoints(checked):
    sizes = [(60_000, 75), (5, 1), (5, 2), (6, 9), (4, 10), (7, 143)]
    inputs = [
        (torch.rand(n).double(), torch.randn(n).double(), torch.randn(steps).double() / 9)
        for n, steps in sizes
    ]
    dynamic = {0: {0: "cells"}, 1: {0: "cells"}, 2: {0: "steps"}}
    assert "checkpoints" in checked(simulation, inputs, dynamic, 1e-8)
    traced = onnx_grad_ext.trace(Fn(simulation), inputs[0])
    for got, want in zip(traced(*inputs[4]), eager(simulation, inputs[4]), strict=True):
        assert_close(got.numpy(), want, 1e-8)


def test_checkpoints_by_the_examples_count(checked):
    def decay(u, steps):
        x = u = leaf(u)
        for _ in range(steps):
            x = x + 0.01 * x.sin()
        return grad(x.square().sum(), u)

    inputs = [
        (torch.randn(n), torch.tensor(k)) for n, k in ((100_000, 90), (3, 0), (3, -2), (4, 17))
    ]
    assert "checkpoints" in checked(decay, inputs)
    program = onnx_grad_ext.export_aten(Fn(decay), *inputs[0]).module()
    assert_close(tensors(program(*inputs[0]))[0].numpy(), eager(decay, inputs[0])[0])


def test_a_pass_can_be_left_out(checked, monkeypatch):
    monkeypatch.setenv("ONNX_GRAD_EXT_SKIP", "tiles,directions")
    model, inputs, _ = PROGRAMS["tall"]()
    assert "directions" not in checked(model, inputs)
