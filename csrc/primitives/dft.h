// The discrete Fourier transform, unscaled.
#pragma once

#include "ir/primitive.h"

namespace oge {

namespace prim {
/// (x, n, count), "axis", "direction"
extern const Primitive dft;
}  // namespace prim

enum class Direction : int8_t { Forward = -1, Inverse = 1 };

/// y[k] = sum over j of x[j] exp(direction 2 pi i j k / n), for the first `count` of k. The result
/// is complex. Along the axis, x has at most n elements: those that it lacks are zeros.
Expr dft(Expr x, int64_t axis, Expr n, Expr count, Direction direction);

/// The same for an x that holds just these `positions` of the n, and only at these `frequencies`.
/// It is one matrix product.
Expr partialDft(Expr x, int64_t axis, int64_t n, const Ints& positions, const Ints& frequencies,
                Direction direction);

}  // namespace oge
