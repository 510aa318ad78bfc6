// Circular and hyperbolic functions, from primitives that every runtime has in float64 too.
// The values are written so as not to cancel or overflow; the slopes are the textbook's.
#include <numbers>

#include "ops/families.h"
#include "ops/formulas.h"

namespace oge {
namespace {

using namespace formulas;
using std::numbers::pi;

Expr asin(Expr x) {
  return withSlope(atan(x / sqrt((1 - x) * (1 + x))), x,
                   [](Expr x, Expr) { return rsqrt(1 - square(x)); });
}

Expr acos(Expr x) {
  return withSlope(2 * atan(sqrt((1 - x) / (1 + x))), x,
                   [](Expr x, Expr) { return -rsqrt(1 - square(x)); });
}

/// Beyond this, x^2 + 1 rounds to x^2 in any dtype.
constexpr double kHuge = 1e9;

Expr acosh(Expr x) {
  const Expr moderate = log1p((x - 1) + sqrt(x - 1) * sqrt(x + 1));
  return withSlope(where(x > kHuge, log(x) + std::numbers::ln2, moderate), x,
                   [](Expr x, Expr) { return rsqrt(square(x) - 1); });
}

Expr atanh(Expr x) {
  return withSlope(0.5 * (log1p(x) - log1p(-x)), x,
                   [](Expr x, Expr) { return 1 / (1 - square(x)); });
}

Expr sinc(Expr x) {
  // Near 0 the derivatives of the quotient cancel, and those of its series do not.
  const Expr angle = pi * x, near = abs(angle) < (x.dtype() == DType::Double ? 0.1 : 0.7);
  const Expr squared = square(masked(angle, near)), far = where(near, 1, angle);
  Expr series = 1;
  for (int k = 10; k > 0; k -= 2) series = 1 - series * squared / (k * (k + 1));
  return where(near, series, sin(far) / far);
}

}  // namespace

namespace formulas {

Expr tan(Expr x) {
  return withSlope(sin(x) / cos(x), x, [](Expr, Expr y) { return 1 + square(y); });
}

Expr atan2(Expr y, Expr x) {
  // The quotient is NaN for two zeros and for two infinities.
  const Expr ratio = where(eq(abs(y), abs(x)), sign(y) * sign(x), y / x);
  const Expr halfTurn = pi * (1 - 2 * cast(signBit(y), y.dtype()));
  const Expr angle = atan(ratio) + halfTurn * cast(signBit(x), x.dtype());
  return withGradient(angle, {y, x}, [](const Exprs& in, Expr, Expr g) {
    const Expr squared = square(in[0]) + square(in[1]);
    const Expr scale = g / where(eq(squared, 0), kInfinity, squared);
    return Exprs{scale * in[1], -scale * in[0]};
  });
}

Expr cosh(Expr x) {
  const Expr root = exp(0.5 * abs(x));
  return withSlope((0.5 * root) * root + 0.5 / square(root), x,
                   [](Expr x, Expr) { return sinh(x); });
}

Expr sinh(Expr x) {
  return withSlope(tanh(x) * cosh(x), x, [](Expr x, Expr) { return cosh(x); });
}

Expr asinh(Expr x) {
  const Expr size = abs(x), moderate = log1p(size + square(x) / (1 + sqrt(1 + square(x))));
  return withSlope(sign(x) * where(size > kHuge, log(size) + std::numbers::ln2, moderate), x,
                   [](Expr x, Expr) { return rsqrt(square(x) + 1); });
}

}  // namespace formulas

void addTrigonometry(OpTable& ops) {
  ops.add("sin", [](const Call& c) { return asTensor(sin(c.at(0))); });
  ops.add("cos", [](const Call& c) { return asTensor(cos(c.at(0))); });
  ops.add("tan", realFunction(tan));
  ops.add({"asin", "arcsin"}, realFunction(asin));
  ops.add({"acos", "arccos"}, realFunction(acos));
  ops.add({"atan", "arctan"}, [](const Call& c) { return asTensor(atan(c.at(0))); });
  ops.add({"atan2", "arctan2"}, realFunctionOfTwo(atan2));
  ops.add("sinh", realFunction(sinh));
  ops.add("cosh", realFunction(cosh));
  ops.add("tanh", [](const Call& c) { return asTensor(tanh(c.at(0))); });
  ops.add({"asinh", "arcsinh"}, realFunction(asinh));
  ops.add({"acosh", "arccosh"}, realFunction(acosh));
  ops.add({"atanh", "arctanh"}, realFunction(atanh));
  ops.add({"sinc", "special_sinc"}, realFunction(sinc));
}

}  // namespace oge
