"""No pass drops, adds or moves a failure: a file fails for just the inputs that its model does.

The programs are seeded and random. Set FAILING_PROGRAMS=first:last to try other seeds.
"""

import itertools
import os
import random
import runpy

import pytest
import torch
from torch import nn
from torch.autograd import grad

from helpers import (
    Fn,
    assert_close,
    check,
    check_guarded,
    eager,
    export,
    leaf,
    needs_runtime,
    run,
    session,
)

SEEDS = range(*map(int, os.environ.get("FAILING_PROGRAMS", "0:40").split(":")))

# Each expression takes and gives matrices of x's sizes.

#: These fail for some inputs. `i` and `j` are positions, `d` is a divisor, and `c` may not fit.
FALLIBLE = [
    "{a}[i].sum(0) + {b}",
    "{a} * table[j].sum(0)",
    "{a}.narrow(1, j[0], 1) * {b}",
    "{a} + (7 // d)",
    "{a} + x * c",
    "{a} + (x.T @ c.expand(-1, 3)).sum(0)",
    "{a} + torch.cat([x.T, c.T]).sum()",
]
#: These do not need the elements of a table's rows, which fail, and so a pass may discard them.
DISCARDING = [
    "torch.cat([table[j], {a}])[2:]",
    "{a} + table[j][:0].sum(0)",
    "{a} + table[j][:, :0].sum()",
    "torch.cat([{a}, table[j].sum(0).expand_as(x)], 1)[:, :3]",
    "{a} + torch.stack([table[j], table[:2]]).sin()[1].sum(0)",
    "{a} + torch.fft.fft(table[j])[:0].real.sum(0)",
    "torch.func.vmap(lambda row: torch.cat([table[j][0], row])[3:])({a})",
]
PLAIN = [
    "({a} * {b}).sin()",
    "{a}.softmax(1) - {b}",
    "{a} @ table[:3]",
    "torch.where({a} > 0, {a}, {b})",
    "{a} + torch.func.grad(lambda t: (t * {b}).sin().sum())({a})",
    "{a} + torch.func.jacrev(lambda t: t.sin() * t.sum())({b}.sum(0)).diagonal()",
]


def draw_lines(rng, depth):
    """Statements that update u and v. Branches and loops may skip what would fail."""
    lines = []
    for _ in range(rng.randint(1, 2) if depth else 3):
        if depth < 2 and rng.random() < 0.5:
            head = rng.choice(["if flag:", "if not flag:", f"for k{depth} in range(steps):"])
            lines += [head, *(f"    {line}" for line in draw_lines(rng, depth + 1))]
        else:
            form = rng.choice(rng.choice([FALLIBLE, DISCARDING, PLAIN]))
            name = rng.choice("uv")
            lines.append(f"{name} = {form.format(a=name, b=rng.choice('uvx'))}")
    return lines


def draw_model(seed, folder):
    body = [
        "x = x.detach().requires_grad_()",
        "u, v = torch.autograd.grad(x.sin().sum(), x)[0], (x := x.detach()).cos()",
        *draw_lines(random.Random(seed), 0),
        "return u, v",
    ]
    source = "import torch\ndef model(x, c, table, i, j, d, flag, steps):\n"
    source += "".join(f"    {line}\n" for line in body)
    print(source)
    (path := folder / f"failing{seed}.py").write_text(source, encoding="utf-8")
    return runpy.run_path(str(path))["model"]


def inputs(rows=4, others=4, i=1, j=1, d=2, flag=True, steps=2):
    floats = (torch.randn(*sizes).double() for sizes in ((rows, 3), (others, 1), (5, 3)))
    return (*floats, *map(torch.tensor, ([i, 0], [j, 0], d, flag, steps)))


FAULTS = [{}, {"others": 3}, {"i": 4}, {"j": 5}, {"d": 0}, {"rows": 0, "others": 0}]


@pytest.mark.parametrize("seed", SEEDS)
@needs_runtime(1, 26, fault="ends the process for some invalid inputs")
def test_the_file_fails_where_the_model_does(seed, tmp_path):
    torch.manual_seed(seed)
    model = draw_model(seed, tmp_path)
    runtime = session(export(model, inputs(), {0: {0: "rows"}, 1: {0: "others"}}))
    for fault, flag, steps in itertools.product(FAULTS, (True, False), (0, 1, 2)):
        args, label = inputs(**fault, flag=flag, steps=steps), f"{fault}, {flag=}, {steps=}"
        try:
            want = eager(model, args)
        except (IndexError, RuntimeError):
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                print(label, run(runtime, args))
        else:
            for g, w in zip(run(runtime, args), want, strict=True):
                assert_close(g, w, 1e-9, label)


def slope(x):
    x = leaf(x)
    return grad(x.square().sum(), x)[0]


def test_a_guard_holds_where_the_example_finds_nothing():
    def large_slopes(x):
        return slope(x)[sorted({*(slope(x) > 1).nonzero().flatten().tolist()})]

    check_guarded(large_slopes, [(torch.full((3,), 0.1),), (torch.full((3,), 2.0),)])


def test_a_check_outlives_the_branch_whose_value_is_discarded():
    def model(x, j):
        rows = x[j] if x.sum() > 0 else x[:2]
        return torch.cat([rows, slope(x)])[2:]

    x, bad = torch.ones(3), torch.tensor([0, 3])
    runtime = session(check(model, [(x, torch.tensor([0, 1])), (-x, bad)]))
    with pytest.raises(Exception, match="out of range"):
        run(runtime, (x, bad))


@pytest.mark.parametrize("row", [0, 1, 2])
@pytest.mark.parametrize("by_mask", [False, True])
def test_a_masked_kernel_gives_exact_zeros(row, by_mask):
    def attack(self, x):
        x = leaf(x)
        y = nn.functional.conv2d(x, self.w * self.mask if by_mask else self.w, padding=1)
        return grad(y[:, :, 4].sin().sum(), x)[0] == 0

    torch.manual_seed(0)
    w, mask = torch.randn(64, 64, 3, 3) / 24, (torch.arange(3) != row).float()[:, None]
    model = Fn(attack, w=nn.Parameter(w if by_mask else w * mask), mask=mask)
    check(model, [(torch.randn(1, 64, 8, 8),)])
