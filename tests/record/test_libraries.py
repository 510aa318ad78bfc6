"""What libraries do, written out with none of them. Each is right with no guard."""

import copy
import io
import linecache
import pickle

import numpy as np
import pytest
import torch
from torch import func, nn
from torch.autograd import grad

import onnx_grad_ext
from helpers import (
    ExportError,
    Fn,
    check,
    check_calls,
    check_gradients,
    export,
    leaf,
    operator_types,
)

ROWS = {0: {0: "n"}}
HABITS = {}


def habit(function):
    HABITS[function.__name__] = function
    return function


def rows(*counts):
    torch.manual_seed(0)
    return [(torch.randn(n, 3, dtype=torch.float64),) for n in counts or (4, 7, 2)]


@habit
def unbound_rows(x):
    return torch.stack([row.sin() * i for i, row in enumerate(x.unbind())])


@habit
def blocks(x):
    return torch.cat([block.softmax(0) for block in x.split(3)]) / len(x.split(2))


@habit
def blocks_of_columns(x):
    return torch.cat([block.cumsum(1) for block in torch.split(x.T, 3, dim=1)], dim=1)


@habit
def each_row_is_an_output(x):
    return grad(outputs=x.square().sum(1).sin().unbind(), inputs=x, create_graph=True)[0]


@habit
def a_slice_of_a_list(x):
    powers = [x[0] ** k for k in range(9)]
    return torch.stack(powers[: len(x)]) * x


@habit
def a_list_that_reads_its_end(x):
    path = [x[0]]
    while len(path) < len(x):
        path.append(path[-1].sin() + x[len(path)])
    return torch.stack(path)


@habit
def a_return_inside_an_endless_loop(x):
    found = []
    while True:
        found.append(x[len(found)].cos())
        if len(found) == len(x):
            return torch.stack(found)


@habit
def vmap_in_a_loop(x):
    y = x
    for _ in range(len(x)):
        y = func.vmap(func.grad(lambda row: row.sin().prod()))(y) + x
    return y


@habit
def a_numpy_type_as_a_function(x):
    return x * torch.from_numpy(np.float32([len(x), 1, 2]))


@habit
def a_numpy_schedule_by_the_data(x):
    width = x.abs().max().item() + 1
    steps = [width] + [np.exp(e) for e in np.arange(np.log(width), -1, -0.5)] + [0.25]
    for step in steps:
        x = (x * step).sin()
    return x


@habit
def einsum_of_three(x):
    return torch.einsum("ij,kj,kl->il", x, x.sin(), x)


@habit
def items_as_an_index(x):
    return x[x[:, 0].argsort().tolist()]


PLANS = {}


@habit
def a_plan_for_each_shape(x):
    key = "ramp," + ",".join(f"{each}" for each in [tuple(x.shape)])
    try:
        ramp = PLANS[key]
    except KeyError:
        ramp = PLANS[key] = torch.arange(len(x))[:, None]
    return (x * ramp).sin()


@habit
def a_plan_that_is_asked_for_first(x):
    if f"{len(x)} rows" not in PLANS:
        PLANS[f"{len(x)} rows"] = torch.ones(len(x), len(x), dtype=x.dtype).tril()
    return PLANS[f"{len(x)} rows"] @ x.sin()


def saved():
    file = io.BytesIO()
    table = torch.arange(6.0).reshape(2, 3)
    torch.save({"table": table, "column": table[:, 1]}, file)
    return file.getvalue()


CHECKPOINT = saved()


@habit
def a_checkpoint_that_is_loaded_on_the_way(x):
    found = torch.load(io.BytesIO(CHECKPOINT))
    return (x @ found["table"].double().T).sin() * found["column"]


@pytest.mark.parametrize("name", HABITS)
def test_habit(name):
    with onnx_grad_ext.options(strict=True):
        check_gradients(HABITS[name], rows(), ROWS, order=1, tolerance=1e-9)


def test_a_pickled_input_is_not_taken_for_a_checkpoint():
    def model(x):
        return x * pickle.loads(pickle.dumps(x.detach()))

    with onnx_grad_ext.options(check=False), pytest.raises(ExportError):
        check_gradients(model, rows(4, 4), order=1)


def test_a_modules_backward_hook_inside_a_branch():
    def step(self, x):
        kept = []
        handle = self.net.register_full_backward_hook(lambda _, __, out: kept.append(out[0]))
        x = leaf(x)
        if x.sum() > 0:
            grad(self.net(x).sin().sum(), x)
        else:
            grad(self.net(x).cos().sum(), x)
        handle.remove()
        return kept[0]

    (x,), (y,) = rows(4, 6)
    check(Fn(step, net=nn.Linear(3, 2).double()), [(x.abs(),), (-y.abs(),)], ROWS)


def test_a_reciprocal_beside_a_factor_of_one():
    """ONNX Runtime loses an operand if it both fuses the one and removes the other."""

    def scaled(self, x):
        return (1 / (1 + x * x)) * (x.sin() * self.gain)

    model = Fn(scaled)
    model.register_buffer("gain", torch.tensor(1.0, dtype=torch.float64))
    model.takes_self = True
    assert "Reciprocal" in operator_types(check_gradients(model, rows(), ROWS, order=1))


@pytest.mark.filterwarnings("ignore:onnx_grad_ext.*run time")
@pytest.mark.parametrize("key", [lambda x: (x.dtype, x.device), lambda x: f"{len(x)} rows"])
def test_a_count_under_a_key_that_each_call_makes_anew(key):
    def counting(self, x):
        self.counts[key(x)] = self.counts.get(key(x), 0) + 1
        return grad((x := leaf(x)).sin().sum(), x)[0]

    check_calls(Fn(counting, counts={}), rows(4, 4, 4), ROWS)


@pytest.mark.filterwarnings("ignore:onnx_grad_ext.*run time")
def test_a_dict_that_remembers_data_is_not_passed_over():
    def centred(self, x):
        key = f"{len(x)} rows"
        if key not in self.first:
            self.first[key] = x.detach().mean()
        return grad((x := leaf(x)).sin().sum(), x)[0] - self.first[key]

    check_calls(Fn(centred, first={}), rows(4, 4, 4), ROWS)


def test_an_object_that_the_first_call_builds_and_that_notes_the_last_input():
    class Solver:
        def __init__(self, weight):
            self.prior = torch.distributions.Normal(weight.detach().sin(), 2.0)

        def __call__(self, x):
            self.last = x
            return self.prior.log_prob(x).sum()

    def score(self, x):
        if self.solver is None:
            self.solver = Solver(self.weight)
        return grad(self.solver(x := leaf(x)), x)[0]

    check_calls(Fn(score, solver=None, weight=nn.Parameter(torch.randn(3))), rows(), ROWS)


def test_a_key_that_is_never_the_same_ends_the_export():
    def remembering(self, x):
        self.seen[copy.copy(self.token)] = x.sum()
        return grad((x := leaf(x)).sin().sum(), x)[0] * len(self.seen)

    with pytest.raises(ExportError, match="seen"):
        check(Fn(remembering, seen={}, token=nn.Identity()), rows(4))


def test_a_first_call_sets_hooks_and_a_flag():
    def model(self, x):
        if not getattr(self, "is_hooked", False):
            self.net.register_forward_hook(lambda module, inputs, y: y * 2)
            self.is_hooked = True
        y = self.net(x := leaf(x))
        return grad((y.sin() if x.sum() > 0 else y).sum(), x)[0]

    with onnx_grad_ext.options(strict=True):
        check_calls(Fn(model, net=nn.Linear(3, 2).double()), rows(4, 7, 2, 3, 5), ROWS)


def test_a_generators_state_that_each_call_puts_back():
    def model(self, x):
        outer = np.random.get_state()
        np.random.set_state(self.states[0])
        self.total = self.total + grad((x := leaf(x)).sin().sum(), x)[0].sum()
        self.states[0] = np.random.get_state()
        np.random.set_state(outer)
        return self.total

    members = {"states": [np.random.RandomState(0).get_state()], "total": torch.zeros(()).double()}
    check_calls(Fn(model, **members), rows(), ROWS)


def test_a_model_that_holds_the_cache_of_source_lines():
    def model(self, x):
        return grad((x := leaf(x)).sin().sum(), x)[0] if x.sum() > 0 else x

    linecache.clearcache()
    with onnx_grad_ext.options(strict=True):
        proto = export(Fn(model, lines=linecache.cache), rows()[0], ROWS)
    assert len(proto.graph.input) == 1
