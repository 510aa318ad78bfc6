"""squeeze() at a dynamic size of 1, and resize_()."""

import pytest
import torch
import torch.nn.functional as F

import onnx_grad_ext
from helpers import ExportError, check_gradients, check_guarded, check_values, export_values

ROWS = {0: {0: "n"}}


def rows(*counts):
    torch.manual_seed(0)
    return [(torch.randn(n, 3),) for n in counts]


def in_a_loop(x):
    return torch.stack(
        [
            row.index_select(0, (row > row[0] - 9).cumsum(0).ge(len(x)).nonzero().squeeze()).sum()
            for row in x
        ]
    )


def a_view_for_one_row(x):
    y = x * 2
    picked = y[torch.arange(len(x))[:, None].squeeze()]
    y += 1
    return picked.sum()


SAME_EITHER_WAY = {
    "broadcast": lambda x: x.sin().squeeze(0) * x,
    "later broadcast": lambda x: (x.squeeze(0).exp().softmax(-1) + x[0]).double() * x,
    "reduced": lambda x: (x[:, :1].squeeze() - x[:, 1:2].squeeze()).square().mean(),
    "last axes": lambda x: F.linear(x.squeeze(0), x[:1]).sum(-1).reshape(-1),
    "inner axis": lambda x: (x.T[..., None].squeeze(1) * x[0, :1]).reshape(3, -1),
    "index": lambda x: x.index_select(0, torch.arange(len(x))[:, None].squeeze()),
    "rows": lambda x: x[torch.arange(len(x))[:, None].squeeze()].sum(-1).mean(),
    "in a loop": in_a_loop,
}
DIFFERENT = {
    "returned": lambda x: x.squeeze(0).sin(),
    "indexed": lambda x: x.squeeze(0)[0].sum(),
    "rank": lambda x: x * x.squeeze(0).sin().dim(),
    "length": lambda x: x * len(x.squeeze(0)),
    "first axis": lambda x: x.squeeze(0).sum(0).sum().expand(1),
    "shifted": lambda x: (x.T[..., None].squeeze(1) * x.T[..., None]).sum(),
    "promoted": lambda x: (x[:, 0].double().squeeze() * x[0, :1]).sum(),
    "stacked": lambda x: torch.stack([x.squeeze(0)] * 2, 1).flatten(),
}


@pytest.mark.parametrize("name", SAME_EITHER_WAY)
def test_a_squeeze_whose_rank_does_not_matter(name):
    with onnx_grad_ext.options(strict=True):
        check_gradients(SAME_EITHER_WAY[name], rows(2, 1, 3), ROWS)


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_squeeze_whose_rank_may_matter(name):
    check_guarded(DIFFERENT[name], rows(4, 1), ROWS, "squeeze")


def test_an_index_without_axes_gives_a_view():
    check_guarded(a_view_for_one_row, rows(4, 1), ROWS, "copy")


def test_an_empty_tensor_is_given_its_size():
    def model(x):
        out, like = torch.empty(0), x.new_empty(0)
        out.resize_(2, len(x), 3).fill_(0)
        out[1] = x.sin()
        return out, like.resize_as_(x.detach()).copy_(x)

    with onnx_grad_ext.options(strict=True):
        check_gradients(model, rows(4, 1, 7), ROWS)


def test_the_first_elements_stay():
    def model(x):
        grown = (x * 2).resize_(len(x) + 1, 3)
        grown[-1] = 1
        return (x + 1).resize_(2), grown

    check_values(model, rows(4, 1, 7), ROWS)


def test_a_resized_tensor_goes_on_sharing_its_memory():
    def model(x):
        y = x * 2
        first = y[0]
        y.resize_(3, len(x)).add_(1)
        return first, y

    check_values(model, rows(4, 1, 7), ROWS)


def test_a_shared_tensor_cannot_change_its_size():
    def model(x):
        y = x * 2
        return y[0], y.resize_(2).add_(1)

    with pytest.raises(ExportError, match="another one shares"):
        export_values(model, rows(4)[0])
