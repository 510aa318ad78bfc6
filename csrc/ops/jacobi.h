// Jacobi's method, for batches of matrices. Nothing here has a gradient or an order: see
// ops/decompositions.h. A matrix that is not finite, or does not converge, gives NaN throughout.
#pragma once

#include "ir/graph.h"

namespace oge::matrices {

struct Diagonalised {
  Expr values;
  /// Unitary. For the matrix a, rotation a rotation^H is diagonal.
  Expr rotation;
};
/// For Hermitian a.
Diagonalised diagonalise(Expr a);

struct Orthogonalised {
  /// rotation a, whose rows are orthogonal, in units of `scale`.
  Expr rows;
  Expr rotation;
  /// [..., 1]
  Expr scale;
};
/// For a with no more rows than columns. a a^H, which has half the digits, only gives it a start.
Orthogonalised orthogonalise(Expr a);

}  // namespace oge::matrices
