"""Checks the layout of the source.

The includes of csrc point one way, and so do the imports of the Python package: each folder may use
only those before it. Only _compat spells PyTorch's private names.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = (
    "include",
    "files",
    "ir",
    "primitives",
    "ops",
    "passes",
    "backends/onnx",
    "backends/aten",
    "pipeline",
    "staging",
    "frontends/eager",
    "frontends/torchscript",
    "api",
    "plugin",
    "writer",
    "cli",
    "sandbox",
    "python",
)
#: These compile without libtorch, and so in seconds.
WITHOUT_TORCH = (*LAYERS[1 : LAYERS.index("backends/aten")], "sandbox")
PACKAGES = (
    *("_native", "_C", "_options", "_compat", "_base", "_sandbox", "_control", "_values", "_heap"),
    *("_numpy", "_sparse", "_staging", "_record", "_conversion", "_transforms", "_state"),
    *("_witness", "_capture", "_export"),
)
NOT_PYTORCHS = {
    "_dim",
    "_diverted",
    "_fields",
    "_implementation",
    "_onnx_grad_ext_retired",
    "_thread",
    "_warn_once",
}


def layer_of(path: str) -> str | None:
    path = f"include/{path}" if path.startswith("onnx_grad_ext/") else path
    return next((layer for layer in LAYERS if path.startswith(f"{layer}/")), None)


def include_faults(root: Path) -> Iterator[str]:
    for file in sorted(path for path in root.rglob("*") if path.suffix in (".h", ".cpp")):
        name = file.relative_to(root).as_posix()
        own = layer_of(name)
        if own is None:
            yield f"{name}: its folder is not among the layers of scripts/layers.py"
            continue
        for bracket, header in re.findall(r'^#include ([<"])([^>"]+)', file.read_text(), re.M):
            used = layer_of(header)
            if used is None and bracket == '"':
                yield f"{name}: write {header} with its path from csrc"
            elif used is not None and LAYERS.index(used) > LAYERS.index(own):
                yield f"{name}: {header} is in a later layer than {own}"
            elif own in WITHOUT_TORCH and header.startswith(("ATen/", "c10/", "torch/")):
                yield f"{name}: {own} must compile without libtorch"


def import_faults(package: Path) -> Iterator[str]:
    for file in sorted(package.glob("*/*.py")):
        own, name = file.parent.name, file.relative_to(package)
        if own not in PACKAGES:
            yield f"{name}: its folder is not among the packages of scripts/layers.py"
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                paths = [node.module] if node.module else [alias.name for alias in node.names]
                for used in (path.partition(".")[0] for path in paths):
                    if used not in PACKAGES[: PACKAGES.index(own)]:
                        yield f"{name}:{node.lineno}: {used} is no earlier layer than {own}"


def foreign_names(node: ast.AST) -> list[str]:
    """The names that a node takes from other code: by an import, as an attribute, or as text."""
    if isinstance(node, ast.Import):
        return [part for alias in node.names for part in alias.name.split(".")]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [*node.module.split("."), *(alias.name for alias in node.names)]
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "sys"):
        return [node.attr]
    return [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []


def private_name_faults(root: Path) -> Iterator[str]:
    for file in sorted(root.rglob("*.py")):
        if "_compat" in file.parts or file.name == "_native.py":
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            for name in set(foreign_names(node)) - NOT_PYTORCHS:
                if re.fullmatch(r"_[A-Za-z]\w*[^\W_]|_C", name):
                    yield f"{file.relative_to(root)}:{node.lineno}: {name} belongs in _compat"


if __name__ == "__main__":
    top = Path(__file__).resolve().parents[1]
    found = [*include_faults(top / "csrc"), *private_name_faults(top / "python")]
    found += import_faults(top / "python/onnx_grad_ext")
    sys.exit("\n".join(found) or None)
