"""After `import onnx_grad_ext`, `torch.onnx.export` works on models that take gradients."""

from ._native import cmake_prefix_path  # isort: skip (it checks PyTorch's version first)

from ._C import ExportError
from ._export import install as _install
from ._export_aten import export_aten
from ._operators import register_decomposition, register_gradient
from ._options import disabled, options
from ._trace import trace
from ._verify import verify

__all__ = [
    "ExportError",
    "cmake_prefix_path",
    "disabled",
    "export_aten",
    "options",
    "register_decomposition",
    "register_gradient",
    "trace",
    "verify",
]

_install()
