#pragma once

#include "ir/builder.h"

namespace oge {

/// Computes large values a few rows at a time, where the rows do not mix.
Exprs computeInTiles(const Exprs& results);

}  // namespace oge
