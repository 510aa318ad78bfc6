#include <numeric>

#include "backends/onnx/lowerings/common.h"
#include "ir/estimate.h"
#include "passes/simplify/rules.h"

namespace oge {
namespace {

/// The axes of size 1 to drop from `longer` to get `shorter`, if that is all that differs.
std::optional<Ints> extraUnitAxes(const Shape& longer, const Shape& shorter) {
  Ints axes;
  size_t matched = 0;
  for (size_t i = 0; i < longer.size(); ++i) {
    if (matched < shorter.size() && longer[i] == shorter[matched]) {
      ++matched;
    } else if (isAll(longer[i], 1)) {
      axes.push_back(static_cast<int64_t>(i));
    } else {
      return std::nullopt;
    }
  }
  return matched == shorter.size() ? std::optional(axes) : std::nullopt;
}

/// The shape as constants, with Reshape's 0 for "as before" or its -1 for "what is left". The two
/// do not mix: beside a size of 0, what is left is undefined.
std::optional<Ints> constantRequest(const Shape& from, const Shape& to) {
  Ints copying, inferring;
  bool canCopy = true;
  for (size_t i = 0; i < to.size(); ++i) {
    const int64_t size = to[i].integer().value_or(0);
    canCopy = canCopy && (size > 0 || (i < from.size() && from[i] == to[i]));
    copying.push_back(size);
    inferring.push_back(size > 0 ? size : -1);
  }
  if (canCopy) return copying;
  if (std::count(inferring.begin(), inferring.end(), -1) == 1) return inferring;
  return std::nullopt;
}

/// Before opset 14 a 0 cannot be asked for. So the first becomes -1, and the others are 1 until
/// Expand shrinks them.
std::string reshapeWithoutAllowZero(OnnxEmitter& out, Expr x, const Shape& shape) {
  Ints axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  const std::string sizes = out.vector(shape);
  const std::string empty = out.node("Equal", {sizes, Expr(0)});
  const std::string first = out.node("ArgMax", {castNode(out, empty, DType::Float)}, {{"axis", 0}});
  const std::string isFirst = out.node("Equal", {out.vector(toShape(axes)), first});
  const std::string standIn = out.node("Where", {isFirst, Expr(-1), Expr(1)});
  const std::string request = out.node("Where", {empty, standIn, sizes});
  return out.node("Expand", {out.node("Reshape", {x, request}), sizes});
}

Names reshapeInOnnx(const Node& n, OnnxEmitter& out) {
  const Expr x = n[0];
  const Shape shape = n.inputsFrom(1);
  if (const auto axes = extraUnitAxes(shape, x.shape())) {
    return {nodeWithAxes(out, "Unsqueeze", x, *axes)};
  }
  if (const auto axes = extraUnitAxes(x.shape(), shape)) {
    return {nodeWithAxes(out, "Squeeze", x, *axes)};
  }
  if (const auto request = constantRequest(x.shape(), shape)) {
    return {out.node("Reshape", {x, out.vector(toShape(*request))})};
  }
  if (out.opset() < 14) return {reshapeWithoutAllowZero(out, x, shape)};
  return {out.node("Reshape", {x, out.vector(shape)}, {{"allowzero", 1}})};
}

Names expandInOnnx(const Node& n, OnnxEmitter& out) {
  const Expr x = n[0];
  Shape shape = n.inputsFrom(1);
  if (x.is(prim::constant) && x.rank() == 0 &&
      (supports(out.target(), can::constantOfShape) || x.dtype() == DType::BFloat16)) {
    const bool viaFloat = x.dtype() == DType::BFloat16;
    const Expr value = viaFloat ? cast(x, DType::Float) : x;
    const OnnxTensor element{"", value.dtype(), {1}, bytesOf(value.node())};
    const std::string filled =
        out.node("ConstantOfShape", {out.vector(shape)}, {{"value", element}});
    return {viaFloat ? castNode(out, filled, x.dtype()) : filled};
  }
  // A size that stays need not be computed.
  const size_t added = shape.size() - x.shape().size();
  for (size_t i = added; i < shape.size(); ++i) {
    if (shape[i] == x.shape()[i - added]) shape[i] = 1;
  }
  return {out.node("Expand", {x, out.vector(shape)})};
}

/// ONNX Runtime is fast where one axis moves, or where the last stays. Any other permutation is
/// several times faster as one of each.
Names permuteInOnnx(const Node& n, OnnxEmitter& out) {
  constexpr double kShortestRun = 16, kLeastElements = 1 << 14;
  const Ints& order = n.integers("order");
  const int64_t rank = n[0].rank(), last = order.back();
  Estimate estimate;
  Ints rest = order;
  std::string x = out.name(n[0]);
  if (supports(out.target(), can::tuneForCpu) && n[0].dtype() == DType::Float && !isStored(n[0]) &&
      last != rank - 1 && !movesOneAxis(order) && estimate.size(n[0].size(last)) >= kShortestRun &&
      estimate.elements(n[0]) >= kLeastElements) {
    Ints first = allAxes(n[0]);
    std::rotate(first.begin() + last, first.begin() + last + 1, first.end());
    for (int64_t& axis : rest) axis = std::ranges::find(first, axis) - first.begin();
    x = barrierNode(out, out.node("Transpose", {x}, {{"perm", first}}), rank);
  }
  x = out.node("Transpose", {x}, {{"perm", rest}});
  // The runtime would move it behind slices and arithmetic, which then work on short runs.
  const bool lengthensRuns = supports(out.target(), can::tuneForCpu) && rank > 2 &&
                             order[0] == rank - 1 && !isStored(n[0]) &&
                             estimate.size(n[0].size(-1)) < kShortestRun;
  return {n.has(kStaysInPlace) || lengthensRuns ? barrierNode(out, x, rank) : x};
}

}  // namespace

void lowerShapes(Lowerings& table) {
  table[&prim::reshape] = {.onnx = reshapeInOnnx};
  table[&prim::expand] = {.onnx = expandInOnnx};
  table[&prim::permute] = {.onnx = permuteInOnnx};
}

}  // namespace oge
