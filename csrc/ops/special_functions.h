// Special functions of float or double tensors, with PyTorch's gradients. In float64 they are
// accurate to about 1e-13.
#pragma once

#include "ir/graph.h"

namespace oge::special {

Expr erfc(Expr x);
/// exp(x^2) erfc(x).
Expr erfcx(Expr x);
Expr erfinv(Expr x);
/// The inverse and the logarithm of the standard normal distribution function.
Expr ndtri(Expr p);
Expr logNdtr(Expr x);

/// log |gamma(x)|.
Expr lgamma(Expr x);
/// Derivative n + 1 of lgamma.
Expr polygamma(int64_t n, Expr x);

/// The modified Bessel functions I0 and I1, and the same times exp(-|x|).
Expr i0(Expr x);
Expr i1(Expr x);
Expr i0e(Expr x);
Expr i1e(Expr x);

}  // namespace oge::special
