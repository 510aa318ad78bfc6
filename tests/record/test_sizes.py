"""No size or value of the example reaches the graph through Python.

PYTEST_DONT_REWRITE: the models' asserts must be Python's own.
"""

import functools
import json
import logging
import math
import statistics
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from math import sqrt

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import numel

import onnx_grad_ext
from helpers import ExportError, check, check_guarded, check_values, export_values, run, session
from onnx_grad_ext._base import origin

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


@functools.lru_cache
def ramp(length):
    return torch.arange(length)


def is_sane(x):
    if x.isnan().any():
        return False
    return x.abs().max() < 1e6


def logged(x):
    sane = is_sane(x) and len(x) > 0
    if not sane:
        logging.getLogger(__name__).warning("%d bad rows", len(x))
    if not math.isfinite(x.sum().item()):
        raise FloatingPointError
    print("sum %.3f" % x.sum().item(), f"{x.shape}")  # noqa: UP031
    return x + 1


def settled(x, causal=False):
    return x * 2 if len(x) > 3 and causal else x


FOLLOWED = {
    "lru_cache": lambda x: x * ramp(x.shape[1]),
    "logs": logged,
    "a condition that a flag settles": settled,
    "type": lambda x: x / len(x) if type(len(x)) is int else x,
    "is_tensor": lambda x: x * torch.is_tensor(len(x)),
    "a slice beyond the example": lambda x: x[:5, :7],
    "a step": lambda x: x.flatten()[:: len(x) + 1],
    "powers": lambda x: x * 10 ** (4 - len(x)) * math.log(2 ** (30 * len(x))),
    "bits": lambda x: x * (1 << (len(x) - 1).bit_length()) + (len(x) >> 1),
    "logarithm to a base": lambda x: x * math.log(len(x), 512),
    "NumPy on sizes": lambda x: x * int(np.ceil(len(x) / 3)),
    "a list of numbers": lambda x: x * [0.5, 1.5, 2.5][len(x) % 3],
    "equal": lambda x: x * torch.equal(x, x.abs()) + x.is_same_size(x.T),
    "older constructors": lambda x: torch.LongTensor([len(x), 1]) + torch.Tensor(len(x), 2).zero_(),
    "wrapping": lambda x: (x.argmax() * 6364136223846793005 + 1442695040888963407) % 15,
    "pooling": lambda x: F.avg_pool1d(x, x.shape[1]) + F.max_pool1d(x, x.shape[1]),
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
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "onnx_grad_ext")
        check_values(FOLLOWED[name], inputs(), AXES)


def loop_then_slice(x):
    n = x.shape[0]
    for _ in range(n):
        x = x[:n] * 2
    return x


def missing_key_is_caught(x):
    try:
        return x * TABLES.scales[len(x) + 2]
    except KeyError:
        return x


def division_is_caught(x):
    try:
        return x * (1 / (len(x) - 7))
    except ZeroDivisionError:
        return x


def named_like_a_logger(x):
    info = x * 1
    if len(x) > 5:
        info.clamp_(max=0)
    return info


TABLES = types.SimpleNamespace(scales={9: 2.0}, shapes={(7, 3)}, named={"4": 2.0, "7": 3.0})

DECIDED = {
    "a division that is caught": division_is_caught,
    "text as a key": lambda x: x * TABLES.named.get(str(len(x)), 0.5),
    "in a set": lambda x: x * (x.shape[0] in {7, 8}),
    "as a key": lambda x: x * {4: 2}.get(x.shape[0], 3),
    "as a key that is missing": lambda x: x * {7: 2}.get(x.shape[0], 3),
    "missing from an attribute": lambda x: x * TABLES.scales.get(x.size(0) + 2, 3),
    "a shape that is missing": lambda x: x * (tuple(x.shape) in TABLES.shapes),
    "a missing key that is caught": missing_key_is_caught,
    "no source": eval("lambda x: x if len(x) < 5 else -x"),
    "a variable that is named like a logger": named_like_a_logger,
    "iteration": lambda x: sum(row for row in x),
    "range before a slice": loop_then_slice,
}


@pytest.mark.parametrize("name", DECIDED)
def test_decided_in_the_graph(name):
    with onnx_grad_ext.options(strict=True):
        check_values(DECIDED[name], inputs(), AXES)


GUARDED = {
    "formatted text as a key": lambda x: x * TABLES.named["%d" % len(x)],  # noqa: UP031
    "joined text as a key": lambda x: x * TABLES.named[f"{len(x)}_rows"[:1]],
    "distinct sizes": lambda x: x * len(set(x.shape)),
    "text repeat": lambda x: x * len("-" * x.shape[0]),
    "tolist": lambda x: x * sum(sum(x.tolist(), [])),  # noqa: RUF017
    "a power beyond int64": lambda x: x * ((1000 ** len(x) + 1) % 7),
}


@pytest.mark.parametrize("name", GUARDED)
def test_guarded(name):
    check_guarded(GUARDED[name], inputs()[:2], AXES)


def test_the_warning_states_the_condition_and_the_line():
    condition = r"n == 4.*test_sizes\.py:\d+, `.*\* x\.shape"
    check_guarded(GUARDED["text repeat"], inputs()[:2], AXES, condition)


@pytest.mark.parametrize("name", GUARDED)
def test_the_same_is_followed_at_fixed_sizes(name):
    check_values(GUARDED[name], [(torch.randn(4, 6),) for _ in range(2)])


def on_a_thread(x):
    threading.Thread(target=x.sin).start()
    return x


REFUSED = {
    "thread": on_a_thread,
    "stride of a view": lambda x: x * x.t().stride(1),
    "a float through text": lambda x: x * float(f"{x.sum().item():.1f}"),
    "a float in a library": lambda x: x * statistics.fmean([x.sum().item(), 1.0]),
    "a float as a key": lambda x: x * len({x.sum().item(), 1.0}),
    "compiled code": lambda x: x * len(json.dumps(len(x))),
    "a random count": lambda x: x * len("-" * torch.randint(1, 3, ()).item()),
    "functionalize": torch.func.functionalize(lambda x: x + 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    with pytest.raises(ExportError, match=r"(test_sizes|helpers)\.py:\d+"):
        export_values(REFUSED[name], inputs()[0], AXES)


def test_code_without_source_still_converts_and_computes():
    function = eval("lambda x: x[: int(len(x) * 0.6)] / math.sqrt(float(len(x)))", {"math": math})
    check_values(function, inputs(), AXES)


def test_a_library_takes_its_way_for_exporters(monkeypatch):
    monkeypatch.setattr(origin, "is_library", lambda filename: True)

    def masked(x):
        if not torch.compiler.is_exporting() and next(iter({(x > -9).all().item()})):
            return x
        return x * (x > -9)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "onnx_grad_ext")
        check_values(masked, [(torch.ones(2),), (torch.tensor([-10.0, 1]),)])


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
    with pytest.raises(ExportError, match="size is 1"):
        export_values(lambda x: written(x, True), sizes[0], {0: {0: "n"}})
    check_guarded(lambda x: written(x, True), sizes[::-1], {0: {0: "n"}}, "is a copy")


def test_a_size_of_one_under_squeeze_is_guarded():
    sizes = [(torch.randn(n, 3),) for n in (3, 1)]
    check_guarded(lambda x: x.sum(1, True).squeeze(), sizes, {0: {0: "n"}}, "n != 1")
    check_guarded(lambda x: x.sum(1, True).squeeze(), sizes[::-1], {0: {0: "n"}}, "n == 1")


def test_one_divided_by_a_whole_number():
    """ONNX Runtime's optimiser would take (1 // n) * y for y // n."""
    rows = [(torch.randn(n, 3),) for n in (3, 1, 5)]
    check_values(lambda x: x.roll(1, 0) + 1 // len(x) * x.numel(), rows, {0: {0: "n"}})
    pair = torch.tensor([1, 2, -1]), torch.tensor([7, 8, 9])
    check_values(lambda a, b: torch.div(1, a, rounding_mode="trunc") * b, [pair])
