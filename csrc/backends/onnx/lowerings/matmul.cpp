#include "backends/onnx/lowerings/common.h"
#include "backends/onnx/lowerings/unfused.h"
#include "ir/estimate.h"

namespace oge {
namespace {

bool isCastOfTransposedBatch(Expr x) {
  bool converted = x.dtype() == DType::Half;
  for (;; x = x.node()[0]) {
    const Node& n = x.node();
    if (n.op == &prim::permute) return converted && x.rank() > 2 && n.integers("order")[0] != 0;
    converted = converted || n.op == &prim::cast;
    const bool scaled = isOneOf(n, {&prim::multiply, &prim::divide}) && n[1].rank() == 0;
    if (!scaled && !isOneOf(n, {&prim::cast, &prim::reshape, &prim::expand})) return false;
  }
}

std::string operandName(OnnxEmitter& out, Expr x) {
  if (avoids(out.target(), fault::castOfTransposedBatch) && isFloating(x.dtype()) &&
      isCastOfTransposedBatch(x)) {
    return copyNode(out, x);
  }
  const bool transposedSquare = x.is(prim::permute) && x.rank() == 2 && x.size(0) == x.size(1);
  return transposedSquare && isStored(x) ? secondCopy(out, x) : matmulOperand(out, x);
}

bool isTransposedData(Expr x) { return x.is(prim::permute) && !isStored(x); }

/// Transposing float64 is slow, and Gemm reads its operands either way.
bool isGemm(const Node& n, const Target& target) {
  return supports(target, can::float64Gemm) && n[0].dtype() == DType::Double &&
         n.result().rank() == 2 && std::ranges::any_of(n.inputs, isTransposedData);
}

/// A float64 MatMul cannot read an operand transposed. Where that operand is far the largest, the
/// other one and the result are transposed instead.
Expr withoutLargeTranspose(const Node& n) {
  Estimate estimate;
  for (size_t i = 0; i < 2 && n[0].dtype() == DType::Double; ++i) {
    const Expr x = n[i], other = n[1 - i];
    if (!x.is(prim::permute) || transpose(x.node()[0]) != x || isStored(x) ||
        estimate.elements(x) <= 2 * (estimate.elements(other) + estimate.elements(n.result()))) {
      continue;
    }
    return transpose(i == 0 ? matmul(transpose(other), x.node()[0])
                            : matmul(x.node()[0], transpose(other)));
  }
  return {};
}

Exprs legaliseMatmul(const Node& n, const Target& target) {
  const Expr form = isGemm(n, target) ? Expr() : withoutLargeTranspose(n);
  return form ? Exprs{form} : widenIntegers(n, target);
}

Names matmulInOnnx(const Node& n, OnnxEmitter& out) {
  if (!isGemm(n, out.target())) {
    return {out.node("MatMul", {operandName(out, n[0]), operandName(out, n[1])})};
  }
  const auto flag = [](Expr x) { return static_cast<int64_t>(isTransposedData(x)); };
  const auto source = [](Expr x) { return isTransposedData(x) ? x.node()[0] : x; };
  const std::string product = out.node("Gemm", {source(n[0]), source(n[1])},
                                       {{"transA", flag(n[0])}, {"transB", flag(n[1])}});
  return {barrierNode(out, product, 2)};
}

}  // namespace

void lowerMatmul(Lowerings& table) {
  table[&prim::matmul] = {.legalise = legaliseMatmul, .onnx = matmulInOnnx};
}

}  // namespace oge
