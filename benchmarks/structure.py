"""Times the programs of structure_workloads.py. docs/algorithms.md gives the method."""

from __future__ import annotations

import argparse
import functools
import logging
import os
import re
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import contenders
import memory
import structure_jax
from run import Run, agrees, best_times
from structure_workloads import WORKLOADS
from workloads import Workload

OURS, PLAIN = "onnx_grad_ext", "without these passes"
COLUMNS = ("eager PyTorch", OURS, PLAIN, "Inductor", "JAX", "folx", "asdex")


def exported(workload: Workload, path: str, skipped: str) -> Run:
    with mock.patch.dict(os.environ, ONNX_GRAD_EXT_SKIP=skipped):
        contenders.ours(workload, path)
    names = contenders.input_names(workload)
    feeds = {name: x.numpy() for name, x in zip(names, workload.timed, strict=True)}
    np.savez(f"{path}.npz", **feeds)
    return functools.partial(memory.session(path, 1).run, None, feeds)


def measure(name: str, folder: str, rounds: int) -> list[str]:
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    paths = {label: str(Path(folder, f"{name}.{label}.onnx")) for label in (OURS, PLAIN)}
    runs: dict[str, Run] = {
        "eager PyTorch": functools.partial(workload.model, *workload.timed),
        OURS: exported(workload, paths[OURS], ""),
        PLAIN: exported(workload, paths[PLAIN], "all"),
        **structure_jax.compiled(name, workload),
    }
    if name != "long_simulation":  # make_fx would unroll its 10,000 steps.
        runs["Inductor"] = contenders.inductor(workload)
    expected, cells = workload.model(*workload.timed), {}
    for label, run in list(runs.items()):
        try:
            if not agrees([np.asarray(x) for x in run()], expected, workload.tolerance):
                cells[label] = "wrong"
        except Exception as error:
            print(f"{name} {label}: {error}"[:200], file=sys.stderr)
            cells[label] = "fails"
    right = {label: run for label, run in runs.items() if label not in cells}
    for label, milliseconds in best_times(right, rounds, time.process_time).items():
        cells[label] = f"{milliseconds:.3g}" if milliseconds < 100 else f"{milliseconds:.0f}"
    peaks = [memory.peak_megabytes(path, 1, pattern=False) for path in paths.values()]
    return [
        *(cells.get(label, "") for label in COLUMNS),
        " / ".join(f"{peak:.0f}" for peak in peaks if peak is not None),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the workloads that match this pattern")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    print(f"| CPU time, ms | {' | '.join(COLUMNS)} | Peak MB, with / without |")
    print("|---" + "|---:" * (len(COLUMNS) + 1) + "|")
    is_right = True
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(re.compile(options.k).search, WORKLOADS):
            cells = measure(name, folder, options.rounds)
            is_right &= cells[COLUMNS.index(OURS)] not in ("wrong", "fails")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
