"""Jacobians, torch.func and forward mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad, functional, grad
from torch.func import functional_call, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp, vmap

from helpers import ROUTES, assert_close, check, export, run, script, session
from onnx_grad_ext import ExportError

BATCH = {0: {0: "n"}}
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


class Model(nn.Module):
    def __init__(self, body, net=None):
        super().__init__()
        torch.manual_seed(0)
        self.body = body
        self.net = net or nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))

    def forward(self, *inputs):
        return self.body(self.net, *inputs)


def rows(*rest, sizes=(2, 5, 1)):
    torch.manual_seed(1)
    return [(torch.randn(n, *rest),) for n in sizes]


def energy(net):
    return lambda x: net(x).square().sum()


def slope(f, x):
    x = x.detach().requires_grad_()
    return grad(f(x).sin().sum(), x)[0]


def batched_seeds(net, x):
    x = x.detach().requires_grad_()
    y, spare = net(x).sum(1), (x + 1).detach().requires_grad_()
    return grad(y, [x, spare], torch.eye(x.shape[0]), allow_unused=True, is_grads_batched=True)[0]


def duals(net, x):
    with forward_ad.dual_level():
        y = net(forward_ad.make_dual(x, x.cos())) * forward_ad.make_dual(x + 1, x)
        assert forward_ad.unpack_dual(x).tangent is None
        return tuple(forward_ad.unpack_dual(y))


def result_is_a_fresh_leaf(net, x):
    g = torch.func.grad(lambda p: p.sin().sum())(x).requires_grad_()
    net(g).sum().backward()
    return g.grad


def no_grad_hides_the_inner_gradient(net, x):
    def outer(p):
        with torch.no_grad():
            inner = torch.func.grad(energy(net))(p)
        return (inner * p).sum()

    return torch.func.grad(outer)(x)


def writes_to_its_argument(net, x):
    y = x * 2
    return vmap(lambda row: row.mul_(row.sum()).sin())(y), y


def pytrees(net, x):
    def f(a, scale, b, shift):
        return {"u": net(a["p"]) * scale + shift, "v": (b * a["q"][0], b)}

    tree = {"p": x, "q": [x.t()]}
    out = vmap(f, ({"p": 0, "q": -1}, None, None), {"u": 1, "v": (0, None)})(tree, 2, x[0], shift=1)
    return out["u"], *out["v"]


def several_arguments(transform):
    def body(net, x):
        def f(a, b):
            return (net(a) * b, a.sum() * b.sin()), a.cos()

        (first, second), aux = transform(f, (0, 1), has_aux=True)(x, x[0] * 2)
        return *first, *second, aux

    return body


def value_and_aux(net, x):
    f = grad_and_value(lambda k, p, *, s: (net(p * k).sum() * s, p.exp()), -1, has_aux=True)
    g, (value, aux) = f(3, x, s=0.5)
    return g, value, aux


def parameter_gradients(f):
    return lambda net, x: grad(
        f(net, x).sin().sum(), list(net.parameters()), materialize_grads=True
    )


EARLY = jacrev(torch.sin, chunk_size=2)
COMPOSITIONS = {
    "grad": lambda net, x: torch.func.grad(energy(net))(x),
    "grad_of_closure": lambda net, x: slope(
        lambda p: torch.func.grad(lambda q: (p * q.sin()).sum())(p), x
    ),
    "value_and_aux": value_and_aux,
    "fresh_leaf": result_is_a_fresh_leaf,
    "no_grad": no_grad_hides_the_inner_gradient,
    "vjp": lambda net, x: vjp(net, x)[1](x.cos()),
    "jvp": lambda net, x: jvp(net, (x,), (x.cos(),)),
    "jvp_of_jvp": lambda net, x: jvp(lambda p: jvp(net, (p,), (p,))[1], (x,), (x.cos(),)),
    "jvp_of_vmap": lambda net, x: jvp(vmap(net), (x,), (x.cos(),)),
    "jvp_of_pullback": lambda net, x: jvp(lambda v: vjp(net, x)[1](v.sin())[0], (x,), (x,)),
    "jacrev": lambda net, x: jacrev(net)(x),
    "jacfwd": lambda net, x: jacfwd(net)(x),
    "jacrev_arguments": several_arguments(jacrev),
    "jacfwd_arguments": several_arguments(jacfwd),
    "chunks": lambda net, x: (EARLY(x), jacrev(net, chunk_size=1)(x), vmap(net, chunk_size=2)(x)),
    "hessian": lambda net, x: hessian(energy(net))(x),
    "third_order": lambda net, x: vmap(jacrev(jacrev(jacfwd(net))))(x),
    "jacrev_of_vmap": lambda net, x: jacrev(vmap(net))(x),
    "vmap_of_jacrev": lambda net, x: vmap(jacrev(net))(x),
    "vmap_of_hessian": lambda net, x: vmap(hessian(energy(net)))(x),
    "all_pairs": lambda net, x: vmap(lambda a: vmap(lambda b: net(a - b) @ b)(x))(x),
    "grad_of_all_pairs": parameter_gradients(
        lambda net, x: vmap(lambda a: vmap(lambda b: net(a) * net(b))(x))(x)
    ),
    "grad_of_vmap": parameter_gradients(lambda net, x: vmap(net)(x)),
    "grad_of_unmapped": parameter_gradients(lambda net, x: vmap(lambda _: net(x[0]))(x)),
    "grad_of_vmap_of_grad": parameter_gradients(
        lambda net, x: vmap(torch.func.grad(energy(net)))(x)
    ),
    "written_argument": writes_to_its_argument,
    "pytrees": pytrees,
    "linearize": lambda net, x: torch.func.linearize(torch.sin, x)[1](x.cos()),
    "batched_seeds": batched_seeds,
    "duals": duals,
    "duals_under_no_grad": torch.no_grad()(duals),
    "inference_mode": torch.inference_mode()(lambda net, x: vmap(jacrev(net))(x * 2)),
    "jacobian": lambda net, x: functional.jacobian(lambda a, b: (net(a), a * b), (x, x[0]))[1],
    "jacobian_vectorised": lambda net, x: functional.jacobian(net, x, vectorize=True),
    "jacobian_forward": lambda net, x: functional.jacobian(
        net, x, vectorize=True, strategy="forward-mode"
    ),
    "grad_of_jacobian": parameter_gradients(lambda net, x: functional.jacobian(net, x, True)),
    "functional_hessian": lambda net, x: functional.hessian(energy(net), x),
    "functional_hessian_forward": lambda net, x: functional.hessian(
        energy(net), x, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
    "functional_products": lambda net, x: (
        *functional.vjp(net, x, x.cos()),
        *functional.jvp(net, x, x.cos()),
        *functional.hvp(energy(net), x, x.cos()),
        *functional.vhp(energy(net), x, x.cos()),
    ),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composition(name):
    if (
        name == "inference_mode"
        and not torch.inference_mode()(jacrev(torch.sin))(torch.ones(1)).any()
    ):
        pytest.skip("this release of PyTorch gives zeros there, so the export is refused")
    check(Model(COMPOSITIONS[name]), rows(3), dynamic=BATCH)


# Each works on one sample: x is (4, 3), and i holds two of its rows. w is shared, and like x.
SAMPLE_OPERATORS = {
    "rows": lambda x, i, w: x[i] * w[i] + x[:, [0, -1, 0]][1:3],
    "negative_rows": lambda x, i, w: x[i - 4],
    "index_arithmetic": lambda x, i, w: x * (i[0] * i[1] + 7) * (i[0] // 2) * i[1].clamp(min=2),
    "gather": lambda x, i, w: x.gather(0, i[:, None]) * w.gather(0, i[:, None]),
    "index_add": lambda x, i, w: x.index_add(0, i, w[:2]) * w.index_add(0, i, x[:2]),
    "scatter_add": lambda x, i, w: x.scatter_add(0, i[:, None], w[:2, :1]),
    "sort": lambda x, i, w: x.sort(0)[0] * w + x.topk(1, 1)[0],
    "reductions": lambda x, i, w: x.amax(0) * x.prod(0) + x.cumsum(1).log_softmax(0) + x.min(),
    "products": lambda x, i, w: (w @ x.t() @ x @ w.t()) * (x[0] @ w[0]),
    "batched_products": lambda x, i, w: w[:, None] @ x.t() @ w.expand(4, 4, 3),
    "joining": lambda x, i, w: F.pad(torch.cat([x.flip(0), w]), (1, 2))[::3],
    "layer_norm": lambda x, i, w: F.layer_norm(x, (3,), w[0], x[1]),
    "cross_entropy": lambda x, i, w: F.cross_entropy((x * w).t()[:2], i),
    "kernels": lambda x, i, w: F.conv1d(w[None], x[:, :, None].transpose(0, 1)[..., :1], x[0]),
    "images_and_kernels": lambda x, i, w: F.conv1d(x[None], x[:, None, :2] * w[0, 0], groups=4),
    "transposed": lambda x, i, w: F.conv_transpose1d(x[None], w[:, None], stride=2),
    "resizing": lambda x, i, w: F.interpolate(x[None, None], (5, 7), mode="bilinear"),
    "enlarging": lambda x, i, w: F.avg_pool2d(F.interpolate(x[None, None], scale_factor=2), 3),
}


@pytest.mark.parametrize("name", SAMPLE_OPERATORS)
def test_operator_under_vmap(name):
    f = SAMPLE_OPERATORS[name]

    def model(x, i, w):
        def total(*args):
            return f(*args).sin().sum()

        each = vmap(f, (0, 0, None))(x, i, w)
        inside = vmap(torch.func.grad(total, (0, 2)), (0, 0, None))(x, i, w)
        outside = torch.func.grad(lambda *a: vmap(total, (0, 0, None))(*a).sum(), (0, 2))(x, i, w)
        return each, *inside, *outside

    torch.manual_seed(0)
    inputs = [(torch.randn(n, 4, 3), torch.randint(4, (n, 2)), torch.randn(4, 3)) for n in (2, 5)]
    check(model, inputs, dynamic={0: {0: "n"}, 1: {0: "n"}})


def cnn():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Conv2d(4, 4, 2, groups=2), nn.Flatten(), nn.Linear(16, 3))


def test_per_sample_gradients_of_a_cnn():
    def body(net, x, label):
        def loss(weights, image, target):
            return F.cross_entropy(functional_call(net, weights, image[None]), target[None])

        weights = {name: w.detach() for name, w in net.named_parameters()}
        return tuple(vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, label).values())

    inputs = [(x, torch.randint(3, x.shape[:1])) for (x,) in rows(2, 6, 6)]
    check(Model(body, cnn()), inputs, dynamic={0: {0: "n"}, 1: {0: "n"}})


def test_gradient_of_a_mapped_cnn():
    body = parameter_gradients(lambda net, x: vmap(net)(x))
    check(Model(body, cnn()), rows(2, 2, 6, 6), dynamic=BATCH)


def test_jacobian_through_the_loops_of_a_recurrent_layer():
    model = Model(lambda net, x: functional.jacobian(lambda p: net(p)[0][-1], x), nn.GRU(3, 2))
    check(model, rows(3), dynamic=BATCH)


def iterate(x: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    y, scale = torch.ones(3), torch.ones(())
    while bool(scale < steps):
        y = y.sin() * x if bool(scale > 1) else y + x
        scale = scale + 1
    return y


def test_branches_and_loops_that_all_samples_share():
    scripted = script(iterate)

    def model(x, steps):
        return vmap(jacrev(scripted), (0, None))(x, steps)

    inputs = [(x, torch.tensor(k)) for (x,), k in zip(rows(3), (3, 5, 0), strict=True)]
    proto = export(model, inputs[0], dynamic=BATCH)
    for x, steps in inputs:
        want = vmap(jacrev(iterate), (0, None))(x, steps)
        assert_close(run(session(proto), (x, steps))[0], want)


def test_hooks_see_each_row_of_a_jacobian():
    def body(net, x):
        seen = []

        def f(p):
            hidden = p.sin()
            hidden.register_hook(seen.append)
            return net(hidden)

        return functional.jacobian(f, x), *seen

    check(Model(body), rows(sizes=(3, 3)))


class Doubling(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


def test_a_function_keeps_its_backward_under_vmap():
    model = Model(lambda net, x: vmap(jacrev(lambda p: net(Doubling.apply(p))))(x))
    check(model, rows(3), dynamic=BATCH)


def test_per_sample_jacobian_is_a_few_large_operators():
    graph = export(Model(COMPOSITIONS["vmap_of_jacrev"]), rows(3)[0], dynamic=BATCH).graph
    kinds = [node.op_type for node in graph.node]
    assert "Loop" not in kinds
    assert kinds.count("MatMul") + kinds.count("Gemm") <= 3


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_randomness(randomness):
    def model(x):
        def noisy(row):
            return (row * torch.rand(3)).sum()

        g, value = vmap(grad_and_value(noisy), randomness=randomness)(x)
        return g, value - (g * x).sum(1)

    noise, error = run(session(export(model, rows(3)[0], dynamic=BATCH)), (torch.ones(6, 3),))
    assert abs(error).max() < 1e-6
    assert len(set(noise[:, 0].tolist())) == (1 if randomness == "same" else 6)


def test_forward_mode_allows_writes_to_what_backward_would_need():
    check(lambda x: jvp(lambda p: p.tanh().mul_(p), (x,), (x.cos(),)), rows(3), dynamic=BATCH)


def test_no_samples():
    check(Model(COMPOSITIONS["vmap_of_jacrev"]), rows(3, sizes=(0, 3, 0)), dynamic=BATCH)


def test_a_view_as_itself_is_a_view():
    def model(x):
        y = x * 1
        y.view_as(y)[:, 0] = 2
        with torch.no_grad():
            y[:, 1:] *= 3
        return y

    check(lambda x: slope(model, x), rows(3), dynamic=BATCH)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["jvp", "vmap_of_jacrev", "duals"])
def test_both_calls_come_to_us(name, route):
    check(Model(COMPOSITIONS[name]), rows(3), dynamic=BATCH, route=route)


def test_forward_mode_through_no_grad_is_refused():
    def f(x):
        with torch.no_grad():
            y = x.sin()
        return x + y

    with pytest.raises(ExportError):
        export(lambda x: jvp(f, (x,), (x,))[1], rows(3)[0])


def scalars_times_floats(x):
    return torch.stack([x[0] * 0.1, x[1].sin() * x[0]])


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.jacfwd,
        torch.func.hessian,
        lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
        lambda f: torch.func.jacrev(torch.func.jacfwd(f)),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),)),
    ],
)
def test_a_tangent_that_pytorch_widens(transform):
    check(transform(scalars_times_floats), [(torch.randn(2),), (torch.randn(2),)])


class Batch:
    """Tensors that share their first axes, and that know those."""

    def __init__(self, parts, rank):
        self.parts, self.rank = parts, rank

    shape = property(lambda self: self.parts[0].shape[: self.rank])

    def __getitem__(self, index):
        return Batch([x[index] for x in self.parts], self.rank - 1)

    def unsqueeze(self, axis):
        return Batch([x.unsqueeze(axis) for x in self.parts], self.rank + 1)


torch.utils._pytree.register_pytree_node(Batch, lambda x: (x.parts, x.rank), Batch)


def teach_vmap_batches(monkeypatch):
    """As a library does, whose containers gain and lose the mapped axis."""
    own = torch._functorch.vmap
    process, add, unwrap = own._process_batched_inputs, own._add_batch_dim, own._unwrap_batched

    def processed(in_dims, args, func):
        return process(in_dims, args, func)[0], [0], args, None

    def created(_, args, level, __):
        return [Batch([add(x, 0, level) for x in args[0].parts], args[0].rank - 1)]

    monkeypatch.setattr(own, "_process_batched_inputs", processed)
    monkeypatch.setattr(own, "_create_batched_inputs", created)
    monkeypatch.setattr(
        own, "_unwrap_batched", lambda y, *rest: Batch(unwrap(y.parts, *rest), y.rank + 1)
    )


@pytest.mark.parametrize("is_taught", [False, True])
def test_a_map_over_a_container_with_a_shape(is_taught, monkeypatch):
    if is_taught:
        teach_vmap_batches(monkeypatch)

    def body(net, x):
        def one(batch):
            return Batch([net(batch.parts[0]) * (batch.rank + 1)], batch.rank)

        x = x.detach().requires_grad_()
        y = vmap(one)(Batch([x], 1))
        return grad(y.parts[0].sin().sum() * y.rank, x)[0]

    check(Model(body), rows(3), BATCH)
