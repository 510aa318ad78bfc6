// Rules for operators of your own. They apply to every later export in the process.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <string>
#include <vector>

#include "onnx_grad_ext/macros.h"

namespace onnx_grad_ext {

/// An operator's arguments, in the order of its schema, with defaults filled in.
using Arguments = std::vector<c10::IValue>;

/// Computes an operator's results with other operators. C++ reads sizes as plain numbers, so it
/// must not use those of dynamic axes.
using Decomposition = std::function<std::vector<at::Tensor>(const Arguments& arguments)>;

/// From one gradient for each result, computes one for each tensor among the arguments. An
/// undefined tensor stands for zero.
using Gradient = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>& gradients,
                                                       const std::vector<at::Tensor>& results,
                                                       const Arguments& arguments)>;

/// `name` is "library::op" for all overloads, or "library::op.overload". The operator must return
/// new tensors and change no argument. An empty function removes the rule.
ONNX_GRAD_EXT_API void registerDecomposition(const std::string& name, Decomposition decomposition);
ONNX_GRAD_EXT_API void registerGradient(const std::string& name, Gradient gradient);

}  // namespace onnx_grad_ext
