#include "ir/walk.h"

#include <algorithm>
#include <queue>
#include <utility>

namespace oge {
namespace {

/// A node depends only on earlier ones. Going from the latest back, it is therefore reached by all
/// its users before its turn, and no set of the nodes seen is needed.
std::vector<const Node*> walk(const Exprs& roots, const std::function<bool(Expr)>& follow,
                              bool intoBlocks) {
  std::vector<const Node*> nodes;
  std::priority_queue<std::pair<int64_t, const Node*>> waiting;
  const auto visit = [&](const Exprs& values) {
    for (const Expr x : values) {
      if (follow(x)) waiting.emplace(x.node().id, &x.node());
    }
  };
  visit(roots);
  while (!waiting.empty()) {
    const Node* node = waiting.top().second;
    waiting.pop();
    if (!nodes.empty() && nodes.back() == node) continue;
    expect(nodes.empty() || node->id < nodes.back()->id, "a node depends only on earlier ones");
    nodes.push_back(node);
    visit(node->inputs);
    for (const Block* block : node->blocks) visit(intoBlocks ? block->results : block->captures);
  }
  std::ranges::reverse(nodes);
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
