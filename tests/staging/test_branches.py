"""Python's branches become If. Each model is exported on every input, and compared on all.

PYTEST_DONT_REWRITE: the models' asserts must be Python's own.
"""

import collections
import dataclasses
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

import onnx_grad_ext
from helpers import (
    ROUTES,
    ExportError,
    Fn,
    assert_close,
    check,
    check_calls,
    check_gradients,
    check_guarded,
    check_values,
    export,
    export_values,
    leaf,
    operator_types,
    run,
    session,
)

ROWS = {0: {0: "n"}}
torch.manual_seed(0)
INPUTS = [(torch.rand(n, 3, dtype=torch.float64) * k,) for n, k in ((2, 1), (5, -1), (3, 9))]


def chain(x):
    if x.sum() < 0:
        y = x.cos()
    elif len(x) > 2 and not x.max() < 2:
        y = x.square()
    else:
        y = x.tanh()
    return y * x


def early_return(x):
    with torch.enable_grad():
        if x.sum() < 0:
            return x.sin()
    y = x.exp()
    return y if 0 < x.max() < 2 else y.log1p()


def nonnegative(x):
    if x.min() < 0:
        raise ValueError("negative")
    return x.sqrt()


def recovers(x):
    try:
        y = nonnegative(x)
    except ValueError:
        y = x.square()
    return y.sin()


def numbers(x):
    scale, count = 1, 0
    if x.sum() > 0:
        scale = 1 / len(x)
        count += 2
    return x.sin() * scale + count


def none_on_one_side(x):
    bias = None
    if x.sum() > 0:
        bias = x.mean(0)
    return F.linear(x, x.new_ones(3, 3), bias).sin()


def text_on_each_side(x):
    name = "sin" if x.sum() > 0 else "cos"
    return getattr(torch, name)(x)


def written_in_place(x):
    y = x * 2
    if x.sum() > 0:
        y[0] = x[1].sin()
        y.mul_(x)
    return y


@dataclasses.dataclass
class Holder:
    value: object = None


def attribute(x):
    holder, table = Holder(x), {}
    if x.sum() > 0:
        holder.value = x.sin()
        table["extra"] = x.cos()
    return holder.value * table["extra"] if "extra" in table else holder.value


def appended(x):
    parts = [x]
    if x.sum() > 0:
        parts.append(x.sin())
    return torch.cat(parts).cos() / len(parts)


def unlike_items(x):
    parts = [x]
    for each in (x.sum(1), x.argmax(1)):
        if each.sum() > 0:
            parts.append(each)
    return sum((part / 2).sin().sum() * part.dim() for part in parts)


def items_of_two_dtypes(x):
    parts = [(x * 9).long()]
    if x.sum() > 0:
        parts.append(x.sin())
    return sum([part * (2 if part.is_floating_point() else 3) for part in parts]) * x


def a_float_among_ints(x):
    factors = [0.5]
    if x.sum() > 0:
        factors.append(len(x))
    return (x * sum(factors)).sin()


Pair = collections.namedtuple("Pair", ["first", "rest"])


def structures(x):
    pair = Pair(x, [x.sin()]) if x.sum() > 0 else Pair(x.cos(), [x * x])
    return pair.first * pair.rest[0]


def empty_on_the_example(x):
    large = x[x > 2]
    if large.numel() > 0:
        assert len(large) > 0
        return x / large.max()
    return x.sin()


class Bent(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(context, g):
        return g * context.saved_tensors[0].cos()


def hooked(x):
    if x.sum() > 0:
        x = x.sin()
        x.register_hook(lambda g: g * 3)
    return x.square()


def gradient_inside(x):
    if x.sum() > 0:
        return grad(x.sin().square().sum(), x, create_graph=True)[0]
    return x * x


class Base:
    def apply(self, x):
        return x.sin()


class Derived(Base):
    def apply(self, x):
        if x.sum() > 0:
            x = super().apply(x)
        return x * x


BRANCHES = {
    **{
        each.__name__: each
        for each in (
            *(chain, early_return, recovers, numbers, none_on_one_side, text_on_each_side),
            *(written_in_place, attribute, appended, structures, empty_on_the_example),
            *(gradient_inside, unlike_items, items_of_two_dtypes, a_float_among_ints),
        )
    },
    "function": lambda x: Bent.apply(x) if x.sum() > 0 else x.cos(),
    "super": Derived().apply,
    "a flag for an operator": lambda x: F.scaled_dot_product_attention(
        x, x, x, is_causal=len(x) > 2
    ),
    "no source": eval("lambda x: x.sin() if x.sum() > 0 else x.cos()"),
}


@pytest.mark.parametrize("first", range(2))
@pytest.mark.parametrize("name", BRANCHES)
def test_values_and_two_derivatives(name, first):
    inputs = INPUTS[first:] + INPUTS[:first]
    with onnx_grad_ext.options(strict=True):
        proto = check_gradients(BRANCHES[name], inputs, ROWS, route=ROUTES[first], tolerance=1e-9)
    assert "If" in operator_types(proto)


def test_cond():
    def slope(x):
        x = leaf(x)
        return grad(torch.cond(x.sum() > 0, torch.sin, torch.square, (x,)).sum(), x)

    runtime = session(export(slope, INPUTS[0], ROWS))
    for (x,) in INPUTS:
        assert_close(run(runtime, (x,))[0], x.cos() if x.sum() > 0 else 2 * x)


def test_a_hook_that_a_side_sets():
    with onnx_grad_ext.options(strict=True):
        check_gradients(hooked, INPUTS, ROWS, order=1)


def test_branches_in_a_row_do_not_multiply():
    def deep(x):
        for _ in range(20):
            if x.sum() > 0:
                x = x.sin() - 0.5
        return x

    assert operator_types(check_values(deep, INPUTS, ROWS)).count("If") == 20


@pytest.mark.parametrize("route", ROUTES)
def test_the_only_gradient_is_on_the_other_side(route):
    def function(x):
        if x.sum() < 0:
            x = leaf(x)
            return grad(x.square().sum(), x)[0]
        return x

    check(function, INPUTS, ROWS, route)


def test_the_other_side_leaves_no_mark(capsys, caplog):
    def function(self, x):
        if x.sum() < 0:
            print("negative")
            logging.getLogger(__name__).error("negative")
            self.seen = True
            self.count += 1
            x = -x
        return x

    model = Fn(function, count=nn.Buffer(torch.zeros(())))
    with pytest.warns(UserWarning, match="changes model.count"):
        runtime = session(export_values(model, INPUTS[0], ROWS))
    assert not hasattr(model, "seen") and model.count == 0
    assert not caplog.records and "negative" not in capsys.readouterr().out
    assert run(runtime, INPUTS[1])[0].min() > 0


def test_a_side_that_raises_fails_at_run_time():
    def function(x):
        if x.sum() < 0:
            x = nonnegative(x) if len(x) < 5 else nonnegative(-x)
        return x

    check_values(function, INPUTS, ROWS)


def test_a_write_to_what_may_be_another_tensor():
    def function(x):
        source = x * 2
        y = source if x.sum() > 0 else source.sin()
        y.add_(1)
        return source

    check_guarded(function, INPUTS[:2], ROWS)


def test_an_optimizer_passes_over_the_weights_of_the_other_side():
    def step(self, x):
        self.optimizer.zero_grad()
        y = self.a(x) if x.sum() > 0 else self.b(x)
        y.sum().backward()
        self.optimizer.step()
        return self.a.weight + self.b.weight

    a, b = nn.Linear(3, 1).double(), nn.Linear(3, 1).double()
    optimizer = torch.optim.SGD([*a.parameters(), *b.parameters()], lr=0.1, weight_decay=1)
    check_calls(Fn(step, a=a, b=b, optimizer=optimizer), INPUTS, ROWS)


def test_a_side_that_reads_memory_is_not_staged():
    check_guarded(
        lambda x: x * x.untyped_storage().nbytes() if len(x) == 5 else x, INPUTS[:2], ROWS
    )


def test_a_gradient_behind_a_branch_that_cannot_be_staged_is_not_left_to_pytorch():
    def model(x):
        while x.norm() > 1e3:
            x = x / x.untyped_storage().nbytes()
        if len(x) == 5:
            return x
        return torch.autograd.grad((x := x.detach().requires_grad_()).sin().sum(), x)[0]

    with pytest.warns(UserWarning, match="onnx_grad_ext.*run time"):
        export(Fn(model), INPUTS[0], ROWS)


def test_a_recursion_is_guarded():
    def halved(x):
        return x if x.abs().max() < 1 else halved(x / 2)

    check_guarded(halved, INPUTS[::2], ROWS)


def test_a_random_branch_takes_both_sides():
    def function(x):
        if torch.rand(()) < 0.5:
            x = -x
        return x

    runtime = session(export_values(function, (torch.ones(1),)))
    assert {run(runtime, (torch.ones(1),))[0].item() for _ in range(40)} == {-1, 1}


def test_strict_refuses_a_guard():
    with (
        onnx_grad_ext.options(strict=True),
        pytest.raises(ExportError, match=r"strict=True.*n == 2.*\n.*test_branches"),
    ):
        export_values(lambda x: x * len("-" * len(x)), INPUTS[0], ROWS)


@pytest.mark.parametrize("route", ROUTES)
def test_always_takes_over_a_model_without_a_gradient(route):
    with onnx_grad_ext.options(always=True):
        check(chain, INPUTS, ROWS, route)


def test_a_module_with_hooks_catches_no_error():
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double()
    net.register_forward_hook(lambda _, __, y: 2 * y)
    model = Fn(lambda self, x: grad(self.net(x := leaf(x)).sum(), x), net=net)
    with onnx_grad_ext.options(strict=True):
        check(model, INPUTS, ROWS)


def test_past_the_limit_on_recordings_a_branch_is_guarded(monkeypatch):
    def scaled(x):
        return x * 2 if x.sum() > 0 else x

    monkeypatch.setattr("onnx_grad_ext._capture.search.MOST_RECORDINGS", 1)
    check_guarded(scaled, [(torch.ones(2),), (-torch.ones(2),)])
