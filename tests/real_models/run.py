"""Exports jobs that use real packages unchanged, and compares the files with eager PyTorch.

`scripts/real-models` installs the packages and calls this. Each job has a process of its own.
"""

import argparse
import contextlib
import importlib.metadata
import io
import multiprocessing
import re
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import fitting  # noqa: F401
import learning  # noqa: F401
import networks  # noqa: F401
import numpy as np
import onnx
import onnxruntime
import science  # noqa: F401
import signals  # noqa: F401
import simulators  # noqa: F401
import solvers  # noqa: F401
import torch
from job import JOBS, restore_torchscript
from torch.utils import _pytree as pytree

import layers  # noqa: F401
import onnx_grad_ext
from onnx_grad_ext._export.verify import zeros_for

PAGE = Path(__file__).resolve().parents[2] / "docs" / "real-models.md"


def as_in_file(x):
    x = x.detach()
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).numpy().copy()


def distance(got, expected, leading):
    """The largest error of any output, as a share of that output's largest magnitude."""
    assert [x.shape for x in got] == [x.shape for x in expected]
    scales = np.array([np.abs(1.0 * x).max(initial=1e-30) for x in expected])
    if leading is not None:
        # Some gradients, such as that of the keys' bias in attention, are zero but for rounding.
        scales[leading:] = np.maximum(scales[leading:], 1e-3 * scales[leading:].max())
    errors = [np.abs(1.0 * a - b).max(initial=0) for a, b in zip(got, expected, strict=True)]
    return float(np.max(errors / scales))


def compare(job, path, names):
    """Successive calls, with the state fed back."""
    session = onnxruntime.InferenceSession(path)
    state = zeros_for(session, {x.name for x in session.get_inputs()} - set(names))
    wanted, outputs = ([x.name for x in xs] for xs in (session.get_inputs(), session.get_outputs()))
    for inputs in job.inputs:
        given = {name: as_in_file(x) for name, x in zip(names, inputs, strict=True)}
        given = {name: x for name, x in given.items() if name in wanted}
        got = dict(zip(outputs, session.run(None, given | state), strict=True))
        state = {x.removesuffix(".next"): got.pop(x) for x in outputs if x.endswith(".next")}
        expected = list(map(as_in_file, pytree.tree_leaves(job.model(*inputs))))
        yield distance(list(got.values()), expected, job.leading)


def export(job, path, names, legacy):
    """Returns the conditions that the file checks at run time."""
    if legacy:
        declared = {"dynamo": False, "dynamic_axes": dict(zip(names, job.dynamic, strict=True))}
    else:
        declared = {"dynamic_shapes": (tuple(job.dynamic),)}
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        with onnx_grad_ext.options(always=not job.takes_gradients):
            torch.onnx.export(job.model, job.inputs[0], path, input_names=names, **declared)
    onnx.checker.check_model(path, full_check=True)
    return [str(x.message) for x in caught if re.match("onnx_grad_ext.*run time", str(x.message))]


def judge(name, legacy):
    """The verdict, the dynamic axes, the distance, and what there is to say."""
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    restore_torchscript()
    torch.manual_seed(0)
    job = JOBS[name][0]()
    names = [f"input{i}" for i in range(len(job.dynamic))]
    axes = ", ".join(dict.fromkeys(axis for each in job.dynamic for axis in each.values()))
    distances = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        try:
            guards = export(job, path, names, legacy)
        except onnx_grad_ext.ExportError as error:
            return "refused", axes, None, str(error)
        verdict = "ok"
        try:
            for each in compare(job, path, names):
                distances.append(each)
        except Exception as error:
            if not (guards and distances and "the file needs" in str(error)):
                raise
            verdict, guards = "guarded", [*guards, str(error)]
    is_right = all(each <= job.tolerance for each in distances)
    return verdict if is_right else "WRONG", axes, max(distances), "\n".join(guards)


def row(name, verdict, axes, error):
    build, package = JOBS[name]
    title, _, limit = build.__doc__.partition("\n")
    shown = verdict if error is None or verdict == "WRONG" else f"{error:.0e}"
    cells = package, importlib.metadata.version(package), title, axes or "none", shown
    return f"| {' | '.join(cells)} | {' '.join(limit.split())} |"


def update_page(rows):
    versions = f"PyTorch {torch.__version__.partition('+')[0]}"
    lines = [
        f"Measured with {versions} and ONNX Runtime {onnxruntime.__version__}, on a CPU.\n",
        "| Package | Version | Job | Dynamic axes | Error | Limit |",
        "|---|---|---|---|---|---|",
        *sorted(rows, key=str.lower),
    ]
    head, _, tail = re.split("(?s)(?<=<!-- results -->\n)(.*)(?=<!-- end)", PAGE.read_text())
    PAGE.write_text(head + "\n".join(lines) + "\n" + tail)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="a job, or a package")
    parser.add_argument("--legacy", action="store_true", help="export with dynamo=False")
    options = parser.parse_args()
    known = {*JOBS, *(package for _, package in JOBS.values())}
    if unknown := set(options.names) - known:
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Take {', '.join(sorted(known))}")
    rows, failed = [], []
    for name, (build, package) in JOBS.items():
        if options.names and not {name, package} & set(options.names):
            continue
        start = time.monotonic()
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                verdict, axes, error, remark = pool.submit(judge, name, options.legacy).result()
            except Exception:
                verdict, axes, error, remark = "FAILED", "", None, traceback.format_exc()
        has_limit = "\n" in build.__doc__
        if verdict.isupper() or (verdict != "ok" and not has_limit):
            failed.append(name)
        print(f"{name:32}{verdict:9}{error or 0:8.0e}{time.monotonic() - start:6.0f} s", flush=True)
        print(remark, end="\n" if remark else "")
        rows.append(row(name, verdict, axes, error))
    if not (options.names or options.legacy or failed):
        update_page(rows)
    print(f"failed: {', '.join(failed)}" if failed else "Each is right, or within its limit.")
    return 1 if failed else 0


if __name__ == "__main__":
    raise SystemExit(main())
