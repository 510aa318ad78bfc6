"""Exports a classifier's training step and its prediction, for ../web/train.html and train.cpp.

python examples/on_device/export.py FOLDER
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import onnx_grad_ext


class Classifier(nn.Module):
    """Tells which of three spiral arms a point lies on."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3)
        )
        self.optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)

    def train_step(self, points: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.net(points), labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def predict(self, points: torch.Tensor) -> torch.Tensor:
        return self.net(points).softmax(1)


def write(folder: Path) -> None:
    points, labels, rows = torch.randn(8, 2), torch.randint(3, (8,)), {0: "rows"}
    methods = {
        "train_step": {
            "args": (points, labels),
            "output_names": ["loss"],
            "dynamic_shapes": (rows, rows),
        },
        "predict": {"args": (points,), "output_names": ["scores"], "dynamic_shapes": (rows,)},
    }
    onnx_grad_ext.export_methods(Classifier(), methods, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Exports the methods of a small classifier.")
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
