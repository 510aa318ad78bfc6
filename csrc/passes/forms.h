// Choices between ONNX forms that depend on the rest of the graph.
#pragma once

#include "ir/builder.h"

namespace oge {

/// Writes the gradient of 2 x 2 max pooling with a mask, in time for multiplyByMasks.
Program maskTiles(const Program& program);

/// Where is several times slower than a product with a mask. But infinity times zero is NaN, so
/// this replaces it only in gradients that passes/bounds finds to be finite.
Program multiplyByMasks(const Program& program);

/// Runtimes approximate Sigmoid to an absolute error. Where a logarithm or a quotient would magnify
/// that, this computes it from Exp instead.
Program sharpenSigmoids(const Program& program);

}  // namespace oge
