#include "backends/onnx/recompute.h"

#include <algorithm>
#include <unordered_map>

#include "backends/onnx/lowerings/common.h"
#include "backends/onnx/recompute_plan.h"
#include "backends/onnx/slopes.h"
#include "ir/leaves.h"
#include "ir/rewriter.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// The operand of a Reshape that changes nothing.
///
/// ONNX Runtime holds on to a dead tensor until it can put another of the same inferred shape
/// there, which for a forward one is often its cotangent. A -1 hides a dynamic size from that
/// inference.
Ints sameSizes(Expr x) {
  Ints sizes;
  for (const Expr size : x.shape()) sizes.push_back(size.integer().value_or(-1));
  const bool determined =
      std::count_if(sizes.begin(), sizes.end(), [](int64_t size) { return size < 1; }) == 1;
  return determined ? sizes : Ints(sizes.size(), 0);
}

/// (x): x under another name, so that neither the builder nor a runtime merges what is computed
/// from it with the first computation. Runtimes drop an Identity. A Reshape stays, and copies
/// nothing.
const Primitive alias = {
    .name = "alias",
    .infer = inferSame,
};

bool canAlias(Expr x) { return !isStored(x) && x.rank() > 0; }

}  // namespace

Program recomputeCheapValues(const Program& legalised) {
  const std::unordered_set<const Node*> early = earlySlopes(legalised);
  const std::unordered_set<Expr> planned = planRecomputation(legalised, early);
  if (planned.empty()) return legalised;
  std::unordered_map<Expr, Expr> copies;
  const auto readCopies = [&](const Node& old, Exprs inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (const auto found = copies.find(old[i]); found != copies.end()) inputs[i] = found->second;
    }
    return inputs;
  };
  const Block* root = Builder::current().root();
  return Rewriter([&](const Node& old, const Exprs& inputs) -> Exprs {
    if (!old.blocks.empty() || old.inputs.empty()) return {};
    Exprs operands = readCopies(old, inputs);
    if (old.origin->gradient && !early.contains(&old))
      return operands == inputs ? Exprs{} : emitLike(old, operands);
    if (old.block != root || !planned.contains(beforeReshapes(old.result()))) return {};

    Origin backwards = *old.origin;
    backwards.gradient = true;
    const OriginScope origin(std::move(backwards));
    const auto kept = std::find_if(operands.begin(), operands.end(), canAlias);
    if (operands == inputs && kept != operands.end()) *kept = emit(alias, {*kept});
    if (operands != inputs) copies[old.result()] = emitLike(old, operands).front();
    return {};
  })(legalised);
}

void lowerAlias(Lowerings& table) {
  table[&alias] = {
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        return {out.node("Reshape", {n[0], integerVector(sameSizes(n[0]))})};
      },
  };
}

}  // namespace oge
