// Triangular solves and Cholesky's factor, without gradients. Above kBlock rows they go a block at
// a time, so that matrix products do nearly all of the work.
#pragma once

#include "ir/graph.h"

namespace oge::matrices {

/// The x with a x = b, for a b that has the whole batch. It reads one triangle of a.
Expr substitute(Expr a, Expr b, bool lower, bool unit);

/// The factor, from the lower triangle of a. What lies above its diagonal means nothing.
Expr choleskyTriangle(Expr a);

}  // namespace oge::matrices
