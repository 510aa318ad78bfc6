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

/// [rows, columns, matrices]
Expr withBatchLast(Expr x) {
  const bool turned = x.is(prim::permute) && transpose(x.node()[0]) == x;
  const Expr source = turned ? x.node()[0] : x, rows = x.size(-2), columns = x.size(-1);
  const Expr elements = transpose(reshape(source, {numel(batchOf(x)), rows * columns}));
  if (!turned) return unflatten(elements, 0, {rows, columns});
  return gather(elements, 0, unsqueeze(iota(rows), 1) + iota(columns) * rows);
}

/// A float64 product cannot read an operand transposed. Where that operand is far the largest, the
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

/// A call of the matrix kernel takes as long as hundreds of products along a long axis.
Exprs legaliseMatmul(const Node& n, const Target& target) {
  constexpr int64_t kMostProducts = 64, kLeastMatrices = 128;
  const Expr a = n[0], b = n[1];
  const auto products = (a.size(-2) * a.size(-1) * b.size(-1)).integer();
  if (!products || *products > kMostProducts || batchOf(a) != batchOf(b) ||
      a.dtype() < DType::Float || !supports(target, can::tuneForCpu) ||
      Estimate().size(numel(batchOf(a))) < kLeastMatrices) {
    const Expr form = withoutLargeTranspose(n);
    return form ? Exprs{form} : widenIntegers(n, target);
  }
  const Expr product = sum(unsqueeze(withBatchLast(a), 2) * withBatchLast(b), {1});
  return {reshape(transpose(flatten(product, 0, 1)), n.result().shape())};
}

}  // namespace

void lowerMatmul(Lowerings& table) {
  table[&prim::matmul] = {
      .legalise = legaliseMatmul,
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        return {out.node("MatMul", {operandName(out, n[0]), operandName(out, n[1])})};
      },
  };
}

}  // namespace oge
