"""The search of one export: how many recordings it takes, and what it tells the user."""

import gc
import os
import pty
import sys
import time

import pytest
import torch
from torch import nn
from torch.autograd import grad

import onnx_grad_ext
from helpers import ExportError, Fn, check, export, leaf, run, session
from onnx_grad_ext._base.ledger import Ledger
from onnx_grad_ext._capture import progress

ROWS = {0: {0: "n"}}


def slope(x):
    x = leaf(x)
    return grad(x.sin().sum(), x)[0]


def branch(x):
    y = slope(x)
    if y.sum() > 1:
        y = y / 2
    return y


def loop(x):
    y = slope(x)
    while y.sum() > 1:
        y = y / 2
    return y


def trainer():
    def step(self, x):
        self.optimizer.zero_grad()
        (loss := self.net(x[:, None]).square().mean()).backward()
        self.optimizer.step()
        return loss.detach()

    net = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2))
    return Fn(step, net=net, optimizer=torch.optim.Adam(net.parameters())).train()


def without_a_rule(x):
    return torch.linalg.eigvals(branch(x).diag()).abs()


@pytest.fixture
def recordings(monkeypatch):
    begun, begin = [], Ledger.begin_recording
    monkeypatch.setattr(Ledger, "begin_recording", lambda self: begun.append(begin(self)))
    return begun


def function_of(lines, folder):
    (path := folder / "made.py").write_text("\n".join(lines) + "\n")
    exec(compile(path.read_text(), str(path), "exec"), scope := {"slope": slope})
    return scope["run"]


@pytest.mark.filterwarnings("ignore:onnx_grad_ext. later calls")
@pytest.mark.parametrize(("model", "count"), [(slope, 1), (branch, 2), (loop, 2), (trainer(), 4)])
def test_the_number_of_recordings(model, count, recordings):
    export(model, (torch.rand(3),), ROWS)
    assert len(recordings) == count


def test_an_operator_without_a_rule_ends_the_search(recordings):
    with pytest.raises(ExportError, match="eigvals"):
        export(without_a_rule, (torch.rand(3),), ROWS)
    assert len(recordings) == 3  # To find the branch, to stage it, and to try a guard for it.


@pytest.mark.parametrize("returns", [False, True])
def test_a_chain_of_twenty_branches_takes_two_recordings(returns, recordings, tmp_path):
    lines = ["def run(x):", "    y = slope(x)"]
    for k in range(20):
        lines += [f"    {'if' if returns or not k else 'elif'} x.sum() > {100 - k}:"]
        lines += [f"        {'return' if returns else 'y ='} y * {k + 2}"]
    inputs = [(torch.full((2,), total / 2),) for total in (1.0, 200.0, 90.5, 81.5)]
    with onnx_grad_ext.options(strict=True):
        check(function_of([*lines, "    return y"], tmp_path), inputs, ROWS)
    assert len(recordings) == 2


def test_a_guard_says_why_in_the_warning_and_in_the_file():
    def one_or_two(x):
        y = slope(x)
        if x.sum() > 50:
            y = y, y
        return y

    why = "no one tensor can hold, as it is a tensor of rank 1.* or a Python tuple.*torch.where"
    with pytest.warns(UserWarning, match=why + ".*test_search.py"):
        runtime = session(export(one_or_two, (torch.rand(3),), ROWS))
    with pytest.raises(Exception, match=why):
        run(runtime, (torch.full((3,), 40.0),))


def test_an_export_keeps_nothing_of_its_source(tmp_path):
    def objects_after(numbers):
        for k in numbers:
            (folder := tmp_path / str(k)).mkdir()
            lines = ["def run(x):", f"    return slope(x) if x.sum() > {k} else x * 2"]
            export(function_of(lines, folder), (torch.ones(3),))
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(4))
    assert objects_after(range(4, 10)) - before < 6 * 20


def test_a_slow_export_shows_its_progress_on_a_terminal(monkeypatch):
    def slow(x):
        time.sleep(0.1)
        return slope(x)

    reader, writer = pty.openpty()
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.02)
    monkeypatch.setenv("TERM", "xterm")
    with os.fdopen(writer, "w") as terminal, os.fdopen(reader, "rb", buffering=0) as screen:
        with monkeypatch.context() as inner:
            inner.setattr(sys, "stderr", terminal)
            export(slow, (torch.ones(3),))
        terminal.write("over")
        terminal.flush()
        shown = b""
        while not shown.endswith(b"over"):
            shown += screen.read(4096)
    assert b"onnx_grad_ext: recording 1" in shown and shown.endswith(b"\r\x1b[Kover")


def test_many_branches_in_a_row_take_little_memory():
    def model(x):
        y = (x := x.detach().requires_grad_()) * 1
        for k in range(48):
            if y.sum() > k:
                y = y.sin()
            else:
                y.cos()
        return torch.autograd.grad(y.sum(), x)[0]

    check(model, [(torch.full((3,), value),) for value in (1.0, 30.0)])


def test_a_refusal_on_the_examples_path_is_not_tried_in_every_caller(recordings, tmp_path):
    lines = ["import statistics", "def f0(x):", "    if x.sum() > 0:"]
    lines += ["        x = x * statistics.fmean([x.sum().item(), 1.0])", "    return x"]
    for k in range(8):
        lines += [f"def f{k + 1}(x):", f"    x = f{k}(x)", "    return x + 1"]
    lines += ["def run(x):", "    return f8(slope(x))"]
    with pytest.raises(ExportError):
        export(function_of(lines, tmp_path), (torch.ones(3),))
    assert len(recordings) < 10
