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

/// Whether the axes of `from`, but for the last few, are known to broadcast to those of `to`.
bool fitsInto(const Shape& from, const Shape& to, size_t ignored = 0) {
  for (size_t back = ignored + 1; back <= from.size(); ++back) {
    const Expr size = from[from.size() - back];
    if (size != to[to.size() - back] && !isAll(size, 1)) return false;
  }
  return true;
}

/// A loop may take no step just because its body would fail, as x[0] does for an empty x, and x * y
/// for sizes that do not fit. So only what cannot fail may run before such a loop.
bool cannotFail(const Node& old, Rewriter& outside) {
  Node n = old;
  n.inputs = outside(old.inputs);
  const Shape shape = outside(old.result().shape());
  const auto allInputs = [&](const auto& holds) { return std::ranges::all_of(n.inputs, holds); };
  const auto allAtLeast = [](const Shape& sizes, int64_t least) {
    return std::ranges::all_of(sizes, [&](Expr size) { return provablyAtLeast(size, least); });
  };
  if (isOneOf(n, {&prim::divide, &prim::remainder}) && !isFloating(n[0].dtype()) &&
      n[1].integer().value_or(0) == 0) {
    return false;
  }
  if (n.op->elementwise) return allInputs([&](Expr x) { return fitsInto(x.shape(), shape); });
  if (n.op == &prim::slice) {
    const Expr last = n[1] + (n[2] - 1) * n.integer("step");
    return allAtLeast({n[1], n[2]}, 0) && provablyAtLeast(n[0].size(n.integer("axis")), last + 1);
  }
  if (n.op == &prim::conv) {
    return n[0].size(1) == n[1].size(1) * n.integer("groups") &&
           allAtLeast({shape.begin() + 2, shape.end()}, 1);
  }
  if (n.op == &prim::matmul) {
    return n[0].size(-1) == n[1].size(-2) &&
           allInputs([&](Expr x) { return fitsInto(x.shape(), shape, 2); });
  }
  if (n.op == &prim::concat) {
    const int64_t axis = n.integer("axis");
    return allInputs([&](Expr x) { return withSize(x.shape(), axis, shape[axis]) == shape; });
  }
  if (n.op == &prim::reshape) return numel(n[0].shape()) == numel(shape) && allAtLeast(shape, 0);
  if (n.op == &prim::expand) return fitsInto(n[0].shape(), shape) && allAtLeast(shape, 0);
  if (n.op == &prim::iota) return allAtLeast(shape, 0);
  return isOneOf(n, {&prim::permute, &prim::flip, &prim::sum, &prim::cumsum, &prim::softmax});
}

/// What comes from weights alone has fixed sizes, so only its values can make it fail.
bool isStoredAndSafe(const Node& n) {
  const bool dividesIntegers =
      isOneOf(n, {&prim::divide, &prim::remainder, &prim::size_quotient}) &&
      !isFloating(n[0].dtype());
  return isStored(n.result()) && !dividesIntegers && !isOneOf(n, {&prim::check, &prim::look_up});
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
      if (!runs && !isStoredAndSafe(*node) &&
          !(std::ranges::all_of(node->result().shape(), isKnown) && cannotFail(*node, outside))) {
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
