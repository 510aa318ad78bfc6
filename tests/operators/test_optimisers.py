"""The operators that optimisers and gradient clipping call on lists of tensors."""

import pytest
import torch
from named_sizes import check_row, check_row_values

from helpers import check


def on_lists(x, y):
    xs, ys = [x, x.sum(0)], [y.exp(), y[0].exp()]
    changed = [each.clone() for each in xs]
    torch._foreach_mul_(changed, 2)
    torch._foreach_addcdiv_(changed, xs, ys, [0.5, -1])
    torch._foreach_lerp_(changed, ys, 0.25)
    return (
        changed,
        torch._foreach_add(xs, ys, alpha=3),
        torch._foreach_sub(xs, [1, 2]),
        torch._foreach_div(xs, ys[0].sum()),
        torch._foreach_addcmul(xs, xs, ys, 2),
        torch._foreach_pow(2.0, xs),
        torch._foreach_maximum(xs, ys),
        torch._foreach_clamp_max(xs, 0.5),
        torch._foreach_sqrt(ys),
        torch._foreach_norm(xs, 3),
    )


def test_foreach_forms():
    check_row_values(on_lists, ("n", "w"), ("n", "w"))


def test_gradients_of_foreach_forms():
    def norms(x, y):
        return torch._foreach_norm(torch._foreach_mul([x, y], [y, x.sin()]))

    check_row(norms, ("n", "w"), ("n", "w"))


@pytest.mark.parametrize("form", ["foreach", "fused"])
@pytest.mark.parametrize(
    ("optimiser", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (torch.optim.Adam, {"amsgrad": True, "maximize": True}),
        (torch.optim.AdamW, {}),
    ],
)
def test_two_clipped_steps(optimiser, options, form):
    def train(x):
        weights = [x.clone().requires_grad_(), x[0].clone().requires_grad_()]
        steps = optimiser(weights, lr=0.1, weight_decay=0.2, **options, **{form: True})
        for _ in range(2):
            steps.zero_grad()
            (weights[0].sin() * weights[1]).sum().backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            steps.step()
        return weights

    torch.manual_seed(0)
    check(train, [(torch.randn(3, 2),), (torch.randn(3, 2),)])
