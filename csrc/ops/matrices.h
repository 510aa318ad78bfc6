// Factorisations and solvers, for batches of matrices. Each takes one step for each row: unrolled
// for a few rows, and a loop for more or for a dynamic number. See also ops/blocked.h.
#pragma once

#include "ir/graph.h"

namespace oge::matrices {

/// The identity matrix, which broadcasts over a batch.
Expr identity(Expr rows, Expr columns, DType dtype);
/// Without what lies above, or below, the diagonal that is `offset` to the right of the main one.
Expr lowerPart(Expr a, int64_t offset = 0);
Expr upperPart(Expr a, int64_t offset = 0);
Expr withRealDiagonal(Expr a);
Expr diagonalOf(Expr a);
/// Row order[i] of a becomes row i. The batches broadcast.
Expr rowsInOrder(Expr a, Expr order);

struct LuFactors {
  /// U, and below it L without its unit diagonal.
  Expr packed;
  /// The row that each step swapped its own with, counted from 0.
  Expr pivots;
  /// L U is rowsInOrder(a, order).
  Expr order;
};
/// With partial pivoting, as LAPACK does it.
LuFactors factorLu(Expr a);
/// The order that these swaps leave `rows` rows in.
Expr orderAfterSwaps(Expr pivots, Expr rows);
Expr solveWithLu(Expr packed, Expr order, Expr b);

enum class Triangle : uint8_t { Lower, Upper };
/// The x with a x = b. Only this triangle is read, and with `unit` not its diagonal.
Expr solveTriangular(Expr a, Expr b, Triangle triangle, bool unit = false);
Expr solve(Expr a, Expr b);
Expr inverse(Expr a);
/// The lower factor, from the lower triangle. From a pivot that is not positive on, it is NaN.
Expr cholesky(Expr a);

struct Reflectors {
  /// R, and below it the Householder vectors without their leading 1.
  Expr packed;
  Expr scales;
};
/// With LAPACK's signs.
Reflectors factorQr(Expr a);
/// Q b or, if `transposed`, Q^H b.
Expr applyReflectors(const Reflectors& q, Expr b, bool transposed);

Expr exponential(Expr a);

}  // namespace oge::matrices
