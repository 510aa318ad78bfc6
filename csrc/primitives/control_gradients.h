// The gradients of branches and loops. Each builds its block again, and differentiates the copy.
#pragma once

#include <vector>

#include "primitives/control_nodes.h"

namespace oge {

Exprs pullBackBranch(const Node& node, const Exprs& g, const std::vector<bool>& wanted);
/// Time and memory are linear in the number of steps.
Exprs pullBackLoop(const Node& node, const Exprs& g, const std::vector<bool>& wanted);

/// The random numbers that a block itself draws on the way to `results`.
Exprs drawsOf(const Exprs& results, const Block& block);
/// Whether the shape of x is the same in every run of the block.
bool hasOuterShape(Expr x, const Block& block);

}  // namespace oge
