// Arithmetic, powers, logarithms and rounding. Operands go by position, since the overloads and
// the _foreach_ forms name them differently.
#include <cmath>
#include <numbers>

#include "ops/families.h"
#include "ops/formulas.h"

namespace oge {
namespace {

using namespace formulas;
using std::numbers::ln10;
using std::numbers::ln2;
using std::numbers::pi;

Rule unary(Expr (*function)(Expr)) {
  return [function](const Call& c) { return asTensor(function(c.at(0))); };
}

Rule binary(Expr (*function)(Expr, Expr)) {
  return [function](const Call& c) { return asTensor(function(c.at(0), c.at(1))); };
}

/// b * alpha, in the dtype of its sum with a.
Expr addend(Expr a, Expr b, Expr alpha) {
  if (!alpha || alpha.number() == 1) return b;
  return b.weak() ? b * alpha : scaled(cast(b, resultType({a, b})), alpha);
}

Expr divide(const Call& c) {
  const std::string mode = c.text("rounding_mode");
  if (mode == "floor") return asTensor(floorDivide(c.at(0), c.at(1)));
  if (mode == "trunc") return asTensor(truncDivide(c.at(0), c.at(1)));
  return asTensor(c.at(0) / c.at(1));
}

Expr lerp(Expr start, Expr end, Expr weight) {
  // From the nearer end, so that weights of 0 and 1 are exact.
  const Expr span = end - start;
  if (const auto number = weight.number(); number && weight.weak()) {
    return std::abs(*number) < 0.5 ? start + weight * span : end - (1 - weight) * span;
  }
  const Expr value = where(abs(weight) < 0.5, start + weight * span, end - (1 - weight) * span);
  return withGradient(value, {start, end, cast(weight, value.dtype())},
                      [](const Exprs& in, Expr, Expr g) {
                        return Exprs{g * conj(1 - in[2]), g * conj(in[2]), g * conj(in[1] - in[0])};
                      });
}

Expr hypot(Expr a, Expr b) {
  // Scaled, so that the squares cannot overflow.
  const Expr large = maximum(abs(a), abs(b)), small = minimum(abs(a), abs(b));
  const Expr finite = large * sqrt(1 + square(masked(small / large, ne(large, 0))));
  return withGradient(where(isInf(a) | isInf(b), kInfinity, finite), {a, b},
                      [](const Exprs& in, Expr y, Expr g) {
                        return Exprs{g * in[0] / y, g * in[1] / y};
                      });
}

/// x * 2^n for whole n, in two steps, since 2^n alone may overflow.
Expr timesPowerOfTwo(Expr x, Expr n) {
  const Expr half = floor(n / 2);
  return x * pow(2, half) * pow(2, n - half);
}

/// The e for which |x| / 2^e is in [1/2, 1). It is 0 for 0, infinities and NaN.
Expr exponentOf(Expr x) {
  const Expr size = abs(stopGradient(x));
  const Expr guess = floor(log(size) / ln2) + 1;
  const Expr mantissa = timesPowerOfTwo(size, -guess);
  const Expr exponent = guess + cast(mantissa >= 1, x.dtype()) - cast(mantissa < 0.5, x.dtype());
  return masked(exponent, isFinite(x) & ne(x, 0));
}

Expr nextAfter(const Call& c) {
  const DType dtype = floatingType({c.at(0), c.at(1)});
  const Expr x = cast(c.at(0), dtype), target = cast(c.at(1), dtype);
  const Expr from = cast(x, DType::Double), direction = sign(cast(target, DType::Double) - from);
  const double epsilon = epsilonOf(dtype), largest = largestOf(dtype);
  // Towards zero from a power of two, the numbers lie twice as close.
  const Expr inner = where(direction * from < 0, abs(from) * (1 - epsilon / 2), abs(from));
  const Expr gap = epsilon * pow(2, exponentOf(clamp(inner, tinyOf(dtype), largest)) - 1);
  const Expr next = where(isInf(from), sign(from) * largest, from + direction * gap);
  const Expr value = where(eq(x, target) | isNan(target), target, cast(next, dtype));
  return withGradient(value, {x, target}, [](const Exprs& in, Expr, Expr g) {
    return Exprs{masked(g, ne(in[0], in[1])), Expr()};
  });
}

Expr roundTo(const Call& c) {
  const Expr x = c.at(0);
  const int64_t decimals = c.integer("decimals", 0);
  if (decimals == 0 || !isFloating(x.dtype())) return round(x);
  const double scale = std::pow(10.0, static_cast<double>(std::abs(decimals)));
  const Expr wide = widened(x);
  return cast(decimals > 0 ? round(wide * scale) / scale : round(wide / scale) * scale, x.dtype());
}

void addSumsAndProducts(OpTable& ops) {
  ops.add("add",
          [](const Call& c) { return asTensor(c.at(0) + addend(c.at(0), c.at(1), c["alpha"])); });
  ops.add({"sub", "subtract"},
          [](const Call& c) { return asTensor(c.at(0) - addend(c.at(0), c.at(1), c["alpha"])); });
  ops.add("rsub",
          [](const Call& c) { return asTensor(c.at(1) - addend(c.at(1), c.at(0), c["alpha"])); });
  ops.add({"mul", "multiply"}, binary([](Expr a, Expr b) { return a * b; }));
  ops.add({"div", "divide", "true_divide"}, divide);
  ops.add("floor_divide", binary(floorDivide));
  ops.add("remainder", binary(remainder));
  ops.add("fmod", binary(fmod));
  ops.add({"neg", "negative"}, unary([](Expr x) { return -x; }));
  ops.add("reciprocal", unary([](Expr x) { return 1 / x; }));
  ops.add("addcmul", [](const Call& c) {
    return c.at(0) + addend(c.at(0), c["tensor1"] * c["tensor2"], c["value"]);
  });
  ops.add("addcdiv", [](const Call& c) {
    return c.at(0) + addend(c.at(0), c["tensor1"] / c["tensor2"], c["value"]);
  });
  ops.add("lerp", [](const Call& c) { return lerp(c.at(0), c.at(1), c.at(2)); });
  ops.add("deg2rad", realFunction([](Expr x) { return x * (pi / 180); }));
  ops.add("rad2deg", realFunction([](Expr x) { return x * (180 / pi); }));
}

void addPowers(OpTable& ops) {
  ops.add("pow", binary(pow));
  ops.add("float_power", binary([](Expr base, Expr exponent) {
            const auto wide = [](Expr x) { return x.weak() ? x : cast(x, DType::Double); };
            return pow(wide(base), wide(exponent));
          }));
  ops.add("square", unary([](Expr x) {
            return square(x.dtype() == DType::Bool ? cast(x, DType::Int64) : x);
          }));
  ops.add("sqrt", unary(sqrt));
  ops.add("rsqrt", realFunction(rsqrt));
  ops.add("hypot", realFunctionOfTwo(hypot));
  ops.add("exp", unary(exp));
  ops.add({"exp2", "special_exp2"}, realFunction([](Expr x) {
            return withSlope(pow(2, x), x, [](Expr, Expr y) { return y * ln2; });
          }));
  ops.add({"expm1", "special_expm1"}, unary(expm1));
  ops.add("log", unary(log));
  ops.add("log2", realFunction([](Expr x) {
            // Exact at powers of two, which floor() and ceil() of the result depend on.
            const Expr near = log(x) / ln2, whole = round(near);
            return withSlope(where(eq(pow(2, whole), x), whole, near), x,
                             [](Expr x, Expr) { return 1 / (x * ln2); });
          }));
  ops.add("log10", realFunction([](Expr x) {
            const Expr near = log(x) / ln10, whole = round(near);
            return withSlope(where(eq(pow(10, whole), x), whole, near), x,
                             [](Expr x, Expr) { return 1 / (x * ln10); });
          }));
  ops.add({"log1p", "special_log1p"}, unary(log1p));
  ops.add("logaddexp", realFunctionOfTwo(logAddExp));
  ops.add("logaddexp2",
          realFunctionOfTwo([](Expr a, Expr b) { return logAddExp(a * ln2, b * ln2) / ln2; }));
  ops.add("ldexp", realFunctionOfTwo([](Expr x, Expr n) { return x * pow(2, n); }));
  ops.add("frexp", [](const Call& c) {
    const Expr x = widened(c.at(0)), exponent = exponentOf(x);
    return Exprs{cast(timesPowerOfTwo(x, -exponent), c.at(0).dtype()),
                 cast(exponent, DType::Int32)};
  });
}

void addSignsAndRounding(OpTable& ops) {
  ops.add({"abs", "absolute"}, unary(abs));
  ops.add({"sign", "sgn"}, unary(sign));
  ops.add("signbit", unary(signBit));
  ops.add("copysign", realFunctionOfTwo([](Expr x, Expr other) {
            return abs(x) * (1 - 2 * cast(signBit(other), x.dtype()));
          }));
  ops.add("heaviside", binary([](Expr x, Expr atZero) {
            return where(eq(x, 0), atZero, cast(x > 0, x.dtype()));
          }));
  ops.add("floor", unary(floor));
  ops.add("ceil", unary(ceil));
  ops.add({"trunc", "fix"}, unary(trunc));
  ops.add({"round", "special_round"}, roundTo);
  ops.add("frac", unary([](Expr x) { return x - trunc(x); }));
  ops.add("nextafter", nextAfter);

  ops.add("positive", [](const Call& c) { return c.at(0); });
  ops.add("angle", realFunction([](Expr x) {
            return where(isNan(x), stopGradient(x), cast(x < 0, x.dtype()) * pi);
          }));
}

}  // namespace

void addArithmetic(OpTable& ops) {
  addSumsAndProducts(ops);
  addPowers(ops);
  addSignsAndRounding(ops);
}

}  // namespace oge
