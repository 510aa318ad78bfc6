"""With `pytest -p stand_in_gpu`, "cuda" computes on the CPU, through PyTorch's branches for CUDA.

It needs a CUDA build of PyTorch, and the library that the C++ tests build from device.cpp. It is no
GPU: see docs/installing.md.
"""

import ctypes
import os
import warnings
from pathlib import Path

import torch
import torch._dynamo

aten = torch.ops.aten


def _gates(from_input, from_hidden, input_bias, hidden_bias, count):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    return from_input.chunk(count, 1), from_hidden.chunk(count, 1)


# The kernels below exist only for CUDA. What their workspace holds is their own affair.


def _lstm(gates, c):
    write, keep, fresh, show = gates.chunk(4, 1)
    c = keep.sigmoid() * c + write.sigmoid() * fresh.tanh()
    return show.sigmoid() * c.tanh(), c


def _fused_lstm(from_input, from_hidden, c, input_bias=None, hidden_bias=None):
    (a,), (b,) = _gates(from_input, from_hidden, input_bias, hidden_bias, 1)
    return *_lstm(a + b, c), a + b


def _fused_lstm_backward(to_h, to_c, c, next_c, gates, has_bias):
    to_gates, _, to_c, _, _ = aten._thnn_differentiable_lstm_cell_backward(
        to_h, to_c, gates, torch.zeros_like(gates), None, None, c, next_c
    )
    return to_gates, to_c, to_gates.sum(0) if has_bias else None


def _fused_gru(from_input, from_hidden, h, input_bias=None, hidden_bias=None):
    a, b = _gates(from_input, from_hidden, input_bias, hidden_bias, 3)
    reset, keep = a[0] + b[0], a[1] + b[1]
    fresh = torch.tanh(a[2] + reset.sigmoid() * b[2])
    return torch.lerp(fresh, h, keep.sigmoid()), torch.cat([reset, keep, a[2], b[2], h], 1)


def _fused_gru_backward(to_h, workspace, has_bias):
    width = to_h.shape[1]
    from_input, last, h = workspace.split([3 * width, width, width], 1)
    from_hidden = torch.nn.functional.pad(last, (2 * width, 0))
    *found, _, _ = aten._thnn_differentiable_gru_cell_backward(
        to_h, from_input, from_hidden, h, None, None
    )
    return *found, *(x.sum(0) if has_bias else None for x in found[:2])


def _widening(name):
    """The CPU's softmax cannot read float16 and write float32."""

    def forward(x, dim, to_float):
        return getattr(aten, name)(
            x.to("cpu", torch.float if to_float else None), dim, False
        ).cuda()

    def backward(g, y, dim, dtype):
        return getattr(aten, f"{name}_backward_data")(g.cpu(), y.cpu(), dim, y.dtype).to(
            g.device, dtype
        )

    return {name: forward, f"{name}_backward_data": backward}


_KERNELS = {
    "_thnn_fused_lstm_cell": _fused_lstm,
    "_thnn_fused_lstm_cell_backward_impl": _fused_lstm_backward,
    "_thnn_fused_gru_cell": _fused_gru,
    "_thnn_fused_gru_cell_backward": _fused_gru_backward,
    **_widening("_softmax"),
    **_widening("_log_softmax"),
}

# What the functions of torch.cuda answer.
_ANSWERS = {
    True: "is_available is_initialized is_bf16_supported",
    False: "is_current_stream_capturing",
    None: "_lazy_init synchronize manual_seed_all set_rng_state set_rng_state_all",
}


def _attach():
    # Dynamo lists torch.cuda's functions once, and would take the replacements for unknown ones.
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    built = Path(os.environ.get("ONNX_GRAD_EXT_BUILD_DIR", "build/venv"), "tests/cpp")
    ctypes.CDLL(str(built.resolve() / "libstand_in_gpu.so")).attachStandInGpu()
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in _KERNELS.items():
        library.impl(name, kernel, "CUDA", allow_override=True)

    answers = {name: answer for answer, names in _ANSWERS.items() for name in names.split()}
    answers |= dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0)
    answers |= {"device_count": 1, "get_rng_state_all": []}
    answers["get_rng_state"] = torch.zeros(1, dtype=torch.uint8)
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda._initialized = True
    torch.backends.cudnn.enabled = False
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda self: None
    return library


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Of each kernel that is replaced.
    _library = _attach()
