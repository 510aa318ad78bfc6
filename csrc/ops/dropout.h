#pragma once

#include "ir/graph.h"

namespace oge {

/// Zeroes each element with probability p, and scales the rest to keep the mean.
Expr randomlyDropped(Expr x, Expr p);

}  // namespace oge
