// How each primitive works on all the samples of one map at once.
#pragma once

#include <map>
#include <string_view>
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

/// Gives the node's outputs, each with a first axis for the samples, or none if it cannot.
using BatchRule = Exprs (*)(const Batch&);
/// By the name of the primitive.
using BatchRules = std::map<std::string_view, BatchRule>;

void addTensorBatchRules(BatchRules& rules);
void addIndexingBatchRules(BatchRules& rules);
void addWindowBatchRules(BatchRules& rules);
Exprs batchElementwise(const Batch& b);

/// The sum over all samples of a product, as one product that never holds the single terms. This
/// is the gradient of a weight that the samples share. Undefined where there is no such form.
Expr sumMatrixProducts(const Batch& b);
Expr sumKernelGradients(const Batch& b);

}  // namespace oge
