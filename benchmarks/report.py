"""The results as Markdown tables and a plot."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import os
import platform
import re
import statistics
from pathlib import Path

import numpy as np

LABELS = {
    "eager": "eager PyTorch",
    "ours": "onnx_grad_ext",
    "inductor": "Inductor",
    "make_fx": "make_fx",
    "onnx-ad": "onnx-ad",
    "forward": "forward alone",
}


@dataclasses.dataclass
class Result:
    milliseconds: float | None = None
    peak_megabytes: float | None = None
    unpatterned_megabytes: float | None = None  # With enable_mem_pattern off.
    export_seconds: float | None = None
    file_megabytes: float | None = None
    fixed_sizes: bool = False  # It is right only at the example's sizes.
    failure: str = ""
    reason: str = ""


Results = dict[str, dict[str, Result]]  # By workload, then by contender.


def _contenders(results: Results) -> list[str]:
    return list(next(iter(results.values())))


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(result: Result, field: str) -> str:
    value = getattr(result, field)
    if result.failure or value is None:
        return result.failure or "-"
    return f"{value:.{0 if value >= 100 else 1 if value >= 1 else 2}f}" + "†" * result.fixed_sizes


def _table(results: Results, field: str, title: str, names: list[str]) -> str:
    lines = [_row(title, *map(LABELS.get, names)), _row("---", *["---:"] * len(names))]
    for workload, row in results.items():
        lines.append(_row(workload, *(_cell(row[name], field) for name in names)))
    if "eager" in names and "ours" in names:
        means = []
        for name in names:
            pairs = [(getattr(r["ours"], field), getattr(r[name], field)) for r in results.values()]
            shares = [ours / other for ours, other in pairs if ours and other]
            known = shares and name != "ours"
            means.append(
                f"{statistics.geometric_mean(shares):.2f} ({len(shares)})" if known else ""
            )
        lines.append(_row("onnx_grad_ext ÷ this, geometric mean (workloads)", *means))
    return "\n".join(lines)


def _machine(threads: int) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "")
    processor = found[1] if found else platform.processor() or platform.machine()
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    versions = [
        f"{n} {installed[n]}" for n in ("torch", "onnxruntime", "onnx-ad") if n in installed
    ]
    return f"{processor}, {threads} of {os.cpu_count()} threads; {', '.join(versions)}."


def markdown(results: Results, threads: int) -> str:
    names = _contenders(results)
    exported = [name for name in names if name != "eager"]
    files = [name for name in exported if name != "inductor"]
    pair = [name for name in names if name in ("eager", "ours")]
    parts = [
        _machine(threads),
        _table(results, "milliseconds", "Time, ms", names),
        _table(results, "peak_megabytes", "Peak memory, MB", ["eager", *files]),
        _table(results, "unpatterned_megabytes", "With `enable_mem_pattern` off, MB", pair),
        _table(results, "export_seconds", "Export, s", exported),
        _table(results, "file_megabytes", "File, MB", files),
    ]
    if any(result.fixed_sizes for row in results.values() for result in row.values()):
        parts.append("† Only with every size fixed.")
    return "\n\n".join(parts)


def update_page(page: Path, tables: str) -> None:
    start, end = "<!-- results -->", "<!-- end of results -->"
    text = page.read_text(encoding="utf-8")
    before, after = text[: text.index(start)], text[text.index(end) :]
    plot = "![Time as a share of eager PyTorch's](performance.png)"
    page.write_text(f"{before}{start}\n{plot}\n\n{tables}\n{after}", encoding="utf-8")


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    colours = {
        "ours": "#0072b2",
        "make_fx": "#e69f00",
        "onnx-ad": "#cc79a7",
        "forward": "#bbbbbb",
        "inductor": "#009e73",
    }
    names = [name for name in _contenders(results) if name != "eager"]
    figure = Figure(figsize=(8, 1.4 + 0.13 * len(results) * (len(names) + 1)), layout="constrained")
    axes = figure.subplots()
    limit, height = 2.0, 1 / (len(names) + 1)
    for k, name in enumerate(names):
        places = np.arange(len(results)) + (k - (len(names) - 1) / 2) * height
        shares = [(r[name].milliseconds or 0) / r["eager"].milliseconds for r in results.values()]
        bars = axes.barh(
            places, np.minimum(shares, limit), height, color=colours[name], label=LABELS[name]
        )
        failures = [row[name].failure for row in results.values()]
        labels = [failure or f"{s:.2f}" for failure, s in zip(failures, shares, strict=True)]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    title = f"time as a share of eager PyTorch's (less is better; bars are cut off at {limit:g})"
    axes.set(xlim=(0, 1.1 * limit), xlabel=title)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=120)
