// The operators of torch.special.
#include <cmath>
#include <numbers>

#include "ops/families.h"
#include "ops/formulas.h"
#include "ops/special_functions.h"

namespace oge {
namespace {

using namespace formulas;

Expr logit(Expr x, const Call& c) {
  const double eps = c.number("eps", -1);
  // Unlike in clamp, the lower bound wins if the two cross.
  const Expr p = eps < 0 ? x : where(x < eps, eps, clamp(x, {}, 1 - eps));
  return withGradient(log(p / (1 - p)), {x}, [eps](const Exprs& in, Expr, Expr g) {
    const Expr x = in[0], slope = g / (x * (1 - x));
    if (eps < 0) return Exprs{where((x >= 0) & (x <= 1), slope, kNan)};
    return Exprs{masked(slope, (x >= eps) & (x <= 1 - eps))};
  });
}

Expr xLog1pY(Expr x, Expr y) {
  const Expr value = masked(x * log1p(y), ne(x, 0) | isNan(y));
  return withGradient(value, {x, y}, [](const Exprs& in, Expr, Expr g) {
    const Expr x = in[0], y = in[1];
    return Exprs{masked(xLog1pY(g, y), ~(eq(x, 0) & (y <= -1))), g * x / (y + 1)};
  });
}

Expr entropy(Expr x) {
  return withSlope(where(x < 0, -kInfinity, -xLogY(x, x)), x,
                   [](Expr x, Expr) { return -1 - log(x); });
}

Expr multivariateLgamma(Expr x, const Call& c) {
  const Expr p = c["p"], offsets = cast(iota(p), x.dtype()) / 2;
  return sum(special::lgamma(unsqueeze(x, -1) - offsets), {-1}) +
         p * (p - 1) * (std::log(std::numbers::pi) / 4);
}

}  // namespace

void addSpecialFunctions(OpTable& ops) {
  ops.add({"erf", "special_erf"}, [](const Call& c) { return erf(c.at(0)); });
  ops.add({"erfc", "special_erfc"}, realFunction(special::erfc));
  ops.add("special_erfcx", realFunction(special::erfcx));
  ops.add({"erfinv", "special_erfinv"}, realFunction(special::erfinv));
  ops.add("special_ndtr",
          realFunction([](Expr x) { return 0.5 + 0.5 * erf(x / std::numbers::sqrt2); }));
  ops.add("special_ndtri", realFunction(special::ndtri));
  ops.add("special_log_ndtr", realFunction(special::logNdtr));

  ops.add({"lgamma", "special_gammaln"}, realFunction(special::lgamma));
  ops.add({"mvlgamma", "special_multigammaln"}, realFunction(multivariateLgamma));
  ops.add({"digamma", "special_digamma", "special_psi"},
          realFunction([](Expr x) { return special::polygamma(0, x); }));
  ops.add({"polygamma", "special_polygamma"},
          [](const Call& c) { return special::polygamma(c.integer("n"), toFloating(c["self"])); });

  ops.add({"i0", "special_i0", "special_modified_bessel_i0"}, realFunction(special::i0));
  ops.add({"special_i1", "special_modified_bessel_i1"}, realFunction(special::i1));
  ops.add("special_i0e", realFunction(special::i0e));
  ops.add("special_i1e", realFunction(special::i1e));

  ops.add({"logit", "special_logit"}, realFunction(logit));
  ops.add({"xlogy", "special_xlogy"}, realFunctionOfTwo(xLogY));
  ops.add("special_xlog1py", realFunctionOfTwo(xLog1pY));
  ops.add("special_entr", realFunction(entropy));

  ops.refuseAll({"igamma", "igammac", "special_gammainc", "special_gammaincc", "special_zeta",
                 "special_airy_ai", "special_bessel_j0", "special_bessel_j1", "special_bessel_y0",
                 "special_bessel_y1", "special_modified_bessel_k0", "special_modified_bessel_k1",
                 "special_scaled_modified_bessel_k0", "special_scaled_modified_bessel_k1"},
                "ONNX has no operator for this special function, and no approximation is built in");
}

}  // namespace oge
