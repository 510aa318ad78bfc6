"""The peak memory of one workload, in a process of its own. Needs Linux and glibc.

It is the resident memory that the weights and three runs add, less the libraries' own pages.
"""

from __future__ import annotations

import ctypes
import functools
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime


def session(path: str, threads: int, pattern: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = pattern
    options.log_severity_level = 4
    # Idle threads would otherwise spin while the next contender is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def peak_megabytes(subject: str, threads: int, pattern: bool = True) -> float | None:
    """`subject` is a workload's name, for eager PyTorch, or a file with its inputs in FILE.npz."""
    if platform.libc_ver()[0] != "glibc":
        return None
    command = [sys.executable, __file__, subject, str(threads), str(int(pattern))]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _measure(load: Callable[[], Callable[[], object]]) -> float:
    load()()  # What the library sets up on first use does not count.
    trim = functools.partial(ctypes.CDLL(None).malloc_trim, 0)
    trim()
    before = _status("RssAnon")
    run = load()
    trim()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    for _ in range(3):
        run()
    return (_status("VmHWM") - _status("RssFile") - before) / 1e6


def _main(subject: str, threads: int, pattern: bool) -> float:
    if subject.endswith(".onnx"):
        return _measure(
            lambda: functools.partial(
                session(subject, threads, pattern).run, None, dict(np.load(f"{subject}.npz"))
            )
        )
    import torch

    import workloads

    def load() -> Callable[[], object]:
        workload = workloads.build(subject)
        return functools.partial(workload.model, *workload.timed)

    torch.set_num_threads(threads)
    return _measure(load)


if __name__ == "__main__":
    print(_main(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "1"))
