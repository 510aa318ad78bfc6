"""No size or value of the example reaches the graph through Python.

PYTEST_DONT_REWRITE: the models' asserts must be Python's own.
"""

import math
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from math import sqrt

import pytest
import torch
import torch.nn.functional as F
from torch import numel

from helpers import ExportError, check, check_values, export_values, run, session

AXES = {0: {0: "n", 1: "m"}}


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(n, m),) for n, m in ((4, 6), (7, 3), (2, 2))]


def counted_in_place(x):
    n = first = x.shape[0]
    n += 2
    return x * n + first


def checked(x):
    assert x.shape[0] > 1 or x.shape[1] > 1, "too small"
    if x.isnan().any() and x.numel() > 0:
        raise ValueError(f"NaN in a tensor of shape {x.shape}: {x}")
    if x.shape[1] > 100:
        warnings.warn("wide", stacklevel=1)
    torch._check(x.shape[0] > 0)
    return x + 1


def in_a_pool(x):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(torch.sin, [x, x * 2]))


def cached(x):
    ramps = {}
    for _ in range(2):
        if x.shape[1] not in ramps:
            ramps[x.shape[1]] = torch.arange(x.shape[1])
        x = x * ramps[x.shape[1]]
    return x


FOLLOWED = {
    "thread pool": in_a_pool,
    "cache": cached,
    "len": lambda x: x / len(x),
    "numel": lambda x: x / x.numel() + torch.numel(x),
    "math": lambda x: x / math.sqrt(x.size(-1)) + math.log(x.size(0)) * x.size(0) ** -0.5,
    "rounding": lambda x: x[: math.ceil(x.shape[0] / 2), : round(x.shape[1] * 0.6)],
    "max and min": lambda x: x[: min(3, x.shape[0])] * max(x.shape),
    "slices": lambda x: x[x.shape[0] // 2 :, x.shape[1] - 1],
    "shape arithmetic": lambda x: x.new_ones((*x.shape[:1], 2) + x.shape[1:]) * x[:, None],
    "view": lambda x: x.view(x.size(1), -1).repeat(1, x.size(0) % 3 + 1),
    "factories": lambda x: torch.full((x.size(0),), x.size(1)) + torch.arange(x.size(0)),
    "tensor of sizes": lambda x: torch.tensor([[x.shape[0], 1], [2.5, x.shape[1]]]),
    "tensor of a shape": lambda x: torch.tensor(x.shape) + x.new_tensor(x.shape[0]),
    "padding": lambda x: F.pad(x, (0, -x.shape[1] % 4)),
    "isinstance": lambda x: x + (1 if isinstance(x.shape[0], int) else 2),
    "item": lambda x: x / (x.abs().max().item() + 1),
    "item as a size": lambda x: x.flatten()[: (x > 0).sum().item()],
    "integer tensor times a float": lambda x: x.long() * (1 / x.shape[0]),
    "broadcast_shapes": lambda x: torch.ones(torch.broadcast_shapes(x.shape, (2, 1, 1))),
    "int": lambda x: x[: int(x.shape[0] * 0.6)] + isinstance(x.dim(), int),
    "float": lambda x: x * float(x.sum()) / float(x.shape[1]),
    "imported functions": lambda x: x * numel(x) / sqrt(x.shape[0]),
    "size's numel": lambda x: x / x.shape[1:].numel() + x.nbytes,
    "stride": lambda x: x * x.stride(0),
    "new": lambda x: x.new(x.size()).zero_() + x.new(x.size(0), 1).fill_(2),
    "in place": counted_in_place,
    "checks": checked,
    "distribution": lambda x: torch.distributions.Normal(x, x.exp()).log_prob(x.sin()),
    "printing": lambda x: (repr(x), f"{x.sum():.2f} {x.shape}", x * 2)[-1],
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_followed(name):
    check_values(FOLLOWED[name], inputs(), AXES)


def caught(x):
    try:
        return x if x.sum() > 0 else -x
    except RuntimeError:
        return x


def loop_then_slice(x):
    n = x.shape[0]
    for _ in range(n):
        x = x[:n] * 2
    return x


def handled(x):
    try:
        if x.sum() > 100:
            raise ValueError
    except ValueError:
        return -x
    return x


def on_a_thread(x):
    threading.Thread(target=x.sin).start()
    return x


TABLES = types.SimpleNamespace(scales={9: 2.0}, shapes={(9, 6)})

REFUSED = {
    "a raise that is handled": handled,
    "thread": on_a_thread,
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "in a set": lambda x: x if x.shape[0] in {7, 8} else -x,
    "as a key": lambda x: x * {4: 2}.get(x.shape[0], 3),
    "as a key that is missing": lambda x: x * {9: 2}.get(x.shape[0], 3),
    "missing from an attribute": lambda x: x * TABLES.scales.get(x.size(0) + 1, 3),
    "a shape that is missing": lambda x: x if tuple(x.shape) in TABLES.shapes else -x,
    "iteration": lambda x: sum(row for row in x),
    "range": lambda x: sum(x[i] for i in range(x.shape[0])),
    "range before a slice": loop_then_slice,
    "range of an int": lambda x: sum(x[i] for i in range(int(x.shape[0]))),
    "stride of a view": lambda x: x * x.t().stride(1),
    "list repeat": lambda x: torch.stack([x] * x.shape[0]),
    "branch on a size": lambda x: x if x.shape[0] > 3 else -x,
    "branch on a value": lambda x: x if x.sum() > 0 else -x,
    "caught refusal": caught,
    "equal": lambda x: x * torch.equal(x, x.abs()),
    "tolist": lambda x: x * sum(x[:, 0].tolist()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    with pytest.raises(ExportError, match=r"test_sizes\.py:\d+"):
        export_values(REFUSED[name], inputs()[0], AXES)


@pytest.mark.parametrize("name", ["iteration", "range", "branch on a size", "tolist"])
def test_the_same_is_followed_at_fixed_sizes(name):
    check_values(REFUSED[name], [(torch.randn(4, 6),) for _ in range(2)])


def test_a_size_of_one_in_the_example_does_not_prove_broadcasting():
    def slopes(a, b):
        a, b = a.requires_grad_(), b.requires_grad_()
        wide, tall = torch.broadcast_tensors(a, b)
        return torch.autograd.grad((a * b).sin().sum() + (wide * tall).sum(), (a, b)), wide

    sizes = ((1, 1), (3, 3), (1, 4), (5, 1), (0, 1))
    check(slopes, [(torch.randn(n), torch.randn(m)) for n, m in sizes], {0: {0: "n"}, 1: {0: "m"}})


def test_equal_sizes_in_the_example_do_not_make_an_expansion_a_no_op():
    def widened(a, b):
        return torch.broadcast_tensors(a, b)[0] + 0, a.expand_as(b) + 0

    sizes = ((3, 3), (1, 4))
    check_values(
        widened, [(torch.randn(n), torch.randn(m)) for n, m in sizes], {0: {0: "n"}, 1: {0: "m"}}
    )


def test_what_the_graph_assumes_is_checked_at_run_time():
    def first(a, b):
        return torch.ops.aten.broadcast_tensors([a, b])[0] + 0

    runtime = session(
        export_values(first, (torch.ones(3), torch.ones(3)), {0: {0: "n"}, 1: {0: "m"}})
    )
    assert run(runtime, (torch.ones(4), torch.ones(4)))[0].shape == (4,)
    with pytest.raises(Exception, match="does not broadcast"):
        run(runtime, (torch.ones(1), torch.ones(4)))


@pytest.mark.parametrize("copy", [lambda t: t.reshape(-1), lambda t: t.contiguous()])
def test_memory_that_only_a_size_of_one_shares(copy):
    def written(x, returns_the_source):
        source = x.requires_grad_() * 2
        result = copy(source.t()).add_(1)
        return source if returns_the_source else result

    sizes = [(torch.randn(n, 3),) for n in (1, 4)]
    check_values(lambda x: written(x, False), sizes, {0: {0: "n"}})
    with pytest.raises(ExportError, match="differs from eager"):
        export_values(lambda x: written(x, True), sizes[0], {0: {0: "n"}})


def test_squeeze_to_a_vector_holds_for_one_row():
    def slope(x):
        return torch.autograd.grad(x.requires_grad_().sum(1, True).squeeze().sin().sum(), x)

    check(slope, [(torch.randn(n, 3),) for n in (3, 1, 5)], {0: {0: "n"}})
