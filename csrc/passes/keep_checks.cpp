#include "passes/keep_checks.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "primitives/all.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

bool isCheck(const Node& node) { return isOneOf(node, {&prim::check, &prim::look_up}); }

/// A bool scalar that is true, but only once the checks of x's node have passed.
Expr passed(Expr x) {
  const Node& node = x.node();
  if (node.op == &prim::check) {
    return emit(prim::check, {node[1], node[1]}, {{"message", node.text("message")}});
  }
  // No optimiser can tell that this is always true.
  return roughSum(cast(isComplex(x.dtype()) ? ne(x, 0) : cast(x, DType::Bool), DType::Float),
                  allAxes(x)) >= 0;
}

std::unordered_set<Expr> valuesNeededBy(const Exprs& results,
                                        const std::vector<const Node*>& nodes) {
  std::unordered_set<Expr> needed(results.begin(), results.end());
  for (const Node* node : nodes) {
    for (const Expr x : node->dependencies()) needed.insert(x);
  }
  return needed;
}

}  // namespace

bool holdsCheck(const Node* node) {
  return isCheck(*node) || std::ranges::any_of(node->blocks, [](const Block* block) {
           return std::ranges::any_of(schedule(block->results, block), holdsCheck);
         });
}

Exprs keepChecks(const Block& block, const Exprs& results, Rewriter& rewriter) {
  Exprs fresh = rewriter(results);
  const std::vector<const Node*> nodes = schedule(results, &block);
  const auto mayCheck = [](const Node* node) { return isCheck(*node) || !node->blocks.empty(); };
  if (fresh == results || std::ranges::none_of(nodes, mayCheck)) return fresh;

  const auto before = valuesNeededBy(results, nodes);
  const auto after = valuesNeededBy(fresh, schedule(fresh, Builder::current().block()));
  // For an old value, whether the checks behind it that the pass has lost have passed.
  std::unordered_map<Expr, Expr> lost;
  for (const Node* node : nodes) {
    const OriginScope origin(*node);
    Expr inherited;
    const auto both = [](Expr a, Expr b) { return a ? a & b : b; };
    for (const Expr x : node->dependencies()) {
      if (const auto found = lost.find(x); found != lost.end()) {
        inherited = both(inherited, found->second);
      }
    }
    for (const Expr old : node->outputs) {
      const Expr x = mayCheck(node) && before.contains(old) ? rewriter(old) : Expr();
      if (x && !after.contains(x) && holdsCheck(&x.node())) {
        lost[old] = both(inherited, passed(x));
      } else if (inherited) {
        lost[old] = inherited;
      }
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (const auto found = lost.find(results[i]); found != lost.end()) {
      fresh[i] = checked(fresh[i], found->second, "an earlier check has failed");
    }
  }
  return fresh;
}

}  // namespace oge
