#include "backends/onnx/after.h"

#include "backends/onnx/lowerings/common.h"
#include "ir/leaves.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// A Reshape to x's own sizes, to which an empty slice of each earlier value has been appended.
Names waitInOnnx(const Node& n, OnnxEmitter& out) {
  const Expr zero = integerVector({0});
  // In a Reshape, 0 stands for the size that the axis has.
  std::vector<OnnxOperand> sizes = {integerVector(Ints(n[0].rank(), 0))};
  for (const Expr earlier : n.inputsFrom(1)) {
    const std::string flat = out.node("Reshape", {earlier, integerVector({-1})});
    sizes.emplace_back(castNode(out, out.node("Slice", {flat, zero, zero}), DType::Int64));
  }
  return {out.node("Reshape", {n[0], out.node("Concat", sizes, {{"axis", int64_t{0}}})})};
}

/// (x, earlier...)
const Primitive waiting = {.name = "after", .infer = inferSame};

}  // namespace

Expr after(Expr x, const Exprs& earlier) {
  Exprs operands = {x};
  operands.insert(operands.end(), earlier.begin(), earlier.end());
  return emit(waiting, operands);
}

void lowerAfter(Lowerings& table) { table[&waiting] = {.onnx = waitInOnnx}; }

}  // namespace oge
