"""torchaudio's rnnt_loss_forward."""

import pytest
import torch

from helpers import check_gradients

functional = pytest.importorskip("torchaudio.functional")
DYNAMIC = {0: {0: "n", 1: "t", 2: "w"}, 1: {0: "n", 1: "u"}, 2: {0: "n"}, 3: {0: "n"}}


def batch(frames, labels):
    logits = torch.randn(len(frames), max(frames), max(labels) + 1, 6) * 2
    targets = torch.randint(1, 5, (len(frames), max(labels)))
    return logits, targets.int(), torch.tensor(frames).int(), torch.tensor(labels).int()


@pytest.mark.parametrize("dynamic", [DYNAMIC, None])
@pytest.mark.parametrize(
    "options", [{}, {"blank": 0, "clamp": 0.1, "reduction": "none"}, {"fused_log_softmax": False}]
)
def test_the_loss_and_its_gradient(options, dynamic):
    torch.manual_seed(0)
    inputs = [batch([5, 3], [2, 3]), batch([4, 5], [3, 1])]
    inputs += [batch([40, 1, 17], [9, 20, 0]), batch([1], [1])] if dynamic else []
    check_gradients(lambda *args: functional.rnnt_loss(*args, **options), inputs, dynamic, order=1)
