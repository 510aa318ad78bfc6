import pytest
import torch
import torch.nn.functional as F

from helpers import check

BAGS = [
    (torch.tensor([1, 2, 2, 0, 4, 1]), torch.tensor([0, 3, 3, 5])),
    (torch.tensor([4, 4, 3]), torch.tensor([0, 1, 3])),
]
LOOKUPS = {
    "plain": lambda w, i, _: F.embedding(i[:, None], w),
    "padding": lambda w, i, _: F.embedding(i, w, padding_idx=-3),
    "frequency": lambda w, i, _: F.embedding(i, w, scale_grad_by_freq=True),
    "max_norm": lambda w, i, _: F.embedding(i, w.clone(), max_norm=1.2),
    "bag_sum": lambda w, i, o: F.embedding_bag(i, w, o, mode="sum", per_sample_weights=w.sum(1)[i]),
    "bag_mean": lambda w, i, o: F.embedding_bag(i, w, o, padding_idx=2),
    "bag_max": lambda w, i, o: F.embedding_bag(i, w.round(), o, mode="max") + w[0],
    "bag_max_ties": lambda w, i, o: F.embedding_bag(i, w - w.detach(), o, mode="max"),
    "bag_rows": lambda w, i, _: F.embedding_bag(i.view(-1, 3), w),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookup(name):
    def run(table, indices, offsets):
        table = table.detach().requires_grad_()
        y = LOOKUPS[name](table, indices, offsets)
        return y, torch.autograd.grad((y + 1).sin().sum(), table)[0]

    torch.manual_seed(0)
    inputs = [(torch.randn(5, 3), *bag) for bag in BAGS]
    check(run, inputs, dynamic={1: {0: "indices"}, 2: {0: "bags"}})
