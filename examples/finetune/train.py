"""Trains in ONNX Runtime, with no PyTorch in the process. It goes on where it last stopped.

python examples/finetune/train.py FOLDER [--steps N]
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

#: The entry of state.npz that is not the model's.
LOSSES = "losses so far"


def load_batches(folder: Path) -> list[np.ndarray]:
    return list(np.load(folder / "batches.npz").values())


def report(seconds: list[float]) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"\n{np.mean(seconds) * 1000:.0f} ms a step, {megabytes:.0f} MB at the peak")


def zeros(declared: onnxruntime.NodeArg) -> np.ndarray:
    dtype = declared.type.removeprefix("tensor(").removesuffix(")")
    return np.zeros(declared.shape, "float32" if dtype == "float" else dtype)


def save(path: Path, arrays: dict[str, np.ndarray]) -> None:
    np.savez(partial := path.with_suffix(".partial.npz"), **arrays)
    partial.replace(path)


def train(folder: Path, steps: int | None = None, threads: int = 0) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # A frozen weight is used forwards and backwards, and each use would get a packed copy.
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(folder / "step.onnx", options)
    declared = session.get_inputs()[1:]
    names = [each.name for each in declared]

    # All state starts as zeros. The first step then takes the values that the file holds.
    path, batches = folder / "state.npz", load_batches(folder)
    state = dict(np.load(path)) if path.exists() else {x.name: zeros(x) for x in declared}
    losses, seconds = list(state.pop(LOSSES, [])), []
    try:
        for tokens in batches[len(losses) :][:steps]:
            start = time.perf_counter()
            loss, *following = session.run(None, {"tokens": tokens, **state})
            state, losses = dict(zip(names, following, strict=True)), [*losses, loss]
            seconds.append(time.perf_counter() - start)
            print(f"\rstep {len(losses)} of {len(batches)}: loss {loss:.3f}", end="", flush=True)
    except KeyboardInterrupt:
        print("\nstopped: run this again to go on", end="")
    if not seconds:
        print("no step was taken")
        return
    save(path, {**state, LOSSES: np.array(losses)})
    report(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains in ONNX Runtime.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, help="stop after so many")
    parser.add_argument("--threads", type=int, default=0)
    train(**vars(parser.parse_args()))
