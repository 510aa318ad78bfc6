"""Scripted branches and loops: gradients through them and inside them."""

from typing import Optional

import pytest
import torch
from torch import Tensor

from helpers import (
    ExportError,
    check,
    check_values,
    export,
    export_values,
    operator_types,
    run,
    script,
    session,
)

BATCH = {0: {0: "batch"}}


@script
def slope(y: Tensor, x: Tensor) -> Tensor:
    g = torch.autograd.grad([y.sum()], [x], create_graph=True, allow_unused=True)[0]
    return g if g is not None else torch.zeros_like(x)


def stepped(*counts):
    """Inputs of several sizes and of both signs, with these numbers of steps."""
    torch.manual_seed(0)
    return [
        (torch.randn(2 + k, 3) * 0.5 + (-1) ** k, torch.tensor(count))
        for k, count in enumerate(counts or (2, 5, 0, 1))
    ]


def branch(x, n):
    x = x.detach().requires_grad_()
    y = x.tanh()
    if bool(x.sum() > 0):
        y = y.sin() * x
    elif int(n) > 2:
        y = y.exp()
    g = slope(y, x)
    return y, g, slope(g * g, x)


def branch_with_other_sizes(x, n):
    x = x.detach().requires_grad_()
    y = x[:, :2].sin() if int(n) > 1 else torch.cat([x, x * x])
    return y, slope(y * y, x)


def branch_on_a_size(x, n):
    x = x.detach().requires_grad_()
    y = x * x if x.size(0) % 2 == 0 else x.cos()
    return slope(y, x) / x.size(0)


def branch_guards_a_singularity(x, n):
    x = x.detach().requires_grad_()
    y = (x * n).abs().sqrt() if int(n) > 0 else x
    return slope(y, x)


def gradient_inside_a_branch(x, n):
    x = x.detach().requires_grad_()
    y = x.sin() * x
    if int(n) > 1:
        y = y + slope(y * y, x)
    return y, slope(y, x)


def early_return(x, n):
    x = x.detach().requires_grad_()
    if int(n) == 0:
        return x * 2
    y = x.sin()
    if int(n) == 1:
        return slope(y, x)
    return slope(y * y, x)


def through_a_loop(x, n):
    x = x.detach().requires_grad_()
    w = x.mean(0).sin()
    y = x
    for i in range(int(n)):
        y = y + (y * w).tanh() / (i + 1)
    g = slope(y * y, x)
    return y, g, slope(g * g, x)


def inside_a_loop(x, n):
    for _ in range(int(n)):
        x = x.detach().requires_grad_()
        x = x - 0.3 * slope(x.sin().square(), x)
    return x


def through_and_inside_a_loop(x, n):
    x = x.detach().requires_grad_()
    q, p = x.sin(), x.cos()
    for _ in range(int(n)):
        p = p - 0.2 * slope(q.pow(4), q)
        q = q + 0.2 * p
    return q, slope(q * p, x)


def first_step_sees_the_input_twice(x, n):
    x = x.detach().requires_grad_()
    y = x
    for _ in range(int(n)):
        y = y - 0.2 * slope(y.sin() * x, y)
    return y, slope(y, x)


def nested(x, n):
    x = x.detach().requires_grad_()
    y = x
    for i in range(int(n)):
        for j in range(i):
            y = y.sin() + x * 0.5 if (i + j) % 2 == 0 else y * x.tanh()
    g = slope(y * y, x)
    return g, slope(g * g, x)


def while_loop(x, n):
    x = x.detach().requires_grad_()
    y = x.abs() + 0.1
    steps = 0
    while bool(y.sum() < 4 * n):
        y = y * 1.3 + x.square() * 0.1
        steps += 1
    return y, slope(y, x), torch.tensor(steps)


def break_and_continue(x, n):
    x = x.detach().requires_grad_()
    y = x
    for i in range(100):
        if i >= int(n):
            break
        if i == 1:
            continue
        y = y.sin() * x
    return slope(y, x)


def while_true(x, n):
    x = x.detach().requires_grad_()
    y = x
    i = 0
    while True:
        y = y.cos() * x
        i += 2
        if i > int(n):
            break
    return slope(y, x)


def rows_of_a_capture(x, n):
    x = x.detach().requires_grad_()
    h = torch.zeros(3)
    outputs = []
    for t in range(x.size(0)):
        h = (h * 0.7 + x[t]).tanh()
        outputs.append(h)
    y = torch.stack(outputs, 1)
    g = slope(y * y, x)
    return y, g, slope(g * g, x)


def rows_by_unbind(x, n):
    x = x.detach().requires_grad_()
    total = torch.zeros(3)
    for row in x.unbind(0):
        total = total.sin() + row
    return slope(total, x)


def list_with_a_first_item(x, n):
    x = x.detach().requires_grad_()
    path = [x]
    y = x
    for _ in range(int(n)):
        y = y.sin()
        path += [y]
    joined = torch.cat(path, 1)
    return joined, slope(joined * joined, x), path[-1] * len(path)


def list_read_in_the_loop(x, n):
    x = x.detach().requires_grad_()
    path = [x]
    for _ in range(int(n)):
        path.append(path[-1].sin() * path[0])
    return slope(torch.stack(path), x)


def list_appended_under_a_condition(x, n):
    x = x.detach().requires_grad_()
    kept = [x]
    numbers: list[float] = [0.5]
    for i in range(int(n)):
        numbers.append(i / 2)
        if i % 2 == 0:
            kept.append(x.sin() * i)
    return slope(torch.stack(kept).square(), x), torch.tensor(numbers)


def growing_tensor(x, n):
    x = x.detach().requires_grad_()
    y = x
    for _ in range(int(n)):
        y = torch.cat([y, y.mean(0, keepdim=True).sin()]) * 0.9
    g = slope(y * y, x)
    return y, g, slope(g * g, x)


def writes_in_a_loop(x, n):
    x = x.detach().requires_grad_()
    out = torch.zeros_like(x)
    column = out[:, 0]
    for t in range(x.size(0)):
        out[t] = x[t].sin() * t
    for _ in range(int(n)):
        out += x * x
    return column, slope(out * out, x)


def descent_with_backward(x, n):
    x = x.clone().requires_grad_()
    for _ in range(int(n)):
        x.sin().sum().backward()
        with torch.no_grad():
            x -= 0.1 * x.grad
            x.grad.mul_(0.5)
    return x


def fresh_leaves_with_backward(x, n):
    x = x.detach().requires_grad_()
    for _ in range(int(n)):
        x.cos().sum().backward()
        x = (x - 0.1 * x.grad).detach().requires_grad_()
    return x


def optional_carried(x, n):
    x = x.detach().requires_grad_()
    h: Optional[Tensor] = None  # noqa: UP045 (older TorchScript reads only this form)
    for _ in range(int(n)):
        h = x.sin() if h is None else h * x
    return slope(x if h is None else h, x)


def long_fixed_loop(x, n):
    x = x.detach().requires_grad_()
    y = x
    for _ in range(200):
        y = y + 0.01 * y.sin()
    return slope(y, x)


def long_fixed_loop_over_a_list(x, n):
    x = x.detach().requires_grad_()
    parts = [x[:, : i % 3 + 1] for i in range(20)]
    total = x.sum()
    for part in parts:
        total = total + part.sin().sum()
    return slope(total, x)


def return_from_a_short_loop(x, n):
    x = x.detach().requires_grad_()
    y = x
    for i in range(4):
        y = y.sin() * x
        if i >= int(n):
            return slope(y, x)
    return x


def unused_on_one_path(x, n):
    x = x.detach().requires_grad_()
    v, w = x.detach().requires_grad_(), x.detach().requires_grad_()
    y = x * v if int(n) > 1 else x * x
    for _ in range(int(n)):
        y = y * w
    total = x
    for g in torch.autograd.grad([y.sum()], [v, w], allow_unused=True):
        total = total + (torch.ones_like(x) if g is None else g)
    return total


def rows_of_a_jacobian(x, n):
    x = x.detach().requires_grad_()
    y = x.sin() * x.sum(0)
    rows = []
    for i in range(y.size(0)):
        rows.append(slope(y[i], x))  # noqa: PERF401 (a comprehension would be the same loop)
    jacobian = torch.stack(rows)
    return jacobian, slope(jacobian * jacobian, x)


def list_of_weights(x, n):
    a, b = x[0].detach().requires_grad_(), x[1].detach().requires_grad_()
    weights = [a, b]
    for _ in range(int(n)):
        loss = ((x * weights[0]).tanh() * weights[1]).square()
        weights = [w - 0.1 * slope(loss, w) for w in weights]
    return slope(weights[0] * weights[1], a)


PROGRAMS = [
    return_from_a_short_loop,
    unused_on_one_path,
    rows_of_a_jacobian,
    list_of_weights,
    branch,
    branch_with_other_sizes,
    branch_on_a_size,
    branch_guards_a_singularity,
    gradient_inside_a_branch,
    early_return,
    through_a_loop,
    inside_a_loop,
    through_and_inside_a_loop,
    first_step_sees_the_input_twice,
    nested,
    while_loop,
    break_and_continue,
    while_true,
    rows_of_a_capture,
    rows_by_unbind,
    list_with_a_first_item,
    list_read_in_the_loop,
    list_appended_under_a_condition,
    growing_tensor,
    writes_in_a_loop,
    descent_with_backward,
    fresh_leaves_with_backward,
    optional_carried,
    long_fixed_loop,
    long_fixed_loop_over_a_list,
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda f: f.__name__)
def test_control_flow(program):
    check(script(program), stepped(), BATCH)


@pytest.mark.parametrize("program", [through_a_loop, list_with_a_first_item, optional_carried])
def test_example_with_no_step(program):
    check(script(program), stepped(0, 3), BATCH, opset_version=13)


def test_long_fixed_loop_stays_a_loop():
    types = operator_types(export(script(long_fixed_loop), stepped()[0], BATCH))
    assert types.count("Loop") + types.count("Scan") == 2
    assert len(types) < 60


def test_rows_are_scattered_once_after_the_loop():
    def program(x, n):
        x = x.detach().requires_grad_()
        h = torch.zeros(3)
        for t in range(x.size(0)):
            h = (h + x[t]).tanh()
        return slope(h, x)

    proto = check(script(program), stepped(), BATCH)
    loops = [node for node in proto.graph.node if node.op_type == "Loop"]
    assert len(loops) == 2
    inside = {kind for node in loops for kind in operator_types(node.attribute[0].g)}
    assert not inside & {"Pad", "ScatterND", "ScatterElements"}


def test_rank_that_changes_in_the_first_step():
    def program(x, n):
        total = torch.zeros(())
        for _ in range(int(n)):
            total = total + x
        return total

    runtime = session(check_values(script(program), stepped(2, 1, 4), BATCH))
    with pytest.raises(Exception, match="first iteration"):
        run(runtime, stepped(0)[0])


@pytest.mark.parametrize("in_a_branch", [False, True])
def test_gradient_sees_the_random_numbers_of_its_step(in_a_branch):
    def plain(x, n):
        x = x.detach().requires_grad_()
        y = x
        for _ in range(int(n)):
            y = y * torch.rand_like(y)
        return y, slope(y, x) * x

    def branching(x, n):
        x = x.detach().requires_grad_()
        y = x
        for i in range(int(n)):
            if i % 2 == 0:
                y = y * torch.rand_like(y)
        return y, slope(y, x) * x

    proto = export(script(branching if in_a_branch else plain), stepped()[0], BATCH)
    y, same = run(session(proto), stepped(4)[0])
    assert y == pytest.approx(same, rel=1e-5)
    assert y != pytest.approx(stepped(4)[0][0].numpy())


def test_assertion_in_a_loop_fails_only_if_it_is_reached():
    def program(x, n):
        for i in range(int(n)):
            assert i < 5, "too many steps"
            x = x.sin()
        return x

    runtime = session(check_values(script(program), stepped(), BATCH))
    with pytest.raises(Exception, match="too.many.steps"):
        run(runtime, stepped(6)[0])


def back_through_earlier_steps(x, n):
    x = x.detach().requires_grad_()
    y = x.sin()
    total = torch.zeros_like(x)
    for _ in range(int(n)):
        y = y.sin() * x
        total = total + slope(y, x)
    return total


def carried_with_its_descendant(x, n):
    x = x.detach().requires_grad_()
    energy = x.sin()
    for _ in range(int(n)):
        x = (x - slope(energy, x)).detach().requires_grad_()
        energy = x.sin()
    return x


def made_with_its_descendant(x, n):
    if int(n) > 1:
        z = x.detach().requires_grad_()
        y = z.sin()
    else:
        z = (x * 2).requires_grad_()
        y = z.cos()
    return slope(y * z, z)


def write_to_what_may_be_the_input(x, n):
    y = x * 2 if int(n) > 1 else x
    y += 1
    return x + y


def list_of_one_changing_tensor(x, n):
    y = x.clone()
    path = [x]
    for _ in range(int(n)):
        y += 1
        path.append(y)
    return torch.stack(path)


@pytest.mark.parametrize(
    ("program", "problem"),
    [
        (back_through_earlier_steps, "steps before"),
        (carried_with_its_descendant, "another result of that block"),
        (made_with_its_descendant, "another result of that block"),
        (write_to_what_may_be_the_input, "also changes another tensor"),
        (list_of_one_changing_tensor, "also changes another tensor"),
    ],
)
def test_refusals_name_the_line(program, problem):
    with pytest.raises(ExportError, match=rf"(?s){problem}.*test_script_control\.py:\d+"):
        export_values(script(program), stepped()[0], BATCH)
