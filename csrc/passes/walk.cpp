#include "passes/walk.h"

#include <algorithm>
#include <unordered_set>

namespace oge {

std::vector<const Node*> reachableNodes(const Exprs& roots) {
  std::vector<const Node*> nodes;
  std::unordered_set<const Node*> seen;
  const auto visit = [&](const Exprs& values) {
    for (const Expr x : values) {
      if (seen.insert(&x.node()).second) nodes.push_back(&x.node());
    }
  };
  visit(roots);
  for (size_t next = 0; next < nodes.size(); ++next) {  // NOLINT(modernize-loop-convert): it grows.
    const Node* node = nodes[next];
    visit(node->inputs);
    for (const Block* block : node->blocks) visit(block->results);
  }
  std::sort(nodes.begin(), nodes.end(), [](const Node* a, const Node* b) { return a->id < b->id; });
  return nodes;
}

}  // namespace oge
