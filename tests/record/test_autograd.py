"""grad and backward in full, and the user code that runs inside a backward pass."""

import pytest
import torch
from torch import nn
from torch.autograd import Function, grad
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from helpers import ROUTES, ExportError, Fn, check, export, leaf

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def check_program(function, route="legacy"):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 3), nn.Tanh())
    inputs = [(torch.randn(n, 3),) for n in (2, 5, 1)]
    check(Fn(function, net=net), inputs, {0: {0: "n"}}, route)


@program
def fourth_order(self, x):
    y = x = leaf(x)
    for _ in range(4):
        (y,) = grad((self.net(x) * y.sin()).sum(), x, create_graph=True)
    return y


@program
def without_create_graph(self, x):
    x = leaf(x)
    return grad((grad(self.net(x).sum(), x)[0] * x.cos()).sum(), x)


@program
def two_leaves_with_one_value(self, x):
    a, b = leaf(x), leaf(x)
    return grad((a.sin() * b.exp() + a.sin()).sum(), (a, b))


@program
def two_tensors_with_one_value(self, x):
    x = leaf(x)
    a, b = x.sin(), x.sin()
    return grad((a * 2 + b * b).sum(), (a, b, x))


@program
def unused_inputs(self, x):
    x, spare = leaf(x), leaf(x)
    slope, nothing = grad(self.net(x).sum(), (x, spare), allow_unused=True)
    assert nothing is None
    return slope, grad(x.floor().sum(), (x, spare), materialize_grads=True)


@program
def gradient_of_the_cotangent(self, x):
    x, v = leaf(x), leaf(x.cos())
    return grad(grad(self.net(x), x, v, create_graph=True)[0].square().sum(), v)


@program
def accumulation(self, x):
    x = leaf(x)
    self.net(x).sum().backward()
    held = x.grad
    x.square().sum().backward()
    x.grad[:, 0] *= 3
    first = held.clone()
    x.grad = None
    x.exp().sum().backward(inputs=[x])
    return first, held, x.grad, self.net[0].weight.grad


@program
def backward_with_create_graph(self, x):
    x = leaf(x)
    torch.autograd.backward(self.net(x).square().sum(), create_graph=True, inputs=[x])
    x.grad.square().sum().backward()
    return x.grad


@program
def retained_and_inner_inputs(self, x):
    hidden = self.net[0](x)
    later = hidden.sin()
    hidden.retain_grad()
    later.square().sum().backward(retain_graph=True)
    later.exp().sum().backward(inputs=[later])
    return hidden.grad, later.grad


@program
def nested_grad_modes(self, x):
    x = leaf(x)
    with torch.no_grad():
        frozen = self.net(x)
        with torch.enable_grad():
            live = self.net(x)
        live.mul(2)
    return grad((frozen * live * x.data).sum(), x)


@program
def write_under_no_grad_keeps_the_path(self, x):
    x = leaf(x)
    hidden = x * 2
    with torch.no_grad():
        hidden[:, 1:].clamp_(-0.5, 0.5)
    return grad(hidden.square().sum(), x)


@program
def views_follow_their_base(self, x):
    x = leaf(x)
    hidden = x.exp() + 0
    column, flat = hidden[:, 1], hidden.view(-1)
    flat[0] = 5
    hidden.t().add_(x.t())
    hidden.unsqueeze_(0)[..., 2].mul_(3)
    return column, grad((column * hidden.sum(2)).sum(), x)


@program
def writes_with_index_tensors(self, x):
    x = leaf(x)
    out = x.new_zeros(x.shape[0], 4, 3)
    out[:, [2, 0]] = x.unsqueeze(1)
    out[torch.arange(x.shape[0]), 1] = x.sin()
    out[..., 3, 1:] = x[:, :1]
    return out, grad(out.square().sum(), x)


@program
def tensor_hooks(self, x):
    x, seen = leaf(x), []
    a, b = self.net(x), x.sin()
    a.register_hook(seen.append)
    a.register_hook(lambda g: g * x.detach())
    b.register_hook(lambda g: g.flip(0))
    x.register_hook(lambda g: g / g.shape[0])
    return grad((a + b).square().sum(), (x, a)), seen


@program
def hook_on_a_parameter(self, x):
    handle = self.net[0].weight.register_hook(lambda g: g.clamp(-0.1, 0.1))
    self.net(x).sum().backward()
    handle.remove()
    return self.net[0].weight.grad


@program
def guided_backpropagation(self, x):
    x = leaf(x)
    handles = [
        self.net[1].register_full_backward_hook(lambda _, g_in, g_out: (g_in[0].relu(),)),
        self.net[2].register_full_backward_pre_hook(lambda _, g_out: (g_out[0] * 2,)),
    ]
    slope = grad(self.net(x).sum(), x)
    for handle in handles:
        handle.remove()
    return slope


@program
def hooks_on_a_node(self, x):
    x, seen = leaf(x), []
    inner = x.sin()
    y = inner * x
    y.grad_fn.register_prehook(lambda g_out: (g_out[0] + 1,))
    y.grad_fn.register_hook(lambda g_in, g_out: seen.extend(g_in) or (g_in[0].relu(), g_in[1]))
    return grad(y.square().sum(), (x, y)), seen


class Exponential(Function):
    """Its backward is wrong on purpose, and uses a saved output."""

    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        return 3 * Reversed.apply(ctx.saved_tensors[0]) * g


class Reversed(Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -g


class Spread(Function):
    @staticmethod
    def forward(x, scale):
        return x.sum(0) * scale, x * 2, x.argmax(1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.shape = inputs[0].shape
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    @once_differentiable
    def backward(ctx, g_sum, g_double, _):
        return g_sum.expand(ctx.shape) / ctx.shape[0] + g_double.cos(), None


class AddOneInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.add_(1)

    @staticmethod
    def backward(ctx, g):
        return g * 5


exponential = Exponential.apply


@program
def function_at_second_order(self, x):
    x = leaf(x)
    (slope,) = grad(exponential(self.net(exponential(x))).sum(), x, create_graph=True)
    return slope, grad(slope.square().sum(), x)


@program
def function_with_an_unused_output(self, x):
    x = leaf(x)
    return grad(Spread.apply(x, 3)[0].square().sum(), x)


@program
def function_in_place(self, x):
    x = leaf(x)
    return grad(AddOneInPlace.apply(x * 2).square().sum(), x)


@program
def checkpoints(self, x):
    x = leaf(x)
    hidden = checkpoint(self.net, x, use_reentrant=True)
    checkpoint_sequential(self.net, 2, hidden, use_reentrant=False).sum().backward()
    return x.grad


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("function", PROGRAMS)
def test_program(function):
    check_program(function)


@pytest.mark.parametrize("function", [accumulation, guided_backpropagation, checkpoints])
def test_program_through_the_plain_call(function):
    check_program(function, "default")


@pytest.mark.parametrize("route", ROUTES)
def test_no_grad_around_the_export(route):
    @torch.enable_grad()
    def slope(self, x):
        return without_create_graph(self, x)

    with torch.no_grad():
        check_program(slope, route)


def test_a_tensor_in_a_closure_has_a_gradient():
    weight = torch.randn(3, requires_grad=True)
    check(lambda x: grad((x * weight).sin().sum(), weight), [(torch.randn(3),) for _ in range(2)])


def test_a_gradient_through_an_earlier_computation_is_refused():
    weight = torch.randn(3, requires_grad=True)
    earlier = weight * 2
    with pytest.raises(ExportError, match="computed before"):
        export(lambda x: grad((x * earlier).sum(), weight, retain_graph=True), (torch.ones(3),))


def test_the_grad_of_an_input_that_requires_none_is_refused():
    def pullback(self, x):
        self.net(x).sum().backward()
        return x * 2, x.grad

    with pytest.raises(ExportError, match="requires_grad"):
        check_program(pullback)


def test_a_hook_after_accumulation_is_refused():
    def hooked(self, x):
        x = leaf(x)
        x.register_post_accumulate_grad_hook(lambda t: t.grad.mul_(2) is None or None)
        x.sum().backward()
        return x.grad

    with pytest.raises(ExportError, match=r"(?s)hook.*test_autograd\.py"):
        check_program(hooked)
