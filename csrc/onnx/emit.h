#pragma once

#include "ir/primitive.h"
#include "onnx/model.h"

namespace oge {

struct Emitted {
  OnnxModel model;
  /// An estimate of the most memory that its values take at once, without the weights.
  double peakBytes = 0;
};

/// The model for a program that has been legalised for the target.
Emitted emitOnnx(const Program& program, const Target& target);

}  // namespace oge
