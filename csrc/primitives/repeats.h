// Looking through an expansion at the few elements that it repeats.
#pragma once

#include "ir/builder.h"

namespace oge {

/// If x expands axes that are known to be 1, its source with the rank of x. Otherwise x.
Expr unexpanded(Expr x);

/// The vector that an index into x repeats along all its other axes, if it is so.
Expr rowIndex(Expr x, int64_t axis, Expr index);

}  // namespace oge
