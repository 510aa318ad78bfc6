#pragma once

#include "backends/onnx/target.h"
#include "ir/onnx_model.h"
#include "ir/primitive.h"

namespace oge {

struct Emitted {
  OnnxModel model;
  /// An estimate of the most memory that its values take at once, without the weights.
  double peakBytes = 0;
};

/// The model for a program that has been legalised for the target.
Emitted emitOnnx(const Program& program, const Target& target);

}  // namespace oge
