#pragma once

#include "ir/primitive.h"
#include "onnx/model.h"

namespace oge {

/// The model for a program that has been legalised for the target.
OnnxModel emitOnnx(const Program& program, const Target& target);

}  // namespace oge
