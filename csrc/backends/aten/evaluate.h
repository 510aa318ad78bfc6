#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "ir/graph.h"

namespace oge {

/// Runs an optimised program in libtorch, without autograd, on `device`. With `inDouble`, every
/// floating value is computed in float64, which shows how much of a difference is rounding.
std::vector<at::Tensor> evaluate(const Program& program, const std::vector<at::Tensor>& inputs,
                                 at::Device device = at::kCPU, bool inDouble = false);

}  // namespace oge
