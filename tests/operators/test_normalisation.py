import pytest
import torch
import torch.nn.functional as F
from named_sizes import IMAGES, SIGNALS, check_row, doubles, inputs_for

from helpers import check, needs_runtime

MEAN = torch.tensor([0.5, -1.0, 2.0, 0.0])
VARIANCE = torch.tensor([1.0, 0.3, 2.0, 4.0])
AFFINE = ((4,), (4,))

ROWS = {
    "batch_eval": (lambda x, w, b: F.batch_norm(x, MEAN, VARIANCE, w, b), IMAGES, *AFFINE),
    "batch_eval_plain": (lambda x: F.batch_norm(x, MEAN, VARIANCE), ("n", 4)),
    "batch": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGES, *AFFINE),
    "instance": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), IMAGES, *AFFINE),
    "layer": (lambda x, w, b: F.layer_norm(x, (4,), w, b), ("n", "h", 4), *AFFINE),
    "layer_dynamic": (lambda x: F.layer_norm(x, x.shape[1:], eps=0.1), IMAGES),
    "group": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGES, *AFFINE),
    "group_fixed": (lambda x, w, b: F.group_norm(x, 2, w, b), ("n", 4, 3, 5), *AFFINE),
    "rms": (lambda x, w: F.rms_norm(x, (4,), w), ("n", "h", 4), (4,)),
    "local_response": (lambda x: F.local_response_norm(x, 3, alpha=0.5), SIGNALS),
    "weight": (lambda v, g: torch._weight_norm(v, g, 1), SIGNALS, (1, 4, 1)),
    "except_dim": (lambda v: torch.norm_except_dim(v, 3, -1), SIGNALS),
}


@pytest.mark.parametrize("name", ROWS)
def test_normalisation(name):
    # PyTorch 2.9 gives NaN gradients for groups without pixels, and later releases zeros.
    is_old = name == "group" and torch.__version__ < "2.10"
    check_row(*ROWS[name], least={"h": 1, "w": 1} if is_old else {})


@pytest.mark.parametrize("name", ["batch", "layer", "rms"])
def test_float64(name):
    check_row(*ROWS[name], make=doubles)


def test_before_the_fused_operator():
    check_row(*ROWS["layer"], opset_version=13)


@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
def test_running_statistics_are_updated(norm):
    def step(x):
        x = x.detach().requires_grad_()
        mean, variance = MEAN.clone(), VARIANCE.clone()
        y = norm(x, mean, variance, None, None, True, 0.3)
        return torch.autograd.grad(y.sin().sum(), x)[0], mean, variance

    inputs, dynamic = inputs_for([IMAGES])
    check(step, inputs, dynamic=dynamic)


@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
@needs_runtime(1, 30, fault="gives NaN where a variance overflows")
def test_inputs_whose_squares_overflow(norm):
    """PyTorch's variance overflows too, which leaves zeros."""

    def step(x, scale):
        x = x.detach().requires_grad_()
        mean, variance = MEAN.clone(), VARIANCE.clone()
        y = norm(x * scale, mean, variance, None, None, True, 0.3)
        return y, torch.autograd.grad(y.sin().sum(), x)[0], mean, variance

    x = torch.randn(3, 4, 50)
    inputs = [(x, torch.tensor(scale)) for scale in (1.0, 1e17, 1e22, 1e30)]
    check(step, inputs, {0: {0: "n"}})
