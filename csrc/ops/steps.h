// What the kernels share that take one step for each row of a matrix. A step is a few dozen small
// operators, so its time is their number. No shape depends on the step, and a step hands out its
// finished row, so that it may spoil that row afterwards and needs no mask over the matrix.
#pragma once

#include <functional>

#include "primitives/control.h"

namespace oge::matrices {

/// Moves the last `count` axes to the front, or with a negative count the first ones to the back.
Expr cycled(Expr x, int64_t count);

/// Where the two axes of the matrices lie during the steps. Those of few rows have their batch
/// last, so that each operator works on long runs.
class Layout {
 public:
  explicit Layout(Expr matrices);

  /// To and from this layout, for tensors of the matrices' rank.
  Expr in(Expr x) const { return batchLast_ ? cycled(x, 2) : x; }
  Expr out(Expr x) const { return batchLast_ ? cycled(x, -2) : x; }

  int64_t rows() const { return batchLast_ ? 0 : rank_ - 2; }
  int64_t columns() const { return rows() + 1; }
  /// These keep the axis, with size 1.
  Expr row(Expr x, Expr k) const { return at(x, rows(), k); }
  Expr column(Expr x, Expr k) const { return at(x, columns(), k); }
  /// A row as a column, or a column as a row.
  Expr turned(Expr vector) const;
  /// A column: the sum of the products of each row of x with one row.
  Expr products(Expr x, Expr row) const;
  /// 0, 1, ... along a row of x.
  Expr positions(Expr x) const;

  /// Takes `count` steps, unrolled if they are few. Returns the last carried values, and then for
  /// each scanned row the matrix of those of all steps.
  Exprs steps(Expr count, const Exprs& initial, const LoopBody& body) const;

 private:
  static Expr at(Expr x, int64_t axis, Expr k);

  int64_t rank_;
  bool batchLast_;
};

}  // namespace oge::matrices
