// Operations on images already have a batch axis, into which the samples are merged. Where the
// samples have kernels of their own, the expansion into patches and a matrix product serves.
#include "passes/batch_rules.h"
#include "primitives/all.h"
#include "primitives/convolution.h"

namespace oge {
namespace {

/// The first `images` operands are images. The others must not be mapped.
Exprs mergedIntoBatch(const Batch& b, size_t images) {
  Exprs inputs;
  for (size_t i = 0; i < b.inputs.size(); ++i) {
    inputs.push_back(i < images ? flatten(b.whole(i), 0, 1) : b.shared(i));
  }
  return {unflatten(emitLike(b.node, inputs).front(), 0, {b.count, b.whole(0).size(1)})};
}

Exprs batchImage(const Batch& b) { return mergedIntoBatch(b, 1); }

Exprs batchConv(const Batch& b) {
  if (b.onlyFirst()) return batchImage(b);
  if (b.mapped[0] || b.node.integer("groups") != 1) return {};
  // One image and many kernels: they are more output channels.
  Exprs inputs{b[0]};
  for (size_t i = 1; i < b.inputs.size(); ++i) inputs.push_back(flatten(b.whole(i), 0, 1));
  const Expr y = emitLike(b.node, inputs).front();
  return {transpose(unflatten(y, 1, {b.count, b.whole(1).size(1)}), 0, 1)};
}

}  // namespace

Expr sumKernelGradients(const Batch& b) {
  Exprs inputs = b.inputs;
  for (size_t i = 0; i < 2; ++i) {
    if (!b.mapped[i]) continue;
    inputs[i] = b.mapped[1 - i] ? flatten(b[i], 0, 1) : sum(b[i], Ints{0});
  }
  return emitLike(b.node, inputs).front();
}

void addWindowBatchRules(BatchRules& rules) {
  for (const char* name : {"max_pool", "avg_pool", "enlarge", "bilinear"}) rules[name] = batchImage;
  rules["max_pool_spread"] = [](const Batch& b) { return mergedIntoBatch(b, 2); };
  rules["conv"] = batchConv;
  rules["conv_input"] = [](const Batch& b) { return b.onlyFirst() ? batchImage(b) : Exprs{}; };
}

}  // namespace oge
