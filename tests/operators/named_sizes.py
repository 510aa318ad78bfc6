"""Table rows whose shapes name their dynamic axes, as in ("n", 3, "h", "w")."""

import torch

from helpers import check_gradients, check_values

# The first is the example. Each size is both odd and even, since strides leave a remainder.
SIZES = (
    {"n": 2, "c": 3, "d": 5, "h": 7, "w": 8},
    {"n": 3, "c": 2, "d": 6, "h": 10, "w": 5},
    {"n": 1, "c": 8, "d": 7, "h": 6, "w": 9},
)
IMAGES = ("n", 4, "h", "w")
SIGNALS = ("n", 4, "w")
VOLUMES = ("n", 2, "d", "h", "w")


def inputs_for(shapes, sizes=SIZES, make=torch.randn):
    """Seeded inputs for each set of sizes, and the dynamic axes."""
    torch.manual_seed(0)
    inputs = [
        tuple(make([named.get(size, size) for size in shape]) for shape in shapes)
        for named in sizes
    ]
    dynamic = {
        i: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        for i, shape in enumerate(shapes)
    }
    return inputs, {i: axes for i, axes in dynamic.items() if axes}


def check_row(function, *shapes, sizes=SIZES, make=torch.randn, **options):
    """Checks the value and the first two derivatives at every set of sizes."""
    inputs, dynamic = inputs_for(shapes, sizes, make)
    check_gradients(function, inputs, dynamic=dynamic, **options)


def check_row_values(function, *shapes):
    check_values(function, *inputs_for(shapes))


def doubles(shape):
    return torch.randn(shape, dtype=torch.float64)


def complexes(shape):
    return torch.randn(shape, dtype=torch.complex128)


def with_ties(shape):
    return torch.randint(-2, 1, shape).float()
