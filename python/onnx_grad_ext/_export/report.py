"""The Markdown page of `report=True`."""

from __future__ import annotations

import collections
import contextlib
import datetime
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import onnx

from .. import _C
from .._capture.recording import Recording
from .files import staged
from .model import Lowered, ValueInfo, graphs_in
from .request import Request


def _fence(text: str) -> str:
    """Longer than any run of backticks in the text."""
    return "`" * max(map(len, re.findall("`+", text)), default=0) + "`"


def _code(text: str) -> str:
    """For a table's cell. Names and source lines are the user's, and must stay text."""
    text = " ".join(text.split()).replace("|", "\\|")
    return f"{_fence(text)} {text} {_fence(text)}" if text else ""


def _shareable(text: str) -> str:
    """People attach the page to bug reports. Of a line of code, it gives the file's name and the
    line's number, and neither the folder nor the source."""
    return re.sub(r"(?m)^( *)(?:.*?[/\\])?([^/\\\n]+?:\d+ in \S+):  .*$", r"\1\2", text)


def _row(value: ValueInfo) -> list[str]:
    name, code, sizes = value
    shown = ", ".join("?" if size is None else str(size) for size in sizes)
    return [_code(name), onnx.TensorProto.DataType.Name(code).lower(), _code(f"[{shown}]")]


class Page:
    def __init__(self, *, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        self.parts = ["# Export report of onnx_grad_ext"]

    def _table(self, title: str, headings: str, rows: Iterable[Sequence[str]]) -> None:
        lines = [f"| {' | '.join(row)} |" for row in rows]
        rule = "|---" * (headings.count("|") + 1) + "|"
        self.parts += [
            f"## {title}",
            "\n".join([f"| {headings} |", rule, *lines]) if lines else "None.",
        ]

    def describe(self, lowered: Lowered, recording: Recording) -> None:
        if not self._is_wanted:
            return
        graph, state = lowered["graph"], lowered["state"]
        nodes = [node for part in graphs_in(graph) for node in part["nodes"]]
        self.parts.append(f"The graph has {len(nodes)} nodes, at opset {lowered['opset']}.")
        own = graph["outputs"][: len(graph["outputs"]) - len(state)]
        for title, values in {
            "Inputs": [x for x in graph["inputs"] if x[0] not in state],
            "Outputs": own,
            "State": [x for x in graph["inputs"] if x[0] in state],
        }.items():
            self._table(title, "Name | Type | Sizes", map(_row, values))
        counts = collections.Counter(kind for _, kind, *_ in nodes).most_common()
        self._table("Operators", "Operator | Nodes", ([kind, str(n)] for kind, n in counts))
        passes = dict.fromkeys(lowered["passes"])
        self._table("Passes that changed the graph", "Pass", ([name] for name in passes))
        checks = dict.fromkeys(tuple(map(_shareable, each)) for each in lowered["checks"])
        self._table("Run-time checks", "Message | Line", (list(map(_code, x)) for x in checks))
        errors = (
            [_code(where), _code(recording.output_names[output]), f"{error:.1e}"]
            for where, found in recording.errors
            for output, error in found.items()
        )
        headings = "Call | Output | Largest error, as a share of the largest value"
        self._table("Errors against eager PyTorch", headings, errors)


@contextlib.contextmanager
def written(request: Request) -> Iterator[Page]:
    """The page is written at the end of the block, if it has been asked for."""
    page, outcome = Page(is_wanted=request.given["report"]), "success"
    try:
        yield page
    except _C.ExportError as error:
        fence, outcome = _fence(f"``\n{error}"), "refused"
        page.parts += ["## The export was refused", f"{fence}\n{_shareable(str(error))}\n{fence}"]
        raise
    finally:
        if request.given["report"] and len(page.parts) > 1:
            folder = Path(request.given["artifacts_dir"])
            folder.mkdir(parents=True, exist_ok=True)
            name = f"onnx_export_{datetime.datetime.now():%Y-%m-%d_%H-%M-%S-%f}_{outcome}.md"
            with staged(folder / name) as path:
                path.write_text("\n\n".join(page.parts) + "\n", encoding="utf-8")
