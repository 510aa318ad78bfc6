"""torchaudio's _lfilter_core_loop."""

import pytest
import torch

from helpers import check_gradients

functional = pytest.importorskip("torchaudio.functional")
DYNAMIC = {0: {0: "n", 2: "t"}}


def inputs(batch, samples, order):
    a, b = torch.rand(2, 2, order, dtype=torch.float64) / order
    a[:, 0] += 1
    return torch.randn(batch, 2, samples, dtype=torch.float64) / 4, a, b


@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize("function", ["lfilter", "filtfilt"])
def test_the_filter_and_its_derivatives(function, order):
    torch.manual_seed(0)
    sizes = [inputs(batch, samples, order) for batch, samples in ((3, 9), (1, 1), (2, 300))]
    check_gradients(getattr(functional, function), sizes, DYNAMIC, tolerance=1e-7)


def test_a_biquad_of_a_fixed_length():
    waves = [(torch.randn(2, 40) / 9,) for _ in range(2)]
    check_gradients(lambda x: functional.lowpass_biquad(x, 8000, 900.0), waves, order=1)
