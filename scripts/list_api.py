"""Writes docs/api.md from the docstrings of the installed package."""

from __future__ import annotations

import inspect
import re
from pathlib import Path

import onnx_grad_ext

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
NAMES = """options disabled verify export_methods trace rewrite export_aten register_decomposition
register_gradient ExportError""".split()
HEAD = """# API

<!-- scripts/list_api.py writes this page from the docstrings. -->

`import onnx_grad_ext` is all that [`torch.onnx.export`](exporting.md) needs. Beside the names
below, the package has `cmake_prefix_path`, for [C++ projects](cpp.md#building-and-linking).
"""


def markdown(paragraph: str) -> str:
    """A section such as `Args:` becomes a list, or one paragraph if it has no named entries."""
    title, _, body = paragraph.partition(":\n")
    if title not in ("Args", "Returns", "Raises"):
        return paragraph
    body = inspect.cleandoc("\n" + body)
    if title == "Returns":
        return f"**Returns:** {body}"
    if title == "Raises":
        return re.sub(r"^(\w+):", r"**Raises** `\1`:", body, flags=re.M)
    return re.sub(r"^([\w*]+):", r"- `\1`:", body.replace("\n    ", "\n  "), flags=re.M)


def section(name: str) -> str:
    member = getattr(onnx_grad_ext, name)
    parts = [f"## {name}"]
    if not inspect.isclass(member):
        parameters = inspect.signature(member).parameters.values()
        plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        parts.append(f"`onnx_grad_ext.{name}{plain}`")
    return "\n\n".join([*parts, *map(markdown, inspect.getdoc(member).split("\n\n"))]) + "\n"


def page() -> str:
    return "\n".join([HEAD, *map(section, NAMES)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
