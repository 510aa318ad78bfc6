#include "primitives/float64.h"

#include <cmath>
#include <numbers>

#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Looks through the nodes that the runtime may remove or fuse.
Expr beforeMovement(Expr x) {
  while (x.is(prim::reshape) || x.is(prim::permute) || x.is(prim::expand)) x = x.node()[0];
  return x;
}

bool isFixedFactor(Expr x) {
  return (x.value()->varies & (kWithData | kAtRandom)) == 0 && numel(x.shape()).integer() == 1;
}

}  // namespace

Expr cosineFromSine(Expr x) { return 1 - 2 * square(sin(x * 0.5)); }

Expr refinedArctangent(Expr x) {
  // The float32 result is off by an angle so small that it equals its own tangent.
  x = clamp(x, -1e30, 1e30);
  const Expr guess = cast(atan(cast(x, DType::Float)), DType::Double);
  const Expr sine = sin(guess), cosine = cos(guess);
  return guess + (x * cosine - sine) / (cosine + x * sine);
}

Expr integratedErf(Expr x) {
  // From the nearest point of a table, integrate the density by three-point Gauss-Legendre.
  constexpr int kPointsPerUnit = 32, kEnd = 6;
  std::vector<double> table;
  for (int k = -kEnd * kPointsPerUnit; k <= kEnd * kPointsPerUnit; ++k) {
    table.push_back(std::erf(static_cast<double>(k) / kPointsPerUnit));
  }
  x = clamp(x, -kEnd, kEnd);
  const Expr point = floor(where(isNan(x), 0, x) * kPointsPerUnit + 0.5);
  const Expr index = cast(point, DType::Int64) + kEnd * kPointsPerUnit;
  const Expr radius = (x - point / kPointsPerUnit) * 0.5;
  const Expr middle = x - radius, offset = radius * std::sqrt(0.6);
  const auto density = [](Expr t) { return exp(-square(t)); };
  const Expr weighted =
      8 * density(middle) + 5 * (density(middle - offset) + density(middle + offset));
  return gather(floatVector(table, DType::Double), 0, index) +
         radius * weighted * (2 * std::numbers::inv_sqrtpi / 9);
}

namespace {

/// ONNX Runtime drops an operation whose constant, rounded to float32, is this neutral element.
bool looksNeutral(Expr x, float neutral) {
  const auto number = x.number();
  return x.dtype() == DType::Double && number && *number != neutral && std::abs(*number) < 2 &&
         static_cast<float>(*number) == neutral;
}

}  // namespace

std::string shiftingNode(OnnxEmitter& out, const char* type, const Node& node) {
  const bool adds = node.op == &prim::add;
  for (size_t i = adds ? 0 : 1; i < 2; ++i) {
    if (!looksNeutral(node[i], 0)) continue;
    return out.node("Sub", {adds ? node[i] : -node[i], out.node("Neg", {node[1 - i]})});
  }
  return out.node(type, {node[0], node[1]});
}

std::string scalingNode(OnnxEmitter& out, const char* type, const Node& node) {
  if (looksNeutral(node[0], 1)) {
    return out.node("Neg", {out.node(type, {-node[0], copyNode(out, node[1])})});
  }
  if (looksNeutral(node[1], 1)) {
    return out.node("Neg", {out.node(type, {copyNode(out, node[0]), -node[1]})});
  }
  std::vector<OnnxOperand> operands{node[0], node[1]};
  for (size_t i = 0; i < 2 && node[0].dtype() == DType::Double; ++i) {
    if (beforeMovement(node[i]).is(prim::matmul) && isFixedFactor(node[1 - i])) {
      operands[i] = copyNode(out, node[i]);
    }
  }
  return out.node(type, operands);
}

std::string matmulOperand(OnnxEmitter& out, Expr x) {
  const Expr source = beforeMovement(x);
  const bool scaled = x.dtype() == DType::Double &&
                      (source.is(prim::multiply) || source.is(prim::divide)) &&
                      (isFixedFactor(source.node()[0]) || isFixedFactor(source.node()[1]));
  return scaled ? copyNode(out, x) : out.name(x);
}

}  // namespace oge
