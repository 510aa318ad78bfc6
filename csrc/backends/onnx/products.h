#pragma once

#include "ir/builder.h"

namespace oge {

/// ONNX Runtime's CUDA provider rounds the operands of a float32 product to TensorFloat-32, which
/// has 10 bits after the point. That is its choice for the model's own products. Those that stand
/// for another operator, such as a Fourier transform or a solve, become three products of parts
/// that the rounding leaves as they are.
Program splitExactProducts(const Program& legalised);

}  // namespace oge
