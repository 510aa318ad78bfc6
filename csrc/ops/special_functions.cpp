#include "ops/special_functions.h"

#include <array>
#include <cmath>
#include <numbers>

#include "ops/formulas.h"

namespace oge::special {
namespace {

using namespace formulas;
using std::numbers::inv_sqrtpi;
using std::numbers::pi;
using std::numbers::sqrt2;

/// A smooth function on [-1, 1], whose values are near 1, as a Chebyshev series. The coefficients
/// are fitted to a slow and plain definition of the function.
class Series {
 public:
  explicit Series(const std::function<double(double)>& function) {
    for (int node = 0; node < kNodes; ++node) {
      const double angle = pi * (node + 0.5) / kNodes, value = function(std::cos(angle));
      for (int k = 0; k < kNodes; ++k) coefficients_[k] += 2 * value * std::cos(k * angle) / kNodes;
    }
  }

  /// Clenshaw's recurrence, over as many terms as the dtype of t can tell apart.
  Expr operator()(Expr t) const {
    const double negligible = t.dtype() == DType::Double ? 2e-14 : 2e-8;
    int last = kNodes - 1;
    while (std::abs(coefficients_[last]) < negligible) --last;
    Expr next = coefficients_[last], afterNext = 0;
    for (int k = last - 1; k > 0; --k) {
      afterNext = std::exchange(next, (2 * t) * next + (coefficients_[k] - afterNext));
    }
    return t * next + (coefficients_[0] / 2 - afterNext);
  }

 private:
  static constexpr int kNodes = 96;
  std::array<double, kNodes> coefficients_{};
};

/// Maps [0, infinity] to [-1, 1], with `middle` going to 0, and back.
Expr compress(Expr x, double middle) { return 1 - 2 * middle / (x + middle); }
double decompress(double t, double middle) { return middle * (1 + t) / (1 - t); }

double referenceErfcx(double x) {
  if (x < 3) return std::exp(x * x) * std::erfc(x);
  double fraction = x;
  for (int k = 100; k > 0; --k) fraction = x + 0.5 * k / fraction;
  return inv_sqrtpi / fraction;
}

/// For x >= 0.
Expr scaledTail(Expr x) {
  constexpr double kMiddle = 4;
  static const Series series([](double t) {
    const double x = decompress(t, kMiddle);
    return (1 + 2 * x) * referenceErfcx(x);
  });
  return series(compress(x, kMiddle)) / (1 + 2 * x);
}

/// The z >= 0 for which -log(1 - erf(z)^2) is w, by bisection.
double referenceErfinv(double w) {
  double low = 0, high = std::sqrt(w);
  for (int step = 0; step < 64; ++step) {
    const double z = (low + high) / 2, e = std::erf(z);
    const double reached =
        z < 0.5 ? -std::log1p(-e * e) : z * z - std::log(referenceErfcx(z) * (1 + e));
    (reached < w ? low : high) = z;
  }
  return low;
}

/// erfinv(x). The caller gives 1 - x^2 too, since it may know that better than x does.
Expr inverseErf(Expr x, Expr complement) {
  // With w = -log(1 - x^2), which no double takes beyond kLargest, erfinv(x) / sqrt(w) is smooth.
  constexpr double kLargest = 750, kOffset = 6;
  static const double span = std::log(1 + kLargest / kOffset);
  static const Series series([](double t) {
    const double w = kOffset * std::expm1(span * (t + 1) / 2);
    return referenceErfinv(w) / std::sqrt(w);
  });
  const Expr w = -where(abs(x) < 0.5, log1p(-square(x)), log(complement));
  const Expr t = log(1 + clamp(w, {}, kLargest) / kOffset) * (2 / span) - 1;
  return where(abs(x) < 1e-9, x / (2 * inv_sqrtpi), sign(x) * sqrt(w) * series(t));
}

/// The gamma functions step up to where Stirling's series is exact for the dtype of their result.
int shiftFor(DType dtype) { return dtype == DType::Double ? 10 : 6; }
/// The Bernoulli numbers B2, B4, ...
constexpr std::array kBernoulli{1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                                5.0 / 66, -691.0 / 2730, 7.0 / 6};

double factorial(double n) { return std::tgamma(n + 1); }

/// The sum of B(2k) weight(2k) / z^(2k).
Expr bernoulliSeries(Expr z, DType dtype, const std::function<double(double)>& weight) {
  const Expr step = 1 / square(z);
  Expr total = 0;
  for (size_t k = dtype == DType::Double ? kBernoulli.size() : 5; k > 0; --k) {
    total = (total + kBernoulli[k - 1] * weight(2 * static_cast<double>(k))) * step;
  }
  return total;
}

/// x in float64, or 1 - x if it is negative.
Expr mirroredArgument(Expr x) {
  const Expr wide = cast(x, DType::Double);
  return where(x < 0, 1 - wide, wide);
}

/// lgamma(x) + log(factor), for x >= 0.
Expr positiveLgamma(Expr x, Expr factor, DType dtype) {
  const int shift = shiftFor(dtype);
  Expr product = x, z = x + shift;
  for (int k = 1; k < shift; ++k) product = product * (x + k);
  // Only the product of float64 numbers can overflow.
  if (dtype == DType::Double) {
    product = where(x < shift, product, 1);
    z = where(x < shift, z, x);
  }
  const Expr tail = z * bernoulliSeries(z, dtype, [](double m) { return 1 / (m * (m - 1)); });
  return (z - 0.5) * (log(z) - 1) + (std::log(2 * pi) - 1) / 2 + tail - log(product / factor);
}

/// For x >= 0.
Expr positivePolygamma(int64_t order, Expr x, DType dtype) {
  const auto n = static_cast<double>(order);
  const int64_t shift = shiftFor(dtype) + order;
  const Expr z = x + shift;
  Expr steps = pow(x, -n - 1) + 0.5 * pow(z, -n - 1);
  for (int64_t k = 1; k < shift; ++k) steps = steps + pow(x + k, -n - 1);
  const Expr tail =
      bernoulliSeries(z, dtype, [n](double m) { return factorial(m + n - 1) / factorial(m); });
  if (order == 0) return log(z) - tail - steps;
  return (order % 2 == 0 ? -1 : 1) *
         (factorial(n) * steps + (factorial(n - 1) + tail) * pow(z, -n));
}

/// Derivative n of pi cot(pi x). Each is a polynomial in the cotangent c, as c' = -pi (1 + c^2).
Expr cotangentDerivative(int64_t n, Expr x) {
  std::vector<double> coefficients{0, pi};
  for (int64_t order = 0; order < n; ++order) {
    std::vector<double> derived(coefficients.size() + 1);
    for (size_t k = 1; k < coefficients.size(); ++k) {
      const double term = -pi * static_cast<double>(k) * coefficients[k];
      derived[k - 1] += term;
      derived[k + 1] += term;
    }
    coefficients = std::move(derived);
  }
  const Expr angle = pi * (x - round(x)), c = cos(angle) / sin(angle);
  Expr total = coefficients.back();
  for (size_t k = coefficients.size() - 1; k > 0; --k) total = total * c + coefficients[k - 1];
  return total;
}

/// exp(-x) I(x) of order 0 or 1: the power series, or for large x the asymptotic one.
double referenceBessel(int order, double x) {
  const bool small = x < 30;
  double term = small ? std::pow(x / 2, order) * std::exp(-x) : 1 / std::sqrt(2 * pi * x);
  double total = term;
  for (int k = 1; k < (small ? 100 : 30); ++k) {
    term *= small ? x * x / (4 * k * (k + order))
                  : ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * x);
    total += term;
  }
  return total;
}

constexpr double kBesselMiddle = 6;

Expr timesExpOfSize(Expr y, Expr x) { return y * exp(abs(x) / 2) * exp(abs(x) / 2); }

/// PyTorch takes the limit at 0 of the derivative of I1 for all that is this close to 0.
Expr halfNearZero(Expr x, const std::function<Expr(Expr)>& slope) {
  const Expr away = abs(x) > epsilonOf(x.dtype());
  return where(away, slope(where(away, x, epsilonOf(x.dtype()))), 0.5);
}

}  // namespace

Expr erfc(Expr x) {
  const Expr tail = exp(-square(x)) * scaledTail(abs(x));
  const Expr twice = cast(x < 0, x.dtype()) * 2;
  return withSlope(twice + (1 - twice) * tail, x,
                   [](Expr x, Expr) { return -2 * inv_sqrtpi * exp(-square(x)); });
}

Expr erfcx(Expr x) {
  const Expr tail = scaledTail(abs(x));
  return withSlope(where(x < 0, 2 * exp(square(x)) - tail, tail), x,
                   [](Expr x, Expr y) { return 2 * x * y - 2 * inv_sqrtpi; });
}

Expr erfinv(Expr x) {
  return withSlope(inverseErf(x, (1 - x) * (1 + x)), x,
                   [](Expr, Expr y) { return exp(square(y)) / (2 * inv_sqrtpi); });
}

Expr ndtri(Expr p) {
  return withSlope(sqrt2 * inverseErf(2 * p - 1, 4 * p * (1 - p)), p,
                   [](Expr, Expr y) { return std::sqrt(2 * pi) * exp(0.5 * square(y)); });
}

Expr logNdtr(Expr x) {
  const Expr half = 0.5 * scaledTail(abs(x) / sqrt2), exponent = -0.5 * square(x);
  return withSlope(where(x < 0, log(half) + exponent, log1p(-half * exp(exponent))), x,
                   [](Expr x, Expr y) { return exp(-0.5 * square(x) - y) * (inv_sqrtpi / sqrt2); });
}

// The gamma functions subtract large terms, so they are computed in float64 whatever the dtype.
// Only the sine of a negative number's reflection is not.
Expr lgamma(Expr x) {
  const Expr negative = x < 0, reflects = cast(negative, DType::Double);
  const Expr sine = where(negative, abs(sin(pi * (x - round(x)))), 1);
  const Expr mirrored = positiveLgamma(mirroredArgument(x), cast(sine, DType::Double), x.dtype());
  const Expr reflected = mirrored * (1 - 2 * reflects) + reflects * std::log(pi);
  const Expr value = where(isInf(x), kInfinity, cast(reflected, x.dtype()));
  return withSlope(value, x, [](Expr x, Expr) { return polygamma(0, x); });
}

Expr polygamma(int64_t n, Expr x) {
  const Expr negative = x < 0, y = widened(x);
  const Expr mirrored = cast(positivePolygamma(n, mirroredArgument(x), x.dtype()), y.dtype());
  Expr reflected = (n % 2 == 0 ? mirrored : -mirrored) - cotangentDerivative(n, y);
  if (n == 0) reflected = where(eq(y, round(y)), kNan, reflected);
  return withSlope(cast(where(negative, reflected, mirrored), x.dtype()), x,
                   [n](Expr x, Expr) { return polygamma(n + 1, x); });
}

Expr i0e(Expr x) {
  static const Series series([](double t) {
    const double x = decompress(t, kBesselMiddle);
    return std::sqrt(1 + 4 * x) * referenceBessel(0, x);
  });
  return withSlope(series(compress(abs(x), kBesselMiddle)) / sqrt(1 + 4 * abs(x)), x,
                   [](Expr x, Expr y) { return i1e(x) - sign(x) * y; });
}

Expr i1e(Expr x) {
  static const Series series([](double t) {
    const double x = decompress(t, kBesselMiddle);
    return std::pow(2 + x, 1.5) * referenceBessel(1, x) / x;
  });
  const Expr shifted = 2 + abs(x);
  const Expr value = series(compress(abs(x), kBesselMiddle)) * (x / shifted) / sqrt(shifted);
  return withSlope(value, x, [](Expr x, Expr) {
    return halfNearZero(x, [](Expr z) { return i0e(z) - i1e(z) * (sign(z) + 1 / z); });
  });
}

Expr i0(Expr x) {
  return withSlope(timesExpOfSize(i0e(x), x), x, [](Expr x, Expr) { return i1(x); });
}

Expr i1(Expr x) {
  return withSlope(timesExpOfSize(i1e(x), x), x, [](Expr x, Expr) {
    return halfNearZero(x, [](Expr z) { return i0(z) - i1(z) / z; });
  });
}

}  // namespace oge::special
