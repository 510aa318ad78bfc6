#pragma once

#include <unordered_set>

#include "ir/graph.h"

namespace oge {

/// The forward values that the backward pass should compute again rather than keep. None of them is
/// a reshape. The `early` nodes of the gradient count as forward ones.
std::unordered_set<Expr> planRecomputation(const Program& program,
                                           const std::unordered_set<const Node*>& early);

}  // namespace oge
