"""Trains a small CNN with Adam in plain ONNX Runtime, beside the same training in eager PyTorch."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

import onnx_grad_ext

STEPS = 100


class Trainer(nn.Module):
    """One call is one training step."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.SiLU(),
            nn.AvgPool2d(2),
            nn.Flatten(),
            nn.Linear(8 * 4 * 4, 4),
        )
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=3e-3)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.net(images), labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def batch(patterns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy copies of four patterns, to be told apart."""
    labels = torch.randint(4, (32,))
    return patterns[labels] + 2 * torch.randn(32, 1, 8, 8), labels


def zeros(declared: onnxruntime.NodeArg) -> np.ndarray:
    dtype = declared.type.removeprefix("tensor(").removesuffix(")")
    return np.zeros(declared.shape, "float32" if dtype == "float" else dtype)


def main() -> float:
    torch.manual_seed(0)
    trainer, patterns = Trainer(), torch.randn(4, 1, 8, 8)
    with tempfile.TemporaryDirectory() as folder, onnx_grad_ext.options(state="io"):
        path = Path(folder) / "step.onnx"
        names = {"input_names": ["images", "labels"], "output_names": ["loss"]}
        torch.onnx.export(trainer, batch(patterns), path, **names)
        session = onnxruntime.InferenceSession(path)

    # All state starts as zeros. The first step then takes the weights that the file holds.
    state = {each.name: zeros(each) for each in session.get_inputs()[2:]}
    largest = 0.0
    print("step   ONNX Runtime   PyTorch")
    for step in range(1, STEPS + 1):
        images, labels = batch(patterns)
        feeds = {"images": images.numpy(), "labels": labels.numpy(), **state}
        loss, *following = session.run(None, feeds)
        state = dict(zip(state, following, strict=True))
        expected = trainer(images, labels).item()
        largest = max(largest, abs(float(loss) - expected))
        if step == 1 or step % 10 == 0:
            print(f"{step:4}   {float(loss):12.5f}   {expected:7.5f}")
    print(f"largest difference between the loss curves: {largest:.1e}")
    return largest


if __name__ == "__main__":
    main()
