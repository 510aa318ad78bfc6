"""export_methods: with one dict of state, runs of the files in any order equal the calls."""

import copy
import random

import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn
from torch.autograd import grad

import onnx_grad_ext
from helpers import ExportError, assert_close, leaf, script, tensors, zero_state
from onnx_grad_ext import export_methods

X = torch.linspace(-1, 2, 12).reshape(4, 3)
ON_ROWS = {"args": (X,), "input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}}


def check_any_order(model, folder, methods, calls=14):
    """`methods` says of each whether it takes x. Returns the sessions."""
    runtimes = {name: ort.InferenceSession(folder / f"{name}.onnx") for name in methods}
    for seed in range(4):
        eager, state, rng = copy.deepcopy(model), {}, random.Random(seed)
        order = rng.choices(list(methods), k=calls)
        for k, name in enumerate(order):
            runtime, x = runtimes[name], torch.randn(rng.randint(2, 6), 3)
            state = zero_state(runtime) | state
            given = state | {"x": x.numpy()}
            results = runtime.run(
                None, {each.name: given[each.name] for each in runtime.get_inputs()}
            )
            got = dict(zip((y.name for y in runtime.get_outputs()), results, strict=True))
            state |= {y[:-5]: got.pop(y) for y in list(got) if y.endswith(".next")}
            want = tensors(getattr(eager, name)(*[x][: methods[name]]))
            for g, w in zip(got.values(), want, strict=True):
                assert_close(g, w, 1e-3, str(order[: k + 1]))
    return runtimes


def check_methods(model, folder, **methods):
    export_methods(
        model, {name: ON_ROWS if takes else {} for name, takes in methods.items()}, folder
    )
    for name in methods:
        onnx.checker.check_model(folder / f"{name}.onnx", full_check=True)
    return check_any_order(model, folder, methods)


def names(values):
    return [each.name for each in values]


class Trainer(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.frozen = nn.Linear(3, width).requires_grad_(False)
        self.net = nn.Sequential(
            nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.Linear(width, 1)
        )
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.01, momentum=0.9)
        self.scale = torch.full((1,), 2.0)

    def predict(self, x):
        return self.net.eval()(self.frozen(x)).detach() * self.scale

    def accumulate(self, x):
        (loss := (self.net.train()(self.frozen(x)) - 1).square().mean()).backward()
        return loss.detach()

    def gradient(self, x):
        self.optimizer.zero_grad()
        return self.accumulate(x)

    def step(self):
        self.optimizer.step()

    def forward(self, x):
        loss = self.gradient(x)
        self.step()
        return loss

    def rescale(self, x):
        self.scale = x.abs().mean()[None]


def test_each_file_has_only_the_state_that_it_reads_and_writes(tmp_path):
    folder = tmp_path / "new" / "folder"
    runtimes = check_methods(Trainer(256), folder, predict=1, forward=1, rescale=1)
    assert sorted(names(folder.iterdir())) == [
        *("forward.onnx", "predict.onnx", "rescale.onnx", "weights.onnx.data")
    ]
    assert sum(file.stat().st_size for file in folder.iterdir()) < 1.3 * 4 * 256**2
    assert len(runtimes["predict"].get_outputs()) == 1
    assert not any("momentum" in name for name in names(runtimes["predict"].get_inputs()))
    assert names(runtimes["rescale"].get_inputs()) == ["x"]
    assert names(runtimes["rescale"].get_outputs()) == ["scale.next", "started.rescale.next"]


@pytest.mark.parametrize("first", ["accumulate", "gradient"])
def test_a_gradient_goes_from_one_method_to_another(tmp_path, first):
    check_methods(Trainer(), tmp_path, **{first: 1}, step=0, predict=1)


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(1, 2, 3))
        self.keys, self.count, self.kept, self.act = None, 5, None, "sin"

    def reset(self):
        self.keys, self.count = None, 0

    def push(self, x):
        self.keys = x if self.keys is None else torch.cat([self.keys, x])
        self.count += 1
        return self.keys.mean(0) * self.count

    def keep(self):
        self.kept, self.act = self.weight.detach() * 3, "cos"

    def read(self, x):
        return getattr(torch, self.act)(x if self.kept is None else x + self.kept) + self.count


def test_state_that_changes_its_form_or_looks_like_a_cache(tmp_path):
    check_methods(Stream(), tmp_path, keep=0, read=1, reset=0, push=1)


def test_the_mode_is_state_if_a_method_leaves_it_to_another(tmp_path):
    class Modes(nn.BatchNorm1d):
        def freeze(self):
            self.eval()

    check_methods(Modes(3), tmp_path, forward=1, freeze=0)


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 200), nn.Tanh(), nn.Linear(200, 200))

    def energy(self, x):
        return self.net(x).square().sum()

    def forces(self, x):
        return -grad(self.energy(x := leaf(x)), x)[0]


def test_methods_without_state(tmp_path):
    model = Potential()
    runtimes = check_methods(model, tmp_path, energy=1, forces=1)
    assert [names(each.get_inputs()) for each in runtimes.values()] == [["x"], ["x"]]
    assert (tmp_path / "weights.onnx.data").stat().st_size < 1.1 * 4 * 200**2
    assert onnx_grad_ext.verify(model.forces, tmp_path / "forces.onnx", (X,)).rows


def test_verify_takes_a_method_that_only_reads_state(tmp_path):
    export_methods(model := Trainer(), {"forward": ON_ROWS, "predict": ON_ROWS}, tmp_path)
    assert onnx_grad_ext.verify(model.predict, tmp_path / "predict.onnx", (X,)).rows
    assert onnx_grad_ext.verify(model, tmp_path / "forward.onnx", (X,), (X,), successive=True).rows


def test_a_change_that_no_tensor_holds_and_another_method_reads_is_refused(tmp_path):
    class Marks(nn.Module):
        seen = None

        def mark(self, x):
            self.seen.add("marked")
            return x

        def read(self, x):
            return x * len(self.seen)

    model = Marks()
    model.seen = set()
    with pytest.raises(ExportError, match="cannot carry"):
        export_methods(model, {"mark": ON_ROWS, "read": ON_ROWS}, tmp_path)
    assert not model.seen


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.calls = nn.Parameter(torch.ones(3, 300)), 2

    def forward(self, x):
        loss = (x @ self.weight - 1).square().mean()
        (slope,) = torch.autograd.grad([loss], [self.weight])
        assert slope is not None
        with torch.no_grad():
            self.weight.sub_(slope)
        self.calls += 1
        return loss.detach()

    @torch.jit.export
    def predict(self, x):
        return (x @ self.weight).detach() * self.calls

    @torch.jit.export
    def reset(self):
        self.calls = 1


def test_methods_of_a_script(tmp_path):
    export_methods(
        script(Scripted()), {"forward": ON_ROWS, "predict": ON_ROWS, "reset": {}}, tmp_path
    )
    check_any_order(Scripted(), tmp_path, {"forward": 1, "predict": 1, "reset": 0})


def test_a_failure_writes_nothing(tmp_path):
    class Partly(Potential):
        def count(self, x):
            return torch.poisson(x.abs())

    export_methods(Potential(), {"energy": ON_ROWS}, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for folder in (tmp_path, tmp_path / "a" / "b"):
        with pytest.raises(ExportError, match="^count: cannot export"):
            export_methods(Partly(), {"energy": ON_ROWS, "count": ON_ROWS}, folder)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("methods", "error", "message"),
    [
        ({}, TypeError, "must be a dict"),
        ({"../energy": ON_ROWS}, ValueError, "name of a method"),
        ({"stress": ON_ROWS}, AttributeError, "no method 'stress'"),
        ({"energy": (X,)}, TypeError, "dict of keywords"),
        ({"energy": {"arg": (X,)}}, TypeError, "unexpected keyword argument 'arg'"),
        ({"energy": {**ON_ROWS, "f": "m.onnx"}}, TypeError, "'f'"),
        ({"energy": {**ON_ROWS, "export_params": False}}, ValueError, "share their weights"),
    ],
)
def test_bad_arguments(tmp_path, methods, error, message):
    with pytest.raises(error, match=message):
        export_methods(Potential(), methods, tmp_path / "new")
    assert not names(tmp_path.iterdir())
