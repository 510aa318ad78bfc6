"""torchvision's operators on boxes."""

import sys

import pytest
import torch
from torchvision.ops import nms, roi_align

from helpers import check_gradients, check_values, export_values


def boxes(count):
    """Some reach outside the image."""
    corner = torch.rand(count, 2, dtype=torch.float64) * 14 - 3
    return torch.cat([corner, corner + 9 * torch.rand_like(corner)], 1)


@pytest.mark.parametrize(("samples", "aligned"), [(2, True), (-1, False), (-1, True)])
def test_roi_align(samples, aligned):
    def pooled(x, regions):
        return roi_align(x, regions.detach(), (2, 3), 0.7, samples, aligned)

    def scene(count, *sizes):
        image = torch.randint(sizes[0], (count, 1)).double()
        return torch.randn(sizes, dtype=torch.float64), torch.cat([image, boxes(count)], 1)

    torch.manual_seed(0)
    axes = {0: {0: "n", 2: "h", 3: "w"}, 1: {0: "boxes"}}
    inputs = [scene(3, 2, 2, 8, 9), scene(6, 3, 2, 5, 12), scene(0, 1, 2, 4, 4)]
    check_gradients(pooled, inputs, axes, order=1, tolerance=1e-9)


def test_nms():
    torch.manual_seed(0)
    inputs = [(boxes(n), torch.rand(n, dtype=torch.float64)) for n in (9, 60, 1, 0)]
    check_values(lambda x, score: nms(x, score, 0.2), inputs, {0: {0: "n"}, 1: {0: "n"}})


def test_no_probe_names_an_image_that_is_not_there(monkeypatch):
    """torchvision would read, and its gradient write, out of bounds."""
    monkeypatch.setattr(sys, "strays", [], raising=False)  # An export restores the model's lists.

    def pooled(x, regions):
        if not torch._C._len_torch_function_stack():
            sys.strays.append(int(((regions[:, 0] >= len(x)) | (regions[:, 0] <= -1)).sum()))
        return roi_align(x, regions, 2) * (2 if x.sum() > 0 else 3)

    regions = torch.cat([torch.full((3, 1), 7.0), boxes(3).float()], 1)
    export_values(pooled, (torch.rand(8, 1, 5, 5), regions))
    assert len(sys.strays) > 1 and not any(sys.strays)
