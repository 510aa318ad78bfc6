"""No test depends on the random numbers that those before it have drawn."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
