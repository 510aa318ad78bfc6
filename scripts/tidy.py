"""Runs clang-tidy on all the C++ code, or on the files whose path has one of the given words.

Nearly all of clang-tidy's time goes into headers, so files are checked in groups, each of which is
one translation unit. Two files that define one private name go to different groups.
"""

from __future__ import annotations

import concurrent.futures
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from layers import WITHOUT_TORCH, layer_of

ROOT = Path(__file__).resolve().parents[1]

PRIVATE_PART = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.M | re.S)
# In formatted code, only a definition at namespace scope starts in the first column. An alias may
# be repeated.
DEFINITION = re.compile(
    r"^(?:struct|class|enum class|enum) (\w+)"
    r"|^(?!template|using|namespace|TEST|def )\w[^(={\n]*?(?<![<\w])(\w+) ?[(={\[]",
    re.M,
)


def kind_of(path: Path) -> str:
    layer = layer_of(path.relative_to(ROOT).as_posix().removeprefix("csrc/"))
    return "writer" if layer == "writer" else "plain" if layer in WITHOUT_TORCH else "torch"


def flags_for(kind: str) -> list[str]:
    flags = ["-std=c++20", "-DNDEBUG", f"-I{ROOT}/csrc", f"-I{ROOT}/csrc/include"]
    if kind == "writer":
        flags += ["-DONNX_NAMESPACE=onnx", "-DONNX_ML=1"]
    if kind == "torch":
        flags.append("-DOGE_PRIMITIVES=add")
        include = Path(importlib.util.find_spec("torch").origin).parent / "include"
        for folder in (include, include / "torch/csrc/api/include", sysconfig.get_path("include")):
            flags += ["-isystem", str(folder)]
    return flags


def private_names(path: Path) -> set[str]:
    text = path.read_text()
    found = DEFINITION.findall("".join(PRIVATE_PART.findall(text)))
    return {a or b for a, b in found} | set(re.findall(r"^int (main)\(", text, re.M))


def group(paths: list[Path]) -> list[list[Path]]:
    groups: list[tuple[list[Path], set[str]]] = []
    for path in paths:
        names = private_names(path)
        for members, taken in groups:
            if kind_of(members[0]) == kind_of(path) and not names & taken:
                members.append(path)
                taken |= names
                break
        else:
            groups.append(([path], names))
    return [members for members, _ in groups]


def run_tidy(paths: list[Path]) -> str:
    """Returns the findings."""
    with tempfile.TemporaryDirectory() as folder:
        unit = Path(folder, "group.cpp")
        unit.write_text("".join(f'#include "{path.as_posix()}"\n' for path in paths))
        program = shutil.which("clang-tidy-14") or "clang-tidy"
        command = [program, "--quiet", f"--config-file={ROOT}/.clang-tidy", str(unit)]
        command += ["--", "-ferror-limit=0", *flags_for(kind_of(paths[0]))]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    return (done.stdout or done.stderr) if done.returncode else ""


def check(paths: list[Path]) -> str:
    findings = run_tidy(paths)
    # A file may fail to compile only in company, as when a private name hides a public one.
    failing = re.findall(r"^(\S+):\d+:\d+: error: .*\[clang-diagnostic-error", findings, re.M)
    if not failing or len(paths) == 1:
        return findings
    apart = [path for path in paths if path.as_posix() in failing]
    if not 0 < len(apart) < len(paths):
        apart = paths[: len(paths) // 2]
    return check(apart) + check([path for path in paths if path not in apart])


def main() -> int:
    found = [p for top in ("csrc", "tests", "examples") for p in (ROOT / top).rglob("*.cpp")]
    words = sys.argv[1:] or [""]
    # The example on_device needs ONNX Runtime's headers, which not every machine has.
    paths = [p for p in found if not {"build", "on_device"} & set(p.relative_to(ROOT).parts)]
    paths = sorted(p for p in paths if any(word in p.as_posix() for word in words))
    groups = sorted(group(paths), key=lambda members: kind_of(members[0]) != "torch")
    jobs = int(os.environ.get("JOBS", min(os.cpu_count() or 1, 8)))
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        findings = [text for text in pool.map(check, groups) if text]
    print(*findings, sep="\n", end="")
    print(f"clang-tidy: {len(paths)} files in {len(groups)} groups, {len(findings)} with findings")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
