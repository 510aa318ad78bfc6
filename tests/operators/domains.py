"""Inputs in the domains of mathematical functions, for `named_sizes.check_row`."""

import torch

INF, NAN = torch.inf, torch.nan
MATRIX = ("n", "w")
CUBE = ("n", "c", 4)


def between(low, high, dtype=torch.float64):
    return lambda shape: torch.empty(shape, dtype=dtype).uniform_(low, high)


def each_of(*functions):
    """Several functions of the same arguments as one, so that they share an export."""
    return lambda *args: [function(*args) for function in functions]


def all_pairs(values, dtype=torch.float32):
    return tuple(torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T.contiguous())


def with_slopes(function):
    """The values and plain gradients, for inputs at which weighted ones would all be NaN."""

    def run(*args):
        args = [x.detach().requires_grad_() for x in args]
        y = function(*args)
        return y, torch.autograd.grad(y, args, torch.ones_like(y))

    return run
