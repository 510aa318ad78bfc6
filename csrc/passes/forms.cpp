#include "passes/forms.h"

#include <unordered_set>

#include "ir/rewriter.h"
#include "ir/walk.h"
#include "passes/bounds.h"
#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/pooling.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Where is slow only if its choices are many, and hard to predict.
bool choosesPerElement(const Node& n) {
  const Expr condition = n[0];
  return (condition.value()->varies & (kWithData | kAtRandom)) != 0 && condition.rank() > 0 &&
         !isAll(condition.size(-1), 1) && condition.rank() == n.result().rank();
}

/// Whether the relative error of the result is about that of the operands.
bool passesErrorOn(const Node& n) {
  return isOneOf(n, {&prim::add, &prim::subtract, &prim::multiply, &prim::divide, &prim::negate,
                     &prim::abs, &prim::maximum, &prim::minimum, &prim::where, &prim::cast,
                     &prim::reshape, &prim::expand, &prim::permute, &prim::slice, &prim::concat,
                     &prim::gather, &prim::gather_elements, &prim::sum, &prim::prod});
}

}  // namespace

Program maskTiles(const Program& program) {
  const std::vector<const Node*> nodes = reachableNodes(program.outputs);
  const auto spreads = [](const Node* n) { return n->op == &prim::max_pool_spread; };
  if (std::none_of(nodes.begin(), nodes.end(), spreads)) return program;
  return Rewriter([&](const Node& old, const Exprs& in) {
    return spreads(&old) ? spreadOverTiles(emitLike(old, in).front().node()) : Exprs{};
  })(program);
}

Program multiplyByMasks(const Program& program) {
  const std::vector<const Node*> nodes = reachableNodes(program.outputs);
  const auto isCandidate = [](const Node* n) {
    return n->op == &prim::where && n->origin->gradient && isFloating(n->result().dtype()) &&
           choosesPerElement(*n);
  };
  if (std::none_of(nodes.begin(), nodes.end(), isCandidate)) return program;
  Bounds bounds;
  for (const Node* node : nodes) bounds.add(*node);
  return Rewriter([&](const Node& old, const Exprs& in) -> Exprs {
    if (!isCandidate(&old) || !bounds.isFinite(old[1]) || !bounds.isFinite(old[2])) return {};
    const auto kept = [](Expr x, Expr keep) { return isAll(x, 0) ? x : x * cast(keep, x.dtype()); };
    return {kept(in[1], in[0]) + kept(in[2], ~in[0])};
  })(program);
}

Program sharpenSigmoids(const Program& program) {
  const std::vector<const Node*> nodes = reachableNodes(program.outputs);
  std::unordered_set<Expr> magnified;
  // The operands of such softplus nodes. Their gradient is a sigmoid, and is divided as they are.
  std::unordered_set<Expr> softened;
  for (auto it = nodes.rbegin(); it != nodes.rend(); ++it) {
    const Node& n = **it;
    if (n.op == &prim::divide) magnified.insert(n[1]);
    if (n.op == &prim::log || n.op == &prim::log1p || n.op == &prim::sqrt || n.op == &prim::pow) {
      magnified.insert(n[0]);
    }
    if (!magnified.contains(n.result())) continue;
    if (passesErrorOn(n)) magnified.insert(n.inputs.begin(), n.inputs.end());
    if (n.op == &prim::softplus) softened.insert(n[0]);
  }
  const auto needsIt = [&](const Node* n) {
    return n->op == &prim::sigmoid &&
           (magnified.contains(n->result()) || softened.contains((*n)[0]));
  };
  if (std::none_of(nodes.begin(), nodes.end(), needsIt)) return program;
  return Rewriter([&](const Node& old, const Exprs& in) {
    return needsIt(&old) ? Exprs{1 / (1 + exp(-in[0]))} : Exprs{};
  })(program);
}

}  // namespace oge
