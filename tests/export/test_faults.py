"""No export ends in a raw error of this package's."""

import pytest
import torch

import onnx_grad_ext
from helpers import ROUTES, ExportError, Fn, check_calls, export, leaf

X = (torch.ones(3),)


def slope(x):
    x = leaf(x)
    return torch.autograd.grad(x.sin().sum(), x)[0]


@pytest.mark.parametrize(
    "call",
    [
        *(lambda route=route: export(slope, X, route=route) for route in ROUTES),
        lambda: onnx_grad_ext.trace(slope, X),
        lambda: onnx_grad_ext.export_aten(slope, *X),
    ],
)
def test_a_fault_is_an_export_error(call, monkeypatch):
    monkeypatch.setattr(onnx_grad_ext._C, "example_inputs", None)
    with pytest.raises(ExportError, match="onnx_grad_ext has failed .TypeError") as caught:
        call()
    assert isinstance(caught.value.__cause__, TypeError)


def test_the_models_own_error_stays():
    with pytest.raises(TypeError, match="unsupported operand"):
        export(lambda x: slope(x) + None, X)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.empty(2, device="meta"),
        lambda: torch.tensor(1j).conj().imag,
        lambda: torch.eye(2).to_sparse(),
    ],
)
def test_an_attribute_with_an_unusual_tensor(make):
    def step(self, x):
        self.last = make()
        return slope(x)

    check_calls(Fn(step, last=None), [X, X], tolerance=1e-6)


def test_a_compiled_operator_that_returns_a_list():
    @torch.library.custom_op("faults::halves", mutates_args=())
    def halves(x: torch.Tensor) -> list[torch.Tensor]:
        return [x[:1].clone(), x[1:].clone()]

    with pytest.raises(ExportError, match="(?s)faults::halves.*register_decomposition"):
        export(lambda x: halves(slope(x)), X)
