"""Successive training steps. docs/accuracy.md lists what these tables show."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler as lr
from torch.optim import swa_utils

import onnx_grad_ext
from helpers import ROUTES, ExportError, Fn, check_calls, state_of
from onnx_grad_ext._state import plan
from onnx_grad_ext._witness.comparison import Witness

BATCH = {0: {0: "n"}, 1: {0: "n"}}


def batches(count=9):
    torch.manual_seed(1)
    sizes = [2 + k % 3 for k in range(count)]
    return [(torch.randn(n, 4).double(), torch.randint(3, (n,))) for n in sizes]


def descend(self, loss):
    self.optimizer.zero_grad()
    loss.backward()
    self.optimizer.step()


def trainer(step=descend, make=lambda p: optim.AdamW(p, 0.05), bias=True, **members):
    def forward(self, x, label):
        loss = F.cross_entropy(self.net(x), label)
        extra = step(self, loss)
        return loss.detach(), self.net[0].weight.detach().clone(), extra

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 5, bias), nn.Tanh(), nn.Linear(5, 3, bias)).double()
    model = Fn(forward, net=net, optimizer=make(net.parameters()), calls=0)
    for name, member in members.items():
        setattr(model, name, member(model))
    return model


OPTIMIZERS = {
    "Adadelta": {"lr": 1},
    "Adafactor": {"lr": 0.1},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1},
    "Adam": {"lr": 0.1, "amsgrad": True},
    "AdamW": {"lr": 0.1, "fused": True},
    "Adamax": {"lr": 0.1},
    "ASGD": {"lr": 0.1, "t0": 3},
    "Muon": {"lr": 0.02},
    "NAdam": {"lr": 0.1},
    "RAdam": {"lr": 0.1},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Rprop": {},
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5},
}
#: Muon works in bfloat16, and NAdam and ASGD keep scalars in float32.
TOLERANCES = {"Muon": 2e-2, "NAdam": 1e-5, "ASGD": 1e-5}

SCHEDULERS = {
    "LambdaLR": lambda o: lr.LambdaLR(o, lambda k: k / 2 if k < 2 else (12 - k) / 10),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, lambda k: 0.9 + k / 100),
    "StepLR": lambda o: lr.StepLR(o, 3, 0.5),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [2, 5, 5], 0.5),
    "ConstantLR": lambda o: lr.ConstantLR(o, 0.5, 4),
    "LinearLR": lambda o: lr.LinearLR(o, 0.1, 1, 5),
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.8),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, 6, 2),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 3),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, 0.1, 12),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, patience=1, cooldown=1),
    "SequentialLR": lambda o: lr.SequentialLR(
        o, [lr.LinearLR(o, 0.1, 1, 3), lr.CosineAnnealingLR(o, 8)], [3]
    ),
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.01, 4),
}


def _subclasses(module, base):
    found = inspect.getmembers(module, lambda x: isinstance(x, type) and issubclass(x, base))
    return {name for name, kind in found if kind is not base and not name.startswith("_")}


def test_the_tables_are_complete():
    assert _subclasses(optim, optim.Optimizer) <= {*OPTIMIZERS, "LBFGS", "SparseAdam"}
    assert _subclasses(lr, lr.LRScheduler) <= set(SCHEDULERS)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if hasattr(optim, name)])
def test_optimizers(name):
    model = trainer(make=lambda p: getattr(optim, name)(p, **OPTIMIZERS[name]), bias=name != "Muon")
    check_calls(model, batches(), BATCH, tolerance=TOLERANCES.get(name, 1e-7))


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs(search):
    def step(self, x):
        def closure():
            self.optimizer.zero_grad()
            (loss := (self.net(x) - x.sin()).pow(4).mean()).backward()
            return loss

        return self.optimizer.step(closure).detach()

    torch.manual_seed(0)
    net = nn.Linear(3, 3).double()
    optimizer = optim.LBFGS(net.parameters(), 0.7, 4, history_size=3, line_search_fn=search)
    model = Fn(step, net=net, optimizer=optimizer)
    calls = [(torch.randn(n, 3, dtype=torch.float64),) for n in (9, 20, 14, 30)]
    if search:
        model(*calls[1])  # The file then starts from PyTorch's own state.
    with onnx_grad_ext.options(strict=True):
        check_calls(model, calls, {0: {0: "n"}})


def test_sparse_adam_is_refused_by_name():
    def step(self, x):
        descend(self, loss := self.net(x).square().sum())
        return loss.detach()

    net = nn.Embedding(5, 2, sparse=True).double()
    model = Fn(step, net=net, optimizer=optim.SparseAdam(net.parameters()))
    with pytest.raises(ExportError, match="SparseAdam"):
        check_calls(model, [(torch.tensor([k, 4]),) for k in range(3)])


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(name):
    def step(self, loss):
        descend(self, loss)
        self.schedule.step(*[loss.detach()] * (name == "ReduceLROnPlateau"))
        return torch.tensor(self.schedule.get_last_lr(), dtype=torch.float64)

    check_calls(trainer(step, schedule=lambda m: SCHEDULERS[name](m.optimizer)), batches(), BATCH)


def accumulate(self, loss):
    (loss / 3).backward()
    self.calls += 1
    if self.calls % 3 == 0:
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.5)
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()


def clear_first(self, loss):
    if self.calls % 2 == 0:
        self.optimizer.zero_grad(set_to_none=False)
    loss.backward()
    if self.calls % 2 == 1:
        self.optimizer.step()
    self.calls += 1


@pytest.mark.parametrize(
    ("step", "make", "route"),
    [
        *((accumulate, lambda p: optim.AdamW(p, 0.05), route) for route in ROUTES),
        (accumulate, lambda p: optim.SGD(p, 0.1, 0.9, dampening=0.5), "legacy"),
        (clear_first, lambda p: optim.SGD(p, 0.1, 0.9), "legacy"),
    ],
)
def test_gradients_accumulate_over_calls(step, make, route):
    model = trainer(step, make, schedule=lambda m: lr.StepLR(m.optimizer, 2))
    assert "net.0.weight.grad" in state_of(check_calls(model, batches(10), BATCH, route))


def test_loss_scaling_skips_an_overflow():
    """It calls _amp_foreach_non_finite_check_and_unscale_ and _amp_update_scale_."""

    def step(self, loss):
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.5)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return torch.tensor(self.scaler.get_scale())

    calls = batches()
    calls[3][0][0, 0] = torch.inf
    model = trainer(step, scaler=lambda _: torch.amp.GradScaler("cpu", growth_interval=2))
    assert "phase" not in state_of(check_calls(model, calls, BATCH))


@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)}])
def test_averaged_weights(options):
    def step(self, loss):
        descend(self, loss)
        self.average.update_parameters(self.net)
        return self.average.module[0].weight.detach().clone()

    model = trainer(step, average=lambda m: swa_utils.AveragedModel(m.net, **options))
    check_calls(model, batches(), BATCH, tolerance=1e-6)


def test_every_call_restarts_from_saved_state():
    def step(self, loss):
        descend(self, loss)
        result = self.net[0].weight.detach().clone()
        self.net.load_state_dict(self.saved[0])
        self.optimizer.load_state_dict(self.saved[1])
        return result

    def saved(model):
        return copy.deepcopy((model.net.state_dict(), model.optimizer.state_dict()))

    check_calls(trainer(step, saved=saved), batches(4), BATCH)


def test_weights_that_are_unfrozen_later():
    def at_once(self, loss):
        descend(self, loss)
        self.net.requires_grad_()

    def at_the_sixth(self, loss):
        descend(self, loss)
        self.calls += 1
        if self.calls == 6:
            self.net.requires_grad_()

    first, second = trainer(at_once), trainer(at_the_sixth)
    for model in (first, second):
        model.net[0].requires_grad_(False)
    with pytest.raises(ExportError, match="cannot carry"):
        check_calls(first, batches(), BATCH)
    with pytest.warns(UserWarning, match="run time"), pytest.raises(Exception, match="ONNXRuntime"):
        check_calls(second, batches(), BATCH)


def test_two_optimizers_take_turns():
    def step(self, loss):
        self.zero_grad()
        loss.backward()
        self.calls += 1
        if self.calls % 2:
            self.optimizer.step()
        self.other.step()

    model = trainer(step, other=lambda m: optim.SGD(m.net[2].parameters(), 0.1, 0.9))
    check_calls(model, batches(5), BATCH)


@pytest.mark.parametrize("is_warm", [False, True])
def test_weights_come_first_and_frozen_ones_are_no_state(is_warm):
    def step(self, loss):
        descend(self, loss)
        self.schedule.step()
        self.log.append(loss.item())

    model = trainer(step, schedule=lambda m: lr.ExponentialLR(m.optimizer, 0.9), log=lambda _: [])
    model.net[2].requires_grad_(False)
    if is_warm:
        model(*batches()[0])
    with onnx_grad_ext.options(state="io"):
        proto = check_calls(model, batches(3), BATCH)
    weights = ["net.0.weight", "net.0.bias"]
    entries = [f"optimizer.{x}.{key}" for x in weights for key in ("step", "exp_avg", "exp_avg_sq")]
    assert state_of(proto) == [*weights, *entries, "optimizer.param_groups.0.lr"]
    assert [x.name for x in proto.graph.input[2:]] == [*state_of(proto), "started"]
    assert all(x.name.startswith("state/") for x in proto.graph.node if x.op_type == "If")


def test_large_state_is_checked_a_pair_of_calls_at_a_time(monkeypatch):
    """The witness holds fewer copies of it, and still compares each call."""
    monkeypatch.setattr(plan, "_LARGE_BYTES", 0)
    seen = []

    def step(self, loss):
        if loss > 0.1:
            descend(self, loss)

    compare = Witness._compare
    monkeypatch.setattr(Witness, "_compare", lambda *a, **k: seen.append(a[3]) or compare(*a, **k))
    check_calls(trainer(step), batches(4), BATCH)
    assert {f"on call {n} of the model" for n in (2, 3, 4)} <= set(seen)
