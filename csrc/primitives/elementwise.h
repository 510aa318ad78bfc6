// Element by element. Operands broadcast, and dtypes promote as in PyTorch: the result is weak only
// if all operands are. Functions of real numbers take integers to the default float dtype.
// Values and gradients are PyTorch's, at infinities, NaNs, kinks and ties too.
#pragma once

#include "ir/builder.h"

namespace oge {

/// torch.result_type. Undefined operands are skipped.
DType resultType(const Exprs& operands);
/// The dtype of a tensor that is made from a number of this one.
DType defaultTypeOf(DType number);
/// The result is strong.
Expr cast(Expr x, DType dtype);
/// x if it is floating or complex, or else x in the default float dtype (double, if x is weak).
Expr toFloating(Expr x);

Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator*(Expr a, Expr b);
/// True division.
Expr operator/(Expr a, Expr b);
Expr operator-(Expr x);
/// Python's // and %, and C's / and %, for integers and floats.
Expr floorDivide(Expr a, Expr b);
Expr remainder(Expr a, Expr b);
Expr truncDivide(Expr a, Expr b);
Expr fmod(Expr a, Expr b);
Expr pow(Expr base, Expr exponent);
/// NaN wins. A tie splits the gradient evenly.
Expr maximum(Expr a, Expr b);
Expr minimum(Expr a, Expr b);
/// Either bound may be undefined. The gradient passes at the bounds.
Expr clamp(Expr x, Expr low, Expr high);
Expr where(Expr condition, Expr a, Expr b);
/// where(keep, x, 0).
Expr masked(Expr x, Expr keep);

Expr eq(Expr a, Expr b);
Expr ne(Expr a, Expr b);
Expr operator<(Expr a, Expr b);
Expr operator<=(Expr a, Expr b);
Expr operator>(Expr a, Expr b);
Expr operator>=(Expr a, Expr b);
/// Logical: operands are cast to bool.
Expr operator&(Expr a, Expr b);
Expr operator|(Expr a, Expr b);
Expr operator^(Expr a, Expr b);
Expr operator~(Expr x);
Expr isNan(Expr x);
Expr isInf(Expr x);

Expr abs(Expr x);
Expr sign(Expr x);
Expr floor(Expr x);
Expr ceil(Expr x);
Expr trunc(Expr x);
/// Halves go to the even neighbour.
Expr round(Expr x);
Expr square(Expr x);
Expr sqrt(Expr x);
Expr exp(Expr x);
Expr log(Expr x);
/// Accurate near 0.
Expr expm1(Expr x);
Expr log1p(Expr x);
Expr sin(Expr x);
Expr cos(Expr x);
Expr atan(Expr x);
Expr tanh(Expr x);
Expr erf(Expr x);
Expr sigmoid(Expr x);
Expr relu(Expr x);
/// log(1 + exp(x)), without overflow.
Expr softplus(Expr x);
/// The exact form, with erf.
Expr gelu(Expr x);

}  // namespace oge
