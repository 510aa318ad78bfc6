// Transforms along one axis, unscaled. The input is cut, or padded with zeros, to fit n points.
#pragma once

#include "primitives/dft.h"

namespace oge::fourier {

Expr whole(Expr x, int64_t axis, Expr n, Direction direction);
/// Of real x, the n / 2 + 1 frequencies that the others mirror.
Expr toHalf(Expr x, int64_t axis, Expr n, Direction direction);
/// The real signal of such a half.
Expr fromHalf(Expr x, int64_t axis, Expr n, Direction direction);

}  // namespace oge::fourier
