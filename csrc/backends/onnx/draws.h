#pragma once

#include "backends/onnx/target.h"
#include "ir/builder.h"

namespace oge {

/// Makes the random numbers of separate nodes independent of each other, and of the last run's
/// seed.
Program separateDraws(const Program& program, const Target& target);

}  // namespace oge
