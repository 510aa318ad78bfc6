// The first and the last of these passes. Between them, a Jacobian's seed is a node of its own:
//
//     enter_map(cast(iota(n)[:, None] == iota(n)), level)    is    cast(one_hot(level))
#include "passes/algorithms/algorithms.h"
#include "passes/algorithms/linear.h"
#include "passes/simplify/rules.h"
#include "primitives/all.h"
#include "primitives/map.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

bool isSimple(const Node& node) {
  return !node.inputs.empty() && node.outputs.size() == 1 && node.blocks.empty();
}

/// The Hessian of a scalar has a map over that one number.
Expr acrossOneSample(const Node& crossing, Expr x) {
  Shape shape = x.shape();
  if (crossing.op == &prim::enter_map) {
    shape.erase(shape.begin());
  } else if (crossing.integer("sum") == 0) {
    shape.insert(shape.begin(), 1);
  }
  return reshapedPlainly(x, shape);
}

/// A dot product with a seed reads the diagonal, which later passes know as a sum.
bool isDotWithSeed(const Node& n, const Exprs& inputs) {
  const auto isHot = [](Expr x) {
    return unreshaped(x).is(prim::cast) && unreshaped(x).node()[0].is(prim::one_hot);
  };
  return n.op == &prim::matmul && n.result().shape() == Shape{1, 1} &&
         n[0].size(1) == n[1].size(0) && (isHot(inputs[0]) || isHot(inputs[1]));
}

}  // namespace

Exprs findSeeds(const Exprs& results) {
  if (Body(results).levels().empty()) return results;
  Rewriter rewriter([](const Node& old, const Exprs& inputs) -> Exprs {
    if (!isSimple(old)) return {};
    const bool crosses = isOneOf(old, {&prim::enter_map, &prim::exit_map});
    if (crosses && isAll(sampleCount(inputs[1]), 1)) return {acrossOneSample(old, inputs[0])};
    if (isDotWithSeed(old, inputs)) {
      return {sum(inputs[0] * reshapedPlainly(inputs[1], inputs[0].shape()), {1}, true)};
    }
    return {old.op == &prim::enter_map ? sampleOf(inputs[0], inputs[1]) : plainForm(old, inputs)};
  });
  return rebuilt(results, rewriter);
}

Exprs spellOutSeeds(const Exprs& results) {
  if (Body(results).levels().empty()) return results;
  // Batching merges the samples with rows, after which a seed that all rows share is not seen.
  const Usage usage(Program{{}, results, {}});
  Rewriter rewriter([&](const Node& old, const Exprs& inputs) -> Exprs {
    if (!isSimple(old)) return {};
    const Expr x = emitLike(old, inputs).front();
    if (x.is(prim::one_hot)) return prim::one_hot.expand(x.node());
    const bool isMapped = !x.value()->levels.empty() && isSimple(x.node());
    const Expr smaller = isMapped ? sinkExpand(x.node(), usage) : Expr();
    return {smaller && smaller.shape() == x.shape() ? smaller : x};
  });
  return rebuilt(results, rewriter);
}

}  // namespace oge
