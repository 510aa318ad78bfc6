#include "passes/hoist.h"

#include <algorithm>
#include <unordered_set>

#include "ir/rewriter.h"
#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/control_nodes.h"
#include "primitives/convolution.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Each round takes a value out of one loop.
constexpr int kMostRounds = 3;

/// A loop may take no step just because its body would fail, as x[0] does for an empty x.
bool isSafeAhead(const Node& old, Rewriter& outside) {
  Node n = old;
  n.inputs = outside(old.inputs);
  if (isOneOf(n, {&prim::divide, &prim::remainder}))
    return isFloating(n[0].dtype()) || n[1].integer();
  if (n.op == &prim::slice) {
    return provablyAtLeast(n[1], 0) &&
           provablyAtLeast(n[0].size(n.integer("axis")), n[1] + n[2] * n.integer("step"));
  }
  if (n.op == &prim::conv) {
    return std::ranges::all_of(spatialSizes(n.result()),
                               [](Expr size) { return provablyAtLeast(size, 1); });
  }
  if (n.op == &prim::reshape) return numel(n[0].shape()) == numel(n.result().shape());
  if (n.op == &prim::expand) {
    return std::ranges::all_of(n.inputsFrom(1), [](Expr size) { return provablyAtLeast(size, 0); });
  }
  return n.op->elementwise ||
         isOneOf(n, {&prim::permute, &prim::flip, &prim::concat, &prim::iota, &prim::matmul,
                     &prim::sum, &prim::cumsum, &prim::softmax});
}

class Hoist {
 public:
  Rewriter rewriter{[this](const Node& old, const Exprs&) {
    if (old.op == &prim::loop) ahead(LoopView(old));
    return Exprs{};
  }};
  bool changed = false;

 private:
  /// Builds them outside, where the builder finds them when the body is copied. What comes from
  /// weights alone stays, since runtimes compute it when they load the file.
  void ahead(const LoopView& loop) {
    const Block& body = loop.body();
    const bool runs = loop.proceed().integer() == 1 && provablyAtLeast(loop.count(), 1);
    std::unordered_set<Expr> shared(body.captures.begin(), body.captures.end());
    Rewriter outside;
    for (const Expr x : body.captures) outside.substitute(x, rewriter(x));
    const auto isShared = [&](Expr x) { return shared.contains(x); };
    const auto isKnown = [&](Expr size) { return !isInside(size, body); };
    for (const Node* node : schedule(body.results, &body)) {
      if (node->inputs.empty() || !node->blocks.empty() || node->op->unique ||
          !std::ranges::all_of(node->inputs, isShared)) {
        continue;
      }
      if (!runs && !(isStored(node->result()) && !isOneOf(*node, {&prim::check, &prim::look_up})) &&
          !(std::ranges::all_of(node->result().shape(), isKnown) && isSafeAhead(*node, outside))) {
        continue;
      }
      shared.insert(node->outputs.begin(), node->outputs.end());
      if (isStored(node->result())) continue;
      outside(node->outputs);
      changed = true;
    }
  }
};

}  // namespace

Program hoistInvariants(const Program& program) {
  const auto isLoop = [](const Node* node) { return node->op == &prim::loop; };
  if (std::ranges::none_of(reachableNodes(program.outputs), isLoop)) return program;
  Program current = program;
  for (int round = 0; round < kMostRounds; ++round) {
    Hoist hoist;
    current = hoist.rewriter(current);
    if (!hoist.changed) break;
  }
  return current;
}

}  // namespace oge
