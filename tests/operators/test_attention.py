import pytest
import torch
import torch.nn.functional as F
from named_sizes import check_row, doubles
from torch.nn.attention import SDPBackend, sdpa_kernel

attend = F.scaled_dot_product_attention
QKV = (("n", 2, "h", 4), ("n", 2, "w", 4), ("n", 2, "w", 3))


def some_rows_fully_masked(q, k, v):
    allowed = torch.arange(q.shape[2])[:, None] > torch.arange(k.shape[2]) + 1
    return attend(q, k, v, allowed)


ROWS = {
    "plain": (attend, *QKV),
    "causal": (lambda q, k, v: attend(q, k, v, is_causal=True, scale=0.3), *QKV),
    "bool_mask": (some_rows_fully_masked, *QKV),
    "learnt_bias": (attend, *QKV, (2, "h", "w")),
    "infinite_bias": (
        lambda q, k, v, b: attend(q, k, v, b.masked_fill(b < 0.8, -torch.inf)),
        *QKV,
        ("h", "w"),
    ),
    "grouped": (lambda q, k, v: attend(q, k, v, enable_gqa=True), ("n", 6, "h", 4), *QKV[1:]),
    "dynamic_features": (attend, ("h", "c"), ("w", "c"), ("w", 2)),
}


@pytest.fixture(autouse=True)
def twice_differentiable_kernel():
    with sdpa_kernel(SDPBackend.MATH):
        yield


@pytest.mark.parametrize("name", ROWS)
def test_attention(name):
    check_row(*ROWS[name])


def test_float64():
    check_row(*ROWS["causal"], make=doubles)
