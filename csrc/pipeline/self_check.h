#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "ir/leaves.h"

namespace oge {

/// Evaluates an optimised program on the example, and refuses if it differs from what eager PyTorch
/// gave by more than rounding explains. Outputs that depend on random numbers are skipped.
void checkAgainstEager(const Program& optimised, const std::vector<at::Tensor>& inputs,
                       const std::vector<at::Tensor>& expected);

}  // namespace oge
