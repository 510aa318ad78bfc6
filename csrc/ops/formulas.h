// What the families of mathematical operators share.
#pragma once

#include <functional>
#include <limits>

#include "ops/table.h"
#include "primitives/all.h"

namespace oge::formulas {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Dtypes.

/// The tensor that PyTorch makes of a result that is weak.
Expr asTensor(Expr x);
/// The dtype of a real function of these operands.
DType floatingType(const Exprs& operands);
/// The dtype that PyTorch's kernels compute in: float for half and bfloat16.
inline DType computeType(DType dtype) { return isReducedFloat(dtype) ? DType::Float : dtype; }
inline Expr widened(Expr x) { return cast(x, computeType(x.dtype())); }

/// Rules for a real function of the first argument, or of the first two. It gets them in one
/// floating dtype, of at least 32 bits, so that its result is rounded once.
Rule realFunction(std::function<Expr(Expr)> function);
Rule realFunction(std::function<Expr(Expr, const Call&)> function);
Rule realFunctionOfTwo(std::function<Expr(Expr, Expr)> function);

// Gradients.

/// `y`, an elementwise function of x (if complex, a holomorphic one), with this derivative. `slope`
/// must capture no Expr.
Expr withSlope(Expr y, Expr x, std::function<Expr(Expr x, Expr y)> slope);
/// torch.clamp, with the running release's gradient at the bounds. Either may be undefined.
Expr clampAsTorch(Expr x, Expr low, Expr high);
/// sqrt(x), whose gradient at 0 is 0.
Expr rootOrZero(Expr x);

// Elementwise functions.

inline Expr isFinite(Expr x) { return ~(isNan(x) | isInf(x)); }
/// x < 0, and also true for -0.
Expr signBit(Expr x);
/// x * factor, in the dtype of x.
Expr scaled(Expr x, Expr factor);
Expr rsqrt(Expr x);
Expr tan(Expr x);
Expr atan2(Expr y, Expr x);
Expr sinh(Expr x);
Expr cosh(Expr x);
Expr asinh(Expr x);
Expr logAddExp(Expr a, Expr b);
/// x log(y), but 0 where x is.
Expr xLogY(Expr x, Expr y);

// Axes.

/// The axes, made non-negative and ascending, that the argument `dim` names. None or [] is all.
Ints reducedAxes(const Call& call, Expr x);
/// A result that kept its reduced axes, without them unless `keep`.
Expr dropAxes(Expr x, const Ints& axes, bool keep = false);
/// Applies a function that keeps the shape along an axis. A scalar counts as a vector of one.
Expr alongDim(Expr x, int64_t dim, const std::function<Expr(Expr x, int64_t axis)>& function);
/// x without its first `front` and last `back` elements along an axis.
Expr trimmed(Expr x, int64_t axis, int64_t front, int64_t back);

// Reductions.

Expr logSumExp(Expr x, const Ints& axes, bool keep);
/// torch.linalg.vector_norm, with its gradient at zeros and ties.
Expr vectorNorm(Expr x, double order, const Ints& axes, bool keep);
/// amax or amin as norms have it: 0 over an empty axis.
Expr extremeOrZero(Expr x, const Ints& axes, bool largest, bool keep);

/// The running reduction by an associative function, in log2(size) steps that double the reach.
/// Nothing is divided, so the gradients of a product are exact at zeros.
Expr scan(Expr x, int64_t axis, Expr identity, Expr (*combine)(Expr, Expr));
Expr runningProduct(Expr x, int64_t axis);
/// prod, for complex numbers too.
Expr productOver(Expr x, const Ints& axes, bool keep = false);

/// Applies `body` `count` times to values whose shapes do not change. A few steps are unrolled.
Exprs iterate(Expr count, const Exprs& initial,
              const std::function<Exprs(Expr step, const Exprs& carried)>& body);
/// As loop() without a condition, and unrolled in the same way.
Exprs loopOrUnroll(Expr count, const Exprs& initial, const LoopBody& body);
/// Only the scanned values of that.
Exprs collect(Expr count, const Exprs& initial, const LoopBody& body);
inline constexpr int64_t kMostUnrolledSteps = 12;

}  // namespace oge::formulas
