// Parts of matrices, triangular solves, Cholesky's factor and the exponential, for batches of
// matrices and with their gradients. See also ops/lu.h and ops/qr.h.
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
/// For a matrix whose two sizes are equal, whether or not that can be proved.
Expr asSquare(Expr a);
/// The matrices b, broadcast against the batch of the matrices a.
Expr broadcastOver(Expr b, Expr a);
/// Row order[i] of a becomes row i. The batches broadcast.
Expr rowsInOrder(Expr a, Expr order);

enum class Triangle : uint8_t { Lower, Upper };
/// The x with a x = b. Only this triangle is read, and with `unit` not its diagonal.
Expr solveTriangular(Expr a, Expr b, Triangle triangle, bool unit = false);
/// The lower factor, from the lower triangle. From a pivot that is not positive on, it is NaN.
Expr cholesky(Expr a);

Expr exponential(Expr a);

}  // namespace oge::matrices
