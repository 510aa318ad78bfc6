"""Python whose effect shows only on a side, at a size or in a call that no probe reaches."""

import argparse
import collections
import contextlib
import copy
import functools
import importlib
import io
import itertools
import re
import sys
import warnings
import zipfile

import onnx
import pytest
import torch
from torch import nn
from torch.autograd import grad

import onnx_grad_ext
from helpers import (
    BesideAGradient,
    ExportError,
    Fn,
    assert_close,
    check_calls,
    check_values,
    export_values,
    leaf,
    run,
    session,
    state_of,
)

ROWS = {0: {0: "n"}}
NEAR, FAR = (torch.tensor([0.3, -0.2, 0.5]),), (torch.linspace(300, 500, 40),)


class Meter:
    total = 0.0

    def add(self, value):
        self.total = self.total + value


def method_with_a_tensors_name(x):
    meters = {"penalty": Meter()}
    if x.sum() > 50:
        meters["penalty"].add(x.sum())
    return x + meters["penalty"].total


def sorted_in_place(x):
    settings = {"steps": [0.5, 0.1]}
    if x.sum() > 50:
        settings["steps"].sort()
    return x * settings["steps"][0]


def reduced(x, average):
    return x / len(x) if average is True else x


def matched(x):
    match (x.sum() > 50).item():
        case True:
            return x / 2
        case _:
            return x / 3


def cut_unless_compiling(x):
    if not torch.compiler.is_compiling() and len(x) > 20:
        x = x[:20]
    return x + 1


def reordered(x):
    stages = collections.OrderedDict(first=torch.sin, second=torch.cos)
    if x.sum() > 50:
        stages.move_to_end("first")
    for stage in stages.values():
        x = stage(x)
    return x


def entry_deleted(x):
    weights = {"data": 1.0, "prior": 2.0}
    if x.sum() > 50:
        del weights["prior"]
    return x / len(weights)


def recognised_by_identity(x):
    short, long = 0.1 * x, 0.5 * x
    best = short if x.sum() > 50 else long
    return best + (1 if best is short else 0)


def walrus_in_a_generator(x):
    scale = 1.0
    if x.sum() > 50 and any((scale := each) > 2 for each in (1.0, 3.0, 5.0)):
        x = x + 1
    return x * scale


def unused_on_one_side(x):
    x, w = leaf(x), leaf(x + 1)
    loss = (x * w).sum() if x.sum() < 50 else (x * x).sum()
    _, slope = grad(loss, (x, w), allow_unused=True)
    return w.detach() if slope is None else slope.detach()


def tracked_on_one_side(x):
    x = leaf(x)
    y = x.detach() * 2 if x.sum() > 50 else x * 3
    return y.detach() + y.requires_grad


def unused_by_a_loop_of_no_steps(x):
    w = leaf(x[:1] + 1)
    loss = leaf(x).sum()
    while loss > 50:
        loss = loss / w.sum()
    (slope,) = grad(loss, w, allow_unused=True)
    return w.detach() if slope is None else slope.detach()


def padded_only_if_long(x):
    return torch.cat([x, torch.ones(len(x) - 20)])[:45] if len(x) > 20 else x


def reshaped_only_at_one_length(x):
    return x.reshape(5, 8).t().softmax(0).flatten() if len(x) == 40 else x


def type_of_a_size_on_the_other_side(x):
    return halved_for_an_int(x, len(x)) if x.sum() > 50 else x + 1


def halved_for_an_int(x, n):
    return x / 2 if type(n) is int else x


def break_after_a_change_of_rank(x):
    total = x.new_zeros(1, 1)
    for _ in range(15):
        new = total.sum() + x.sum()
        if new > 50_000:
            break
        total, x = new, x + 1
    return x


RIGHT = [
    *(unused_by_a_loop_of_no_steps, padded_only_if_long, reshaped_only_at_one_length),
    *(type_of_a_size_on_the_other_side, break_after_a_change_of_rank),
    *(method_with_a_tensors_name, sorted_in_place, matched, cut_unless_compiling, reordered),
    *(entry_deleted, recognised_by_identity, walrus_in_a_generator),
    *(unused_on_one_side, tracked_on_one_side),
    lambda x: reduced(x, average=len(x) > 20),
]


@pytest.mark.parametrize("model", RIGHT)
def test_the_file_is_right(model):
    with onnx_grad_ext.options(strict=True):
        check_values(model, [NEAR, FAR], ROWS)


def rates_from_a_cycle(x):
    rates = itertools.cycle([0.9] * 6 + [0.1])
    for _ in range(len(x)):
        x = x * next(rates)
    return x


def autocast_by_the_length(x):
    with torch.autocast("cpu", enabled=len(x) > 20):
        return (x[:, None] @ x[None]).float()


def whole_part_or_nothing(x):
    try:
        return x.nan_to_num() + int((50 - x.sum()).sqrt().item())
    except ValueError:
        return x


def text_matched(x):
    return x * (2 if re.fullmatch(r"\d", f"{len(x)}") else 1)


@pytest.mark.parametrize(
    "model", [rates_from_a_cycle, autocast_by_the_length, whole_part_or_nothing, text_matched]
)
def test_the_file_is_right_or_fails_as_it_has_warned(model):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        runtime = session(check_values(model, [NEAR], ROWS))
    try:
        (got,) = run(runtime, FAR)
    except Exception:
        assert any("run time" in str(each.message) for each in said)
    else:
        assert_close(got, model(*FAR), 1e-2 if model is autocast_by_the_length else 1e-4)


def counted(self, x):
    self.args.step += 1
    return 2 * x if self.args.step > 10 else x


def smoothed(self, x):
    self.window.append(x)
    return x if len(self.window) < 8 else sum(self.window) / 8


def rescaled(self, x):
    if len(x) > self.longest:
        self.longest, self.frequency = len(x), torch.tensor([16.0]) / len(x)
    return x * self.frequency


@pytest.mark.parametrize(
    ("model", "lengths"),
    [
        (Fn(counted, args=argparse.Namespace(step=0)), [3] * 14),
        (Fn(smoothed, window=collections.deque(maxlen=8)), [3] * 12),
        (Fn(rescaled, longest=16, frequency=torch.ones(1)), [3, 40, 3, 70, 5]),
    ],
)
def test_a_late_change_is_carried(model, lengths):
    calls = [(torch.randn(n),) for n in lengths]
    check_calls(BesideAGradient(model), calls, ROWS, tolerance=1e-5)


def copied_now_and_then(self, x):
    self.calls += 1
    if self.calls % 8 == 0:
        self.target = copy.deepcopy(self.net)
    return self.target(x)


def first_of_each_length(self, x):
    if len(x) not in self.first:
        self.first[len(x)] = x.clone()
    return x - self.first[len(x)]


@functools.cache
def singleton():
    return {"calls": 0}


def counted_in_a_singleton(x):
    singleton()["calls"] += 1
    return 2 * x if singleton()["calls"] > 10 else x


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (counted_in_a_singleton, "singleton"),
        (Fn(copied_now_and_then, calls=0, net=nn.Tanh(), target=nn.ReLU()), "target"),
        (Fn(first_of_each_length, first={}), "first"),
    ],
)
def test_a_change_that_no_tensor_holds_is_refused_by_name(model, name):
    with pytest.raises(ExportError, match=f"state .*{name}"):
        export_values(model, NEAR, ROWS)


def test_a_model_that_learns_at_every_fourth_call():
    def adapt(self, x):
        self.calls += 1
        y = self.net(x).sum()
        if self.calls % 4 == 0:
            self.optimizer.zero_grad()
            y.square().backward()
            self.optimizer.step()
            self.average.lerp_(self.net.weight.detach(), 0.1)
        return y.detach()

    net = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    model = Fn(adapt, net=net, optimizer=optimizer, calls=0, average=torch.zeros(1, 3))
    assert "average" in state_of(check_calls(model, [NEAR] * 9, tolerance=1e-5))


def test_memory_that_no_probe_can_check_is_refused():
    def model(x):
        assert (x.sum() - 1).abs() < 1e-6
        return x / x.untyped_storage().nbytes()

    with pytest.raises(ExportError, match="examples="):
        export_values(model, (torch.full((4,), 0.25),), ROWS)


def test_objects_of_pythons_own_classes_are_put_back():
    class Warm:
        pass

    class Hot:
        pass

    def change(self, x):
        self.args.step += 1
        self.table["seen"] = True
        self.bytes[0] = 7
        self.stage.__class__ = Hot
        return x * next(self.rates)

    model = Fn(
        change,
        args=argparse.Namespace(step=0),
        table=collections.UserDict(),
        bytes=bytearray(1),
        stage=Warm(),
        rates=itertools.cycle(range(1, 4)),
    )
    with contextlib.suppress(ExportError):
        export_values(model, NEAR)
    assert (model.args.step, model.table, model.bytes) == (0, {}, bytearray(1))
    assert type(model.stage) is Warm
    if sys.version_info < (3, 14):  # From there on, nothing can copy an object of itertools.
        assert list(itertools.islice(model.rates, 4)) == [1, 2, 3, 1]


BRANCH = "def run(x):\n    if x.sum() > 50:\n        x = x + x.sqrt()\n    return x * 2\n"
LOOP = "def run(x):\n    while x.sum() > 50:\n        x = x / 2\n    return x * 2\n"


def test_the_graph_is_that_of_the_running_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_model.py").write_text(BRANCH)
    module = importlib.import_module("edited_model")
    (tmp_path / "edited_model.py").write_text(BRANCH.replace("x + x", "x - x"))
    check_values(module.run, [NEAR, FAR], ROWS)
    (tmp_path / "edited_model.py").write_text(LOOP)
    check_values(importlib.reload(module).run, [NEAR, FAR], ROWS)


def test_a_loop_in_a_zipped_module(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "models.zip", "w") as archive:
        archive.writestr("zipped_loop.py", LOOP)
    monkeypatch.syspath_prepend(tmp_path / "models.zip")
    check_values(importlib.import_module("zipped_loop").run, [NEAR, FAR], ROWS)


def test_a_stored_built_in_is_still_that_built_in():
    model = Fn(lambda self, x: x + (self.best is max) + self.best(len(x), 5), best=max)
    check_values(model, [NEAR, FAR], ROWS)
    assert model.best is max


def test_a_write_to_the_last_item_of_a_list_is_never_lost():
    def cleared(x, steps):
        h, path = x.clone(), [x]
        for _ in range(steps):
            path.append(h := h + 1)
        h.zero_()
        return torch.stack(path)

    with pytest.warns(UserWarning, match="run time.*this write also changes another tensor"):
        runtime = session(export_values(cleared, (*NEAR, torch.tensor(0))))
    with pytest.raises(Exception, match="the number 0"):
        run(runtime, (*NEAR, torch.tensor(2)))


def test_state_that_shares_memory_after_a_rare_call_is_refused():
    def keep_the_best(self, x):
        self.weight += x
        if x.sum() > 50:
            self.best = self.weight.data
        return self.best.clone()

    with pytest.raises(ExportError, match="'.*best'.*shares memory.*clone"):
        export_values(Fn(keep_the_best, weight=torch.ones(3), best=torch.ones(3)), NEAR)


def test_the_older_call_trains_in_the_models_own_mode():
    def step(self, x):
        self.optimizer.zero_grad()
        (loss := self.net(x[:, None]).sin().mean()).backward()
        self.optimizer.step()
        return loss.detach()

    net = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2))
    model = Fn(step, net=net, optimizer=torch.optim.SGD(net.parameters(), 0.1)).train()
    with pytest.warns(UserWarning, match="state"):
        torch.onnx.export(model, NEAR, file := io.BytesIO(), dynamo=False, input_names=["in0"])
    assert all(module.training for module in model.modules())
    assert_close(run(session(onnx.load_from_string(file.getvalue())), NEAR)[0], model(*NEAR))


def test_trace_says_that_it_drops_a_count():
    def counted(self, x):
        self.calls += 1
        return x * self.calls

    with pytest.warns(UserWarning, match="changes calls"):
        onnx_grad_ext.trace(Fn(counted, calls=0), NEAR)
