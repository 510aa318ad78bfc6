#pragma once

#include "ops/call.h"

namespace oge {

/// Zeroes each element with probability p, and scales the rest to keep the mean.
Expr randomlyDropped(const Call& c, Expr x, Expr p);

}  // namespace oge
