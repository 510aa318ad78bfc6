#pragma once

#include "ir/graph.h"

namespace oge {

/// The program in real numbers, with its composite primitives expanded. A complex output gets a
/// last axis of 2. A program that has neither is returned itself.
/// With `keepsKernels`, a composite primitive of real values stays if it has an ATen rule.
Program splitComplex(const Program& program, bool keepsKernels = false);

}  // namespace oge
