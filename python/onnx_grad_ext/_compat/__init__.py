"""PyTorch's private names. No module outside this folder spells one: see scripts/layers.py.

A `Target` is a private function that an export hooks: its owner, and its name there.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo  # PyTorch imports it late, and it would then index our temporary hooks.
import torch.utils.checkpoint
from torch import _vmap_internals
from torch._dynamo.exc import UserError, UserErrorType
from torch._functorch import apis, eager_transforms, vmap
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.scan import scan_op
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad, functional
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.jit._recursive import wrap_cpp_module
from torch.nn.utils import rnn, stateless
from torch.onnx import _constants
from torch.onnx._internal.exporter import _flags
from torch.utils import _pytree as pytree

__all__ = ["cond_op", "is_fake", "pytree", "scan_op", "wrap_cpp_module"]

Target = tuple[Any, str]


def _present(owner: Any, *names: str) -> list[Target]:
    """Those that this release has."""
    return [(owner, name) for name in names if hasattr(owner, name)]


# The exporters. `torch.onnx.export` looks both up at each call.

#: Empty where PyTorch has retired that exporter.
LEGACY_EXPORT: list[Target] = []
LEGACY_GRAPH: list[Target] = []
with contextlib.suppress(ImportError):
    _legacy = importlib.import_module("torch.onnx._internal.torchscript_exporter.utils")
    LEGACY_EXPORT.append((_legacy, "export"))
    LEGACY_GRAPH.append((_legacy, "_model_to_graph"))
DEFAULT_EXPORT: Target = (
    importlib.import_module("torch.onnx._internal.exporter._compat"),
    "export_compat",
)
DEFAULT_OPSET: int = _constants.ONNX_DEFAULT_OPSET
IS_EXPORTING: Target = (_flags, "_is_onnx_exporting")


def is_undecided(error: BaseException) -> bool:
    """Whether torch.export has needed the value of a size that depends on the data."""
    return isinstance(error, GuardOnDataDependentSymNode)


def violates_constraints(error: BaseException) -> bool:
    """Whether torch.export has found a declared size to be less free than it was declared."""
    return isinstance(error, UserError) and error.error_type == UserErrorType.CONSTRAINT_VIOLATION


# Control flow.

_scan, _while_loop = (
    importlib.import_module(f"torch._higher_order_ops.{name}") for name in ("scan", "while_loop")
)
CALL_SCAN: Target = (type(scan_op), "__call__")
scan_kernel = _scan.generic_scan
first_row_or_zeros = _scan.first_slice_copy
while_loop = _while_loop.while_loop
while_loop_kernel = _while_loop.while_loop_dense

# Containers.


def children(tree: Any) -> list[Any] | None:
    """The parts of a container, one level down, or None for a leaf."""
    asked = iter([False])
    parts, structure = pytree.tree_flatten(tree, is_leaf=lambda _: next(asked, True))
    return None if structure.is_leaf() else list(parts)


spread_over_leaves = pytree._broadcast_to_and_flatten

# Tensors and modules.

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
HigherOrderOperator = torch._ops.HigherOrderOperator
is_tracing: Any = torch.jit.is_tracing  # type: ignore[attr-defined]
LinAlgError = vars(torch.linalg)["LinAlgError"]
no_torch_function: Any = torch._C.DisableTorchFunction
no_subclasses: Any = torch._C.DisableTorchFunctionSubclass
#: Python's, not PyTorch's. NumPy seeds a new generator through it.
ENTROPY: Target = (random, "_urandom")
#: Python's too. Each import of a new module starts at the first.
IMPORT: Target = (importlib.import_module("importlib._bootstrap"), "_find_and_load")
EXIT: Target = (os, "_exit")
DBM_MODULES = ("_dbm", "_gdbm")
CHECK_WITH: Target = (torch, "_check_with")
#: It gives the answer for which its caller raises ValueError.
VALIDATE_SAMPLE = _present(torch.distributions.distribution, "_all_true_or_runtime_assert")
CALL_MODULE: Target = (torch.nn.Module, "_call_impl")
DETECT_CAUSAL_MASK: Target = (torch.nn.modules.transformer, "_detect_is_causal_mask")
IS_LEFT_ALIGNED: Target = (torch, "_nested_tensor_from_mask_left_aligned")
NEST: Target = (torch, "_nested_tensor_from_mask")
#: The plain kernels of the optimizers that also have a fused one.
UNFUSED_STEPS: list[Target] = [
    (importlib.import_module(f"torch.optim.{name}"), f"_single_tensor_{name}")
    for name in ("adagrad", "adam", "sgd")
]
INFER_SIZE = _present(torch.nn.functional, "_infer_size")
PACKING: list[Target] = [
    *_present(torch, "_pack_padded_sequence", "_pad_packed_sequence"),
    *_present(torch._VF, "_pack_padded_sequence", "_pad_packed_sequence"),
    (torch._C._nn, "pad_sequence"),
    (rnn, "_packed_sequence_init_args"),
]
check = torch._check
ASSERTIONS = (torch._assert_async,)
ALL_TRUE = (torch._is_all_true, torch.Tensor._is_all_true)
#: The attributes in which a module keeps its members.
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
#: An optimizer's note that it has stepped, which only decides whether a scheduler warns.
HAS_STEPPED = "_opt_called"


def first_values_of(scaler: Any) -> dict[str, torch.Tensor]:
    """What a GradScaler gives its attributes at its first use."""
    if not scaler.is_enabled():
        return {}
    return {
        "_scale": torch.tensor(scaler._init_scale, dtype=torch.float32),
        "_growth_tracker": torch.tensor(scaler._init_growth_tracker, dtype=torch.int32),
    }


def any_overrides(kinds: set[Any]) -> bool:
    """Whether a call would go to the `__torch_function__` of one of these."""
    is_on = torch._C._is_torch_function_enabled()
    return is_on and any(kind.__torch_function__ is not NO_TORCH_FUNCTION for kind in kinds)


def backward_hooks(tensor: torch.Tensor) -> dict[Any, Any] | None:
    return getattr(tensor, "_backward_hooks", None)


def version_and_memory(tensor: torch.Tensor) -> tuple[int | None, int]:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_inference():
        return None, 0
    return tensor._version, tensor.data_ptr()


def global_module_hooks() -> list[Any]:
    """torch.export adds to these, and does not always take its hooks out when it is interrupted."""
    tables = vars(torch.nn.modules.module)
    return [
        table for name, table in tables.items() if name.startswith("_global_") and "hooks" in name
    ]


@contextlib.contextmanager
def scripts_as_written() -> Iterator[None]:
    before = torch._C._get_graph_executor_optimize()
    torch._C._set_graph_executor_optimize(False)
    try:
        yield
    finally:
        torch._C._set_graph_executor_optimize(before)


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """Unlike the public switch, this one works while the backends' flags are frozen."""
    before = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)


@contextlib.contextmanager
def through_the_dispatcher() -> Iterator[None]:
    """Custom operators may have a shortcut to their Python kernels, which no observer sees."""
    overloads = [each._opoverload for each in list(torch._library.custom_ops.OPDEFS.values())]
    shortcuts = [op for op in overloads if getattr(op, "_pyobj_dispatcher", None) is not None]
    try:
        for op in shortcuts:
            op._enable_pyobj_dispatch(False)
        yield
    finally:
        for op in shortcuts:
            op._enable_pyobj_dispatch(True)


# Autograd.

RUN_ENGINE: Target = (torch.autograd, "_engine_run_backward")
MAKE_GRADS: Target = (torch.autograd, "_make_grads")
CHECKPOINT_GENERATORS = _present(
    torch.utils.checkpoint,
    "_checkpoint_without_reentrant_generator",
    "_checkpoint_without_reentrant_generator_impl",
)
saved_tensors: Any = torch._C._FunctionBase.saved_tensors
keeping_version: Any = torch.autograd.grad_mode._unsafe_preserve_version_counter
without_forward_mode = functools.partial(forward_ad._set_fwd_grad_enabled, False)


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def saved_by(node: Any) -> list[torch.Tensor]:
    """The tensors that one of PyTorch's own autograd nodes holds for its backward."""
    found = []
    for name in (name for name in dir(node) if name.startswith("_saved_")):
        with contextlib.suppress(RuntimeError):  # The engine will raise it too, if it matters.
            found += pytree.tree_leaves(getattr(node, name))
    return [each for each in found if isinstance(each, torch.Tensor)]


# torch.autograd.functional.

FLAT_BASIS: Target = (functional, "_construct_standard_basis_for")
older_vmap = _vmap_internals._vmap
as_tuple = vars(functional)["_as_tuple"]
prepare_inputs = vars(functional)["_grad_preprocess"]
check_requires_grad = vars(functional)["_check_requires_grad"]
restore_tuples = vars(functional)["_tuple_postprocess"]

# torch.func.

GRAD_AND_VALUE: Target = (eager_transforms, "grad_and_value_impl")
VJP: Target = (eager_transforms, "_vjp_with_argnums")
JVP: Target = (eager_transforms, "_jvp_with_argnums")
BASIS_IN_CHUNKS: Target = (eager_transforms, "_chunked_standard_basis_for_")
FUNCTIONAL_CALL: Target = (stateless, "_functional_call")
FUNCTIONALIZE: Target = (eager_transforms, "_wrap_all_tensors_to_functional")
VMAP: Target = (apis, "vmap_impl")
vmap_impl = vmap.vmap_impl
jacrev = eager_transforms.jacrev
linearize = eager_transforms.linearize
choose_arguments = eager_transforms._slice_argnums
replace_arguments = eager_transforms._replace_args
wrap_argnums = eager_transforms._validate_and_wrap_argnums
check_tensor_outputs = eager_transforms.assert_non_empty_tensor_output

# TorchScript.

SCRIPT_CALLABLES = (torch._C.ScriptFunction, torch._C.ScriptMethod)


def is_script(model: Any) -> bool:
    return isinstance(model, torch.jit.ScriptModule | torch._C.ScriptFunction)


def compiled_module(module: torch.jit.ScriptModule) -> Any:
    return module._c


_tensor: Any = torch.Tensor
VERSION = "_version"
BOOKKEEPING = _tensor._version.__get__, _tensor._base.__get__


def bookkeeping_of(tensor: torch.Tensor) -> tuple[int, bool]:
    """What those two can tell."""
    return 0 if tensor.is_inference() else tensor._version, tensor._base is None


def mapped_inputs(in_dims: Any, args: tuple[Any, ...], func: Any) -> list[Any]:
    """What vmap cuts into samples. It raises vmap's own errors, and a library may replace it."""
    _, axes, leaves, _ = vmap._process_batched_inputs(in_dims, args, func)
    return [x for x, axis in zip(leaves, axes, strict=True) if axis is not None]
