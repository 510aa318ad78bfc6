#pragma once

#include "ir/graph.h"

namespace oge::matrices {

/// What may be left off the diagonal, in roundings of the matrix's Frobenius norm.
inline constexpr double kRoundingsLeft = 24;

/// A unitary x for which x a x^H is diagonal up to rounding, for Hermitian a whose largest elements
/// are near 1. It turns all pairs of rows at once, so that matrix products do the work. It may stop
/// short of that, and Jacobi's method then goes on from there.
Expr rotateAllPairs(Expr a);

}  // namespace oge::matrices
