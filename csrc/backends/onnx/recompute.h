#pragma once

#include "ir/graph.h"

namespace oge {

/// Has the backward pass compute cheap forward values again, where that frees much memory. What it
/// adds has only an ONNX form, so it is the last pass.
Program recomputeCheapValues(const Program& legalised);

}  // namespace oge
