import ast
from pathlib import Path

import onnx_grad_ext
from onnx_grad_ext import _C


def test_the_stub_declares_what_the_module_has():
    body = ast.parse(Path(onnx_grad_ext.__file__).with_name("_C.pyi").read_text()).body
    declared = {n.name for n in body if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    declared |= {n.target.id for n in body if isinstance(n, ast.AnnAssign)}
    assert declared == {name for name in vars(_C) if not name.startswith("__")}
