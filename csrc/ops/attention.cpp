// Queries are (..., heads, targets, features); keys and values (..., heads, sources, features).
#include <limits>

#include "ops/dropout.h"
#include "ops/families.h"
#include "ops/spatial.h"
#include "primitives/normalisation.h"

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

/// The linear layer whose weight and bias are these two arguments.
Expr projected(const Call& c, Expr x, const char* weight, const char* bias) {
  return matmul(x, transpose(c[weight])) + c[bias];
}

/// The fast path of nn.MultiheadAttention, for (batch, length, features): its output, and the
/// weights of each head. Whatever is not 0 in the mask hides a key, and with no key a query has
/// NaN.
Exprs fusedAttention(const Call& c, const Exprs& inputs, int64_t heads) {
  const Expr features = c["embed_dim"], width = divideSizes(features, heads);
  const auto part = [&](int64_t i) {
    const auto third = [&](const char* key) { return slice(c[key], 0, i * features, features); };
    const Expr x = matmul(inputs[i], transpose(third("qkv_weight"))) + third("qkv_bias");
    return inWorkingPrecision(transpose(unflatten(x, 2, {heads, width}), 1, 2));
  };
  const Expr q = part(0);
  Expr scores = matmul(q / sqrt(cast(width, q.dtype())), transpose(part(1)));
  if (Expr mask = c["mask"]) {
    if (c.integer("mask_type", 0) == 1) mask = unsqueeze(unsqueeze(mask, 1), 1);
    scores = where(cast(mask, DType::Bool), kMaskedOut, scores);
  }
  const Expr weights = softmax(scores, -1);
  const DType dtype = inputs[0].dtype();
  const Expr joined = cast(flatten(transpose(matmul(weights, part(2)), 1, 2), 2), dtype);
  return {projected(c, joined, "proj_weight", "proj_bias"), cast(weights, dtype)};
}

Exprs multiHeadAttention(const Call& c) {
  const Exprs both = fusedAttention(c, {c["query"], c["key"], c["value"]}, c.integer("num_head"));
  if (!c.flag("need_weights")) return {both[0], {}};
  return {both[0], c.flag("average_attn_weights") ? mean(both[1], Ints{1}) : both[1]};
}

/// The fast path of nn.TransformerEncoderLayer.
Expr encoderLayer(const Call& c) {
  const auto residual = [&](Expr x, const char* weight, const char* bias, const auto& block) {
    const auto norm = [&](Expr y) {
      const Expr standard = standardise(inWorkingPrecision(y), {2}, c.number("eps")).value;
      return cast(standard * c[weight] + c[bias], y.dtype());
    };
    return c.flag("norm_first") ? x + block(norm(x)) : norm(x + block(x));
  };
  const Expr attended = residual(c["src"], "norm_weight_1", "norm_bias_1", [&](Expr x) {
    return fusedAttention(c, {x, x, x}, c.integer("num_heads"))[0];
  });
  return residual(attended, "norm_weight_2", "norm_bias_2", [&](Expr x) {
    const Expr hidden = projected(c, x, "ffn_weight_1", "ffn_bias_1");
    return projected(c, c.flag("use_gelu") ? gelu(hidden) : relu(hidden), "ffn_weight_2",
                     "ffn_bias_2");
  });
}

}  // namespace

void addAttention(OpTable& ops) {
  ops.add("scaled_dot_product_attention", attend);
  ops.add("_native_multi_head_attention", multiHeadAttention);
  ops.add("_transformer_encoder_layer_fwd", encoderLayer);
}

}  // namespace oge
