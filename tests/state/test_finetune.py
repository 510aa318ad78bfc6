"""examples/finetune, on a tiny model of the same kind."""

import importlib
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import transformers

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    yield importlib.import_module("export"), importlib.import_module("compare")
    for name in ("export", "compare", "train"):
        del sys.modules[name]


def test_it_stops_resumes_and_follows_eager(example, tmp_path):
    export, compare = example
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    trainer = export.Trainer(transformers.GPT2LMHeadModel(config))
    export.write(trainer, export.batches_of([i * i % 50 for i in range(99)]), tmp_path)

    outputs = onnx.load(tmp_path / "step.onnx").graph.output
    assert all("lora_" in y.name for y in outputs if "model." in y.name)
    assert not any(size.dim_param for y in outputs for size in y.type.tensor_type.shape.dim)
    for steps in ("7", "13"):
        command = [sys.executable, "-X", "importtime", EXAMPLE / "train.py", tmp_path]
        done = subprocess.run([*command, "--steps", steps], capture_output=True, text=True)
        assert done.returncode == 0 and "torch" not in done.stderr
    assert "step 20 of 100" in done.stdout
    assert max(compare.compare(trainer, tmp_path)) < 1e-4
    assert (tmp_path / "loss.png").exists()
