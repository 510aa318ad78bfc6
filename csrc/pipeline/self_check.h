#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ir/leaves.h"

namespace oge {

/// An output that differs from eager PyTorch's by more than rounding explains.
struct Mismatch {
  size_t output = 0;
  /// As in "by 0.5, where the largest value is 2".
  std::string extent;
};

/// Evaluates an optimised program, and compares it with what eager PyTorch gave for these inputs.
/// Outputs that depend on random numbers are skipped. For the others, `errors` gets the largest
/// difference as a share of the largest value.
std::optional<Mismatch> findMismatch(const Program& optimised,
                                     const std::vector<at::Tensor>& inputs,
                                     const std::vector<at::Tensor>& expected,
                                     std::map<size_t, double>* errors = nullptr);

/// Refuses if there is one.
void checkAgainstEager(const Program& optimised, const std::vector<at::Tensor>& inputs,
                       const std::vector<at::Tensor>& expected);

}  // namespace oge
