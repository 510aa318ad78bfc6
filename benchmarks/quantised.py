"""Prints the size and the error of a pretrained encoder's file, for each way to quantise it.

python benchmarks/quantised.py

It needs transformers and torchao. The error is that of the last hidden states, against float32 in
eager PyTorch, as a share of their norm.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from torchao import quantization as ao

import onnx_grad_ext

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = "A small boat drifted past the lighthouse, while the keeper counted the ships of that night."
CONFIGS = {
    "float32": None,
    "torchao, 8 bits": ao.Int8WeightOnlyConfig(),
    "torchao, 4 bits in groups of 32": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
}


class Encoder(torch.nn.Module):
    def __init__(self, config=None):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(NAME).eval().requires_grad_(False)
        if config is not None:
            ao.quantize_(self.model, config)

    def forward(self, tokens):
        return self.model(tokens).last_hidden_state


def main(folder):
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    paths = {way: folder / f"{i}.onnx" for i, way in enumerate([*CONFIGS, "`quantize_dynamic`"])}
    for way, config in CONFIGS.items():
        with onnx_grad_ext.options(always=True):
            torch.onnx.export(Encoder(config), (tokens,), paths[way], external_data=False)
    quantize_dynamic(paths["float32"], paths["`quantize_dynamic`"])
    want = Encoder()(tokens).numpy()
    print("| Way | File | Error |\n|---|---:|---:|")
    for way, path in paths.items():
        (got,) = onnxruntime.InferenceSession(path).run(None, {"tokens": tokens.numpy()})
        error = np.linalg.norm(got - want) / np.linalg.norm(want)
        print(f"| {way} | {path.stat().st_size / 2**20:.0f} MB | {error:.2g} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
