#include "primitives/pooling.h"
#include "passes/simplify/rules.h"
#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {

Expr maskBeforeSpreading(const Node& node, const Usage& usage) {
  if (node.op != &prim::where || !isAll(node[1], 0)) return {};
  const Expr dropped = node[0], spread = node[2];
  if (!dropped.is(prim::less_equal) || !spread.is(prim::max_pool_spread) || !usage.single(spread)) {
    return {};
  }
  const Expr g = spread.node()[0], x = spread.node()[1], bound = dropped.node()[1];
  if (dropped.node()[0] != x || bound.rank() > 0) return {};
  // A gradient lands only where x is its window's maximum.
  const Expr largest = emit(prim::max_pool, {x}, spread.node().attributes);
  return emitLike(spread.node(), {where(largest <= bound, 0, g), x}).front();
}

Expr sumBeforeSpreading(const Node& node, const Usage& /*usage*/) {
  if (node.op != &prim::sum || !node[0].is(prim::max_pool_spread) ||
      !std::ranges::includes(node.integers("axes"), spatialAxes(node[0]))) {
    return {};
  }
  return emitLike(node, {node[0].node()[0]}).front();
}

}  // namespace oge
