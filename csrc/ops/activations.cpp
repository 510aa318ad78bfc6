// Activation functions. They avoid `where` if arithmetic gives the same: it is ten times slower.
#include <cmath>
#include <numbers>

#include "ops/families.h"
#include "ops/formulas.h"

namespace oge {
namespace {

using namespace formulas;

constexpr double kSeluAlpha = 1.6732632423543772;
constexpr double kSeluScale = 1.0507009873554805;

Expr isPositive(Expr x) { return cast(x > 0, x.dtype()); }

/// The factor is also the derivative, so the gradient costs one product.
Expr leakyRelu(Expr x, Expr slope) {
  const Expr negativeSlope = cast(slope, x.dtype());
  return x * (isPositive(x) * (1 - negativeSlope) + negativeSlope);
}

Expr elu(Expr x, double alpha, double scale, double inputScale) {
  const Expr value = scale * relu(x) + (alpha * scale) * expm1(relu(-x) * -inputScale);
  return withSlope(value, x, [=](Expr x, Expr) {
    const double atZero = alpha * scale * inputScale;
    const Expr slope = atZero * exp(relu(-x) * -inputScale);
    return atZero == scale ? slope : slope + (scale - atZero) * isPositive(x);
  });
}

/// Passes no gradient at its bounds, whatever clamp does.
Expr hardTanh(Expr x, Expr low, Expr high) {
  const Exprs operands{x, cast(low, x.dtype()), cast(high, x.dtype())};
  const Expr value = clamp(x, operands[1], operands[2]);
  return withGradient(value, operands, [](const Exprs& in, Expr, Expr g) {
    return Exprs{masked(g, (in[0] > in[1]) & (in[0] < in[2])), Expr(), Expr()};
  });
}

Expr hardSigmoid(Expr x) {
  // PyTorch's slope is the float32 nearest to 1/6, in float64 too.
  return withGradient(clamp(x + 3, 0, 6) / 6, {x}, [](const Exprs& in, Expr, Expr g) {
    return Exprs{masked(g * (1.0F / 6), abs(in[0]) < 3)};
  });
}

Expr softplusWithThreshold(Expr x, const Call& c) {
  const Expr beta = c["beta"], smooth = softplus(x * beta) / beta;
  // Beyond a high threshold, the two sides differ by less than rounding does.
  const auto threshold = c["threshold"].number();
  if (threshold && std::exp(-*threshold) < epsilonOf(x.dtype()) / 4) return smooth;
  return where(x * beta > c["threshold"], x, smooth);
}

/// As in PyTorch, the second derivative is NaN where exp(x) overflows.
Expr mish(Expr x) {
  return withSlope(x * tanh(softplus(x)), x, [](Expr x, Expr) {
    const Expr smooth =
        withSlope(softplus(x), x, [](Expr x, Expr) { return exp(x) / (1 + exp(x)); });
    const Expr gate = tanh(smooth);
    return gate + x * sigmoid(x) * (1 - square(gate));
  });
}

/// As in PyTorch, the third derivative is NaN where the cosh of tanh's argument overflows.
Expr tanhGelu(Expr x) {
  constexpr double kLinear = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kCubic = kLinear * 0.044715;
  static constexpr auto inner = [](Expr x) { return x * (kLinear + kCubic * square(x)); };
  static constexpr auto rate = [](Expr x) { return kLinear + 3 * kCubic * square(x); };
  static constexpr auto curvature = [](Expr x, Expr) {
    const Expr t = tanh(inner(x));
    const Expr squaredSech = withSlope(1 - square(t), inner(x), [](Expr u, Expr y) {
      return -2 * y * ((exp(u) - exp(-u)) / (exp(u) + exp(-u)));
    });
    return squaredSech * (rate(x) + x * (3 * kCubic * x - t * square(rate(x))));
  };
  return withSlope(x * (0.5 + 0.5 * tanh(inner(x))), x, [](Expr x, Expr y) {
    // x (1 - t^2) / 2 is y (1 - t).
    const Expr t = tanh(inner(x));
    return withSlope((0.5 + 0.5 * t) + y * (1 - t) * rate(x), x, curvature);
  });
}

Expr silu(Expr x) {
  return withSlope(x * sigmoid(x), x,
                   [](Expr x, Expr y) { return sigmoid(x) + y * (1 - sigmoid(x)); });
}

Expr randomLeakyRelu(Expr x, const Call& c) {
  const Expr lower = c["lower"], upper = c["upper"];
  if (!c.flag("training")) return leakyRelu(x, (lower + upper) / 2);
  return leakyRelu(x, lower + (upper - lower) * randomUniform(x.shape(), x.dtype()));
}

Expr softmaxInput(const Call& c) {
  const Expr x = c.at(0);
  return cast(x, c.flag("half_to_float") ? DType::Float : c.dtype("dtype", x.dtype()));
}

/// Rows that are masked throughout give 0, not NaN.
Expr safeSoftmax(Expr x, int64_t axis) {
  const Expr live = ne(amax(stopGradient(x), {axis}, true), -kInfinity);
  return masked(softmax(masked(x, live), axis), live);
}

void addRectifiers(OpTable& ops) {
  ops.add("relu", [](const Call& c) { return relu(c.at(0)); });
  ops.add("relu6", [](const Call& c) { return hardTanh(c.at(0), 0, 6); });
  ops.add("hardtanh", [](const Call& c) { return hardTanh(c.at(0), c["min_val"], c["max_val"]); });
  ops.add("hardsigmoid", realFunction(hardSigmoid));
  ops.add("hardswish", realFunction([](Expr x) { return x * hardTanh(x + 3, 0, 6) / 6; }));
  ops.add("leaky_relu",
          realFunction([](Expr x, const Call& c) { return leakyRelu(x, c["negative_slope"]); }));
  ops.add("prelu", realFunction([](Expr x, const Call& c) {
            const Expr weight = c["weight"];
            return leakyRelu(
                x, x.rank() < 2 ? reshape(weight, {}) : alongAxis(flatten(weight), 1, x.rank()));
          }));
  ops.add("rrelu", realFunction(randomLeakyRelu));
  ops.add("threshold", [](const Call& c) {
    const Expr x = c.at(0);
    return where(x <= c["threshold"], cast(c["value"], x.dtype()), x);
  });
  ops.add("hardshrink",
          realFunction([](Expr x, const Call& c) { return masked(x, ~(abs(x) <= c["lambd"])); }));
  ops.add("softshrink", realFunction([](Expr x, const Call& c) {
            return relu(x - c["lambd"]) - relu(-x - c["lambd"]);
          }));
}

void addSmoothActivations(OpTable& ops) {
  ops.add({"sigmoid", "special_expit"}, [](const Call& c) { return sigmoid(c.at(0)); });
  ops.add("log_sigmoid", [](const Call& c) { return -softplus(-c.at(0)); });
  ops.add("softplus", realFunction(softplusWithThreshold));
  ops.add("silu", realFunction(silu));
  ops.add("mish", realFunction(mish));
  ops.add("gelu", realFunction([](Expr x, const Call& c) {
            return c.text("approximate") == "tanh" ? tanhGelu(x) : gelu(x);
          }));
  ops.add("elu", realFunction([](Expr x, const Call& c) {
            return elu(x, c.number("alpha"), c.number("scale"), c.number("input_scale"));
          }));
  ops.add("celu", realFunction([](Expr x, const Call& c) {
            return elu(x, c.number("alpha"), 1, 1 / c.number("alpha"));
          }));
  ops.add("selu", realFunction([](Expr x) { return elu(x, kSeluAlpha, kSeluScale, 1); }));
  ops.add("glu", [](const Call& c) {
    const Expr x = c.at(0);
    const int64_t axis = c.integer("dim");
    const Expr half = divideSizes(x.size(axis), 2);
    return slice(x, axis, 0, half) * sigmoid(slice(x, axis, half, half));
  });
}

void addSoftmaxes(OpTable& ops) {
  ops.add({"softmax", "_softmax", "special_softmax"},
          [](const Call& c) { return alongDim(softmaxInput(c), c.integer("dim"), softmax); });
  ops.add({"log_softmax", "_log_softmax", "special_log_softmax"},
          [](const Call& c) { return alongDim(softmaxInput(c), c.integer("dim"), logSoftmax); });
  ops.add("_safe_softmax",
          [](const Call& c) { return alongDim(softmaxInput(c), c.integer("dim"), safeSoftmax); });
}

/// Backward kernels that hand-written backward methods call.
void addBackwardKernels(OpTable& ops) {
  ops.add("_softmax_backward_data", [](const Call& c) {
    const Expr g = c["grad_output"], y = c["output"];
    return cast(y * (g - sum(g * y, reducedAxes(c, y), true)), c.dtype("input_dtype", y.dtype()));
  });
  ops.add("_log_softmax_backward_data", [](const Call& c) {
    const Expr g = c["grad_output"], y = c["output"];
    return cast(g - exp(y) * sum(g, reducedAxes(c, y), true), c.dtype("input_dtype", y.dtype()));
  });
  ops.add("sigmoid_backward",
          [](const Call& c) { return c["grad_output"] * c["output"] * (1 - c["output"]); });
  ops.add("tanh_backward",
          [](const Call& c) { return c["grad_output"] * (1 - square(c["output"])); });
  ops.add("native_dropout_backward",
          [](const Call& c) { return c["grad_output"] * c["mask"] * c["scale"]; });
  ops.add("threshold_backward",
          [](const Call& c) { return masked(c["grad_output"], ~(c["self"] <= c["threshold"])); });
}

}  // namespace

void addActivations(OpTable& ops) {
  addRectifiers(ops);
  addSmoothActivations(ops);
  addSoftmaxes(ops);
  addBackwardKernels(ops);
}

}  // namespace oge
