"""Times each way to get a gradient. docs/performance.md gives the method."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import io
import logging
import math
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import memory
import report
import workloads
from contenders import CONTENDERS, inductor, input_names
from report import Result

DOCS = Path(__file__).resolve().parents[1] / "docs"
Run = Callable[[], object]


def agrees(got: list[np.ndarray], expected: tuple[torch.Tensor, ...], tolerance: float) -> bool:
    return len(got) == len(expected) and all(
        g.shape == e.shape and np.abs(g - e.detach().numpy()).max() <= tolerance * e.abs().max()
        for g, e in zip(got, expected, strict=True)
    )


def failed(error: Exception) -> Result:
    return Result(
        failure="fails", reason=f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]
    )


def attempt_inductor(name: str) -> tuple[Result, Run | None]:
    workload, start = workloads.build(name), time.perf_counter()
    try:
        run = inductor(workload)
        got = [x.numpy() for x in run()]
    except Exception as error:
        return failed(error), None
    if not agrees(got, workload.model(*workload.timed), workload.tolerance):
        return Result(failure="wrong", reason="it differs from eager PyTorch"), None
    return Result(export_seconds=time.perf_counter() - start, fixed_sizes=True), run


def attempt(
    name: str, contender: str, path: Path, threads: int, *, fixed_sizes: bool
) -> tuple[Result, Run | None]:
    """Exports one graph, and gives the call to time if its values are right."""
    workload, reference = workloads.build(name), workloads.build(name).model
    checked = [workload.other, workload.timed]
    if fixed_sizes:
        workload.dynamic, checked = [{} for _ in workload.dynamic], [workload.timed]
    try:
        start = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            adapter = CONTENDERS[contender](workload, str(path))
        seconds = time.process_time() - start
        session = memory.session(str(path), threads)
        for inputs in checked:
            given = dict(zip(input_names(workload), (x.numpy() for x in inputs), strict=True))
            given |= adapter.more_inputs(inputs)
            feeds = {value.name: given[value.name] for value in session.get_inputs()}
            expected = (reference.score(*inputs),) if contender == "forward" else reference(*inputs)
            if not agrees(adapter.outputs(session.run(None, feeds)), expected, workload.tolerance):
                return Result(failure="wrong", reason="it differs from eager PyTorch"), None
    except Exception as error:
        return failed(error), None
    np.savez(f"{path}.npz", **feeds)
    size = path.stat().st_size / 1e6
    result = Result(export_seconds=seconds, file_megabytes=size, fixed_sizes=fixed_sizes)
    return result, functools.partial(session.run, None, feeds)


def best_times(
    runs: dict[str, Run], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """In milliseconds. The runs take turns, so that a busy spell of the machine hits them alike."""
    best = dict.fromkeys(runs, math.inf)
    for _ in range(rounds):
        for contender, run in runs.items():
            run()  # The last contender has emptied the caches.
            start = clock()
            run()
            best[contender] = min(best[contender], 1000 * (clock() - start))
    return best


def measure(name: str, folder: Path, options: argparse.Namespace) -> dict[str, Result]:
    workload = workloads.build(name)
    row = {"eager": Result()}
    runs: dict[str, Run] = {"eager": functools.partial(workload.model, *workload.timed)}
    subjects = {"eager": name}
    for contender in options.contenders:
        if contender == "inductor":
            row[contender], run = attempt_inductor(name)
            runs |= {contender: run} if run else {}
            continue
        path = folder / f"{name}.{contender}.onnx"
        export = functools.partial(attempt, name, contender, path, options.threads)
        row[contender], run = export(fixed_sizes=False)
        if run is None and contender != "ours":
            row[contender], run = export(fixed_sizes=True)
        if run is not None:
            runs[contender], subjects[contender] = run, str(path)
    for contender, milliseconds in best_times(runs, options.rounds).items():
        row[contender].milliseconds = milliseconds
    for contender, subject in subjects.items():
        row[contender].peak_megabytes = memory.peak_megabytes(subject, options.threads)
    if "ours" in subjects:
        row["eager"].unpatterned_megabytes = row["eager"].peak_megabytes
        row["ours"].unpatterned_megabytes = memory.peak_megabytes(
            subjects["ours"], options.threads, pattern=False
        )
    for contender, result in row.items():
        found = [f"{k}={v:.3g}" for k, v in dataclasses.asdict(result).items() if type(v) is float]
        print(f"{name} {contender}:", result.reason or " ".join(found), file=sys.stderr)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the workloads that match this pattern")
    known = [name for name in report.LABELS if name != "eager"]
    parser.add_argument("--contenders", nargs="+", choices=known, default=known)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--keep", type=Path, help="leave the .onnx files in this folder")
    parser.add_argument("--update-docs", action="store_true", help="rewrite the tables and plot")
    options = parser.parse_args()
    names = [name for name in workloads.WORKLOADS if re.search(options.k, name)]
    if not names:
        parser.error(f"-k matches none of {', '.join(workloads.WORKLOADS)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(options.threads)
    # Only the forward alone would take this path, whose fused operator does not export.
    torch.backends.mha.set_fastpath_enabled(False)

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        results = {name: measure(name, folder, options) for name in names}
    tables = report.markdown(results, options.threads)
    print(tables)
    if options.update_docs:
        report.update_page(DOCS / "performance.md", tables)
        report.plot(results, DOCS / "performance.png")
    return int(any(row["ours"].failure for row in results.values() if "ours" in row))


if __name__ == "__main__":
    sys.exit(main())
