"""After `import onnx_grad_ext`, `torch.onnx.export` works on models that take gradients."""

from ._native import cmake_prefix_path  # isort: skip (it checks PyTorch's version first)

from ._C import ExportError
from ._export.aten import export_aten
from ._export.call import install as _install
from ._export.methods import export_methods
from ._export.rewrite import rewrite
from ._export.trace import trace
from ._export.verify import verify
from ._options import disabled, options
from ._record.operators import register_decomposition, register_gradient

__all__ = [
    "ExportError",
    "cmake_prefix_path",
    "disabled",
    "export_aten",
    "export_methods",
    "options",
    "register_decomposition",
    "register_gradient",
    "rewrite",
    "trace",
    "verify",
]

_install()
