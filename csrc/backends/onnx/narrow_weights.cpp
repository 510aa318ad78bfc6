#include "backends/onnx/narrow_weights.h"

#include <algorithm>
#include <unordered_map>

#include "backends/onnx/after.h"
#include "ir/estimate.h"
#include "ir/leaves.h"
#include "ir/rewriter.h"
#include "ir/walk.h"
#include "primitives/movement.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Smaller floats are not worth the time.
constexpr double kLeastBytes = 128 << 10;

/// For each stored value, the largest stored integers that it is computed from.
std::unordered_map<Expr, Expr> findCodes(const Program& program, Estimate& estimate) {
  std::unordered_map<Expr, Expr> codes;
  for (const Node* node : reachableNodes(program.outputs)) {
    const Expr x = node->result();
    if (!isStored(x) || x.rank() == 0) continue;
    // Positions are in int64, and the work on those, such as sorting, should be folded at load.
    const bool isNarrow = isInteger(x.dtype()) && x.dtype() != DType::Int64;
    if (node->inputs.empty() && node->payload && isNarrow) codes[x] = x;
    for (const Expr operand : node->inputs) {
      const auto found = codes.find(operand);
      if (found == codes.end()) continue;
      const Expr source = found->second;
      Expr& largest = codes.try_emplace(x, source).first->second;
      if (estimate.bytes(source) > estimate.bytes(largest)) largest = source;
    }
  }
  return codes;
}

}  // namespace

Program keepWeightsNarrow(const Program& legalised) {
  Estimate estimate;
  std::unordered_map<Expr, Expr> codes = findCodes(legalised, estimate);
  // A code takes between a quarter of a byte and two bytes. Beyond that it is a table of indices.
  std::erase_if(codes, [&](const auto& entry) {
    const auto& [x, source] = entry;
    const double bytes = estimate.bytes(x), narrow = estimate.bytes(source);
    return !isFloating(x.dtype()) || bytes < std::max(kLeastBytes, 2 * narrow) ||
           bytes > 32 * narrow;
  });
  if (codes.empty()) return legalised;
  return Rewriter([&](const Node& old, Exprs inputs) -> Exprs {
    if (!old.blocks.empty() ||
        std::ranges::none_of(old.inputs, [&](Expr x) { return codes.contains(x); })) {
      return {};
    }
    const auto activation =
        std::ranges::find_if(inputs, [](Expr x) { return (x.value()->varies & kWithData) != 0; });
    if (activation == inputs.end()) return {};
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!codes.contains(old[i])) continue;
      // The scales wait too, since they may be repeated to the size of the weight.
      const auto waits = [&](const Node& step, Exprs operands) -> Exprs {
        if (step.op == &prim::reshape || operands.empty()) return {};
        for (Expr& x : operands) {
          if (x.rank() > 0 && beforeReshapes(x).node().payload) x = after(x, {*activation});
        }
        return emitLike(step, operands);
      };
      inputs[i] = Rewriter(waits)(old[i]);
    }
    return emitLike(old, inputs);
  })(legalised);
}

}  // namespace oge
