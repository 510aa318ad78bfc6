// Runs TorchScript as libtorch does, on the CPU and with the real autograd engine, for the
// self-check.
#pragma once

#include "onnx_grad_ext/onnx_grad_ext.h"

namespace oge {

/// The tensors and numbers in the result, as tensors. The inputs are dealt out to the arguments as
/// importMethod does it. Nothing that is given is changed. Throws ExampleError if the script fails.
/// With several calls, the result is that of the last.
onnx_grad_ext::Tensors runEagerly(const torch::jit::Module& module, const std::string& method,
                                  const onnx_grad_ext::Tensors& inputs, int calls = 1);
onnx_grad_ext::Tensors runEagerly(const std::shared_ptr<torch::jit::Graph>& graph,
                                  const onnx_grad_ext::Tensors& inputs);

}  // namespace oge
