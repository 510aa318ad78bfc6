#include <cmath>
#include <numbers>

#include "backends/onnx/lowerings/common.h"

namespace oge {
namespace {

// ONNX Runtime has no exact float64 kernels for these.

Expr cosineFromSine(Expr x) { return 1 - 2 * square(sin(x * 0.5)); }

Expr refinedArctangent(Expr x) {
  // From the nearest angle of a table, the rest is so small that a short series gives it.
  constexpr int kSteps = 128;
  constexpr double kStep = std::numbers::pi / 2 / kSteps;
  std::vector<double> tangents;
  for (int k = -kSteps; k <= kSteps; ++k) tangents.push_back(std::tan(k * kStep));
  x = clamp(x, -1e30, 1e30);
  const Expr rough = atan(cast(x, DType::Float));
  const Expr steps = floor(where(isNan(rough), 0, rough) * (1 / kStep) + 0.5);
  const Expr tangent =
      gather(floatVector(tangents, DType::Double), 0, cast(steps, DType::Int64) + kSteps);
  const Expr rest = (x - tangent) / (1 + x * tangent), s = square(rest);
  return cast(steps, DType::Double) * kStep + (rest + rest * s * (s * (0.2 - s / 7) - 1.0 / 3));
}

Expr integratedErf(Expr x) {
  // From the nearest point of a table, integrate the density by its series about the middle.
  constexpr int kPointsPerUnit = 32, kEnd = 6;
  std::vector<double> table;
  for (int k = -kEnd * kPointsPerUnit; k <= kEnd * kPointsPerUnit; ++k) {
    table.push_back(std::erf(static_cast<double>(k) / kPointsPerUnit));
  }
  x = clamp(x, -kEnd, kEnd);
  const Expr point = floor(where(isNan(x), 0, x) * kPointsPerUnit + 0.5);
  const Expr index = cast(point, DType::Int64) + kEnd * kPointsPerUnit;
  const Expr radius = (x - point / kPointsPerUnit) * 0.5;
  const Expr m = square(x - radius), r = square(radius);
  const Expr series = 1 + r * ((m * (2.0 / 3) - 1.0 / 3) + r * ((m - 3) * m * (2.0 / 15) + 0.1));
  return gather(floatVector(table, DType::Double), 0, index) +
         radius * exp(-m) * series * (4 * std::numbers::inv_sqrtpi);
}

template <Expr (*Function)(Expr)>
Exprs inFloat64(const Node& n, const Target&) {
  return n[0].dtype() == DType::Double ? Exprs{Function(n[0])} : Exprs{};
}

Expr logistic(Expr x) { return 1 / (1 + exp(-x)); }

Exprs legaliseRound(const Node& n, const Target& target) {
  if (supports(target, can::round)) return {};
  const Expr below = floor(n[0]), fraction = n[0] - below;
  const Expr odd = floor(below / 2) * 2 < below;
  return {below + cast((fraction > 0.5) | (eq(fraction, 0.5) & odd), below.dtype())};
}

/// Each step halves the angle, and a short series ends it.
Expr arctangentByHalving(Expr x) {
  constexpr int kHalvings = 3;
  x = clamp(x, -1e17, 1e17);
  for (int i = 0; i < kHalvings; ++i) x = x / (1 + sqrt(1 + square(x)));
  const int terms = x.dtype() == DType::Double ? 11 : 5;
  Expr series = 1.0 / (2 * terms - 1);
  for (int k = terms - 1; k > 0; --k) series = 1.0 / (2 * k - 1) - square(x) * series;
  return x * series * (1 << kHalvings);
}

Exprs legaliseAtan(const Node& n, const Target& target) {
  if (supports(target, can::atan)) return inFloat64<refinedArctangent>(n, target);
  if (isReducedFloat(n[0].dtype())) return computedIn(n, n[0].dtype(), DType::Float);
  return {arctangentByHalving(n[0])};
}

}  // namespace

void lowerFunctions(Lowerings& table) {
  table[&prim::abs] = {.legalise = widenIntegers, .onnx = onnxAs<"Abs">};
  table[&prim::floor] = {.onnx = onnxAs<"Floor">};
  table[&prim::round] = {.legalise = legaliseRound, .onnx = onnxAs<"Round">};
  table[&prim::sqrt] = {.onnx = onnxAs<"Sqrt">};
  table[&prim::exp] = {.onnx = onnxAs<"Exp">};
  table[&prim::log] = {.onnx = onnxAs<"Log">};
  table[&prim::sin] = {.onnx = onnxAs<"Sin">};
  table[&prim::cos] = {.legalise = inFloat64<cosineFromSine>, .onnx = onnxAs<"Cos">};
  table[&prim::atan] = {.legalise = legaliseAtan, .onnx = onnxAs<"Atan">};
  table[&prim::tanh] = {.onnx = onnxAs<"Tanh">};
  table[&prim::erf] = {.legalise = inFloat64<integratedErf>, .onnx = onnxAs<"Erf">};
  table[&prim::sigmoid] = {
      // ONNX Runtime fuses x * Sigmoid(x) into an operator that it has only for float32.
      .legalise = inFloat64<logistic>,
      .onnx = onnxAs<"Sigmoid">,
  };
  table[&prim::relu] = {.onnx = onnxAs<"Relu">};
}

}  // namespace oge
