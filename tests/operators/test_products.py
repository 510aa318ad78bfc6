from functools import partial

import pytest
import torch
import torch.nn.functional as F
from domains import NAN, each_of
from named_sizes import check_row

from helpers import check_values


def einsum(equation, *shapes):
    return (partial(torch.einsum, equation), *shapes)


ROWS = {
    "mm": (each_of(torch.mm, torch.matmul, torch.linalg.matmul), ("h", "c"), ("c", "w")),
    "bmm": (torch.bmm, ("n", "h", "c"), ("n", "c", 2)),
    "broadcast_matmul": (torch.matmul, ("n", 1, 2, "c"), ("d", "c", 3)),
    "mv": (torch.mv, ("h", "c"), ("c",)),
    "dot": (each_of(torch.dot, torch.vdot, torch.linalg.vecdot), ("c",), ("c",)),
    "outer": (each_of(torch.outer, torch.ger), ("h",), ("w",)),
    "addmm": (partial(torch.addmm, beta=0.5, alpha=2), ("w",), ("h", "c"), ("c", "w")),
    "addmv": (partial(torch.addmv, alpha=-1), ("h",), ("h", "c"), ("c",)),
    "addr": (partial(torch.addr, beta=3), (1,), ("h",), ("w",)),
    "baddbmm": (each_of(torch.baddbmm, torch.addbmm), (2, 3), ("n", 2, "c"), ("n", "c", 3)),
    "linear": (F.linear, ("n", "h", "c"), (3, "c"), (3,)),
    "linear_vector": (F.linear, ("n", "c"), ("c",)),
    "bilinear": (F.bilinear, ("n", "h"), ("n", "w"), (2, "h", "w"), (2,)),
    "tensordot": (partial(torch.tensordot, dims=([2, 0], [0, 1])), ("c", 2, "h"), ("h", "c", "w")),
    "inner": (torch.inner, ("n", 2, "c"), ("h", "c")),
    "multi_dot": (lambda *x: torch.linalg.multi_dot(x), ("h",), ("h", "c"), ("c", 2), (2, "w")),
    "chain_matmul": (torch.chain_matmul, ("n", "h"), ("h", "c"), ("c", 2)),
    "kron": (torch.kron, ("n", "c"), (2, "h", 2)),
    "cross": (torch.linalg.cross, ("n", 3), (1, 3)),
    # Without `dim`, it takes the batch axis when that has three elements.
    "cross_first_triple": (torch.cross, ("n", 3), ("n", 3)),
    "stft": (
        lambda x, w: x.repeat(1, 3).stft(8, 3, 5, w, normalized=True, return_complex=False),
        *(("n", "w"), (5,)),
    ),
    "attention": einsum("bqd,bkd->bqk", ("n", "h", "c"), ("n", "w", "c")),
    "implicit": einsum("ji, Aj", ("c", "h"), ("w", "c")),
    "ellipsis": einsum("...ij,...j->i...", ("n", 1, 2, "c"), ("d", "c")),
    "summed_ellipsis": einsum("i...->i", ("n", "c", 2)),
    "diagonal": einsum("iji->ji", ("c", "n", "c")),
    "trace": einsum("ii", ("c", "c")),
    "no_sum": einsum("i,ji,k->kij", ("c",), ("n", "c"), (2,)),
    "broadcast_label": einsum("ij,jk->ik", ("n", 1), ("c", "w")),
    "four_factors": einsum("ni,oij,nj,o->n", ("n", "c"), (2, "c", "h"), ("n", "h"), (2,)),
}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", ROWS)
def test_product(name):
    check_row(*ROWS[name])


def test_a_beta_of_zero_ignores_nan():
    check_values(lambda x, a: torch.addmm(x, a, a, beta=0), [(torch.full((2,), NAN), torch.eye(2))])
