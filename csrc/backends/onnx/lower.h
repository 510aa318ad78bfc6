// The passes that lead from an optimised program to ONNX, in order.
#pragma once

#include "ir/builder.h"
#include "ir/onnx_model.h"

namespace oge {

/// Legalises an optimised program for the target, and emits it. Every input stays, used or not.
OnnxModel lowerToOnnx(const Program& optimised, const Target& target);

}  // namespace oge
