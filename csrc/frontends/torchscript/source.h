#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <string>
#include <vector>

namespace oge::script {

/// The user's line for a node, as "model.py:41:  y = self.head(x)". `stack` is the node, then the
/// calls that led to it. Lines in PyTorch's own files are passed over; if all are such, it is
/// empty.
std::string locate(const std::vector<const torch::jit::Node*>& stack);

}  // namespace oge::script
