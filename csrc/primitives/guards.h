// Tests for infinities and NaNs, which guard the forms that are right only for finite numbers.
#pragma once

#include "ir/builder.h"

namespace oge {

/// A bool scalar. Numbers whose sum overflows count as infinite.
Expr allFinite(Expr x);

/// Whether x is a constant or a weight, perhaps rearranged, that holds no infinity and no NaN.
bool isStoredAndFinite(Expr x);

}  // namespace oge
