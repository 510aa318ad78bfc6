"""After `import onnx_grad_ext`, `torch.onnx.export` works on models that take gradients."""

from ._native import cmake_prefix_path  # isort: skip (it checks PyTorch's version first)

from ._C import ExportError
from ._export import install as _install
from ._operators import register_decomposition, register_gradient
from ._options import disabled, options

__all__ = [
    "ExportError",
    "cmake_prefix_path",
    "disabled",
    "options",
    "register_decomposition",
    "register_gradient",
]

_install()
