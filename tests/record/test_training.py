"""Models that change themselves, and training steps."""

import copy
import runpy
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_grad_ext
from helpers import ROUTES, Fn, assert_close, check, export, leaf, run, session, zero_state

BATCH = {0: {0: "n"}, 1: {0: "n"}}
TRAINING = {"training": torch.onnx.TrainingMode.PRESERVE}
pytestmark = pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")


def batches(*sizes):
    return [(torch.randn(n, 4), torch.randint(3, (n,))) for n in sizes]


def step(self, x, label):
    self.optimizer.zero_grad()
    loss = F.cross_entropy(self.net(x), label)
    loss.backward()
    nn.utils.clip_grad_norm_(self.net.parameters(), 0.5)
    self.optimizer.step()
    return loss


def trainer(make_optimizer, function=step):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
    return Fn(function, net=net, optimizer=make_optimizer(net.parameters())).train()


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": lambda p: torch.optim.Adam(p, 0.01, amsgrad=True),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01, foreach=True),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.01, momentum=0.5, eps=1e-3),
}


@pytest.mark.parametrize(
    ("name", "route", "warm"),
    [*((name, "legacy", False) for name in OPTIMIZERS), ("adam", "default", True)],
)
def test_state_as_inputs_and_outputs_trains_as_eager_does(name, route, warm):
    model = trainer(OPTIMIZERS[name])
    if warm:
        model(*batches(5)[0])
    with onnx_grad_ext.options(state="io"):
        proto = export(model, batches(5)[0], BATCH, route, **TRAINING)
    assert bool(model.optimizer.state) == warm
    names = [value.name for value in proto.graph.input[2:]]
    assert [value.name for value in proto.graph.output[1:]] == [f"{name}.next" for name in names]
    assert set(model.state_dict()) < set(names)

    runtime = session(proto)
    state = zero_state(runtime)
    for x, label in batches(5, 8, 3, 6, 9):
        loss, *following = runtime.run(None, {"in0": x.numpy(), "in1": label.numpy(), **state})
        state = dict(zip(names, following, strict=True))
        assert_close(loss, model(x, label))
    for key, value in model.state_dict().items():
        assert_close(state[key], value, 1e-3, key)


@pytest.mark.parametrize("route", ROUTES)
def test_one_warning_names_the_dropped_state(route):
    model = trainer(OPTIMIZERS["adam"])
    with warnings.catch_warnings(record=True) as caught, onnx_grad_ext.options(state="drop"):
        warnings.simplefilter("always")
        check(model, batches(5, 8), BATCH, route, **TRAINING)
    (message,) = [str(each.message) for each in caught if "onnx_grad_ext" in str(each.message)]
    for name in ("net.0.weight", "net.1.running_mean", "optimizer.net.3.bias.exp_avg"):
        assert name in message


def test_the_file_holds_the_weights_from_before_the_step():
    def stepped(self, x, label):
        return step(self, x, label), list(self.net.state_dict().values())

    model = trainer(lambda p: torch.optim.SGD(p, 0.5), stepped)
    before = copy.deepcopy(model.state_dict())
    with warnings.catch_warnings(), onnx_grad_ext.options(state="drop"):
        warnings.filterwarnings("error", "onnx_grad_ext")
        check(model, batches(5, 8), BATCH, "legacy", **TRAINING)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_dynamo_false_exports_in_evaluation_mode_by_default():
    def slope(self, x):
        x = leaf(x)
        return torch.autograd.grad(self.net(x).square().sum(), x)

    model = Fn(slope, net=nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())).train()
    model.net[1].eval()
    args = (torch.randn(5, 4),)
    runtime = session(export(model, args, route="legacy"))
    assert (model.net[0].training, model.net[1].training) == (True, False)
    assert_close(run(runtime, args)[0], model.eval()(*args)[0])


@pytest.mark.filterwarnings("ignore:onnx_grad_ext")
@pytest.mark.parametrize("route", ROUTES)
def test_parameters_that_are_replaced_tied_and_added(route):
    def rewire(self, x):
        self.first.weight = nn.Parameter(x.T @ x)
        self.second.weight = self.first.weight
        self.register_buffer("ramp", torch.arange(x.shape[0]).unsqueeze(1))
        return self.second(self.first(x)) * self.ramp

    model = Fn(rewire, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    before = dict(model.state_dict(keep_vars=True))
    check(model, [(torch.randn(n, 4),) for n in (3, 5)], {0: {0: "n"}}, route)
    after = model.state_dict(keep_vars=True)
    assert [(k, id(v)) for k, v in after.items()] == [(k, id(v)) for k, v in before.items()]


@pytest.mark.filterwarnings("ignore:onnx_grad_ext")
def test_a_random_weight_is_drawn_in_the_graph():
    def redraw(self, x):
        self.net.weight = nn.Parameter(torch.rand(4, 4))
        return self.net(x)

    args = (torch.eye(4),)
    runtime = session(export(Fn(redraw, net=nn.Linear(4, 4, bias=False)), args, route="legacy"))
    first, second = run(runtime, args)[0], run(runtime, args)[0]
    assert (first != second).all()
    assert ((first >= 0) & (first < 1)).all()


def test_the_example_follows_eagers_loss_curve():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train.py"))
    assert example["main"]() < 1e-3
