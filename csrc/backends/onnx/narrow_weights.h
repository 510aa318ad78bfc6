#pragma once

#include "ir/graph.h"

namespace oge {

/// Keeps weights that the model holds as integers so in the runtime's memory. ONNX Runtime would
/// turn them into floats at load, once for each use. Now each use does that, just before it runs.
Program keepWeightsNarrow(const Program& legalised);

}  // namespace oge
