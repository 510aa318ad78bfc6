"""What spares a staged model its trials: known facts, the order of sides, and small pieces."""

import itertools
import random

import pytest
import torch

import onnx_grad_ext
from helpers import check_values, export_values, operator_types, run, session
from onnx_grad_ext._staging.construct import Construct

TWO_AXES = {0: {0: "n"}, 1: {0: "m"}}


@pytest.fixture
def trials(monkeypatch):
    sites, trial = [], Construct.trial
    monkeypatch.setattr(Construct, "trial", lambda self: sites.append(self.site) or trial(self))
    return sites


def function_of(lines, path):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    exec(compile(path.read_text(), str(path), "exec"), scope := {"torch": torch})
    return scope["run"]


def pairs(*counts):
    return [(torch.randn(n), torch.randn(m)) for n, m in counts]


@pytest.mark.parametrize("seed", range(12))
def test_nested_comparisons_of_sizes(seed, tmp_path):
    choose, leaves = random.Random(seed).choice, itertools.count()
    terms = "n m n m 0 1 2 3 n+1 m-1 2*n n*m n+m n-m 4-m".split()

    def block(depth):
        if depth == 5:
            return [f"{'    ' * depth}k = {next(leaves)}"]
        test = " ".join(map(choose, (terms[:2], "== == != < <= > >=".split(), terms)))
        indent = "    " * depth
        return [f"{indent}if {test}:", *block(depth + 1), f"{indent}else:", *block(depth + 1)]

    lines = ["def run(x, y):", "    n, m = len(x), len(y)", *block(1), "    return x + k"]
    inputs = pairs((3, 2), *itertools.product(range(6), repeat=2))
    with onnx_grad_ext.options(strict=True):
        check_values(function_of(lines, tmp_path / "made.py"), inputs, TWO_AXES)


def fail(name):
    raise ValueError(name)


def test_a_side_that_no_size_reaches_is_left_out():
    def model(x, y):
        if len(x) != len(y):
            fail("y")
        if len(x + y) != len(y):
            return torch.linalg.eigvals(x.diag())
        return x * y

    with onnx_grad_ext.options(strict=True):
        proto = check_values(model, pairs((3, 3), (1, 1), (5, 5)), TWO_AXES)
    assert "If" not in operator_types(proto)
    with pytest.raises(Exception, match="raises no ValueError"):
        run(session(proto), *pairs((3, 1)))


def test_a_fact_ends_with_its_side():
    def model(x, y):
        if x.sum() > 0:
            if len(x) != len(y):
                fail("y")
        return x * 2 if len(x) == len(y) else x * 3

    inputs = [(torch.ones(2), torch.ones(2)), (-torch.ones(2), torch.ones(3))]
    with onnx_grad_ext.options(strict=True):
        check_values(model, inputs, TWO_AXES)


def test_early_returns_do_not_double_the_trials(trials, tmp_path):
    lines = ["def run(x):", "    seen = {}"]
    for k in range(8):
        lines += [f"    if x.sum() > {20 - k}:", f"        return x * {k + 2}"]
    lines += ["    seen['last'] = x", "    return x"]
    inputs = [(torch.full((2,), value),) for value in (0.0, 7.2, 30.0)]
    check_values(function_of(lines, tmp_path / "made.py"), inputs)
    assert len(trials) < 150


def halved(x):
    while x.sum() > 1:
        x = x / 2
        if x[0] < 0.1:
            return x + 1
    return x - 1


def test_a_loop_is_not_staged_again_for_how_it_has_ended():
    inputs = [(torch.tensor(x),) for x in ([4.0, 4.0], [0.3, 9.0], [0.2, 0.2])]
    with onnx_grad_ext.options(strict=True):
        proto = check_values(halved, inputs)
    assert [node.op_type for node in proto.graph.node].count("Loop") == 1


def test_an_inner_loop_returns_or_goes_on():
    def model(x):
        for _ in range(len(x)):
            while x.sum() > 1:
                x = x / 2
                if x[0] < 0.1:
                    return x + 1
            x = x * 3
        return x

    inputs = [(torch.tensor(x),) for x in ([4.0, 4.0], [0.3, 9.0], [0.2, 0.2, 0.2], [0.1])]
    with onnx_grad_ext.options(strict=True):
        check_values(model, inputs, {0: {0: "n"}})


def test_a_library_keeps_its_answer_despite_an_earlier_branch(tmp_path):
    lines = [
        "def run(x):",
        "    if len(x) > 4:",
        "        x = x[:4]",
        "    if not torch.compiler.is_exporting() and (x > 0).all():",
        "        return x",
        "    return x.abs()",
    ]
    model = function_of(lines, tmp_path / "site-packages" / "made.py")
    proto = check_values(model, [(torch.randn(n),) for n in (3, 9)], {0: {0: "n"}})
    assert str(proto).count('op_type: "If"') <= 1


class Best(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        best = {"row": None}
        for row in x:
            if row.sum() > 0:
                best["row"] = row * 2
        context.save_for_backward(best["row"])
        context.rows = len(x)
        return best["row"]

    @staticmethod
    def backward(context, gradient):
        return (gradient * context.saved_tensors[0]).expand(context.rows, -1)


def test_a_function_returns_what_is_none_on_some_paths():
    def model(x):
        y = Best.apply(x := x.detach().requires_grad_())
        return y, torch.autograd.grad(y.sum(), x)[0]

    with pytest.warns(UserWarning, match="run time.*Function's tensor is not None"):
        proto = check_values(model, [(torch.rand(n, 2),) for n in (3, 1, 5)], {0: {0: "n"}})
    with pytest.raises(Exception, match="not None"):
        run(session(proto), (-torch.rand(3, 2),))


@pytest.mark.parametrize("ask", [isinstance, lambda x, kind: type(x) is kind])
def test_the_class_of_what_is_none_on_some_paths(ask):
    def model(x):
        kept = {"y": None}
        if x.sum() > 0:
            kept["y"] = x * 2
        return x + 1 if ask(kept["y"], torch.Tensor) else x - 1

    with onnx_grad_ext.options(strict=True):
        check_values(model, [(torch.ones(2),), (-torch.ones(2),)])


def test_a_method_of_none_is_a_check():
    def model(x):
        y = x * 2 if x.sum() > 0 else None
        return y.sin()

    with onnx_grad_ext.options(strict=True):
        runtime = session(export_values(model, (torch.ones(2),)))
    with pytest.raises(Exception, match="AttributeError"):
        run(runtime, (-torch.ones(2),))


def test_a_slice_that_differs_by_the_path(trials):
    def model(x):
        parts = []
        for k in range(1, 5):
            part = slice(k // 2, -k) if len(x) > 2 * k else slice(None)
            parts.append(x[part].sum() * (2 if part.stop is None else 3))
        return torch.stack(parts)

    with onnx_grad_ext.options(strict=True):
        check_values(model, [(torch.randn(n),) for n in (5, 1, 3, 7, 12)], {0: {0: "n"}})
    assert "tail" not in {site.kind for site in trials}
