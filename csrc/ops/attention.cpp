// Queries are (..., heads, targets, features); keys and values (..., heads, sources, features).
#include <limits>

#include "ops/dropout.h"
#include "ops/families.h"
#include "ops/spatial.h"

namespace oge {
namespace {

constexpr double kMaskedOut = -std::numeric_limits<double>::infinity();

/// In grouped-query attention, consecutive query heads share a head of the keys and the values.
Expr repeatHeads(Expr x, Expr heads) {
  if (x.size(-3) == heads) return x;
  const Expr single = unsqueeze(x, -3);
  const Shape shape = withSize(single.shape(), x.rank() - 2, divideSizes(heads, x.size(-3)));
  return reshape(expand(single, shape), withSize(x.shape(), x.rank() - 3, heads));
}

Expr additiveMask(Expr mask, DType dtype) {
  if (mask.dtype() != DType::Bool) return cast(mask, dtype);
  return where(mask, scalar(0, dtype), scalar(kMaskedOut, dtype));
}

Expr attend(const Call& c) {
  const Expr q = inWorkingPrecision(c["query"]);
  Expr k = inWorkingPrecision(c["key"]);
  Expr v = inWorkingPrecision(c["value"]);
  if (c.flag("enable_gqa")) {
    k = repeatHeads(k, q.size(-3));
    v = repeatHeads(v, q.size(-3));
  }
  Expr bias;
  if (c.flag("is_causal")) {
    bias = additiveMask(unsqueeze(iota(q.size(-2)), 1) >= iota(k.size(-2)), q.dtype());
  }
  // A query that may attend to nothing gives zeros. Lifting its mask keeps NaN out of the softmax.
  Expr attends;
  if (c.has("attn_mask")) {
    const Expr mask = additiveMask(c["attn_mask"], q.dtype());
    bias = bias ? bias + mask : mask;
    attends = any(ne(bias, kMaskedOut), {-1}, true);
    bias = where(attends, bias, 0);
  }
  const Expr scale = c.has("scale") ? c["scale"] : 1 / sqrt(cast(q.size(-1), q.dtype()));
  Expr scores = matmul(q * scale, transpose(k));
  if (bias) scores = scores + bias;
  Expr output = matmul(randomlyDropped(c, softmax(scores, -1), c["dropout_p"]), v);
  if (attends) output = output * cast(attends, output.dtype());
  return cast(output, c["query"].dtype());
}

}  // namespace

void addAttention(OpTable& ops) { ops.add("scaled_dot_product_attention", attend); }

}  // namespace oge
