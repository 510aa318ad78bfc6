// Draws from the Gamma and Dirichlet distributions, and so from Beta, chi-squared and Student's t.
//
// A draw x has the gradient -(d cdf / d parameter) / pdf (Jankowiak and Obermeyer, 2018). PyTorch
// approximates that to a few digits. To give the same gradient, this file has the same regions,
// expansions and fitted coefficients.
#include <array>
#include <span>

#include "ops/families.h"
#include "ops/formulas.h"
#include "ops/special_functions.h"

namespace oge {
namespace {

using namespace formulas;

/// At least 95% of the candidates are accepted. All of six fail less often than 1 in 2^26, which is
/// below the resolution of a uniform float32.
constexpr int64_t kCandidates = 6;

/// The logarithm of a Gamma draw, by the method of Marsaglia and Tsang.
Expr drawLogGamma(Expr concentration) {
  const Expr given = widened(stopGradient(concentration));
  const Expr alpha =
      checked(given, ~any(given < 0, allAxes(given)), "a concentration must not be negative");
  const Expr isSmall = alpha < 1;
  const DType dtype = alpha.dtype();
  const Expr d = where(isSmall, alpha + 1, alpha) - 1.0 / 3;
  Shape candidates = alpha.shape();
  candidates.insert(candidates.begin(), kCandidates);
  // v = (1 + z / sqrt(9 d))^3. Where that is negative its logarithm is NaN, and it is rejected.
  const Expr z = randomNormal(candidates, dtype), logV = 3 * log1p(z / sqrt(9 * d));
  const Expr isAccepted =
      log1p(-randomUniform(candidates, dtype)) < square(z) / 2 + d * (logV - expm1(logV));
  Expr taken = zerosLike(d);
  for (int64_t i = 0; i < kCandidates; ++i) {
    taken = where(select(isAccepted, 0, i), select(logV, 0, i), taken);
  }
  return log(d) + taken + masked(log1p(-randomUniform(alpha.shape(), dtype)) / alpha, isSmall);
}

/// A polynomial in several variables, of degree 3 in the last and 2 in the others. The power of the
/// last changes fastest among the coefficients.
Expr polynomial(std::span<const double> coefficients, std::span<const Expr> variables) {
  if (variables.empty()) return coefficients[0];
  const size_t powers = variables.size() == 1 ? 4 : 3, each = coefficients.size() / powers;
  Expr total;
  for (size_t k = powers; k-- > 0;) {
    const Expr term = polynomial(coefficients.subspan(k * each, each), variables.subspan(1));
    total = total ? total * variables[0] + term : term;
  }
  return total;
}

constexpr std::array<double, 12> kGammaNumerator{
    0.16009398,  -0.094634809,  0.025146376, -0.0030648343, 0.53487893,    0.1298071,
    0.065735949, -0.0015649758, 0.040121004, -0.0065914022, -0.0026286047, -0.0013441777};
constexpr std::array<double, 12> kGammaDenominator{
    1,           0.32668115,    0.10406089,    0.0014179084,
    0.16639465,  0.020070113,   -0.0035938915, -0.00058392623,
    0.017050642, -0.0021309326, 0.00085092367, -1.5247877e-07};
constexpr std::array<double, 36> kBetaNumerator{
    1.003668233,     -0.01061107488,   -0.0657888334,   0.01201642863,   0.6336835991,
    -0.3557432599,   0.05486251648,    -0.001465281033, -0.03276231906,  0.004474107445,
    0.002429354597,  -0.0001557569013, 0.221950385,     -0.3187676331,   0.01799915743,
    0.01074823814,   -0.2951249643,    0.06219954479,   0.01535556598,   0.001550077057,
    0.02155310298,   0.004170831599,   0.001292462449,  6.976601077e-05, -0.05980841433,
    0.008441916499,  0.01085618172,    0.002319392565,  0.02911413504,   0.01400243777,
    -0.002721828457, 0.000751041181,   0.005900514878,  -0.001936558688, -9.495446725e-06,
    5.385558597e-05};
constexpr std::array<double, 36> kBetaDenominator{1,
                                                  -0.02924021934,
                                                  -0.04438342661,
                                                  0.007285809825,
                                                  0.6357567472,
                                                  -0.3473456711,
                                                  0.05454656494,
                                                  -0.002407477521,
                                                  -0.03301322327,
                                                  0.004845219414,
                                                  0.00231480583,
                                                  -0.0002307248149,
                                                  0.5925320577,
                                                  -0.1757678135,
                                                  0.01505928619,
                                                  0.000564515273,
                                                  0.1014815858,
                                                  -0.06589186703,
                                                  0.01272886114,
                                                  -0.0007316646956,
                                                  -0.007258481865,
                                                  0.001096195486,
                                                  0.0003934994223,
                                                  -4.12701925e-05,
                                                  0.06469649321,
                                                  -0.0236701437,
                                                  0.002902096474,
                                                  -5.896963079e-05,
                                                  0.001925008108,
                                                  -0.002869809258,
                                                  0.0008000589141,
                                                  -6.063713228e-05,
                                                  -0.0003477407336,
                                                  6.959756487e-05,
                                                  1.097287507e-05,
                                                  -1.650964693e-06};

Expr digamma(Expr x) { return special::polygamma(0, x); }
Expr stirling(Expr x) { return 1 + 1 / (12 * x) + 1 / (288 * square(x)); }
Expr zeroForNan(Expr x) { return masked(x, ~isNan(x)); }
Expr inDouble(Expr x) { return cast(stopGradient(x), DType::Double); }

/// dx / d alpha, for a draw x from Gamma(alpha).
Expr gammaSlope(Expr x, Expr alpha) {
  const Expr shift = digamma(alpha) - log(x);
  Expr power = 1, series = 0;
  for (int i = 0; i <= 5; ++i) {
    series = series + power / (alpha + i) * (shift + 1 / (alpha + i));
    power = power * -x / (i + 1);
  }
  const Expr nearZero = zeroForNan(x * exp(x) * series);

  const Expr u = log(x / alpha), gap = alpha - x, root = sqrt(8 * alpha);
  const Expr saddle = root / gap - sign(gap) * pow(-gap - alpha * u, -1.5);
  const Expr inTails =
      -stirling(alpha) * x / root * (u * saddle - sqrt(2 / alpha) * (alpha + x) / square(gap));
  const Expr nearMean =
      (1 + 24 * alpha * (1 + 12 * alpha)) / (1244160 * square(square(alpha))) *
      (alpha * (1440 * alpha + 107 + 3600 * x) + 6 * x * (53 - 120 * x) - 65 * square(x) / alpha);

  const std::array variables{u, log(alpha)};
  const Expr fitted =
      exp(polynomial(kGammaNumerator, variables) / polynomial(kGammaDenominator, variables));
  return where(x < 0.8, nearZero,
               where(alpha > 8, where(abs(gap) <= 0.1 * alpha, nearMean, inTails), fitted));
}

/// dx / da for a draw x from Beta(a, b), where both a and b are large.
Expr betaSlopeBySaddle(Expr x, Expr a, Expr b) {
  const Expr total = a + b, y = 1 - x, gap = b * x - a * y, spread = sqrt(2 * a * b / total);
  const Expr logRatio = log(a / (total * x));
  const Expr divergence = a * logRatio + b * log(b / (total * y));
  const Expr curvature =
      -(a * y * (2 * a + b) + x * square(b)) / (sqrt(2 * a / b) * pow(total, 1.5) * square(gap));
  const Expr inTails =
      -x / spread * stirling(a) * stirling(b) / stirling(total) *
      (curvature + logRatio / 2 * (2 * spread / gap - sign(gap) * pow(divergence, -1.5)));
  Expr series = 8 * y * (135 * b - 11);
  series = series * a + b * (453 + 1620 * b * y - 455 * x);
  series = series * a + 3 * square(b) * (59 + 180 * b - 90 * x);
  series = series * a + square(b) * b * (43 + 20 * (16 + 27 * b) * x);
  series = series * a + 47 * x * square(square(b));
  const Expr nearMean = series * (1 + 12 * a) * (1 + 12 * b) /
                        (12960 * y * square(total * a * b) * a * (1 + 12 * total));
  return where(abs(gap) <= 0.1 * sqrt(a * b / (total + 1)), nearMean, inTails);
}

/// dx / da, for a draw x from Beta(a, total - a).
Expr betaSlope(Expr x, Expr a, Expr total) {
  const Expr b = total - a, y = 1 - x, shift = digamma(total) - digamma(a);
  Expr term = 1, series = 0;
  for (int i = 0; i <= 10; ++i) {
    series = series + term / (a + i) * (1 / (a + i) - shift - log(x));
    term = term * (i + 1 - b) * x / (i + 1);
  }
  const Expr nearZero = zeroForNan(x * pow(y, -b) * series);

  // The term of the series in y, and its derivative for a.
  Expr slope = 0;
  term = 1, series = 0;
  for (int i = 0; i <= 8; ++i) {
    series = series + (slope + shift * term) / (b + i);
    slope = (slope * (a - i - 1) + term) * -y / (i + 1);
    term = term * (a - i - 1) * -y / (i + 1);
  }
  const Expr nearOne = zeroForNan(pow(x, 1 - a) * series);

  const Expr logX = log(x), logRatio = log(a) - logX;
  const std::array variables{logX, logRatio, log(total) - logRatio};
  const Expr fitted = polynomial(kBetaNumerator, variables) /
                      polynomial(kBetaDenominator, variables) * x * shift / b;
  const Expr distance = total * x * y;
  return where((x <= 0.5) & (distance < 2.5), nearZero,
               where((x >= 0.5) & (distance < 0.75), nearOne,
                     where((a > 6) & (b > 6), betaSlopeBySaddle(x, a, b), fitted)));
}

Expr gammaGradient(Expr x, Expr alpha) {
  return cast(gammaSlope(inDouble(x), inDouble(alpha)), x.dtype());
}

}  // namespace

void addGammaDraws(OpTable& ops) {
  ops.add("_standard_gamma", [](const Call& c) {
    const DType dtype = c["self"].dtype();
    const Expr x = maximum(cast(exp(drawLogGamma(c["self"])), dtype), tinyOf(dtype));
    return withGradient(x, {c["self"]}, [](const Exprs& in, Expr drawn, Expr g) {
      return Exprs{g * gammaGradient(drawn, in[0])};
    });
  });
  ops.add("_standard_gamma_grad",
          [](const Call& c) { return gammaGradient(c["output"], c["self"]); });
  ops.add("_sample_dirichlet", [](const Call& c) {
    const DType dtype = c["self"].dtype();
    const Expr shares = cast(softmax(drawLogGamma(c["self"]), -1), dtype);
    return clamp(shares, tinyOf(dtype), 1 - epsilonOf(dtype) / 2);
  });
  ops.add("_dirichlet_grad", [](const Call& c) {
    const Expr slope = betaSlope(inDouble(c["x"]), inDouble(c["alpha"]), inDouble(c["total"]));
    return cast(slope, c["x"].dtype());
  });
}

}  // namespace oge
