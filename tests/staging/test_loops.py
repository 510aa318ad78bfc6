"""Python's loops become Loop, for any number of steps."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import grad

import onnx_grad_ext
from helpers import (
    ROUTES,
    Fn,
    check,
    check_gradients,
    check_values,
    leaf,
    operator_types,
    run,
    session,
)

ROWS = {0: {0: "n"}}
torch.manual_seed(0)
INPUTS = [(torch.rand(n, 3, dtype=torch.float64) * k,) for n, k in ((3, 2), (1, 0.1), (7, 9))]


def counted(x):
    y = x
    for i in range(1, len(x), 2):
        y = (y * i).sin()
    return y


def shrinks(x):
    steps = 0
    while x.norm() > 1 and steps < 50:
        x = x * 0.6 + 0.01 * x.sin()
        steps += 1
    return x * steps


def walrus(x):
    while (size := x.norm()) > 1:
        x = x / size.sqrt() * 0.9
    return x.sin() * size


def endless(x):
    for i in itertools.count(1):  # noqa: B007
        x = x.sin() * 0.7
        if x.norm() < 0.5:
            break
    return x * x * i


def breaks(x):
    for i in range(20):
        if x.sum() < 0.5:
            break
        if i % 2:
            continue
        x = x.tanh() * 0.7
    else:
        x = x + 1
    return x * x


def returns(x):
    for row in x:
        if row.sum() > 9:
            return row * row
    return x[0].sin()


def zipped(x):
    total = x.sum(0)
    for i, (a, b) in enumerate(zip(x, reversed(x), strict=True), 1):
        total = (total + a * b / i).sin()
    return total


def collected(x):
    h, states, norms = x[0], [x[0]], []
    for row in x:
        h = (h + row).tanh()
        states.append(h)
        norms.append(h.norm().item())
    return torch.stack(states, 1) * states[-1][:, None] / len(states) + torch.tensor(norms).sum()


def written(x):
    out = torch.zeros_like(x)
    for t in range(len(x)):
        out[t] = (x[t] + out[t - 1]).sin()
    return out + x  # Without rows, `out` alone has no gradient, and the test gives fewer results.


def nested(x):
    for _ in range(len(x) - 1):
        for row in x:
            x = x.tanh() + (row if row.sum() > 1 else -row) / 4
    return x * x


def best_row(x):
    best, score = None, 1.0
    for row in x:
        if row.sum() > score:
            best, score = row, row.sum().item()
    return x[0].cos() if best is None else best.sin()


class Momentum:
    last = None

    def step(self, x):
        mixed = x if self.last is None else x + self.last / 2
        self.last = x
        return mixed.sin()


def helper_object(x):
    momentum = Momentum()
    for _ in range(len(x) - 1):
        x = momentum.step(x)
    return x * x


def descends(x):
    for _ in range(len(x) - 1):
        x = x - 0.1 * grad(x.sin().square().sum(), x, create_graph=True)[0]
    return x * x


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x)
        context.scale = scale
        return x.round()

    @staticmethod
    def backward(context, g):
        return g * context.scale * context.saved_tensors[0].cos(), None


def with_a_function(x):
    for _ in range(len(x)):
        x = x.sin() + Rounded.apply(x, 0.5)
    return x


LOOPS = {
    **{
        each.__name__: each
        for each in (
            *(
                counted,
                walrus,
                shrinks,
                breaks,
                returns,
                zipped,
                collected,
                written,
                nested,
                best_row,
            ),
            *(helper_object, descends, with_a_function, endless),
        )
    },
    "comprehension": lambda x: torch.stack([a.sin() if a.sum() > 1 else a * a for a in x]),
    "uneven chunks": lambda x: torch.cat([x[i : i + 2].sin() for i in range(0, len(x), 2)]),
    "generator": lambda x: sum(row.sin() for row in x) * all(row.sum() > 1 for row in x),
}


@pytest.mark.parametrize("first", range(2))
@pytest.mark.parametrize("name", sorted(LOOPS))
def test_values_and_two_derivatives(name, first):
    inputs = INPUTS[first:] + INPUTS[:first]
    with onnx_grad_ext.options(strict=True):
        proto = check_gradients(
            LOOPS[name], inputs, ROWS, dense=True, route=ROUTES[first], tolerance=1e-6
        )
    assert "Loop" in operator_types(proto)


def test_no_step_at_all():
    empty = [(torch.zeros(0, 3, dtype=torch.float64),)]
    with onnx_grad_ext.options(strict=True):
        check_values(zipped, INPUTS + empty, ROWS)
        check_values(zipped, empty + INPUTS, ROWS)


def test_a_check_still_ends_a_loop():
    def converges(x):
        steps = 0
        while x.norm() > 1:
            x, steps = x * x, steps + 1
            if steps > 30:
                raise RuntimeError("no convergence")
        return x

    runtime = session(check_values(converges, [(torch.full((9,), k),) for k in (0.9, 0.5)]))
    with pytest.raises(Exception, match="raises no RuntimeError"):
        run(runtime, (torch.ones(9),))


def fit(self, target, steps):
    latent = torch.zeros_like(target, requires_grad=True)
    optimizer = torch.optim.Adam([latent], lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        (self.net(latent) - target).square().sum().backward()
        optimizer.step()
    return latent.detach()


@pytest.mark.parametrize("route", ROUTES)
def test_an_optimizer_for_any_number_of_steps(route):
    model = Fn(fit, net=nn.Linear(3, 3).double().requires_grad_(False))
    inputs = [(x, torch.tensor(steps)) for (x,), steps in zip(INPUTS, (3, 0, 20), strict=True)]
    with onnx_grad_ext.options(strict=True):
        check(model, inputs, ROWS, route, tolerance=1e-7)


def test_an_attack_that_assigns_to_data():
    def attack(x):
        shift = torch.zeros_like(x, requires_grad=True)
        for _ in range(len(x) - 1):
            before = shift.detach()
            (x + shift).sin().sum().backward()
            shift.data = (shift + 0.1 * shift.grad).clamp(-0.3, 0.3)
            shift.grad.zero_()
            x = x + before
        return x + shift.detach()

    with onnx_grad_ext.options(strict=True):
        check(attack, INPUTS, ROWS)


def test_gradients_that_accumulate_over_the_steps():
    def accumulate(self, x):
        for row in x:
            self.net(row).square().sum().backward()
        return self.net.weight.grad

    with pytest.warns(UserWarning, match="first steps"):
        check(Fn(accumulate, net=nn.Linear(3, 2).double()), INPUTS, ROWS)


def dynamics(x, steps=1000):
    path = []
    for _ in range(steps):
        x = leaf(x)
        x = x - 0.01 * grad(x.sin().sum(), x)[0]
        path.append(x)
    return torch.stack(path)


def counts_itself(x):
    step = 0
    while step < 300:
        x, step = dynamics(x, 1)[0], step + 1
    return x


def over_an_array(x):
    for rate in np.linspace(0, 1, 300):
        x = dynamics(x * rate, 1)[0]
    return x


@pytest.mark.parametrize("function", [dynamics, counts_itself, over_an_array])
def test_a_long_fixed_loop_stays_small(function):
    assert len(operator_types(check(function, INPUTS, ROWS, tolerance=1e-9))) < 60


@pytest.mark.parametrize(
    ("options", "looped"),
    [({"unroll": 5}, True), ({"unroll": 6}, False), ({"unroll": 5, "portable": True}, True)],
)
def test_what_is_unrolled(options, looped):
    with onnx_grad_ext.options(**options):
        proto = check(lambda x: dynamics(x, 6), [(x.float(),) for (x,) in INPUTS], ROWS)
    assert bool({"Loop", "Scan"} & set(operator_types(proto))) == looped


@pytest.mark.parametrize("unroll", [2, 8])
def test_only_a_long_loop_whose_index_picks_a_function_stays_a_loop(unroll):
    def layers(x):
        functions = [torch.sin, torch.cos]
        for i in range(8):
            x = functions[i % 2](x)
        return x

    with onnx_grad_ext.options(unroll=unroll, strict=True):
        assert ("Loop" in operator_types(check_values(layers, INPUTS, ROWS))) == (unroll == 2)


@pytest.mark.parametrize("value", [-1, 1.5, "many"])
def test_unroll_is_a_number_of_steps(value):
    with pytest.raises(ValueError, match="unroll"):
        onnx_grad_ext.options(unroll=value)


def test_the_guided_sampler_of_the_examples(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "guided_sampler.py"
    done = subprocess.run([sys.executable, example, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("steps") == 3, done.stdout + done.stderr


def test_a_squeeze_of_what_the_loop_carries():
    def balanced(x):
        dual, costs = torch.zeros(len(x)).double(), -torch.cdist(x, x)
        for _ in range(1000):
            target = -(costs + dual[:, None]).logsumexp(0).squeeze()
            dual = (dual + target) / 2
            if torch.norm(dual - target) < 1e-9:
                break
        return dual

    with pytest.warns(UserWarning, match="n != 1, so that squeeze"):
        check_values(balanced, [(torch.randn(n, 3).double(),) for n in (4, 2, 9)], ROWS)
