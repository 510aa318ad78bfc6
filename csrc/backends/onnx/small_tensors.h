#pragma once

#include "ir/builder.h"

namespace oge {

/// Joins the many nodes of formulas on scalars and tiny tensors into few nodes on vectors.
Exprs joinSmallTensors(const Exprs& results);

}  // namespace oge
