// Functions of one number.
#include <cmath>
#include <numbers>

#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/promotion.h"
#include "primitives/rules.h"

namespace oge {
namespace {

template <double (*Function)(double)>
Exprs foldReal(const Node& n) {
  return foldUnary(n, Function);
}

// The standard library's functions are overloaded, and their addresses may not be taken.
double floorOf(double x) { return std::floor(x); }
double roundOf(double x) { return std::nearbyint(x); }
double sqrtOf(double x) { return std::sqrt(x); }
double expOf(double x) { return std::exp(x); }
double logOf(double x) { return std::log(x); }
double expm1Of(double x) { return std::expm1(x); }
double log1pOf(double x) { return std::log1p(x); }
double sinOf(double x) { return std::sin(x); }
double cosOf(double x) { return std::cos(x); }
double atanOf(double x) { return std::atan(x); }
double tanhOf(double x) { return std::tanh(x); }
double erfOf(double x) { return std::erf(x); }
double sigmoidOf(double x) { return 1 / (1 + std::exp(-x)); }
double reluOf(double x) { return x < 0 ? 0 : x; }
double softplusOf(double x) { return reluOf(x) + std::log1p(std::exp(-std::abs(x))); }

Exprs expandLog1p(const Node& n) {
  // The second term restores what 1 + x loses to rounding. Beyond these bounds that is nothing that
  // matters, and at them nothing at all.
  const Expr near = clamp(n[0], -0.5, 1);
  return {log(1 + n[0]) + (near - ((1 + near) - 1)) / (1 + near)};
}

/// relu(x) + log1p(exp(-|x|)).
Exprs expandSoftplus(const Node& n) {
  const Expr x = n[0];
  if (isReducedFloat(x.dtype())) return computedIn(n, x.dtype(), DType::Float);
  if (x.dtype() == DType::Double) return {relu(x) + log1p(exp(-abs(x)))};
  // With y = exp(|x|) + 1/2, the second term is log((y + 1/2) / (y - 1/2)). Its continued fraction
  // costs less than Log. The numbers 1/2, 1, 1/12 and 1/15 are tuned to a relative error of 8e-7.
  const Expr y = exp(abs(x)) + 0.49997634748;
  // A numerator near +1 would take two more nodes to keep from optimisers.
  return {relu(x) - -0.99999925804 / (y - 0.08323380429 / (y - 0.07035695180 / y))};
}

Expr inFloats(const Primitive& op, Expr x) { return applyPromoted(op, {toFloating(x)}); }

Expr normalCdf(Expr x) { return (erf(x * (std::numbers::sqrt2 / 2)) + 1) * 0.5; }

}  // namespace

const Primitive prim::abs = {
    .name = "abs",
    .elementwise = true,
    .infer = inferSame,
    .fold = [](const Node& n) -> Exprs {
      if (isSizeLike(n[0]) && !mayBeExtreme(n[0])) return {largerSize(n[0], -n[0])};
      return foldUnary(
          n, [](double x) { return std::abs(x); }, [](int64_t x) { return std::abs(x); });
    },
    .gradient = [](const Node& n, size_t, Expr g) { return g * oge::sign(n[0]); },
    .aten = atenAs<"aten::abs">,
    .ofComplex = complexMagnitude,
};

const Primitive prim::sign = {
    .name = "sign",
    .elementwise = true,
    .infer = inferSame,
    .fold = [](const Node& n) { return n[0].number() ? n.op->expand(n) : Exprs{}; },
    .gradient = noGradient,
    // Sign is slower, and PyTorch's sign of NaN is 0.
    .expand = [](const Node& n) -> Exprs {
      return {oge::cast(n[0] > 0, n[0].dtype()) - oge::cast(n[0] < 0, n[0].dtype())};
    },
    .aten = atenAs<"aten::sign">,
    .ofComplex = complexDirection,
};

const Primitive prim::floor = {
    .name = "floor",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<floorOf>,
    .gradient = noGradient,
    .aten = atenAs<"aten::floor">,
};

const Primitive prim::round = {
    .name = "round",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<roundOf>,
    .gradient = noGradient,
    .aten = atenAs<"aten::round">,
};

const Primitive prim::sqrt = {
    .name = "sqrt",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<sqrtOf>,
    .gradient = [](const Node& n, size_t, Expr g) { return g / (2 * n.result()); },
    .aten = atenAs<"aten::sqrt">,
};

const Primitive prim::exp = {
    .name = "exp",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<expOf>,
    .gradient = [](const Node& n, size_t, Expr g) { return g * n.result(); },
    .aten = atenAs<"aten::exp">,
};

const Primitive prim::log = {
    .name = "log",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<logOf>,
    .gradient = [](const Node& n, size_t, Expr g) { return g / n[0]; },
    .aten = atenAs<"aten::log">,
};

const Primitive prim::expm1 = {
    .name = "expm1",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<expm1Of>,
    .gradient = [](const Node& n, size_t, Expr g) { return g * (n.result() + 1); },
    // This form has no cancellation, and needs no choice between two.
    .expand = [](const Node& n) -> Exprs { return {oge::tanh(n[0] * 0.5) * (oge::exp(n[0]) + 1)}; },
    .aten = atenAs<"aten::expm1">,
};

const Primitive prim::log1p = {
    .name = "log1p",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<log1pOf>,
    .gradient = [](const Node& n, size_t, Expr g) { return g / (n[0] + 1); },
    .expand = expandLog1p,
    .aten = atenAs<"aten::log1p">,
};

const Primitive prim::sin = {
    .name = "sin",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<sinOf>,
    .gradient = [](const Node& n, size_t, Expr g) { return g * oge::cos(n[0]); },
    .aten = atenAs<"aten::sin">,
};

const Primitive prim::cos = {
    .name = "cos",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<cosOf>,
    .gradient = [](const Node& n, size_t, Expr g) { return g * -oge::sin(n[0]); },
    .aten = atenAs<"aten::cos">,
};

const Primitive prim::atan = {
    .name = "atan",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<atanOf>,
    .gradient = [](const Node& n, size_t, Expr g) { return g / (square(n[0]) + 1); },
    .aten = atenAs<"aten::atan">,
};

const Primitive prim::tanh = {
    .name = "tanh",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<tanhOf>,
    .gradient = [](const Node& n, size_t, Expr g) { return g * (1 - square(n.result())); },
    .aten = atenAs<"aten::tanh">,
};

const Primitive prim::erf = {
    .name = "erf",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<erfOf>,
    .gradient =
        [](const Node& n, size_t, Expr g) {
          return g * (oge::exp(-square(n[0])) * (2 * std::numbers::inv_sqrtpi));
        },
    .aten = atenAs<"aten::erf">,
};

const Primitive prim::sigmoid = {
    .name = "sigmoid",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<sigmoidOf>,
    .gradient = [](const Node& n, size_t, Expr g) { return g * ((1 - n.result()) * n.result()); },
    .aten = atenAs<"aten::sigmoid">,
};

const Primitive prim::relu = {
    .name = "relu",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<reluOf>,
    .gradient = [](const Node& n, size_t, Expr g) { return oge::where(n.result() <= 0, 0, g); },
    .aten = atenAs<"aten::relu">,
};

const Primitive prim::softplus = {
    .name = "softplus",
    .elementwise = true,
    .infer = inferSame,
    .fold = foldReal<softplusOf>,
    .gradient = [](const Node& n, size_t, Expr g) { return g * oge::sigmoid(n[0]); },
    // Softplus takes four times as long as this in ONNX Runtime.
    .expand = expandSoftplus,
    // Above this threshold, x is the result to the last bit of a float64.
    .aten =
        [](const Node& n, AtenEmitter& out) {
          return out.call("aten::softplus", {n[0], 1.0, 40.0});
        },
};

Expr abs(Expr x) { return x.dtype() == DType::Bool ? x : applyPromoted(prim::abs, {x}); }
Expr sign(Expr x) { return x.dtype() == DType::Bool ? x : applyPromoted(prim::sign, {x}); }
Expr floor(Expr x) { return isFloating(x.dtype()) ? inFloats(prim::floor, x) : x; }
Expr ceil(Expr x) { return isFloating(x.dtype()) ? -floor(-x) : x; }
Expr trunc(Expr x) { return isFloating(x.dtype()) ? where(x < 0, ceil(x), floor(x)) : x; }
Expr round(Expr x) { return isFloating(x.dtype()) ? inFloats(prim::round, x) : x; }
Expr sqrt(Expr x) { return inFloats(prim::sqrt, x); }
Expr exp(Expr x) { return inFloats(prim::exp, x); }
Expr log(Expr x) { return inFloats(prim::log, x); }
Expr expm1(Expr x) { return inFloats(prim::expm1, x); }
Expr log1p(Expr x) { return inFloats(prim::log1p, x); }
Expr sin(Expr x) { return inFloats(prim::sin, x); }
Expr cos(Expr x) { return inFloats(prim::cos, x); }
Expr atan(Expr x) { return inFloats(prim::atan, x); }
Expr tanh(Expr x) { return inFloats(prim::tanh, x); }
Expr erf(Expr x) { return inFloats(prim::erf, x); }
Expr sigmoid(Expr x) { return inFloats(prim::sigmoid, x); }
Expr relu(Expr x) { return isFloating(x.dtype()) ? inFloats(prim::relu, x) : maximum(x, false); }
Expr softplus(Expr x) { return inFloats(prim::softplus, x); }

Expr gelu(Expr x) {
  x = toFloating(x);
  if (isReducedFloat(x.dtype())) return cast(gelu(cast(x, DType::Float)), x.dtype());
  // The gradient shares the distribution function with the value.
  return withGradient(x * normalCdf(x), {x}, [](const Exprs& in, Expr, Expr g) -> Exprs {
    const Expr scaled = in[0] * (std::numbers::sqrt2 / 2);
    return {g *
            (normalCdf(in[0]) + scaled * exp(std::log(std::numbers::inv_sqrtpi) - square(scaled)))};
  });
}

}  // namespace oge
