from functools import partial

import pytest
import torch
import torch.nn.functional as F
from domains import INF, MATRIX, with_slopes
from named_sizes import check_row, doubles

from helpers import check, check_gradients

aten = torch.ops.aten
SCORES = ("h", "w")


def classes(x):
    """A class for each position of x, some of which are to be ignored."""
    return x.detach().sin().argmax(1)


def signs(x):
    return x.detach().cos().sign()


def positive(x):
    return x.detach().exp()


ROWS = {
    "mse_loss": (F.mse_loss, MATRIX, MATRIX),
    "l1_loss": (F.l1_loss, MATRIX, MATRIX),
    "huber_loss": (partial(F.huber_loss, delta=0.7), MATRIX, MATRIX),
    "smooth_l1_loss": (partial(F.smooth_l1_loss, beta=1.5), MATRIX, MATRIX),
    "poisson_nll_loss": (
        lambda x, t, **o: F.poisson_nll_loss(x, t.exp(), full=True, **o),
        *(MATRIX, MATRIX),
    ),
    "kl_div": (lambda x, t, **o: F.kl_div(x, t.exp(), **o), MATRIX, MATRIX),
    "kl_div_of_logs": (partial(F.kl_div, log_target=True), MATRIX, MATRIX),
    "nll_loss": (lambda x, **o: F.nll_loss(x, classes(x), ignore_index=1, **o), SCORES),
    "nll_loss2d": (lambda x, **o: F.nll_loss(x, classes(x), **o), ("n", "c", 2, "w")),
    "cross_entropy": (lambda x, **o: F.cross_entropy(x, classes(x), **o), SCORES),
    "unbatched": (lambda x, **o: F.cross_entropy(x, x.argmin(), **o), ("w",)),
    "smoothed": (
        lambda x, w, **o: F.cross_entropy(
            x, classes(x), positive(w), ignore_index=0, label_smoothing=0.2, **o
        ),
        *(("n", "w", "h"), ("w",)),
    ),
    "soft_targets": (
        lambda x, t, w, **o: F.cross_entropy(
            x, t.softmax(1), positive(w), label_smoothing=0.1, **o
        ),
        *(SCORES, SCORES, ("w",)),
    ),
    "binary_cross_entropy_with_logits": (
        lambda x, t, w, **o: F.binary_cross_entropy_with_logits(
            x, t.sigmoid(), positive(w), pos_weight=positive(-w), **o
        ),
        *(MATRIX, MATRIX, ("w",)),
    ),
    "soft_margin_loss": (lambda x, **o: F.soft_margin_loss(x, signs(x), **o), MATRIX),
    "hinge_embedding_loss": (lambda x, **o: F.hinge_embedding_loss(x, signs(x), **o), MATRIX),
    "margin_ranking_loss": (
        lambda a, b, **o: F.margin_ranking_loss(a, b, signs(a), margin=0.3, **o),
        *(MATRIX, MATRIX),
    ),
    "cosine_embedding_loss": (
        lambda a, b, **o: F.cosine_embedding_loss(a, b, signs(a.sum(1)), margin=-0.1, **o),
        *(SCORES, SCORES),
    ),
    "triplet_margin_loss": (partial(F.triplet_margin_loss, swap=True), SCORES, SCORES, SCORES),
}
# PyTorch has no second derivatives for these.
FIRST_ORDER = {
    "multi_margin_loss": lambda x, **o: F.multi_margin_loss(
        x, classes(x), p=2, weight=positive(x[0]), **o
    ),
    "multilabel_margin_loss": lambda x, **o: F.multilabel_margin_loss(
        x, x.detach().sin().argsort(1) - 1, **o
    ),
}


def all_reductions(loss):
    return lambda *args: [loss(*args, reduction=how) for how in ("none", "mean", "sum")]


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("name", ROWS)
def test_loss(name):
    loss, *shapes = ROWS[name]
    check_row(all_reductions(loss), *shapes, make=doubles, tolerance=1e-10)


@pytest.mark.parametrize("name", FIRST_ORDER)
def test_margin_loss(name):
    # For no rows, PyTorch's multilabel kernel returns memory that it has not written.
    least = {"h": 1} if name == "multilabel_margin_loss" else {}
    check_row(all_reductions(FIRST_ORDER[name]), SCORES, order=1, least=least)


def test_binary_cross_entropy():
    def loss(x, t, **options):
        return F.binary_cross_entropy(x.sigmoid(), t.sigmoid(), positive(t), **options)

    check_row(all_reductions(loss), MATRIX, MATRIX)


def test_binary_cross_entropy_of_certainties():
    target = torch.tensor([0.0, 1, 1, 0])
    loss = with_slopes(lambda p: F.binary_cross_entropy(p, target, reduction="none"))
    check(loss, [(torch.tensor([0.0, 1, 0, 1]),)])


def test_ignored_rows_may_hold_anything():
    x = torch.tensor([[-INF, -INF], [-1.0, -INF]])
    check(with_slopes(lambda x: F.nll_loss(x, torch.tensor([-100, 0]))), [(x,)])


def test_nll_loss_kernels():
    def kernels(x):
        return aten.nll_loss(x[:, :, 0, 0], classes(x)[:, 0, 0]), aten.nll_loss2d(x, classes(x))

    check_row(kernels, ("n", "c", 2, 2))


def speech(frames, lengths, concatenated):
    labels = torch.randint(1, 3, (len(lengths), max(lengths)))
    if concatenated:
        labels = torch.cat([row[:length] for row, length in zip(labels, lengths, strict=True)])
    x = torch.randn(max(frames), len(frames), 4)
    return x, labels, torch.tensor(frames), torch.tensor(lengths)


@pytest.mark.parametrize("concatenated", [False, True])
def test_ctc_loss(concatenated):
    torch.manual_seed(0)
    # One sample has no labels, and one has too few frames for its labels.
    inputs = [speech([9, 7], [3, 2], concatenated), speech([5, 14, 2], [0, 5, 4], concatenated)]
    labels = {0: "all"} if concatenated else {0: "n", 1: "labels"}
    dynamic = {0: {0: "frames", 1: "n"}, 1: labels, 2: {0: "n"}, 3: {0: "n"}}
    loss = all_reductions(partial(F.ctc_loss, zero_infinity=True))
    check_gradients(loss, inputs, dynamic, order=1)
