"""Each operation on a number that only run time knows, against Python itself."""

import itertools
import math
import random
import sys
import warnings

import numpy as np
import pytest
import torch

import onnx_grad_ext
from helpers import (
    Fn,
    check_calls,
    check_guarded,
    check_values,
    export_values,
    in_turn,
    operator_types,
    run,
    script,
    session,
)

ROWS = {0: {0: "n"}}
INTS = [0, 1, -1, 2, -2, 7, 15, 25, -35, 62, 63, 64, 250, 1000, 2**31, 2**53 + 1, 2**62]
INTS += [2**63 - 1, -(2**63), 1 - 2**63, 3037000499**2 - 1]
FLOATS = [0.0, -0.0, 0.1, 0.35, 0.5, -1.5, 2.5, 2.675, 1.0, -1.0, 8.0, 1000.0, 250.0, 1e-20]
FLOATS += [2.0**53, 2.0**63, -(2.0**63), 1e22, 1e300, math.inf, -math.inf, math.nan]

OF_ONE = """-a; +a; abs(a); round(a); round(a, 1); round(a, 2); round(a, -1); round(a, -2); int(a);
float(a); bool(a); math.floor(a); math.ceil(a); math.trunc(a); a + 1; 1 - a; a * 10**9; a / 3;
a // 3; a // -1; a % -7; a ** 2; a ** 5; a ** -1; 2.0 ** a; a * 1.5; max(a, 0); min(1, a);
math.floor(math.log2(a)); math.floor(math.log10(a)); math.isinf(a); math.isnan(a); math.isfinite(a);
math.log(a, 3); math.fabs(a); a == 2.0**53"""
OF_INT = """~a; a.bit_length(); math.isqrt(a); a >> 3; a >> 64; a << 2; a & 255; a * 0.1;
2 ** a * 1.0; (-1) ** a * 1.0; 10 ** -a / 2; min(2 ** abs(a), 100); (a * a * a) & 0xFFFF;
(a * 6364136223846793005 + 1) % 2**32; float(a * a * a); a * a > 1000;
a ** 3 // 6; a + 2**64 - 2**64; (a > 0) + (a > 1)"""
OF_FLOAT = "; ".join(
    f"math.{name}(a)"
    for name in """acos acosh asin asinh atan atanh cos cosh degrees erf erfc exp expm1 lgamma log
    log1p radians sin sinh sqrt tan tanh""".split()
)
OF_TWO = """a + b; a - b; a * b; a / b; a // b; a % b; a < b; a <= b; a == b; a != b; min(a, b);
max(a, b); abs(a - b) / 2; math.copysign(a, b); math.fmod(a, b); math.hypot(a, b); math.atan2(a, b);
math.isclose(a, b); math.pow(a, b); math.remainder(a, b)"""
OF_INTS = "a & b; a | b; a ^ b; a >> b; a << b; a ** b"
TABLE = [
    (kinds, text.strip())
    for kinds, texts in [
        ("i", f"{OF_ONE}; {OF_INT}"),
        ("f", f"{OF_ONE}; {OF_FLOAT}; a.is_integer()"),
        ("ii", f"{OF_TWO}; {OF_INTS}"),
        ("if", OF_TWO),
        ("ff", f"{OF_TWO}; a ** b"),
    ]
    for text in texts.split(";")
]


def samples(kinds):
    draw = random.Random(0)
    drawn = {
        "i": lambda: draw.getrandbits(draw.randint(1, 63)) * draw.choice((1, -1)),
        "f": lambda: round(draw.gauss(0, 1) * 10 ** draw.randint(0, 4), draw.randint(1, 4)),
    }
    yield from itertools.product(*({"i": INTS, "f": FLOATS}[kind] for kind in kinds))
    yield from (tuple(drawn[kind]() for kind in kinds) for _ in range(200))


def as_tensors(values):
    return tuple(torch.tensor(np.array(value)) for value in values)


def is_huge(text, values):
    """Python would take all memory."""
    takes_count = any(each in text for each in ("** a", "** -a", "** b", "<< b"))
    return takes_count and type(values[-1]) is int and abs(values[-1]) > 2000


def is_same(got, want, text):
    if type(want) is not float:
        return got == want or (type(got) is float and got == pytest.approx(want, rel=1e-15))
    # A series for lgamma has an absolute error, also at that function's zeros.
    return got == pytest.approx(want, 1e-11, 1e-14 if "lgamma" in text else 0, nan_ok=True)


@pytest.mark.parametrize(("kinds", "text"), TABLE)
def test_as_in_python(kinds, text, tmp_path):
    """The file gives Python's number. It may fail instead only for an integer beyond 64 bits."""
    names = "ab"[: len(kinds)]
    unpack = "".join(f"    {name} = {name}.item()\n" for name in names)
    source = tmp_path / "program.py"
    source.write_text(f"def model({', '.join(names)}):\n{unpack}    return {text}\n")
    scope = {"math": math}
    exec(compile(source.read_text(), str(source), "exec"), scope)
    example = [{"i": 3, "f": 1.25 if "acosh" in text else 0.75}[kind] for kind in kinds]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fits in 64 bits")
        runtime = session(export_values(scope["model"], as_tensors(example)))
    wrong = []
    for values in (each for each in samples(kinds) if not is_huge(text, each)):
        try:
            want = eval(text, {"math": math, **dict(zip(names, values, strict=True))})
        except (ArithmeticError, ValueError):
            continue
        if type(want) is complex:
            continue
        try:
            got = run(runtime, as_tensors(values))[0].item()
        except Exception as error:
            if "fits in 64 bits" not in str(error):
                raise
            inner = values[0] ** 3 if "** 3" in text else want
            is_excused = type(inner) is float or not -(2**63) <= inner < 2**63
            wrong += [] if is_excused else [(values, "fails", want)]
        else:
            wrong += [] if is_same(got, want, text) else [(values, got, want)]
    assert wrong[:3] == []


def rows(*counts):
    return [(torch.ones(n, 2, dtype=torch.float64),) for n in counts]


def count_of_checks(proto):
    return str(proto).count("fits in 64 bits")


def test_ordinary_arithmetic_on_sizes_has_no_check():
    def model(x):
        b, c, h, w = x.shape
        count = 0
        for i in range(1, b):
            count += 1
            x = x + x[i - 1, 0, 0, 0] * (2 * i + 1)
        padded = x.new_zeros(2 ** math.ceil(math.log2(h)) + int(w * 0.5), h * h * 16)
        sizes = b * c * h * w // 2, h * (h - 1) // 2, (h + 7) // 8 * 8, round(w / 3), count
        return x / (b * h * w) / (h**3 - h + 1), padded, torch.tensor(sizes)

    inputs = [(torch.randn(sizes),) for sizes in ((2, 3, 4, 5), (3, 2, 9, 2))]
    with onnx_grad_ext.options(strict=True):
        assert count_of_checks(check_values(model, inputs, {0: dict(enumerate("bchw"))})) == 0


def test_among_floats_a_size_may_pass_64_bits_or_turn_fractional():
    def model(x):
        n = len(x)
        share = 2 ** (math.floor(math.log2(n)) - 3)
        return x[0] * (n * n * n * n * n / 30), x[0] * share, x[0].clamp(max=share)

    with onnx_grad_ext.options(strict=True):
        check_values(model, rows(8, 2, 100_000), ROWS, tolerance=1e-12)


def test_a_high_power_of_a_size_is_guarded():
    check_guarded(lambda x: x * (len(x) ** 4 // 24), rows(3, 100_000), ROWS, "64 bits")


def factorial(x):
    product = 1
    for k in range(len(x)):
        product *= k + 1
    return x / float(product)


def fibonacci(x):
    a, b = 0, 1
    for _ in x:
        a, b = b, a + b
    return x / float(b)


@pytest.mark.parametrize("model", [factorial, fibonacci])
def test_an_integer_that_grows_in_a_loop_is_guarded(model):
    check_guarded(model, rows(4, 100), ROWS, "64 bits")


def test_integers_that_stay_small_in_a_loop_cause_no_warning():
    def model(x):
        total, digest, delay, low, high = 0, 1, 1, 0, 1000
        for k in range(len(x)):
            total += k * k
            digest = (digest * 31 + k) % 1009
            delay = min(2 * delay, 50)
            low = (low + high) // 2
        return x * total + digest + delay + low

    with onnx_grad_ext.options(strict=True):
        assert "Loop" in operator_types(check_values(model, rows(4, 100), ROWS, tolerance=1e-12))


def test_state_that_doubles_is_guarded():
    def step(self, x):
        self.delay *= 2**20
        return x / float(self.delay)

    with pytest.warns(UserWarning, match="run time.*64 bits"):
        proto = export_values(Fn(step, delay=1), rows(1)[0])
    with pytest.raises(Exception, match="64 bits"):
        list(in_turn(proto, rows(1, 1, 1, 1)))


@pytest.mark.parametrize("first", [np.int8(125), np.uint8(253), np.float16(2046), np.float32(0.1)])
def test_a_numpy_scalar_keeps_its_dtype_as_state(first):
    def step(self, x):
        with np.errstate(over="ignore"):
            self.frame = self.frame + type(first)(1)
        return torch.autograd.grad((x.requires_grad_() * float(self.frame)).sum(), x)

    check_calls(Fn(step, frame=first), rows(*[1] * 5), tolerance=1e-12)


def test_a_numpy_float_keeps_its_dtype_and_can_be_carried():
    def model(x):
        rate = len(x) * np.sqrt(0.5)
        first = torch.tensor(rate * 2), torch.from_numpy(x.float().numpy() * rate)
        for row in x:
            x, rate = x - rate * row, rate * np.cos(0.1)
        return x, first

    with onnx_grad_ext.options(strict=True):
        check_values(model, rows(3, 5), ROWS, tolerance=1e-7)


def test_a_nan_is_the_extreme_of_a_list_only_at_its_start():
    def model(x):
        squares = []
        for each in x:
            squares.append(each * each)
        found = min(x.tolist()), max(x.tolist())
        return min(squares), max(squares), torch.tensor(found)

    values = [4, 1, 9], [4, math.nan, 1, 5], [math.nan, 2], [-math.inf, math.nan]
    check_values(model, [(torch.tensor(each).float(),) for each in values], ROWS)


def test_count_adds_its_step_again_and_again():
    def model(end):
        steps = 0
        for time in itertools.count(0.0, 0.1):
            if time >= end:
                break
            steps += 1
        return torch.tensor(steps)

    check_values(model, [as_tensors([end]) for end in (0.25, 1.0, 0.8)])


def test_a_sentinel_in_a_loop_does_not_wrap():
    def model(x):
        best = sys.maxsize
        for row in x:
            best = min(best + 1, int(row[0]))
        return torch.tensor(best)

    check_guarded(model, rows(2, 3), ROWS)


def test_a_script_has_its_own_floats():
    def model(x):
        a, b = float(x[0]), float(x[1])
        return torch.tensor([min(a, b), max(a, b), min([a, b]), max([a, b]), a // b, a % b])

    pairs = (2.0, 3.0), (math.nan, 1.0), (1.0, math.nan), (2.5, 0.1), (-1.0, math.inf)
    check_values(script(model), [as_tensors([pair]) for pair in pairs])


@pytest.mark.filterwarnings("ignore:onnx_grad_ext")
@pytest.mark.parametrize("rounded", [int, round, math.ceil])
def test_a_power_that_is_a_fraction_for_other_inputs_is_rounded(rounded):
    def model(x, k):
        return x * (3 + rounded(2 ** -(k.item() % 5)))

    check_values(model, [(torch.ones(2), torch.tensor(k)) for k in (0, 1, 4)])
