#pragma once

#include "backends/onnx/target.h"
#include "ir/builder.h"

namespace oge {

/// Replaces each node with a form that the target has, until all are such.
Program legalise(const Program& program, const Target& target);

}  // namespace oge
