// What the `batch` rules of several primitives share. passes/batch applies those rules.
#pragma once

#include <vector>

#include "ir/rewriter.h"

namespace oge {

/// A node of one sample, with its new operands. Those that are mapped have a new first axis.
struct Batch {
  const Node& node;
  Exprs inputs;
  std::vector<bool> mapped;
  /// The number of samples.
  Expr count;
  /// Gives the new form of any other old value.
  Rewriter& renewed;

  Expr operator[](size_t i) const { return inputs.at(i); }
  /// The operand with that first axis, whether or not it is mapped.
  Expr whole(size_t i) const;
  /// The operand, ready to broadcast against mapped values whose samples have this rank.
  Expr aligned(size_t i, int64_t rank) const;
  /// Operands that decide sizes, and so must be the same for all samples.
  Expr shared(size_t i) const;
  Exprs sharedFrom(size_t first) const;
  /// A size of the result, for one sample.
  Expr resultSize(int64_t axis) const;
  /// The shape of all samples, given that of one.
  Shape all(Shape sample) const;
  /// Where the axis in the attribute "axis" now lies.
  int64_t axis() const { return node.integer("axis") + 1; }
  /// Whether no operand but the first is mapped.
  bool onlyFirst() const;
};

[[noreturn]] void refuseUnderVmap(const std::string& problem);

Exprs batchElementwise(const Batch& b);
/// For a primitive that works along its "axis" or "axes", and whose later operands are sizes.
Exprs batchAlongAxes(const Batch& b);
/// The same where every operand has the axes of the first.
Exprs batchAllOperands(const Batch& b);
/// Images already have a batch axis, into which the samples are merged. The first `images` operands
/// are such. The others must not be mapped.
Exprs mergedIntoBatch(const Batch& b, size_t images);
inline Exprs batchImage(const Batch& b) { return mergedIntoBatch(b, 1); }

/// The sum over all samples of a product, as one product that never holds the single terms. This
/// is the gradient of a weight that the samples share.
Expr sumMatrixProducts(const Batch& b);
Expr sumKernelGradients(const Batch& b);

}  // namespace oge
