#include "passes/simplify/simplify.h"

#include <algorithm>

#include "ir/rewriter.h"
#include "ir/walk.h"
#include "passes/keep_checks.h"
#include "passes/simplify/rules.h"
#include "primitives/movement.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

/// Each pass leaves a right program, so stopping early only loses speed.
constexpr int kMostPasses = 6;

std::pair<int64_t, int64_t> pairOf(Expr a, Expr b) {
  return {std::min(a.node().id, b.node().id), std::max(a.node().id, b.node().id)};
}

/// Sizes can be equal without the builder seeing it. Then the old form stays.
bool canReplace(Expr old, Expr better) {
  return better && better.dtype() == old.dtype() && better.shape() == old.shape();
}

}  // namespace

Usage::Usage(const Program& program) {
  const std::vector<const Node*> nodes = reachableNodes(program.outputs);
  for (const Expr x : program.outputs) ++before_[x];
  for (const Node* node : nodes) {
    for (const Expr x : node->inputs) ++before_[x];
    if (node->op == &prim::add) added_.insert(node->inputs.begin(), node->inputs.end());
    for (const Block* block : node->blocks) {
      for (const Expr x : block->results) ++before_[x];
    }
  }
  for (const Node* node : nodes) {
    for (size_t i = 0; i < 2 && node->op == &prim::multiply; ++i) {
      const Expr inner = (*node)[i];
      if (!inner.is(prim::multiply) || before_[inner] != 1) continue;
      for (const Expr factor : inner.node().inputs) ++pairs_[pairOf(factor, (*node)[1 - i])];
    }
  }
}

void Usage::inherit(Expr old, Expr fresh) { after_[fresh] += before_[old]; }

bool Usage::single(Expr x) const {
  const auto found = after_.find(x);
  return x.node().block == Builder::current().block() &&
         (found == after_.end() || found->second <= 1);
}

bool Usage::isPartialSum(Expr old) const { return added_.contains(old) && before_.at(old) == 1; }

bool Usage::recurs(Expr a, Expr b) const {
  const auto found = pairs_.find(pairOf(a, b));
  return found != pairs_.end() && found->second > 1;
}

Expr tidied(Expr x, const Usage& usage) {
  const Node& node = x.node();
  if (node.inputs.empty() || node.outputs.size() != 1 || !node.blocks.empty()) return x;
  // A check fails whether or not the value that waits for it has elements.
  if (isOneOf(node, {&prim::check, &prim::look_up})) return x;
  // ONNX Runtime's optimiser mishandles tensors that it knows to be empty: it drops an Expand to 0.
  const auto isZero = [](Expr size) { return size.integer() == 0; };
  if (std::any_of(x.shape().begin(), x.shape().end(), isZero)) return zerosLike(x);
  for (const auto rule :
       {sinkExpand, mergeMovement, narrowWork, regroupArithmetic, maskBeforeSpreading,
        sumBeforeSpreading, scaleKernelInstead, spareScatteredZeros}) {
    if (const Expr better = rule(node, usage); canReplace(x, better)) return better;
  }
  return x;
}

Program simplify(const Program& program, bool legalised) {
  Program current = program;
  bool changed = true;
  for (int pass = 0; changed && pass < kMostPasses; ++pass) {
    changed = false;
    Usage usage(current);
    current = Rewriter(
        [&](const Node& old, const Exprs& inputs) -> Exprs {
          if (old.inputs.empty() || old.outputs.size() != 1 || !old.blocks.empty()) return {};
          const bool same = inputs == old.inputs && Builder::current().visible(old.result());
          const Expr rebuilt = same ? old.result() : emitLike(old, inputs).front();
          Expr x = rebuilt;
          const auto consider = [&](Expr better) { x = canReplace(x, better) ? better : x; };
          if (!usage.isPartialSum(old.result())) consider(joinPaddedTerms(x.node(), usage));
          if (!legalised) consider(indexByRows(x.node()));
          x = tidied(x, usage);
          changed = changed || x != rebuilt;
          usage.inherit(old.result(), x);
          return {x};
        },
        keepChecks)(current);
  }
  return current;
}

}  // namespace oge
