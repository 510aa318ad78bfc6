// Scatters with repeated indices, from operators that need no `reduction`.
#pragma once

#include "ir/builder.h"
#include "primitives/indexing.h"

namespace oge {

/// The position in flatten(x) of each element that gatherElements(x, axis, index) reads.
Expr flatPositions(Expr x, int64_t axis, Expr index);

/// Row i of the result combines the rows of `updates` whose index is i, or is neutral if there are
/// none. It sorts the rows, and then takes a logarithmic number of steps.
Expr combineRowsBySorting(Expr updates, Expr index, Expr size, Combine combine);

/// a and b combined, element by element.
Expr combined(Expr a, Expr b, Combine combine);

}  // namespace oge
