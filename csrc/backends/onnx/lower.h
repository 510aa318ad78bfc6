// The passes that lead from an optimised program to ONNX, in order.
#pragma once

#include "backends/onnx/direct_weights.h"
#include "backends/onnx/target.h"
#include "ir/builder.h"
#include "ir/onnx_model.h"

namespace oge {

/// Legalises an optimised program for the target, and emits it. Every input stays, used or not.
/// With `evaluate`, it may store weights in other layouts than the model's.
OnnxModel lowerToOnnx(const Program& optimised, const Target& target,
                      const EvaluateStored& evaluate = nullptr);

}  // namespace oge
