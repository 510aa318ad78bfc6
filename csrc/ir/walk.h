#pragma once

#include <functional>
#include <vector>

#include "ir/graph.h"

namespace oge {

/// The nodes that `roots` depend on by way of values that `follow` accepts, in order of id. Nested
/// blocks are not entered.
std::vector<const Node*> nodesBehind(const Exprs& roots, const std::function<bool(Expr)>& follow);

/// All the nodes that `roots` depend on, those of nested blocks too, in order of id.
std::vector<const Node*> reachableNodes(const Exprs& roots);

}  // namespace oge
