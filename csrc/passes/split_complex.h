#pragma once

#include "ir/graph.h"

namespace oge {

/// The program in real numbers, with its composite primitives expanded. A complex output gets a
/// last axis of 2. A program that has neither is returned itself.
Program splitComplex(const Program& program);

}  // namespace oge
