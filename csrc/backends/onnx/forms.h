// Choices between ONNX forms that depend on the rest of the graph.
#pragma once

#include "ir/builder.h"

namespace oge {

namespace prim {
/// The operands of a `where`, from multiplyByMasks. It stays one node until it is emitted.
extern const Primitive where_by_product;
}  // namespace prim

/// Where is ten times slower than a product with a mask, so large gradients take the product. But
/// infinity times zero is NaN, and the file goes back to Where for data that are not finite.
Program multiplyByMasks(const Program& legalised);

/// ONNX Runtime keeps float32 between float16 operators, but rounds a value that it only moves. So
/// a maximum may equal none of the elements. This rounds whatever a comparison will see.
Program roundBeforeComparing(const Program& legalised);

/// Runtimes approximate Sigmoid to an absolute error. Where a logarithm or a quotient would magnify
/// that, this computes it from Exp instead.
Program sharpenSigmoids(const Program& program);

}  // namespace oge
