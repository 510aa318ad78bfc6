#include "ir/estimate.h"
#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"
#include "primitives/unfused.h"

namespace oge {
namespace {

Shape batchOf(Expr x) { return {x.shape().begin(), x.shape().end() - 2}; }

Types inferMatmul(const Node& n) {
  Shape shape = broadcastShapes(batchOf(n[0]), batchOf(n[1]));
  shape.insert(shape.end(), {n[0].size(-2), n[1].size(-1)});
  return {{n[0].dtype(), shape}};
}

Expr matmulGradient(const Node& n, size_t i, Expr g) {
  const Expr a = n[0], b = n[1];
  // For a matrix that the whole batch shares, the product itself sums over the batch.
  const auto rows = [](Expr x) { return flatten(x, 0, -2); };
  if (i == 1 && b.rank() == 2) return reshape(matmul(transpose(rows(a)), rows(g)), b.shape());
  const Expr full = i == 0 ? matmul(g, transpose(b)) : matmul(transpose(a), g);
  // The inner sizes are equal, whether or not that can be proved.
  const int64_t inner = i == 0 ? -1 : -2;
  return sumTo(reshape(full, withSize(full.shape(), inner, n[i].size(inner))), n[i].shape());
}

/// ONNX Runtime ends the process, while it loads the file, at a Transpose of the batch axis that
/// reaches a MatMul through a Cast. It adds such a Cast to float16 by itself.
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
  if (isFloating(x.dtype()) && isCastOfTransposedBatch(x)) return copyNode(out, x);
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
      a.dtype() < DType::Float || target.gpu || target.portable ||
      Estimate().size(numel(batchOf(a))) < kLeastMatrices) {
    const Expr form = withoutLargeTranspose(n);
    return form ? Exprs{form} : widenIntegers(n, target);
  }
  const Expr product = sum(unsqueeze(withBatchLast(a), 2) * withBatchLast(b), {1});
  return {reshape(transpose(flatten(product, 0, 1)), n.result().shape())};
}

Exprs batchMatmul(const Batch& b) {
  const int64_t rank = b.node.result().rank();
  // Against one matrix, the samples are just more rows.
  const auto timesMatrix = [](Expr x, Expr matrix) {
    return reshape(matmul(flatten(x, 0, -2), matrix), withSize(x.shape(), -1, matrix.size(1)));
  };
  if (!b.mapped[1] && b[1].rank() == 2) return {timesMatrix(b[0], b[1])};
  if (!b.mapped[0] && b[0].rank() == 2) {
    return {transpose(timesMatrix(transpose(b[1]), transpose(b[0])))};
  }
  const Expr left = b.aligned(0, rank);
  const Expr right = b.aligned(1, rank);
  // Many outer products are faster without a call of the matrix kernel for each.
  return {left.size(-1).integer() == 1 ? left * right : matmul(left, right)};
}

}  // namespace

const Primitive prim::matmul = {
    .name = "matmul",
    .infer = inferMatmul,
    .gradient = matmulGradient,
    .batch = batchMatmul,
    .legalise = legaliseMatmul,
    .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
      return {out.node("MatMul", {operandName(out, n[0]), operandName(out, n[1])})};
    },
    .aten = atenAs<"aten::matmul">,
    .ofComplex = complexBilinear,
};

Expr matmul(Expr a, Expr b) {
  expect(a.rank() > 0 && b.rank() > 0, "the operands of a matrix product must have an axis");
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, 1)), -1);
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, 0), b), -2);
  const DType dtype = resultType({a, b});
  return emit(prim::matmul, {cast(a, dtype), cast(b, dtype)});
}

}  // namespace oge
