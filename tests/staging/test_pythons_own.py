"""Text, arithmetic errors, seeds and memory layouts, at sizes and values that no probe has."""

import copy
import io
import json
import math
import random
import string
import warnings

import numpy as np
import pytest
import torch

import onnx_grad_ext
from helpers import assert_close, check_values, export_values, run, session

ROWS = {0: {0: "n"}}
INPUTS = [
    (torch.linspace(-1, 1, 3 * n, dtype=torch.float64).view(n, 3) + shift,)
    for n, shift in ((4, 0), (7, 0), (1, 0), (37, 0), (5, 200), (3, -200))
]
TABLE = {"1": 2.0, "07": 3.0, "7": 5.0, "37": 11.0}


def is_far(x):
    return x.sum() > 100


def in_another_order(x):
    return x.t().contiguous().t() if is_far(x) else x * 1


def caught(function, error):
    def model(x):
        try:
            return x * function(x)
        except error:
            return x * 0.5

    return model


def seeded_in_a_branch(x):
    if is_far(x):
        random.seed(3)
        x = x * random.random() + torch.rand(3, generator=torch.Generator().manual_seed(1))
    return x


def drawn_after_a_seed_in_a_branch(x):
    random.seed(1)
    if is_far(x):
        random.seed(3)
    return x * random.random()


def written_through_reshape(x):
    y = in_another_order(x)
    y.reshape(-1).add_(1)
    return y


def drawn_in_each_iteration(x):
    generator = torch.Generator().manual_seed(1)
    for _ in range(len(x)):
        x = x + torch.rand(3, generator=generator)
    return x


def seeded_on_the_examples_path(x):
    torch.manual_seed(1)
    if not is_far(x):
        torch.manual_seed(2)
    return x + torch.rand(3)


def keys_in_two_orders(x):
    weights = {}
    if is_far(x):
        weights["a"], weights["b"] = 1.0, 2.0
    else:
        weights["b"], weights["a"] = 3.0, 4.0
    return x * next(iter(weights.values()))


def tracked_on_one_path(x):
    weight = torch.ones(3)
    if is_far(x):
        weight.requires_grad_()
    return x * (1 + weight.requires_grad)


def reshaped_on_one_path(x):
    weight = torch.ones(3)
    if is_far(x):
        weight.unsqueeze_(0)
    return x * weight.dim()


def conjugated_on_one_path(x):
    z = torch.complex(x, x)
    if is_far(x):
        z = z.conj()
    return x * (1 + z.is_conj())


def copied_after_a_seed_in_a_branch(x):
    generator = random.Random(0)
    if is_far(x):
        generator.seed(1)
    return x * copy.copy(generator).random()


def printed_into_a_stream(x):
    print(len(x), file=(stream := io.StringIO()))
    return x * (2 if "37" in stream.getvalue() else 3)


RIGHT = {
    "conjugated on one path": conjugated_on_one_path,
    "a generator's copy": copied_after_a_seed_in_a_branch,
    "the type of a maximum": lambda x: x * (2 if isinstance(max(len(x), 30.5), int) else 3),
    "the type of a minimum": lambda x: x * (2 if type(min(len(x), 30.5)) is int else 3),
    "keys in two orders": keys_in_two_orders,
    "tracked on one path": tracked_on_one_path,
    "a caught index": caught(lambda x: [1.0, 2.0, 3.0, 4.0, 5.0][len(x)], IndexError),
    "digits as a key": lambda x: x * TABLE.get(str(len(x)), 1.25),
    "digits after a digit": lambda x: x * TABLE.get("3" + str(len(x)), 1.25),
    "text compared": lambda x: x * (2 if f"a{len(x)}b" == "a37b" else 3),
    "digits read back": lambda x: x * int(str(len(x))),
    "a caught root": caught(lambda x: math.sqrt(x.sum().item() + 100), ValueError),
    "caught for the example": caught(lambda x: math.log(x.sum().item() - 100), ValueError),
    "a caught power": caught(lambda x: float(len(x) % 7) ** -1, ZeroDivisionError),
    "a generator that stops": lambda x: x * any(1 / (5 - i) > 0 for i in range(len(x))),
    "a seed in a branch": seeded_in_a_branch,
    "a draw after that": drawn_after_a_seed_in_a_branch,
    "contiguous at one size": lambda x: x * (2 if x[:, :2].is_contiguous() else 3),
    "contiguous on one path": lambda x: x * (2 if in_another_order(x).is_contiguous() else 3),
    "a view on one path": written_through_reshape,
    "no SymInt": lambda x: x * (2 + isinstance(len(x), torch.SymInt)) if is_far(x) else x,
}
MAY_BE_GUARDED = {
    "evaluated text": lambda x: x * eval(f"{len(x):d} // 30 + x.dim()"),
    "text in an array": lambda x: x * (2 if np.array([f"{len(x):d}"])[0] == "37" else 3),
    "a stream's lines": lambda x: x * (2 if "37" in next(iter(io.StringIO(f"{len(x):d}"))) else 3),
    "copied text": lambda x: x * (2 if copy.deepcopy(f"{len(x):d}") == "37" else 3),
    "text in a stream": printed_into_a_stream,
    "text in JSON": lambda x: x * (2 if "37" in json.dumps({"rows": f"{len(x)}"}) else 3),
    "text in a template": lambda x: x * ("37" in string.Template("$n").substitute(n=str(len(x)))),
    "reshaped on one path": reshaped_on_one_path,
    "text in an unbound method": lambda x: x * str.count(str(len(x)), "7"),
    "padded digits": lambda x: x * TABLE.get(f"{len(x):02d}", 1.25),
    "text as an argument": lambda x: x * len("a7b7c".split(str(len(x)))),
    "text in text": lambda x: x * (2 if str(len(x)) in "x7" else 3),
    "text in another case": lambda x: x * len(f"n {len(x)}".title()),
    "a generator from before the loop": drawn_in_each_iteration,
    "a seed on the example's path": seeded_on_the_examples_path,
}


@pytest.mark.parametrize("name", RIGHT)
def test_the_file_is_right(name):
    with onnx_grad_ext.options(strict=True):
        check_values(RIGHT[name], INPUTS, ROWS)


@pytest.mark.parametrize("name", MAY_BE_GUARDED)
def test_the_file_is_right_or_fails_as_it_has_warned(name):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        runtime = session(check_values(MAY_BE_GUARDED[name], INPUTS[:1], ROWS))
    for args in INPUTS[1:]:
        try:
            (got,) = run(runtime, args)
        except Exception:
            assert any("run time" in str(each.message) for each in said)
        else:
            assert_close(got, MAY_BE_GUARDED[name](*args))


def largest_item(x):
    items = [row[1].item() for row in x]
    return max(items)


@pytest.mark.parametrize("largest", [lambda x: max(x[:, 1].tolist()), largest_item])
def test_the_largest_of_no_numbers_is_caught(largest):
    check_values(caught(largest, ValueError), [*INPUTS, (INPUTS[0][0][:0],)], ROWS)


def test_a_caught_infinity():
    def scale(x):
        return min(int(x.sum().item() * (1e308 if is_far(x) else 1)), 7)

    with pytest.warns(UserWarning, match="fits in 64 bits"):  # The product may be finite, too.
        check_values(caught(scale, OverflowError), INPUTS, ROWS)


def test_the_file_fails_where_python_divides_by_zero():
    runtime = session(export_values(lambda x: x * min(1 / (len(x) % 7), 5), INPUTS[0], ROWS))
    with pytest.raises(Exception, match="ZeroDivisionError"):
        run(runtime, INPUTS[1])


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_numpy_divides_by_zero():
    check_values(lambda x: x * min(np.float64(1) / (len(x) % 7), 5), INPUTS, ROWS)


def test_a_check_in_a_branch_comes_before_its_shape_error():
    def model(x):
        if x.sum() > -100:
            assert len(x) == 4
            x = x * torch.arange(12).view(4, 3)
        return x

    with pytest.raises(Exception, match="AssertionError"):
        run(session(export_values(model, INPUTS[0], ROWS)), INPUTS[1])
