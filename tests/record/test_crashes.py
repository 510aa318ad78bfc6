"""Models that could end the interpreter. They run in a process of their own."""

import contextlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import onnx_grad_ext
from helpers import ROUTES, ExportError, Fn, check_values, export_values, in_new_process, jit_trace

ROWS = {0: {0: "rows"}}
INPUTS = [(torch.randn(n, 4),) for n in (5, 3)]


def scalar_attributes():
    def function(self, x):
        return (
            x / self.rate,
            x.add(x, alpha=self.rate),
            F.leaky_relu(x, self.rate),
            torch.tensor(self.rate) * x,
            torch.full((2,), self.rate),
            x.roll((self.count,), (1,)),
        )

    for route in ROUTES:
        check_values(
            Fn(function, rate=torch.tensor(0.5), count=torch.tensor(2)), INPUTS, ROWS, route
        )


def sizes_given_to_compiled_code():
    for make in (np.random.rand, np.random.permutation, np.random.default_rng().random, np.tri):
        with contextlib.suppress(ExportError):
            export_values(lambda x, make=make: torch.tensor(make(len(x))), INPUTS[0], ROWS)


def weights_whose_memory_moves():
    def grows(self, x):
        y = x * self.table
        self.table.resize_(1 << 22).zero_()
        return y

    def frees(self, x):
        y = x * self.table
        self.table.untyped_storage().resize_(0)
        return y

    with onnx_grad_ext.options(state="drop"):
        check_values(Fn(grows, table=torch.nn.Buffer(torch.randn(4))), INPUTS, ROWS)
    with pytest.raises(ExportError, match="frees the memory"):
        export_values(Fn(frees, table=torch.nn.Buffer(torch.randn(4))), INPUTS[0])


def endless_recursion():
    def deeper(x, n):
        return deeper(x + 1, n + 1)

    with pytest.raises(RecursionError):
        export_values(lambda x: deeper(x, len(x)), INPUTS[0], ROWS)


def a_long_chain_of_sizes():
    def mixed(x):
        n = len(x)
        for _ in range(5000):
            n = (3 * n + 1) // 2 % 1000
        return torch.zeros(n)

    export_values(mixed, INPUTS[0], ROWS)


def an_interrupt_in_a_hook():
    def interrupt(_):
        raise KeyboardInterrupt

    def slope(x):
        y = x.detach().requires_grad_() * 2
        y.register_hook(interrupt)
        y.sum().backward()

    with pytest.raises(KeyboardInterrupt):
        export_values(slope, INPUTS[0], ROWS)


def a_trace_that_failed_earlier():
    with pytest.raises(TypeError):
        jit_trace(lambda x: torch.zeros([x.size(0), x.size(1), "a"]), INPUTS[0])
    check_values(lambda x: torch.zeros(x.shape) + x, INPUTS, ROWS)


def all_of_them():
    for each in (
        scalar_attributes,
        sizes_given_to_compiled_code,
        weights_whose_memory_moves,
        endless_recursion,
        a_long_chain_of_sizes,
        an_interrupt_in_a_hook,
        a_trace_that_failed_earlier,
    ):
        each()


def test_the_process_survives():
    in_new_process(all_of_them)
