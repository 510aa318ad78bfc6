"""Table rows whose shapes name their dynamic axes, as in ("n", 3, "h", "w")."""

import itertools
import re

import torch

from helpers import (
    RUNS_EMPTY_TENSORS,
    assert_close,
    check,
    check_values,
    eager,
    run,
    session,
    with_derivatives,
)

# The first is the example. Each size is both odd and even, since strides leave a remainder.
SIZES = (
    {"n": 2, "c": 3, "d": 5, "h": 7, "w": 8},
    {"n": 3, "c": 2, "d": 6, "h": 10, "w": 5},
    {"n": 1, "c": 8, "d": 7, "h": 6, "w": 9},
)
IMAGES = ("n", 4, "h", "w")
SIGNALS = ("n", 4, "w")
VOLUMES = ("n", 2, "d", "h", "w")
#: ONNX Runtime neither convolves nor pools an image without pixels, even in an empty batch.
WITH_PIXELS = {"c": 1, "d": 1, "h": 1, "w": 1}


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


def check_smallest_sizes(proto, model, shapes, example, make=torch.randn, tolerance=1e-4, least=()):
    """Compares where each dynamic size is 0 or 1, and where all are, if eager PyTorch takes that.

    `least` gives a higher bound to some sizes.
    """
    names = sorted({size for shape in shapes for size in shape if isinstance(size, str)})
    groups = [[name] for name in names] + [names] * (len(names) > 1)
    runtime = session(proto) if names else None
    for group, size in itertools.product(groups, (0, 1) if RUNS_EMPTY_TENSORS else (1,)):
        smallest = {name: max(size, dict(least).get(name, 0)) for name in group}
        try:
            (args,), _ = inputs_for(shapes, [example | smallest], make)
            want = eager(model, args)
        except (ArithmeticError, AssertionError, IndexError, RuntimeError, ValueError):
            continue
        # For empty tensors some of PyTorch's kernels return early, and leave out gradients.
        if size == 0 and len(want) != len(proto.graph.output):
            continue
        try:
            got = run(runtime, args)
        except Exception as error:
            assert re.search("as in the example|the file needs", str(error)), smallest
            continue
        for j, (g, w) in enumerate(zip(got, want, strict=True)):
            # The mask of an empty dropout has the dtype of its input.
            expected = w.bool() if g.dtype == bool and g.size == 0 else w
            assert_close(g, expected, tolerance, f"sizes {smallest}, output {j}")


def check_row(
    function, *shapes, sizes=SIZES, make=torch.randn, order=2, tolerance=1e-4, least=(), **options
):
    """Checks the value and the first two derivatives at every set of sizes, and at 0 and 1."""
    model = with_derivatives(function, order)
    proto = check(model, *inputs_for(shapes, sizes, make), tolerance=tolerance, **options)
    check_smallest_sizes(proto, model, shapes, sizes[0], make, tolerance, least)


def check_row_values(function, *shapes):
    proto = check_values(function, *inputs_for(shapes))
    check_smallest_sizes(proto, function, shapes, SIZES[0])


def doubles(shape):
    return torch.randn(shape, dtype=torch.float64)


def complexes(shape):
    return torch.randn(shape, dtype=torch.complex128)


def with_ties(shape):
    return torch.randint(-2, 1, shape).float()
