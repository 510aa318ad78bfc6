#pragma once

#include <unordered_set>

#include "ir/graph.h"

namespace oge {

/// The nodes of the gradient that should run with the forward pass. They need no cotangent, and
/// what they give is smaller than what would be kept for them: GELU's slope is one tensor, and is
/// made of two.
std::unordered_set<const Node*> earlySlopes(const Program& program);

}  // namespace oge
