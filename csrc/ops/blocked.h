// Triangular solves and Cholesky's factor, without gradients. Above kBlock rows they go a block at
// a time, so that matrix products do nearly all of the work.
#pragma once

#include "primitives/all.h"

namespace oge::matrices {

/// A power of two.
inline constexpr int64_t kBlock = 32;

inline Expr blocksFor(Expr size) { return divideSizes(size + (kBlock - 1), kBlock); }
inline Expr rowsOf(Expr a, Expr start, Expr count) { return slice(a, -2, start, count); }
inline Expr columnsOf(Expr a, Expr start, Expr count) { return slice(a, -1, start, count); }
/// The shape of a's batch of matrices, had they these sizes.
inline Shape withMatrices(Expr a, Expr rows, Expr columns) {
  return withSize(withSize(a.shape(), -2, rows), -1, columns);
}
/// With zeros below and to the right, up to these sizes.
inline Expr paddedTo(Expr a, Expr rows, Expr columns) {
  return pad(pad(a, -1, 0, columns - a.size(-1)), -2, 0, rows - a.size(-2));
}

/// The x with block x = b, for a lower triangle of kBlock rows with zeros above it.
Expr solveLowerBlock(Expr block, Expr b);

/// The x with a x = b, for a b that has the whole batch. It reads one triangle of a.
Expr substitute(Expr a, Expr b, bool lower, bool unit);

/// The factor, from the lower triangle of a. What lies above its diagonal means nothing.
Expr choleskyTriangle(Expr a);

}  // namespace oge::matrices
