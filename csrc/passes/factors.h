#pragma once

#include "ir/builder.h"

namespace oge {

/// Holds back a gradient's small factors until they cost nothing, or can be applied together.
///
///     sum((g * c) @ w * s, -1)    becomes    sum(g @ w * s, -1) * c    if c has one number a row
///     (g * r) @ w                 becomes    g @ (r.T * w)             if r and w are stored
Program deferFactors(const Program& program);

}  // namespace oge
