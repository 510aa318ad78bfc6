#pragma once

#include <vector>

#include "ir/graph.h"

namespace oge {

/// All the nodes that `roots` depend on, those of nested blocks too, in order of id.
std::vector<const Node*> reachableNodes(const Exprs& roots);

}  // namespace oge
