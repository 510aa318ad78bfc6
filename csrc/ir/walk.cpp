#include "ir/walk.h"

#include <algorithm>
#include <unordered_set>

namespace oge {
namespace {

std::vector<const Node*> walk(const Exprs& roots, const std::function<bool(Expr)>& follow,
                              bool intoBlocks) {
  std::vector<const Node*> nodes;
  std::unordered_set<const Node*> seen;
  const auto visit = [&](const Exprs& values) {
    for (const Expr x : values) {
      if (follow(x) && seen.insert(&x.node()).second) nodes.push_back(&x.node());
    }
  };
  visit(roots);
  for (size_t next = 0; next < nodes.size(); ++next) {  // NOLINT(modernize-loop-convert): it grows.
    const Node* node = nodes[next];
    visit(node->inputs);
    for (const Block* block : node->blocks) visit(intoBlocks ? block->results : block->captures);
  }
  std::sort(nodes.begin(), nodes.end(), [](const Node* a, const Node* b) { return a->id < b->id; });
  return nodes;
}

}  // namespace

std::vector<const Node*> nodesBehind(const Exprs& roots, const std::function<bool(Expr)>& follow) {
  return walk(roots, follow, false);
}

std::vector<const Node*> reachableNodes(const Exprs& roots) {
  const auto always = [](Expr) { return true; };
  return walk(roots, always, true);
}

}  // namespace oge
