"""Exports one training step of distilgpt2 with LoRA, and the batches to train on.

    python examples/finetune/export.py FOLDER [TEXT_FILE]

The step has AdamW, warm-up, clipping and accumulation, all as they are written for PyTorch.
"""

import argparse
import contextlib
import io
import random
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from torch import nn

import onnx_grad_ext

NAME = "distilbert/distilgpt2"
#: A step is one call, on one batch. The weights move at every second.
STEPS, ACCUMULATED, ROWS = 100, 2, 2


class Trainer(nn.Module):
    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
        self.model = peft.get_peft_model(base, lora)
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=3e-3)
        self.schedule = transformers.get_linear_schedule_with_warmup(
            self.optimizer, 5, STEPS // ACCUMULATED
        )
        self.calls = 0
        self.eval()  # Without dropout, the two loss curves can be compared step by step.

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        loss = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        (loss / ACCUMULATED).backward()
        self.calls += 1
        if self.calls % ACCUMULATED == 0:
            nn.utils.clip_grad_norm_(self.trained, 1.0)
            self.optimizer.step()
            self.schedule.step()
            self.optimizer.zero_grad()
        return loss.detach()


def pretrained() -> Trainer:
    return Trainer(transformers.AutoModelForCausalLM.from_pretrained(NAME))


def batches_of(tokens: list[int]) -> list[np.ndarray]:
    """Windows of the text, whose length differs from batch to batch."""
    if len(tokens) < 48:
        raise SystemExit(f"the text has {len(tokens)} tokens, and at least 48 are needed")
    rng = random.Random(0)
    lengths = [rng.randint(16, 48) for _ in range(STEPS)]
    starts = [[rng.randint(0, len(tokens) - n) for _ in range(ROWS)] for n in lengths]
    return [
        np.array([tokens[i : i + n] for i in each], np.int64)
        for n, each in zip(lengths, starts, strict=True)
    ]


def write(trainer: Trainer, batches: list[np.ndarray], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "state.npz").unlink(missing_ok=True)
    np.savez(folder / "batches.npz", *batches)
    with onnx_grad_ext.options(state="io"):
        torch.onnx.export(
            trainer,
            (torch.from_numpy(batches[0]),),
            folder / "step.onnx",
            input_names=["tokens"],
            output_names=["loss"],
            dynamic_shapes=({0: "rows", 1: "length"},),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Exports a LoRA training step of distilgpt2.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path, nargs="?", help="by default, the Zen of Python")
    args = parser.parse_args()
    with contextlib.redirect_stdout(io.StringIO()) as zen:
        import this  # noqa: F401 (it prints the text)
    text = args.text.read_text("utf-8-sig") if args.text else zen.getvalue()
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"]
    write(pretrained(), batches_of(tokens), args.folder)
    print(f"wrote {args.folder / 'step.onnx'}")


if __name__ == "__main__":
    main()
