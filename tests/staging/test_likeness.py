"""One object stands for the values of all paths, and Python asks which of them it is."""

import enum
import operator
import threading

import pytest
import torch
from torch import nn

import onnx_grad_ext
from helpers import Fn, check_calls, check_values, leaf

ROWS = {0: {0: "n"}}
INPUTS = [(torch.tensor([0.3, -0.2, 0.5]),), (torch.linspace(300, 500, 40),)]
Mode = enum.Enum("Mode", "calm wild")


def chosen(x, rare, usual):
    return rare if x.sum() > 50 else usual


def tagged(x):
    (rare := x * 2).scale = 4.0
    return rare


QUESTIONS = {
    "id": lambda x: id(chosen(x, a := x * 2, x * 3)) == id(a),
    "in a set": lambda x: chosen(x, a := x * 2, x * 3) in {a},
    "operator.is_": lambda x: operator.is_(chosen(x, a := x * 2, x * 3), a),
    "an attribute": lambda x: getattr(chosen(x, tagged(x), x * 3), "scale", 1.0),
    "a Parameter": lambda x: isinstance(chosen(x, nn.Parameter(x * 2, False), x), nn.Parameter),
    "a leaf": lambda x: chosen(x, y := leaf(x), y * 3).is_leaf,
    "an int": lambda x: isinstance(chosen(x, 2, 2.5), int),
    "True": lambda x: chosen(x, True, 2) is True,
    "a member": lambda x: chosen(x, Mode.wild, Mode.calm) is Mode.wild,
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_each_path_gets_its_own_answer(name):
    with onnx_grad_ext.options(strict=True):
        check_values(lambda x: x + QUESTIONS[name](x), INPUTS, ROWS)
    assert [member.value for member in Mode] == [1, 2]


def test_an_index_that_the_example_does_not_have():
    def changed(x):
        y = x.clone()
        if len(x) > 20:
            y[20].mul_(x[30].item())
        return y

    with onnx_grad_ext.options(strict=True):
        check_values(changed, INPUTS, ROWS)


def test_an_event_and_a_threads_own_attribute_are_state(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # A worker of pytest has two.

    def run(self, x):
        self.local.calls += 1
        y = x * (2 if self.event.is_set() else 1) + self.local.calls
        if x.sum() > 50:
            self.event.set()
        return y

    (local := threading.local()).calls = 0
    model = Fn(run, event=threading.Event(), local=local)
    with onnx_grad_ext.options(always=True):
        check_calls(model, [*INPUTS, *INPUTS], ROWS, tolerance=1e-5)


def test_a_table_that_is_rescaled_as_it_grows_is_no_cache():
    def run(self, x):
        if len(x) > len(self.table):
            self.table = torch.linspace(0, 1, len(x))
        return x * self.table[: len(x)]

    with onnx_grad_ext.options(always=True):
        check_calls(
            Fn(run, table=torch.linspace(0, 1, 16)), [*INPUTS, *INPUTS], ROWS, tolerance=1e-5
        )
