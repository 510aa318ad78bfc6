#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "ir/graph.h"

namespace oge {

/// A run-time check of the program has failed, as it would in the file.
class FailedCheck : public Refusal {
 public:
  using Refusal::Refusal;
};

/// Runs an optimised program in libtorch, without autograd, on `device`. With `inDouble`, every
/// floating value is computed in float64, which shows how much of a difference is rounding.
/// `change`, if given, is applied to each weight, perhaps once for each use.
std::vector<at::Tensor> evaluate(const Program& program, const std::vector<at::Tensor>& inputs,
                                 at::Device device = at::kCPU, bool inDouble = false,
                                 const std::function<at::Tensor(const at::Tensor&)>& change = {});

}  // namespace oge
