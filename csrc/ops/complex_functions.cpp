// Functions of a complex number, on PyTorch's branches. Values are written in the parts so as not
// to cancel or overflow; the slopes are the textbook's.
#include <numbers>

#include "ops/families.h"
#include "ops/formulas.h"
#include "primitives/rules.h"

namespace oge {
namespace {

using namespace formulas;
using std::numbers::ln10;
using std::numbers::ln2;
using std::numbers::pi;

Expr angle(Expr z) { return atan2(imag(z), real(z)); }
Expr onCircle(Expr turned) { return complex(cos(turned), sin(turned)); }
Expr overI(Expr z) { return complex(imag(z), -real(z)); }
/// 1 - z. The sign of an imaginary zero, which picks the side of a cut, turns too.
Expr oneLess(Expr z) { return complex(1 - real(z), -imag(z)); }

Expr complexExp(Expr z) {
  const Expr value =
      isAll(imag(z), 0) ? cast(exp(real(z)), z.dtype()) : onCircle(imag(z)) * exp(real(z));
  return withSlope(value, z, [](Expr, Expr y) { return y; });
}

Expr complexExpm1(Expr z) {
  const Expr x = real(z), y = imag(z);
  return withSlope(complex(expm1(x) * cos(y) - 2 * square(sin(y / 2)), exp(x) * sin(y)), z,
                   [](Expr, Expr y) { return y + 1; });
}

Expr complexLog(Expr z) {
  return withSlope(complex(log(abs(z)), angle(z)), z, [](Expr z, Expr) { return 1 / z; });
}

Expr complexLog1p(Expr z) {
  const Expr x = real(z), far = complexLog(z + 1);
  const Expr near = 0.5 * log1p(x * (2 + x) + square(imag(z)));
  return withSlope(complex(where(abs(z) < 0.5, near, real(far)), imag(far)), z,
                   [](Expr z, Expr) { return 1 / (z + 1); });
}

Expr complexSqrt(Expr z) {
  const Expr x = real(z), y = imag(z), larger = sqrt(0.5 * abs(z) + 0.5 * abs(x));
  const Expr smaller = abs(y) / (2 * larger + cast(eq(larger, 0), x.dtype()));
  const Expr side = 1 - 2 * cast(signBit(y), x.dtype());
  return withSlope(complex(where(x < 0, smaller, larger), side * where(x < 0, larger, smaller)), z,
                   [](Expr, Expr y) { return 0.5 / y; });
}

Expr complexPow(Expr base, Expr exponent) {
  constexpr double kMostProducts = 64;
  if (const auto n = isAll(imag(exponent), 0) ? real(exponent).number() : std::nullopt) {
    if (*n == 0.5) return complexSqrt(base);
    if (*n == 0) return withSlope(fullLike(base, 1), base, [](Expr, Expr) { return Expr(0); });
    if (*n == 1) return base;
    if (std::abs(*n) <= kMostProducts && *n == std::floor(*n)) {
      if (*n < 0) return 1 / complexPow(base, -*n);
      const Expr even = *n < 4 ? square(base) : square(complexPow(base, std::floor(*n / 2)));
      return std::fmod(*n, 2) == 0 ? even : even * base;
    }
  }
  exponent = cast(exponent, base.dtype());
  const Expr vanishes = eq(base, 0) & (real(exponent) > 0);
  const Expr value =
      where(eq(exponent, 0), 1, masked(complexExp(exponent * complexLog(base)), ~vanishes));
  return withGradient(value, {base, exponent}, [](const Exprs& in, Expr y, Expr g) {
    const Expr a = in[0], b = in[1], flat = eq(a, 0) & eq(imag(b), 0) & (real(b) >= 0);
    return Exprs{masked(g * conj(b * complexPow(a, b - 1)), ne(b, 0)),
                 g * conj(masked(y * complexLog(a), ~flat))};
  });
}

Expr powerIn(DType dtype, Expr base, Expr exponent) {
  const Expr power = complexPow(cast(base, dtype), exponent);
  return expand(power, broadcastShapes(base.shape(), exponent.shape()));
}

Expr complexSin(Expr z) {
  return complex(sin(real(z)) * cosh(imag(z)), cos(real(z)) * sinh(imag(z)));
}

Expr complexCos(Expr z) {
  return complex(cos(real(z)) * cosh(imag(z)), -sin(real(z)) * sinh(imag(z)));
}

Expr complexTanh(Expr z) {
  const Expr t = tanh(real(z)), u = tan(imag(z));
  return withSlope(complex(t, u) / complex(fullLike(t, 1), t * u), z,
                   [](Expr, Expr y) { return 1 - square(y); });
}

Expr complexSigmoid(Expr z) {
  const Expr left = real(z) < 0, small = complexExp(where(left, z, -z));
  return withSlope(where(left, small, 1) / (1 + small), z,
                   [](Expr, Expr y) { return y * (1 - y); });
}

Expr complexAsin(Expr z) {
  const Expr a = complexSqrt(oneLess(z)), b = complexSqrt(z + 1);
  return withSlope(complex(atan2(real(z), real(a * b)), asinh(imag(conj(a) * b))), z,
                   [](Expr z, Expr) { return 1 / complexSqrt(oneLess(square(z))); });
}

Expr complexAcos(Expr z) {
  const Expr a = complexSqrt(oneLess(z)), b = complexSqrt(z + 1);
  return withSlope(complex(2 * atan2(real(a), real(b)), asinh(imag(conj(b) * a))), z,
                   [](Expr z, Expr) { return -1 / complexSqrt(oneLess(square(z))); });
}

Expr complexAcosh(Expr z) {
  const Expr a = complexSqrt(z - 1), b = complexSqrt(z + 1);
  return withSlope(complex(asinh(real(conj(a) * b)), 2 * atan2(imag(a), real(b))), z,
                   [](Expr z, Expr) { return 1 / (complexSqrt(z - 1) * complexSqrt(z + 1)); });
}

Expr complexAtanh(Expr z) {
  return withSlope(0.5 * (complexLog1p(z) - complexLog1p(-z)), z,
                   [](Expr z, Expr) { return 1 / (1 - square(z)); });
}

Expr complexSinc(Expr z) {
  // As for real numbers, a series serves where the derivatives of the quotient would cancel.
  const Expr turned = pi * z, near = abs(turned) < (partOf(z.dtype()) == DType::Double ? 0.1 : 0.7);
  const Expr squared = square(masked(turned, near)), far = where(near, 1, turned);
  Expr series = 1;
  for (int k = 10; k > 0; k -= 2) series = 1 - series * squared / (k * (k + 1));
  return where(near, series, complexSin(far) / far);
}

/// A shift that keeps an exponential in range, and is no infinity.
Expr finiteShift(Expr largest) { return stopGradient(masked(largest, ~isInf(largest))); }

Expr complexLogAddExp(Expr a, Expr b) {
  const Expr first = real(a) >= real(b), larger = where(first, a, b), smaller = where(first, b, a);
  return withGradient(larger + complexLog1p(complexExp(smaller - larger)), {a, b},
                      [](const Exprs& in, Expr, Expr g) {
                        return Exprs{g * conj(complexSigmoid(in[0] - in[1])),
                                     g * conj(complexSigmoid(in[1] - in[0]))};
                      });
}

Expr complexLogSumExp(Expr z, const Call& c) {
  const Ints axes = reducedAxes(c, z);
  const bool isEmpty = countOver(z, axes).integer() == 0;
  const Expr shift = isEmpty ? Expr(0) : finiteShift(amax(real(z), axes, true));
  return dropAxes(complexLog(sum(complexExp(z - shift), axes, true)) + shift, axes,
                  c.flag("keepdim"));
}

/// PyTorch's gradient for the size follows the result's direction, also where the size is negative.
Expr polar(Expr size, Expr turned) {
  return withGradient(onCircle(turned) * size, {size, turned}, [](const Exprs&, Expr y, Expr g) {
    return Exprs{real(conj(g) * sign(y)), imag(g * conj(y))};
  });
}

void addParts(OpTable& ops) {
  const auto add = [&](std::initializer_list<const char*> names, Expr (*function)(Expr)) {
    ops.add(names, [function](const Call& c) { return function(c.at(0)); });
    ops.allowComplex(names);
  };
  add({"real"}, real);
  add({"imag"}, imag);
  add({"conj", "_conj", "conj_physical", "_conj_physical"}, conj);
  add({"resolve_conj", "resolve_neg"}, [](Expr z) { return z; });
  add({"_neg_view"}, [](Expr z) { return -z; });
  add({"view_as_real"}, asPairs);
  add({"view_as_complex"}, fromPairs);
  add({"isreal"}, [](Expr z) { return eq(imag(z), 0); });
  ops.add("complex", [](const Call& c) { return complex(c.at(0), c.at(1)); });
  ops.add("polar", [](const Call& c) { return polar(c.at(0), c.at(1)); });
  ops.allowComplex({"complex", "polar"});  // For out=.
}

}  // namespace

void addComplexFunctions(OpTable& ops) {
  addParts(ops);
  const auto add = [&](std::initializer_list<const char*> names, Expr (*function)(Expr)) {
    ops.addComplex(names, [function](const Call& c) {
      return function(cast(c.at(0), complexOf(floatingType({c.at(0)}))));
    });
  };
  add({"angle"}, angle);
  add({"exp"}, complexExp);
  add({"exp2", "special_exp2"}, [](Expr z) { return complexExp(z * ln2); });
  add({"expm1", "special_expm1"}, complexExpm1);
  add({"log"}, complexLog);
  add({"log2"}, [](Expr z) { return complexLog(z) / ln2; });
  add({"log10"}, [](Expr z) { return complexLog(z) / ln10; });
  add({"log1p", "special_log1p"}, complexLog1p);
  add({"sqrt"}, complexSqrt);
  add({"rsqrt"}, [](Expr z) { return 1 / complexSqrt(z); });
  add({"sin"}, complexSin);
  add({"cos"}, complexCos);
  add({"tan"}, [](Expr z) { return overI(complexTanh(timesI(z))); });
  add({"sinh"}, [](Expr z) { return overI(complexSin(timesI(z))); });
  add({"cosh"}, [](Expr z) { return complexCos(timesI(z)); });
  add({"tanh"}, complexTanh);
  add({"asin", "arcsin"}, complexAsin);
  add({"acos", "arccos"}, complexAcos);
  add({"atan", "arctan"}, [](Expr z) { return timesI(complexAtanh(overI(z))); });
  add({"asinh", "arcsinh"}, [](Expr z) { return timesI(complexAsin(overI(z))); });
  add({"acosh", "arccosh"}, complexAcosh);
  add({"atanh", "arctanh"}, complexAtanh);
  add({"sinc", "special_sinc"}, complexSinc);
  add({"sigmoid", "special_expit"}, complexSigmoid);
  ops.addComplex({"pow"}, [](const Call& c) {
    return powerIn(floatingType({c.at(0), c.at(1)}), c.at(0), c.at(1));
  });
  ops.addComplex({"float_power"},
                 [](const Call& c) { return powerIn(DType::ComplexDouble, c.at(0), c.at(1)); });
  ops.addComplex({"ldexp"}, [](const Call& c) {
    const Expr n = toFloating(c.at(1));
    return c.at(0) * (isComplex(n.dtype()) ? complexExp(n * ln2) : pow(2, n));
  });
  ops.addComplex({"logaddexp"}, realFunctionOfTwo(complexLogAddExp));
  ops.addComplex({"logsumexp", "special_logsumexp"}, realFunction(complexLogSumExp));
}

}  // namespace oge
