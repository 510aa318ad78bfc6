"""Eager PyTorch on the data that the examples of training on a device make for themselves."""

import math
import runpy
from pathlib import Path

import torch

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
EXPORT = runpy.run_path(str(EXAMPLES / "on_device" / "export.py"))


def batch(step):
    labels = torch.arange(96) % 3
    radius = 0.1 + 0.9 * ((step * 96 + torch.arange(96).double()) * 0.6180339887 % 1)
    angle = 4 * radius + 2 * math.pi * labels.double() / 3
    return torch.stack([radius * angle.cos(), radius * angle.sin()], 1).float(), labels


def eager_losses(steps):
    model = EXPORT["Classifier"]()
    return [model.train_step(*batch(step)).item() for step in range(steps)]
