// Scatters with repeated indices, from operators that need no `reduction`.
#pragma once

#include "backends/onnx/target.h"
#include "ir/builder.h"
#include "primitives/indexing.h"

namespace oge {

/// The position in flatten(x) of each element that gatherElements(x, axis, index) reads.
Expr flatPositions(Expr x, int64_t axis, Expr index);

/// Row i of the result combines the rows of `updates` whose index is i, or is neutral if there are
/// none. It sorts the rows, and then takes a logarithmic number of steps.
Expr combineRowsBySorting(Expr updates, Expr index, Expr size, Combine combine);

/// Whether addRowsInSlots is likely to be faster than ScatterElements, going by the example.
bool slotsPay(Expr updates, int64_t axis, Expr size);
/// scatterAdd along a vector of indices, for opset 16 and later. ScatterElements adds one number at
/// a time. This gives each target a few slots, gathers its rows into them, and sums the slots.
Expr addRowsInSlots(Expr updates, int64_t axis, Expr index, Expr size, const Target& target);
/// The same by ScatterElements, into x. ScatterND needs no expanded index, but it loses updates on
/// several threads.
Expr addRowsByElements(Expr x, Expr updates, int64_t axis, Expr index);

/// scatterAdd, if the index is known to name each row at most once: one Gather. Otherwise nothing.
Expr placeDistinctRows(Expr updates, int64_t axis, Expr index, Expr size);
/// The largest or the smallest of x and the rows of `updates` that a vector of indices sends there,
/// by slots as above.
Expr extremeOfRowsInSlots(Expr x, Expr updates, int64_t axis, Expr index, Combine combine);

/// a and b combined, element by element.
Expr combined(Expr a, Expr b, Combine combine);

}  // namespace oge
