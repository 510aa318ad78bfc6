#include "passes/algorithms/shortcut.h"

#include <algorithm>

#include "ir/walk.h"
#include "passes/algorithms/body.h"
#include "primitives/all.h"
#include "primitives/branching.h"
#include "primitives/control_nodes.h"
#include "primitives/guards.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// The tensors that only a fallback needs, and what is computed from them.
std::unordered_set<const Node*> fallbackNodes(const Program& program) {
  const std::unordered_set<const Node*> live = allLiveNodes(program);
  std::unordered_set<const Node*> nodes;
  const auto isFallback = [&](Expr x) { return nodes.contains(&x.node()); };
  for (const Node* node : reachableNodes(program.outputs)) {
    if (live.contains(node) || (node->inputs.empty() && !node->op->unique)) continue;
    if (!isSizeLike(node->result()) || std::ranges::any_of(node->dependencies(), isFallback)) {
      nodes.insert(node);
    }
  }
  return nodes;
}

}  // namespace

const Primitive prim::shortcut{.name = "shortcut", .elementwise = true, .infer = inferBroadcast};

Expr shortcut(Expr fast, Expr plain) { return emit(prim::shortcut, {fast, plain}); }

Program guardShortcuts(const Program& program) {
  const auto isShortcut = [](const Node* node) { return node->op == &prim::shortcut; };
  if (std::ranges::none_of(reachableNodes(program.outputs), isShortcut)) return program;
  const std::unordered_set<const Node*> fallback = fallbackNodes(program);
  // Otherwise the builder would find the fallback's nodes outside the branch.
  Builder::current().forgetAllBut({});
  Rewriter rewriter([&](const Node& old, const Exprs& inputs) -> Exprs {
    if (fallback.contains(&old)) return old.outputs;
    if (!isShortcut(&old)) return {};
    const Shape shape = rewriter(old.result().shape());
    const auto plain = [&] {
      Rewriter inside([&](const Node& node, const Exprs& operands) {
        if (fallback.contains(&node)) return isShortcut(&node) ? Exprs{operands[1]} : Exprs{};
        const bool isOutside = !isInside(node.result(), *old.block) || node.block == old.block;
        return isOutside ? rewriter(node.outputs) : Exprs{};
      });
      return Exprs{expand(inside(old[1]), shape)};
    };
    const Expr fast = expand(inputs[0], shape);
    return branch(
        onlyForSpeed(allFinite(inputs[0])), [&] { return Exprs{fast}; }, plain);
  });
  return rewriter(program);
}

}  // namespace oge
