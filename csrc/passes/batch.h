#pragma once

#include "ir/builder.h"

namespace oge {

/// Turns what vmap computed for one sample into operations on all samples at once, which leaves no
/// node of primitives/map.h. It cannot be differentiated afterwards. A program that maps nothing is
/// returned as it is.
Program batchMaps(const Program& program);

}  // namespace oge
