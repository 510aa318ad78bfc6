#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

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
