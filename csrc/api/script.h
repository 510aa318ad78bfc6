#pragma once

#include "onnx_grad_ext/onnx_grad_ext.h"

namespace oge {

/// Rewrites a graph that returns `results` tensors and then its tensor inputs, into one that
/// returns only the results. Null if it needs no rewriting. One that writes to an input is refused.
std::shared_ptr<torch::jit::Graph> rewriteIfPure(const std::shared_ptr<torch::jit::Graph>& graph,
                                                 const onnx_grad_ext::Inputs& inputs,
                                                 size_t results);

}  // namespace oge
