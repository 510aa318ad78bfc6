// Python's and ATen's conventions for positions along an axis, in terms of exact ones.
#pragma once

#include "ops/call.h"
#include "primitives/all.h"

namespace oge {

/// A number, or a tensor with one element, as a size.
Expr asSize(Expr x);
Shape asSizes(const Exprs& numbers);
/// A scalar becomes a vector, as ATen treats it along "axis 0".
Expr atLeastVector(Expr x);
/// With leading axes of size 1 added or dropped.
Expr withRank(Expr x, int64_t rank);
/// The axis that an argument names in x, made non-negative.
int64_t axisOf(const Call& c, const char* key, Expr x);
/// The sizes of the axes from `first` up to `last`, which is left out.
Shape sizesOf(Expr x, int64_t first, int64_t last);

/// Whether positions may count from the end.
enum class Negative : uint8_t { Wraps, Fails };
/// The same positions, in int64. The file fails, as eager PyTorch does, if one lies outside an axis
/// of this size. Lowerings and rewrites are free to do anything with such a position.
Expr within(Expr positions, Expr size, Negative negative,
            const char* message = "an index is out of range");
/// A position or a tensor of them, with negative ones counted from the end.
Expr wrapPosition(Expr position, Expr size);
/// One position, given as a number, checked and counted from the start.
Expr onePosition(Expr position, Expr size);

struct Range {
  Expr start;
  Expr length;
};
/// What `start:end:step` takes of an axis. Either bound may be undefined.
Range pythonRange(Expr size, Expr start, Expr end, int64_t step = 1);

/// For each of a vector of flat positions, its coordinate along every axis.
Exprs unravel(Expr positions, const Shape& shape);
/// For each element of a matrix, which diagonal it lies on: its column less its row.
Expr diagonalNumbers(Expr rows, Expr columns);
/// For each of `values`, how many of `sorted` lie below it (or at it, if `right`). `sorted` is a
/// vector, or has the sizes of `values` on all axes but the last.
Expr searchSorted(Expr sorted, Expr values, bool right);

}  // namespace oge
