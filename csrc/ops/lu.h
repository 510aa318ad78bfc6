// Gaussian elimination with partial pivoting, and the solvers that rest on it.
#pragma once

#include "ir/graph.h"

namespace oge::matrices {

struct LuFactors {
  /// U, and below it L without its unit diagonal.
  Expr packed;
  /// The row that each step swapped its own with, counted from 0.
  Expr pivots;
  /// L U is rowsInOrder(a, order).
  Expr order;
};
/// With LAPACK's pivots. It has a gradient, and takes one step over the whole matrix for each row.
LuFactors factorLu(Expr a);
/// The same for square matrices, without a gradient. It works in blocks, and equal calls are one.
LuFactors factorSquare(Expr a);
/// The same with a gradient.
LuFactors factorWithGradient(Expr a);
/// The order that these swaps leave `rows` rows in.
Expr orderAfterSwaps(Expr pivots, Expr rows);

/// The x with a x = b or, if `transposed`, with a^T x = b.
Expr solveWithLu(Expr packed, Expr order, Expr b, bool transposed = false);
Expr solve(Expr a, Expr b);
Expr inverse(Expr a);

}  // namespace oge::matrices
