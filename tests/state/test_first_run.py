"""The form of state in a file: required inputs that start as zeros, and a flag."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import OrtValue
from torch import nn

import onnx_grad_ext
from helpers import (
    ROUTES,
    Fn,
    assert_close,
    check_calls,
    export,
    in_turn,
    operator_types,
    session,
    zero_state,
)

pytestmark = pytest.mark.filterwarnings("ignore:onnx_grad_ext. later calls")
CALLS = [(torch.linspace(-1, n, 3 * n).reshape(n, 3),) for n in (4, 2, 5, 3)]
ROWS = {0: {0: "rows"}}
TARGETS = [{}, {"portable": True}, {"target": "gpu"}]


def trainer(width=2):
    def step(self, x):
        self.optimizer.zero_grad()
        (loss := (self.net(x) - 1).square().mean()).backward()
        self.optimizer.step()
        return loss.detach()

    net = nn.Linear(3, width)
    with torch.no_grad():
        net.weight.copy_(torch.linspace(-1, 1, 3 * width).reshape(width, 3))
        net.bias.fill_(0.5)
    return Fn(step, net=net, optimizer=torch.optim.Adam(net.parameters(), 0.1))


def assert_trains(proto, model):
    for (got,), args in zip(in_turn(proto, CALLS), CALLS, strict=True):
        assert_close(got, model(*args))


@pytest.mark.parametrize("route", ROUTES)
def test_state_is_required_and_zeros_are_not_stored(route):
    proto = export(trainer(), CALLS[0], ROWS, route)
    assert not session(proto).get_overridable_initializers()
    stored = {x.name for x in proto.graph.initializer if x.name.endswith(".first")}
    assert stored == {"net.weight.first", "net.bias.first"}
    assert_trains(proto, trainer())


@pytest.mark.parametrize("options", TARGETS, ids=str)
def test_first_values_of_each_kind(options):
    def stream(self, x):
        self.rows = torch.cat([self.rows, x])
        self.blank = torch.cat([self.blank, x.t()], 1)
        self.left, self.is_odd = self.left - 1, ~self.is_odd
        self.best = torch.minimum(self.best, x.sum().half())
        self.turn = self.turn * 1j
        self.small += 1
        return self.rows, self.blank, self.left * x, self.is_odd, self.best, self.turn, self.small

    model = Fn(
        stream,
        rows=torch.ones(2, 3),
        blank=torch.zeros(3, 1),
        left=2,
        is_odd=torch.tensor([True, False]),
        best=torch.tensor(torch.inf).half(),
        turn=torch.tensor([1 + 2j]),
        small=torch.tensor([-128], dtype=torch.int8),
    )
    with onnx_grad_ext.options(state="io", **options):
        proto = check_calls(model, CALLS, ROWS, tolerance=1e-3)
    assert ("If" in operator_types(proto)) == (not options)

    runtime = session(proto)
    first = {"in0": CALLS[0][0].numpy(), **zero_state(runtime)}
    for name in first.keys() - {"in0", "started"}:
        given = np.ones_like(first[name], shape=[n or 1 for n in first[name].shape])
        with pytest.raises(Exception, match="a first run must get zeros"):
            runtime.run(None, first | {name: given})


@pytest.mark.parametrize("opset", [9, 11, 13])
def test_old_opsets(opset):
    assert_trains(export(trainer(), CALLS[0], ROWS, opset_version=opset), trainer())


def test_other_weights_are_used_with_the_flag_even_if_they_are_zeros():
    runtime, other = session(export(trainer(), CALLS[0], ROWS)), trainer()
    nn.init.zeros_(other.net.bias)
    given = {name: x.numpy() for name, x in other.state_dict().items()}
    feeds = zero_state(runtime) | given | {"in0": CALLS[0][0].numpy(), "started": np.array(True)}
    assert_close(runtime.run(None, feeds)[0], other(*CALLS[0]))


def test_state_that_starts_as_zeros_needs_no_flag():
    def add(self, x):
        self.total = self.total + x.sum(0)
        return self.total

    with onnx_grad_ext.options(state="io"):
        proto = check_calls(Fn(add, total=torch.zeros(3)), CALLS, ROWS)
    assert [x.name for x in proto.graph.input] == ["in0", "total"]


def test_the_flag_gives_way_to_a_name_of_the_models():
    def count(self, x):
        self.started += 1
        return x * self.started

    with onnx_grad_ext.options(state="io"):
        proto = check_calls(Fn(count, started=3), CALLS, ROWS)
    assert [x.name for x in proto.graph.input] == ["in0", "started", "started_"]


def test_the_program_makes_a_first_run_and_survives_optimize():
    program = torch.onnx.export(trainer(), CALLS[0], verify=True)
    program.optimize()
    model, (x,) = trainer(), CALLS[0]
    loss, *state = program(x)
    torch.testing.assert_close(loss, model(x))
    torch.testing.assert_close(program(x, *state)[0], model(x))
    torch.testing.assert_close(program.call_reference(x)[0], loss)


def test_apply_weights_sets_first_values():
    program, other = torch.onnx.export(trainer(), CALLS[0]), trainer()
    other.net.reset_parameters()
    program.apply_weights(other.state_dict())
    got = program(*CALLS[0])[0]
    torch.testing.assert_close(got, other(*CALLS[0]))


@pytest.mark.parametrize("dynamo", [False, True])
def test_without_weights_the_caller_feeds_the_first_values(dynamo, tmp_path):
    model, path = trainer(), tmp_path / "m.onnx"
    torch.onnx.export(model, CALLS[0], path, input_names=["x"], export_params=False, dynamo=dynamo)
    runtime = session(onnx.load(path))
    feeds = zero_state(runtime) | {name: x.numpy() for name, x in model.state_dict().items()}
    assert "started" not in feeds
    got = runtime.run(None, {"x": CALLS[0][0].numpy(), **feeds})[0]
    assert_close(got, model(*CALLS[0]))


def test_the_file_lists_its_state_and_checks_without_paths_or_source():
    def step(self, x):
        self.held['a "b"\\'] = self.held['a "b"\\'] + x.sum()
        return self.held['a "b"\\'] * len(str("0" * len(x)))

    with onnx_grad_ext.options(state="io"), pytest.warns(UserWarning, match="run time"):
        proto = export(Fn(step, held={'a "b"\\': torch.ones(())}), CALLS[0], ROWS)
    said = {each.key: json.loads(each.value) for each in proto.metadata_props}
    assert proto.producer_version
    assert said["onnx_grad_ext.state"] == [x.name for x in proto.graph.input[1:]]
    assert any("rows == 4" in each for each in said["onnx_grad_ext.checks"])
    for private in (str(Path(__file__).parent), "len(str("):
        assert private.encode() not in proto.SerializeToString()


def test_verify_takes_a_file_whose_state_has_initializers():
    """Version 0.1.0 wrote this from trainer(), with a dynamic first axis."""
    path = Path(__file__).with_name("trainer-0.1.0.pb")
    assert session(onnx.load(path)).get_overridable_initializers()
    report = onnx_grad_ext.verify(trainer(), path, *CALLS, successive=True)
    assert sum(row.output == "net.weight.next" for row in report.rows) == len(CALLS)


def shifted(self, x):
    """Its output and the state `second` read `first` after its next value could exist."""
    first, self.first, self.second = self.first, self.first * 2 + x.mean(0), self.first
    self.turned = self.turned @ torch.ones(3, 3).triu() + x.mean(0)
    return first * x + self.second + self.turned


@pytest.mark.parametrize("is_trainer", [False, True])
def test_listed_state_can_be_bound_in_place(is_trainer):
    starts = lambda: {name: torch.zeros(1, 3) for name in ("first", "second", "turned")}
    make = (lambda: trainer(40)) if is_trainer else (lambda: Fn(shifted, **starts()))
    with onnx_grad_ext.options(state="io"):
        runtime, model = session(export(make(), CALLS[0], ROWS)), make()
    listed = json.loads(runtime.get_modelmeta().custom_metadata_map["onnx_grad_ext.in_place"])
    state = {name: OrtValue.ortvalue_from_numpy(x) for name, x in zero_state(runtime).items()}
    if is_trainer:
        assert {name for name, x in state.items() if x.shape()} <= set(listed)
    else:
        assert not {"first", "turned"} & set(listed)
    for (x,) in CALLS:
        binding, held = runtime.io_binding(), dict(state)  # A binding may not keep them alive.
        binding.bind_cpu_input("in0", x.numpy())
        binding.bind_output("output_0")
        for name, value in held.items():
            binding.bind_ortvalue_input(name, value)
            if name not in listed:
                value = state[name] = OrtValue.ortvalue_from_numpy(value.numpy().copy())
            binding.bind_ortvalue_output(f"{name}.next", value)
        runtime.run_with_iobinding(binding)
        assert_close(binding.get_outputs()[0].numpy(), model(x))
