"""Writes the tables in docs/operators.md from the operator table of the installed package."""

from __future__ import annotations

import collections
from pathlib import Path

from onnx_grad_ext import _C

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"
MARKER = "<!-- scripts/list_operators.py writes the rest of this page. -->"


def plain(name: str) -> str:
    return name.removeprefix("aten::").partition(".")[0]


def table(headings: tuple[str, str], groups: dict[str, set[str]]) -> str:
    marks = dict.fromkeys(map(plain, _C.complex_operator_names()), "†")
    lines = [f"| {headings[0]} | {headings[1]} |", "|---|---|"]
    for label, names in sorted(groups.items()):
        ordered = sorted(names, key=lambda name: (name.strip("_").lower(), name))
        cells = ", ".join(f"`{name}`{marks.get(name, '')}" for name in ordered)
        lines.append(f"| {label} | {cells} |")
    return "\n".join(lines)


def page() -> str:
    supported, refused = collections.defaultdict(set), collections.defaultdict(set)
    for name in map(plain, _C.operator_names()):
        module = name.partition("_")[0]
        label = (
            f"torch.{module}"
            if module in ("fft", "linalg", "special")
            else name.strip("_")[0].upper()
        )
        library, _, own = name.rpartition("::")
        supported[library or label].add(own)
    for name, reason in _C.operator_refusals().items():
        refused[reason if reason.startswith("ONNX") else reason[0].upper() + reason[1:]].add(
            plain(name)
        )
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    sections = [
        introduction + MARKER,
        "## Supported",
        f"These {sum(map(len, supported.values()))} operators have a rule. Those with a † take "
        "[complex numbers](spectral.md).",
        table(("Group", "Operators"), supported),
        "## Refused",
        table(("Reason", "Operators"), refused),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
