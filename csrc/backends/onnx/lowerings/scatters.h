// Scatters with repeated indices. ScatterElements takes one number at a time, and ScatterND, which
// takes whole rows, loses updates on several threads.
#pragma once

#include "backends/onnx/target.h"
#include "primitives/indexing.h"

namespace oge {

/// The position in flatten(x) of each element that gatherElements(x, axis, index) reads.
Expr flatPositions(Expr x, int64_t axis, Expr index);

/// Row i of the result combines the rows of `updates` whose index is i, or is neutral if there are
/// none. It needs no `reduction`: it sorts the rows, and then takes a logarithmic number of steps.
Expr combineRowsBySorting(Expr updates, Expr index, Expr size, Combine combine);

/// scatterAdd along a vector of indices, in the way that is fastest for its sizes.
Expr addRows(Expr updates, int64_t axis, Expr index, Expr size, const Target& target);

/// scatterAdd, if the index is known to name each row at most once: one Gather. Otherwise nothing.
Expr placeDistinctRows(Expr updates, int64_t axis, Expr index, Expr size);

/// The largest or the smallest of x and the rows of `updates` that a vector of indices sends there.
/// Nothing if the example's sizes do not make that faster than ScatterElements.
Expr extremeOfRowsInSlots(Expr x, Expr updates, int64_t axis, Expr index, Combine combine);

/// a and b combined, element by element.
Expr combined(Expr a, Expr b, Combine combine);

}  // namespace oge
