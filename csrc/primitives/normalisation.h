// What batch, instance, layer and group normalisation share.
#pragma once

#include "ir/builder.h"

namespace oge {

namespace prim {
/// (x), "axes", "eps": gives the two fields of Standardised.
extern const Primitive standardise;
}  // namespace prim

struct Standardised {
  /// (x - mean) * rstd
  Expr value;
  /// 1 / sqrt(variance + eps), with the axes kept.
  Expr rstd;
};
/// Gives x, which is float or double, a mean of 0 and a variance of 1 over these axes.
Standardised standardise(Expr x, const Ints& axes, double eps);
/// The biased variance, with the axes kept.
Expr varianceOver(Expr x, const Ints& axes);

}  // namespace oge
