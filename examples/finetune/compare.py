"""Makes the same steps in eager PyTorch, plots both losses, and loads the trained weights back.

python examples/finetune/compare.py FOLDER
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from train import LOSSES, load_batches, report

from export import Trainer, pretrained


def plot(theirs: np.ndarray, eager: list[float], path: Path) -> None:
    axes, steps = Figure(figsize=(7, 3.5), layout="tight").subplots(), range(1, len(eager) + 1)
    axes.plot(steps, eager, linewidth=4, color="lightgray", label="eager PyTorch")
    axes.plot(steps, theirs, linewidth=1, color="black", label="ONNX Runtime")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    axes.figure.savefig(path, dpi=100)


def compare(trainer: Trainer, folder: Path) -> tuple[float, float]:
    """The largest difference between the losses, and between the last weights' losses."""
    state = dict(np.load(folder / "state.npz"))
    batches = [torch.from_numpy(each) for each in load_batches(folder)]
    losses, seconds = [], []
    for tokens in batches[: len(state[LOSSES])]:
        start = time.perf_counter()
        losses.append(trainer(tokens).item())
        seconds.append(time.perf_counter() - start)
        print(f"\rstep {len(losses)} in PyTorch: loss {losses[-1]:.3f}", end="", flush=True)
    report(seconds)
    plot(state[LOSSES], losses, folder / "loss.png")
    apart = float(np.abs(state[LOSSES] - losses).max())
    print(f"the losses differ by at most {apart:.1e}: see {folder / 'loss.png'}")

    def first_loss() -> float:
        with torch.no_grad():
            return trainer.model(input_ids=batches[0], labels=batches[0]).loss.item()

    # Weights have the names of the state_dict.
    own = first_loss()
    weights = {name: torch.from_numpy(state[name]) for name in trainer.state_dict().keys() & state}
    trainer.load_state_dict(weights, strict=False)
    trainer.model.save_pretrained(folder / "adapter")
    print(
        f"the first batch's loss was {losses[0]:.3f}, and is now {own:.3f} with PyTorch's weights"
    )
    print(f"and {first_loss():.3f} with the {len(weights)} from the file, in {folder / 'adapter'}")
    return apart, abs(first_loss() - own)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compares the training with eager PyTorch's.")
    parser.add_argument("folder", type=Path)
    compare(pretrained(), parser.parse_args().folder)
