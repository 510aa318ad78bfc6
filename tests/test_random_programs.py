"""Seeded random programs with broadcasting, views and writes, under each kind of derivative.

Set RANDOM_PROGRAMS=first:last to try other seeds.
"""

import os
import random

import pytest
import torch
from torch import func

from helpers import check

SEEDS = range(*map(int, os.environ.get("RANDOM_PROGRAMS", "0:64").split(":")))
#: (samples, n, m). The first is the example.
SIZES = [(2, 4, 5), (3, 6, 2), (1, 1, 1), (2, 0, 3), (2, 3, 0)]

# A step is a line of Python. It may name two earlier tensors, and an axis and a number.
VALUES = [
    "{a} + {b}",
    "{a} * {b}",
    "{a} - 0.5 * {b}",
    "{a} / (2 + {b}.square())",
    "torch.where({a} > 0.1, {a}, {b})",
    "torch.maximum({a}, {b} + 0.3)",
    "{a}.sin()",
    "{a}.tanh()",
    "({a} - 0.2).relu()",
    "{a}.clone()",
    "{a}.sum({axis})",
    "{a}.sum({axis}, keepdim=True)",
    "{a}.cumsum({axis})",
    "{a}.softmax({axis})",
    "{a}.flip({axis})",
    "{a}.roll({k}, {axis})",
    "{a} @ {b}.transpose(-1, -2)",
    "{a} @ {b}",
    "torch.cat([{a}, {b}], {axis})",
    "torch.stack([{a}, {b}], {axis})",
    "{a}.flatten().clone()",
    "{a}[..., [0, 2, 0]]",
    "torch.nn.functional.pad({a}, (1, {k}))",
    "{a} * {b}.shape[{axis}]",
]
VIEWS = [
    "{a}.transpose(0, {axis})",
    "{a}.unsqueeze({axis})",
    "{a}.select({axis}, {k})",
    "{a}[{k}:]",
    "{a}[..., :-1]",
    "{a}[..., ::2]",
    "{a}.view(-1)",
    "{a}.expand_as({b})",
    "{a}.diagonal(0, 0, -1)",
    "{a}.detach()",
]
WRITES = [
    "{a}.add_({b}.clone())",
    "{a}.mul_(0.7)",
    "{a}.copy_({b}.cos())",
    "{a}.masked_fill_({b} > 0.1, 0.4)",
    "{a}[..., :{k}] = 0.25",
    "{a}[{k}:] *= -1.5",
    "{a}[..., [2, 0]] += 1",
]


def gradient(f, x, y, z, create_graph=False):
    inputs = [t.detach().requires_grad_() for t in (x, y, z)]
    value = f(*inputs)
    slopes = torch.autograd.grad(value, inputs, create_graph=create_graph, materialize_grads=True)
    return (inputs, slopes) if create_graph else (value, *slopes)


def second_derivative(f, x, y, z):
    inputs, slopes = gradient(f, x, y, z, create_graph=True)
    return torch.autograd.grad(sum(g.sin().sum() for g in slopes), inputs, materialize_grads=True)


def gradient_of_vmap(f, xs, y, z):
    return gradient(lambda *a: func.vmap(f, (0, None, None))(*a).sin().sum(), xs, y, z)


#: Each takes the program and its inputs. Those named with vmap get several samples of x.
DERIVATIVES = {
    "gradient": gradient,
    "second_derivative": second_derivative,
    "vmap_of_gradient": lambda f, *a: func.vmap(func.grad(f, (0, 1, 2)), (0, None, None))(*a),
    "gradient_of_vmap": gradient_of_vmap,
    "forward": lambda f, *a: func.jvp(f, a, tuple(t.cos() for t in a)),
    "forward_over_reverse": lambda f, *a: func.hessian(f, 2)(*a),
    "reverse_over_forward": lambda f, *a: func.grad(lambda *b: func.jvp(f, b, a)[1])(*a),
    "vmap_of_jacobian": lambda f, *a: func.vmap(func.jacrev(func.grad(f, 2)), (0, None, None))(*a),
}


def compiled(lines, count):
    total = " + ".join(f"(v{i} + {i}).sin().sum()" for i in range(count))
    body = ["v0, v1, v2 = x * 1, y * 1, z * 1", *lines, f"return {total}"]
    source = "def program(x, y, z):\n" + "".join(f"    {line}\n" for line in body)
    names = {"torch": torch}
    exec(source, names)
    return names["program"], source


def draw_program(rng, runs, untracked_writes):
    """Adds random steps, keeping those with which eager PyTorch still `runs`."""
    lines, count = [], 3
    while len(lines) < 10:
        kind = rng.choice([VALUES, VIEWS, WRITES])
        a, b = (f"v{max(rng.randrange(count), rng.randrange(count))}" for _ in range(2))
        line = rng.choice(kind).format(a=a, b=b, axis=rng.randrange(-2, 2), k=rng.randrange(3))
        if kind is not WRITES:
            line = f"v{count} = {line}"
        elif untracked_writes and rng.random() < 0.25:
            line = f"with torch.no_grad(): {line}"
        if runs(compiled([*lines, line], count + (kind is not WRITES))[0]):
            lines.append(line)
            count += kind is not WRITES
    return compiled(lines, count)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    torch.manual_seed(seed)
    name, derivative = list(DERIVATIVES.items())[seed % len(DERIVATIVES)]
    mapped = "vmap" in name
    inputs = [
        (torch.randn(*[samples] * mapped, n, 3), torch.randn(m, 1, 3), torch.randn(3))
        for samples, n, m in SIZES
    ]

    def runs(program):
        try:
            for args in inputs:
                derivative(program, *args)
        except (RuntimeError, IndexError):
            return False
        return True

    assert runs(compiled([], 3)[0])
    # Forward mode ignores no_grad, and such a program is refused.
    program, source = draw_program(random.Random(seed), runs, "forward" not in name)
    print(name, source, sep="\n")
    dynamic = {0: {0: "samples", 1: "n"} if mapped else {0: "n"}, 1: {0: "m"}}
    check(lambda x, y, z: derivative(program, x, y, z), inputs, dynamic=dynamic)
