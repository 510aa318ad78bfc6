// Reading and adding whole rows. Where each sample has both rows and indices of its own, the rows
// of all samples are laid end to end, and each index is moved into its sample's stretch.
#include "passes/batch_rules.h"
#include "primitives/all.h"

namespace oge {
namespace {

/// index: (samples, ...), each within an axis of this size.
Expr intoOwnStretch(Expr index, Expr size) {
  const Expr start = alongAxis(iota(index.size(0)) * size, 0, index.rank());
  return where(index < 0, index + size, index) + start;
}

/// Merges the samples into one of their axes.
Expr endToEnd(Expr x, int64_t axis) { return flatten(moveAxis(x, 0, axis), axis, axis + 1); }

Exprs batchGather(const Batch& b) {
  if (b.onlyFirst()) return {gather(b[0], b.axis(), b[1])};
  const int64_t axis = b.axis() - 1;
  const Expr rows =
      b.mapped[0] ? gather(endToEnd(b[0], axis), axis, intoOwnStretch(b[1], b[0].size(axis + 1)))
                  : gather(b[0], axis, b[1]);
  return {moveAxis(rows, axis, 0)};
}

Exprs batchScatterAdd(const Batch& b) {
  const Expr size = b.shared(2);
  if (b.onlyFirst()) return {scatterAdd(b[0], b.axis(), b[1], size)};
  const int64_t axis = b.axis() - 1;
  const Expr rows = scatterAdd(endToEnd(b.whole(0), axis), axis,
                               flatten(intoOwnStretch(b[1], size)), b.count * size);
  return {moveAxis(unflatten(rows, axis, {b.count, size}), axis, 0)};
}

}  // namespace

void addIndexingBatchRules(BatchRules& rules) {
  rules["gather"] = batchGather;
  rules["scatter_add"] = batchScatterAdd;
}

}  // namespace oge
