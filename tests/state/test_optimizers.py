"""Optimizers as training frameworks use them: fused under a GradScaler, and wrapped."""

import pytest
import torch
from torch import nn, optim

from helpers import Fn, check_calls, state_of

ROWS = {0: {0: "n"}}


def batches():
    """The third overflows."""
    torch.manual_seed(0)
    return [(torch.randn(n, 3) * (1e19 if n == 5 else 1),) for n in (4, 2, 5, 3, 2)]


@pytest.mark.parametrize(
    ("kind", "options", "clips"),
    [
        (optim.AdamW, {}, True),
        (optim.Adam, {"amsgrad": True}, False),
        (optim.SGD, {"momentum": 0.9}, False),
        (optim.Adagrad, {}, False),
    ],
)
def test_fused_under_a_scaler(kind, options, clips):
    def step(self, x):
        self.optimizer.zero_grad()
        self.scaler.scale(self.net(x).square().mean()).backward()
        if clips:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return self.net.weight.detach().clone()

    net = nn.Linear(3, 2)
    optimizer = kind(net.parameters(), 0.1, fused=True, **options)
    model = Fn(step, net=net, optimizer=optimizer, scaler=torch.amp.GradScaler("cpu"))
    check_calls(model, batches(), ROWS, tolerance=1e-5)


class Forwarding(optim.Optimizer):
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)

    def step(self):
        self.inner.step()


class Sharing(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.state = inner, inner.state

    step = Forwarding.step


@pytest.mark.parametrize("wrapper", [Forwarding, Sharing])
def test_an_optimizer_that_wraps_another(wrapper):
    def step(self, x):
        self.optimizer.zero_grad()
        (loss := self.net(x.tanh()).square().mean()).backward()
        self.optimizer.step()
        return loss.detach()

    net = nn.Linear(3, 2)
    model = Fn(step, net=net, optimizer=wrapper(optim.Adam(net.parameters(), 0.1)))
    proto = check_calls(model, batches(), ROWS, tolerance=1e-5)
    assert "optimizer.net.weight.exp_avg" in state_of(proto)


def test_an_attribute_that_is_an_expanded_scalar():
    def step(self, x):
        self.last = torch.tensor(0.5).expand(1)
        return torch.autograd.grad((x.requires_grad_().tanh() * self.last).sum(), x)

    check_calls(Fn(step, last=None), batches(), ROWS, tolerance=1e-5)


class CountsOnce(torch.optim.Optimizer):
    def step(self):
        if "steps" not in self.state:
            self.state["steps"] = torch.tensor([0])
        self.state["steps"] += 1
        for p in self.param_groups[0]["params"]:
            if "total" not in self.state[p]:
                self.state[p]["total"] = torch.zeros_like(p)
            self.state[p]["total"] += p.grad
            p.data.sub_(self.state[p]["total"], alpha=0.1 / self.state["steps"].item())


def test_an_entry_that_belongs_to_no_parameter():
    def step(self, x):
        self.optimizer.zero_grad()
        (loss := self.net(x).square().mean()).backward()
        self.optimizer.step()
        return loss.detach()

    net = nn.Linear(3, 2).double()
    model = Fn(step, net=net, optimizer=CountsOnce(net.parameters(), {}))
    check_calls(model, [(x,) for x in torch.randn(4, 5, 3).double()])
