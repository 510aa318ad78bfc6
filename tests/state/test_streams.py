"""State in plain Python: attributes, containers, globals and closures."""

import collections
import dataclasses
import functools
import io
import types
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.autograd import grad

import onnx_grad_ext
from helpers import ROUTES, ExportError, Fn, check, check_calls, export, leaf, script, state_of

ROWS = {0: {0: "n"}}


def chunks(*sizes):
    torch.manual_seed(2)
    return [(torch.randn(n, 3).double(),) for n in sizes or (4, 1, 6, 2, 3, 5, 2)]


def stream(function, **members):
    """It takes a gradient, so that it is this package's to export."""

    def forward(self, x):
        x = leaf(x)
        return function(self, grad(self.net(x).sin().sum(), x)[0] + x.detach())

    torch.manual_seed(0)
    return Fn(forward, net=nn.Linear(3, 3).double(), **members)


def history(self, x):
    if self.held is None:
        self.held = x.new_zeros(2, 3)
    joined = torch.cat([self.held, x])
    self.held = joined[-2:]
    return joined[2:] - joined[:-2]


def grows(self, x):
    self.held["keys"] = torch.cat([self.held["keys"], x])
    return (x @ self.held["keys"].T).softmax(1) @ self.held["keys"]


def appears(self, x):
    y = x - self.last if hasattr(self, "last") else x
    self.last = x[-1]
    return y


def counts(self, x):
    self.held += len(x)
    return x / self.held


def widens(self, x):
    self.held = 0.9 * self.held + x.mean().item()
    return x * self.held


def becomes_a_tensor(self, x):
    self.held = self.held + x.sum(0)
    return x * self.held


def flag(self, x):
    if self.held:
        x = x * 3
    self.held = False
    return x


def alarm(self, x):
    if x.max() > 2.2:
        self.held = True
    return -x if self.held else x


def mode(self, x):
    self.held = {"a": "b", "b": "c", "c": "a"}[self.held]
    return x * {"a": 1, "b": 2, "c": 3}[self.held]


def stacked(self, x):
    self.held.append(x.mean(0))
    return x - torch.stack(self.held).mean(0) * len(self.held)


def joined(self, x):
    self.held.append(x)
    return x - torch.cat(self.held).mean(0)


def last_numbers(self, x):
    self.held.append(x.mean().item())
    return x * sum(self.held[-3:])


def window(self, x):
    self.held.append(x.mean(0))
    if len(self.held) > 3:
        self.held.pop(0)
    return x - torch.stack(list(self.held)).sum(0)


def ring(self, x):
    self.held.append(x.mean(0))
    return x - sum(self.held)


def slots(self, x):
    self.calls += 1
    self.held[self.calls % 3] = x.mean(0)
    return x - sum(self.held)


def swaps(self, x):
    self.held = self.held[1], self.held[0] + x[0]
    return x * self.held[0]


def resets(self, x):
    total = x.sum(0) if self.held is None else self.held + x.sum(0)
    self.held = None if total.norm() > 3 else total
    return x * total


def in_an_object(self, x):
    self.held.total.add_(x.sum(0))
    self.held.count += 1
    return x - self.held.total / self.held.count


@dataclasses.dataclass
class Moments:
    total: torch.Tensor
    count: int


def new_object(self, x):
    self.held = Moments(self.held.total + x.sum(0), self.held.count + 1)
    return x - self.held.total / self.held.count


def in_numpy(self, x):
    self.held *= 0.5
    return x * torch.from_numpy(self.held)


def longest(self, x):
    self.held = torch.tensor(float(len(x))).maximum(self.held)
    return x / self.held


def through_data(self, x):
    self.held.data = torch.cat([self.held.data, x])
    return x * self.held.sum(0)


def lazy_buffer(self, x):
    if not hasattr(self, "centre"):
        self.register_buffer("centre", x.mean(0))
    return x - self.centre


def read_late(self, x):
    self.calls += 1
    y = x * self.held if self.calls > 5 and self.held is not None else x
    self.held = zeros(3) + 2
    return y


def only_the_first_differs(self, x):
    y = -x if self.held is None else x
    self.held = x
    return y


def numpy_scalar(self, x):
    self.held += np.float64(0.1) * len(x)
    return x * float(self.held)


def zeros(*sizes):
    return torch.zeros(*sizes, dtype=torch.float64)


STREAMS = {
    history: lambda: None,
    grows: lambda: collections.defaultdict(lambda: zeros(0, 3)),
    appears: lambda: None,
    counts: lambda: 0,
    widens: lambda: 0,
    becomes_a_tensor: lambda: 0,
    flag: lambda: True,
    alarm: lambda: False,
    mode: lambda: "a",
    stacked: list,
    joined: list,
    last_numbers: list,
    window: list,
    ring: lambda: collections.deque(maxlen=3),
    read_late: lambda: None,
    only_the_first_differs: lambda: None,
    numpy_scalar: lambda: np.float64(0),
    slots: lambda: [zeros(3) for _ in range(3)],
    swaps: lambda: (zeros(3), zeros(3) + 1),
    resets: lambda: None,
    in_an_object: lambda: types.SimpleNamespace(total=zeros(3), count=0),
    new_object: lambda: Moments(zeros(3), 0),
    in_numpy: lambda: np.ones(3),
    longest: lambda: torch.tensor(0.0),
    through_data: lambda: zeros(1, 3),
    lazy_buffer: lambda: None,
}


@pytest.mark.parametrize("function", STREAMS, ids=lambda f: f.__name__)
def test_state_is_carried_by_default(function):
    assert state_of(
        check_calls(stream(function, held=STREAMS[function](), calls=0), chunks(), ROWS)
    )


@pytest.mark.parametrize("route", ROUTES)
def test_a_model_without_gradients_is_taken_over_for_its_state(route):
    with onnx_grad_ext.options(state="io"):
        proto = check_calls(Fn(history, held=None), chunks(), ROWS, route)
    assert state_of(proto) == ["held", "phase"]


TOTAL = 0


def test_globals_closures_and_classes_have_readable_names():
    seen = 0

    class Shared:
        calls = 0

    def count(self, x):
        global TOTAL
        nonlocal seen
        TOTAL, seen, Shared.calls = TOTAL + 2, seen + len(x), Shared.calls + 1
        return x * TOTAL + seen * Shared.calls

    assert state_of(check_calls(stream(count), chunks(), ROWS)) == ["Shared.calls", "TOTAL", "seen"]


def logs(self, x):
    self.held.append({"mean": x.mean(), "note": f"{len(x)} rows"})
    self.calls += 1
    self.last = x
    if self.calls % 10 == 0:
        print(self.calls)
    return x


def caches(self, x):
    if self.held is None or len(self.held) < len(x):
        self.held = torch.arange(len(x))[:, None]
    return x * self.held[: len(x)]


def adds_up(self, x):
    self.held["run"] += 1
    self.calls = self.calls + x.sum()
    return x


def overwrites(self, x):
    self.held = x * 2
    return self.held.sin()


def leaves_grads(self, x):
    self.net(x).sum().backward()
    return x


@pytest.mark.parametrize("state", ["auto", "io"])
@pytest.mark.parametrize(
    ("function", "held"),
    [
        (logs, list),
        (caches, type(None)),
        (overwrites, type(None)),
        (adds_up, collections.Counter),
        (leaves_grads, list),
    ],
)
def test_what_no_later_call_depends_on_is_no_state(function, held, state):
    with onnx_grad_ext.options(state=state), warnings.catch_warnings():
        warnings.filterwarnings("error", "onnx_grad_ext")
        proto = check_calls(stream(function, held=held(), calls=0), chunks(), ROWS)
    assert not state_of(proto) and len(proto.graph.input) == 1


def test_a_gradient_that_adds_up_is_state():
    def returns_grad(self, x):
        self.net(x).square().sum().backward()
        return self.net.weight.grad.clone()

    assert "net.weight.grad" in state_of(check_calls(stream(returns_grad), chunks(), ROWS))


@pytest.mark.parametrize("route", ROUTES)
def test_one_line_says_how_to_feed_the_state_back(route):
    with pytest.warns(UserWarning, match="^onnx_grad_ext") as said:
        export(stream(counts, held=0), chunks()[0], ROWS, route)
    (text,) = [str(each.message) for each in said if "onnx_grad_ext" in str(each.message)]
    assert "(held)" in text and "NAME.next" in text and "\n" not in text


def in_a_set(self, x):
    self.held.add(len(self.held))
    return x * (len(self.held) > 5)


def in_text(self, x):
    self.held += "a"
    return x * self.held.count("a")


def in_an_iterator(self, x):
    return x * next(self.held)


def picks_a_function(self, x):
    self.held += 1
    return x * hash(self.held)


@pytest.mark.parametrize(
    ("function", "held"),
    [
        (in_a_set, set),
        (in_text, str),
        (in_an_iterator, functools.partial(iter, range(1, 99))),
        (picks_a_function, int),
    ],
)
def test_state_that_no_tensor_holds_is_refused_with_a_way_out(function, held):
    model = stream(function, held=held())
    with pytest.raises(ExportError, match=r"(?s)cannot carry.*held.*state='drop'") as error:
        export(model, chunks()[0], ROWS)
    assert "test_streams.py" in str(error.value) or function in (in_an_iterator, in_a_set)
    with onnx_grad_ext.options(state="drop"):
        assert not state_of(check(model, chunks(4, 2), ROWS))


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", zeros(3))
        self.register_buffer("last", zeros(3))
        self.calls, self.weight = 0, nn.Parameter(zeros(3) + 1)

    def forward(self, x):
        self.total += x.sum(0)
        self.calls += 1
        (self.weight * x.detach()).sum().backward()
        y, self.last = x * self.total + self.last, x[-1]
        return y * self.calls + self.weight.grad


def test_attributes_of_a_script():
    model = stream(lambda self, x: self.held(x), held=script(Scripted()))
    names = state_of(check_calls(model, chunks(), ROWS))
    assert names[:4] == ["held.total", "held.last", "held.calls", "held.weight.grad"]


def test_verify_makes_successive_calls_and_leaves_the_model():
    model, files = stream(history, held=None), {"auto": io.BytesIO(), "drop": io.BytesIO()}
    for state, file in files.items():
        with onnx_grad_ext.options(state=state), warnings.catch_warnings(record=True):
            file.write(export(model, chunks()[0], ROWS).SerializeToString())
    assert len(onnx_grad_ext.verify(model, files["auto"], *chunks(), successive=True).rows) == 7
    onnx_grad_ext.verify(model, files["drop"], *chunks())
    with pytest.raises(AssertionError, match="MISMATCH"):
        onnx_grad_ext.verify(model, files["drop"], *chunks(), successive=True)
    assert model.held is None


def test_the_key_value_cache_of_a_language_model():
    def decode(self, tokens):
        with torch.no_grad():
            result = self.lm(tokens, past_key_values=self.past, use_cache=True)
        self.past = result.past_key_values
        return result.logits

    sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = Fn(decode, lm=transformers.GPT2LMHeadModel(config).double(), past=None)
    with onnx_grad_ext.options(state="io"):
        check_calls(model, [(torch.randint(20, (1, n)),) for n in (4, 1, 1, 3)], {0: {1: "t"}})
