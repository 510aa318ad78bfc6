"""Complex numbers in whole programs, and through every way out of the package."""

import pytest
import torch
from torch import func, nn
from torch.autograd import grad

import onnx_grad_ext
from helpers import (
    ROUTES,
    Fn,
    assert_close,
    check,
    check_calls,
    check_values,
    export,
    leaf,
    run,
    script,
    session,
)

ROWS = {0: {0: "n"}}


def signals(*sizes):
    torch.manual_seed(0)
    return [(torch.randn(n, 4, dtype=torch.cdouble),) for n in sizes or (3, 5, 1)]


class Slope(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4, dtype=torch.cdouble))
        self.table = torch.randn(4, dtype=torch.cdouble).conj()

    def forward(self, z):
        z = z.detach().requires_grad_()
        loss = torch.linalg.norm(torch.fft.fft(z @ self.weight.mH) * self.table + 2j)
        slope = grad([loss], [z])[0]
        assert slope is not None
        return slope


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("prepare", [lambda m: m, script])
def test_inputs_outputs_and_weights_are_pairs(route, prepare):
    model = Slope().eval()
    proto = export(prepare(model), signals()[0], ROWS, route)
    for args in signals():
        assert_close(run(session(proto), args)[0], model(*args), 1e-12)
    for value in (*proto.graph.input, *proto.graph.output):
        assert [d.dim_value for d in value.type.tensor_type.shape.dim][1:] == [4, 2]
    assert [list(x.dims) for x in proto.graph.initializer if x.name == "weight"] == [[4, 4, 2]]


def test_verify(tmp_path):
    model, path = Slope().eval(), tmp_path / "m.onnx"
    torch.onnx.export(model, signals()[0], path, dynamic_shapes=({0: "n"},), verify=True)
    assert len(onnx_grad_ext.verify(model, path, *signals()).rows) == 3
    with pytest.raises(AssertionError, match="MISMATCH"):
        onnx_grad_ext.verify(lambda z: model(z).conj(), path, *signals())


def test_trace_and_export_aten_take_complex_tensors(tmp_path):
    model, (z,) = Slope(), signals()[0]
    traced = onnx_grad_ext.trace(model, (z,))
    torch.testing.assert_close(traced(z.conj()), model(z.conj()))
    check_values(traced, [(z,)], tolerance=1e-12)

    def step(model, z):
        (loss := (z @ model.weight).abs().sum()).backward()
        return loss

    _, gradients = onnx_grad_ext.export_aten(step, model, z).module()(z)
    step(model, z)
    torch.testing.assert_close(gradients["weight"], model.weight.grad)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.SGD])
def test_training_steps(optimizer):
    def step(self, z):
        self.optimizer.zero_grad()
        (loss := (self.net(z).tanh() - self.last).abs().square().mean()).backward()
        self.optimizer.step()
        self.last, self.turn = self.last * self.turn + z.mean(0), self.turn * 1j
        return loss.detach(), self.net.weight.detach().clone()

    net = nn.Linear(4, 4, dtype=torch.cdouble)
    members = {"last": torch.zeros(4).cdouble(), "turn": 1 + 0j}
    model = Fn(step, net=net, optimizer=optimizer(net.parameters(), 0.1), **members)
    check_calls(model, signals(3, 2, 4, 1), ROWS)


def test_branches_and_loops():
    def recur(z):
        z, h, seen, turn = leaf(z), torch.zeros_like(z[0]), [], 1j
        for row in z:
            h = h * turn + row if row.sum().real > 0 else (h * row).sin()
            turn *= 0.6 + 0.8j
            seen.append(h)
        (slope,) = grad(torch.stack(seen).abs().sum(), z, create_graph=True)
        return h, grad(slope.imag.square().sum(), z)[0]

    check(recur, signals(), ROWS, tolerance=1e-10)


def test_transforms():
    def energy(row):
        matrix = row[:, None] * row.conj().flip(0) + row.diag()
        return torch.fft.fft(row).abs().sum() + torch.linalg.svdvals(matrix)[0]

    def derivatives(z):
        pushed = func.jvp(lambda z: z * z.conj().exp(), (z,), (z.flip(1),))[1]
        pulled = func.vjp(torch.sin, z)[1](z * 1j)
        jacobian = func.jacrev(lambda x: torch.fft.rfft(x).abs())(z[0].real)
        return func.vmap(func.grad(energy))(z), pushed, pulled, jacobian

    check(derivatives, signals(), ROWS, tolerance=1e-10)


def test_custom_functions_and_hooks():
    class Turn(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            ctx.save_for_backward(y := z.exp().conj())
            return y

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0]

    def slope(z):
        y = Turn.apply(z := leaf(z))
        y.register_hook(lambda g: g.conj() * 2j)
        return grad(y.abs().sum(), z)

    check(slope, signals(), ROWS, tolerance=1e-12)
