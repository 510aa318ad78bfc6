"""Sparse COO tensors and CSR matrices, as gathers and scatters."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_grad_ext
from helpers import ROUTES, ExportError, Fn, check, check_calls, check_gradients, export, leaf

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
#: Values, their positions, and a dense matrix with a row for each node.
DYNAMIC = {0: {0: "entries"}, 1: {1: "entries"}, 2: {0: "nodes"}}


def graphs():
    """With repeated positions, and rows that have none."""
    torch.manual_seed(0)
    return [
        (
            torch.randn(entries).double(),
            torch.randint(nodes, (2, entries)),
            torch.randn(nodes, 3).double(),
        )
        for entries, nodes in ((9, 4), (20, 7), (1, 2))
    ]


def rebuilt(a, x):
    a = a.coalesce()
    return torch.sparse_coo_tensor(a.indices().flip(0), a.values().sin(), a.shape) @ x * a._nnz()


def from_rows(a, x):
    a = a.to_sparse_csr()
    return torch.sparse_csr_tensor(a.crow_indices(), a.col_indices(), a.values() * 2, a.size()) @ x


def power_iteration(a, x):
    for _ in range(len(x)):
        x = torch.sparse.mm(a, x).tanh()
    return x


PROGRAMS = {
    "mm": lambda a, x: (torch.sparse.mm(a, x), torch.sparse.mm(a.t(), x.sin())),
    "operators": lambda a, x: (a @ x, a.mm(x), torch.mv(a, x[:, 0]), x.T @ a, torch.spmm(a, x)),
    "addmm": lambda a, x: torch.sparse.addmm(x, a, x.cos(), beta=0.5, alpha=2),
    "linear": lambda a, x: (F.linear(x.T, a), F.linear(a, x.T, x[0])),
    "csr": lambda a, x: torch.sparse.mm(a.detach().to_sparse_csr(), x),
    "csc": lambda a, x: (a.detach().to_sparse_csr().t() @ x, a.detach().to_sparse_csc().values()),
    "diagonals": lambda a, x: (
        torch.sparse.spdiags(torch.ones(2, 3).double(), torch.tensor([0, 1]), (3, 3)) @ x.T
    ),
    "dense": lambda a, x: a.to_dense().square() @ x,
    "sums": lambda a, x: (torch.sparse.sum(a), torch.sparse.sum(a, 1).to_dense()),
    "arithmetic": lambda a, x: ((a * 2 - a.T / 3).to_dense(), (-a).float().to_dense()),
    "with a dense one": lambda a, x: ((a * (x @ x.T)).to_dense(), x @ x.T + a),
    "of two": lambda a, x: torch.sparse.mm(a, a).to_dense(),
    "softmax": lambda a, x: torch.sparse.mm(torch.sparse.softmax(a, 1), x),
    "from dense": lambda a, x: torch.sparse.mm(x.relu().to_sparse().t(), x),
    **{each.__name__: each for each in (rebuilt, from_rows, power_iteration)},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name):
    def model(values, places, x):
        return PROGRAMS[name](torch.sparse_coo_tensor(places, values, (len(x), len(x))), x)

    with onnx_grad_ext.options(strict=True):
        check_gradients(model, graphs(), DYNAMIC, order=1, dense=True, tolerance=1e-6)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_constant_matrix(layout, route):
    def forces(self, u):
        u = leaf(u)
        scaled = self.stiffness * 2 if self.stiffness.is_sparse else self.stiffness
        energy = (u * (scaled @ u)).sum() / self.stiffness.shape[0]
        return torch.autograd.grad(energy, u)

    model = Fn(forces, unused=None)
    dense = torch.randn(6, 6).relu()
    model.register_buffer("stiffness", dense.to_sparse(layout=layout))
    check(model, [(torch.randn(6, n),) for n in (2, 5)], {0: {1: "n"}}, route)


def test_training_the_values_of_a_sparse_layer():
    places = torch.tensor([[0, 0, 1, 2], [0, 2, 1, 1]])

    def step(self, x):
        self.optimizer.zero_grad()
        weight = torch.sparse_coo_tensor(places, self.values, (3, 3))
        (loss := torch.sparse.mm(weight, x).square().mean()).backward()
        self.optimizer.step()
        return loss.detach()

    values = nn.Parameter(torch.randn(4))
    model = Fn(step, values=values, optimizer=torch.optim.Adam([values], 0.1))
    check_calls(model, [(torch.randn(3, n),) for n in (2, 5, 3)], {0: {1: "n"}}, tolerance=1e-5)


def for_a_sparse_leaf(a, x):
    a = a.detach().requires_grad_()
    torch.sparse.mm(a, x).sum().backward()
    return a.grad.to_dense()


def for_an_assembled_matrix(a, x):
    (gradient,) = torch.autograd.grad(torch.sparse.mm(a, x).sin().sum(), a)
    return gradient.coalesce().values()


def for_a_csr_leaf(a, x):
    a = a.detach().to_sparse_csr()
    a = torch.sparse_csr_tensor(
        a.crow_indices(), a.col_indices(), a.values(), a.shape, requires_grad=True
    )
    gradient, other = torch.autograd.grad(torch.sparse.mm(a, x).sin().sum(), (a, x))
    return gradient.to_dense(), other


@pytest.mark.parametrize("function", [for_a_sparse_leaf, for_an_assembled_matrix, for_a_csr_leaf])
def test_a_gradient_for_the_sparse_tensor_itself(function):
    def model(values, places, x):
        return function(torch.sparse_coo_tensor(places, leaf(values), (len(x), len(x))), leaf(x))

    with onnx_grad_ext.options(strict=True):
        check(model, graphs(), DYNAMIC, tolerance=1e-9)


def test_a_sparse_parameter_is_not_trained():
    def step(self, x):
        torch.sparse.mm(self.weight, x).sum().backward()
        return self.weight.grad.to_dense()

    with pytest.raises(ExportError, match="dense parameter"):
        export(Fn(step, weight=nn.Parameter(torch.eye(3).to_sparse())), (torch.ones(3, 2),))


@pytest.mark.parametrize("route", ROUTES)
def test_a_sparse_input_is_refused(route):
    def model(a, x):
        return torch.autograd.grad((a @ x.requires_grad_()).sum(), x)

    with pytest.raises(ExportError, match="sparse"):
        export(model, (torch.eye(3).to_sparse(), torch.ones(3, 2)), route=route)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, x: a.mul_(2).to_dense(), "mul_"),
        (lambda a, x: a.index_select(0, x[:, 0].argsort()).to_dense(), "index_select"),
        (lambda a, x: a.to_sparse_bsr(2).to_dense(), "to_sparse_bsr"),
    ],
)
def test_what_is_not_followed_is_refused(function, message):
    def model(values, places, x):
        y = function(torch.sparse_coo_tensor(places, values, (4, 4)), x)
        return torch.autograd.grad((y.sum() * x.requires_grad_()).sum(), x)

    with pytest.raises(ExportError, match=f"(?s){message}.*test_sparse.py"):
        export(model, graphs()[0])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_refused_write_leaves_the_model_as_it_was(layout):
    def step(self, x):
        self.matrix.add_(torch.ones(3, 3).to_sparse(layout=layout))
        return torch.autograd.grad((self.matrix @ x.requires_grad_()).sum(), x)

    model = Fn(step, matrix=torch.eye(3).to_sparse(layout=layout))
    with pytest.raises(ExportError, match="add_"):
        export(model, (torch.ones(3, 2),))
    assert model.matrix.to_dense().equal(torch.eye(3))


def test_an_attribute_that_the_call_makes_a_variable_stays_as_it_was():
    def slope(self, x):
        torch.sparse.mm(self.matrix.requires_grad_(), x).sum().backward()
        return self.matrix.grad.to_dense()

    model = Fn(slope, matrix=torch.eye(3).to_sparse())
    with pytest.raises(ExportError, match="dense parameter"):
        export(model, (torch.ones(3, 2),))
    assert not model.matrix.requires_grad and model.matrix.grad is None and not vars(model.matrix)
