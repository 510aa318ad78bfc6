#include <cmath>

#include "backends/onnx/lowerings/common.h"
#include "backends/onnx/lowerings/exact.h"
#include "backends/onnx/lowerings/unfused.h"

namespace oge {
namespace {

Names divideInOnnx(const Node& n, OnnxEmitter& out) {
  if (!isAll(n[0], 1) || !avoids(out.target(), fault::fusedReciprocal))
    return {scalingNode(out, "Div", n)};
  if (isFloating(n[1].dtype())) {
    if (n[1].shape() != n.result().shape()) return {scalingNode(out, "Div", n)};
    return {out.node("Reciprocal", {n[1]})};
  }
  return {out.node("Div", {-n[0], out.node("Neg", {n[1]})})};
}

/// Between convolutions, ONNX Runtime keeps its blocked layout through HardSigmoid, but not through
/// Sub. For a number from 0 to 1 the two give the same.
Names subtractInOnnx(const Node& n, OnnxEmitter& out) {
  const Expr x = n[1];
  if (isAll(n[0], 1) && n[0].rank() == 0 && x.rank() == 4 && x.dtype() == DType::Float &&
      x.is(prim::sigmoid) && n.origin->gradient) {
    return {out.node("HardSigmoid", {x}, {{"alpha", -1.0}, {"beta", 1.0}})};
  }
  return {shiftingNode(out, "Sub", n)};
}

Exprs legaliseIntegerDivision(const Node& n, const Target& target) {
  if (isFloating(n[1].dtype()) || n[1].integer() || n.has("safe") ||
      !avoids(target, fault::trappingDivision)) {
    return widenIntegers(n, target);
  }
  const Expr count = numel(n.result().shape());
  const bool mayTrap =
      n[1].dtype() >= DType::Int32 && !(isSizeLike(n[1]) && provablyAtLeast(n[1], 0));
  const Expr negates = mayTrap ? eq(n[1], -1) : Expr(false);
  const Expr idle =
      n[1].shape() == n.result().shape() || provablyAtLeast(count, 1) ? Expr(false) : eq(count, 0);
  const Expr result = emit(*n.op, {n[0], where(negates | idle, 1, n[1])}, {{"safe", 1}});
  return {n.op == &prim::divide ? where(negates, -n[0], result) : result};
}

/// Pow takes several times as long as a few products.
Exprs legalisePow(const Node& n, const Target& target) {
  const Expr x = n[0];
  if (!isFloating(x.dtype())) return integerPower(n, target);
  const auto exponent = n[1].number();
  if (!exponent) return {};
  const double size = std::abs(*exponent);
  Expr power;
  if (size == 0.5) power = sqrt(x);
  if (size <= 8 && size == std::floor(size)) power = powerBySquaring(x, static_cast<int64_t>(size));
  if (!power || (*exponent < -1 && x.dtype() == DType::Half)) return {};
  return {expand(*exponent < 0 ? 1 / power : power, n.result().shape())};
}

Exprs legaliseExtreme(const Node& n, const Target& target) {
  if (isFloating(n[0].dtype()) || supports(target, can::integerMax))
    return widenIntegers(n, target);
  return {where(n.op == &prim::maximum ? n[0] < n[1] : n[1] < n[0], n[1], n[0])};
}

bool isBound(Expr x) { return x.rank() == 0 && !std::isnan(x.number().value_or(std::nan(""))); }

/// Clip is faster than Max and Min, and does the work of both.
Names extremeInOnnx(const Node& n, OnnxEmitter& out) {
  const bool largest = n.op == &prim::maximum;
  Expr x = n[0];
  if (out.opset() < 12 || x.dtype() != DType::Float || !isBound(n[1])) {
    return {out.node(largest ? "Max" : "Min", {n[0], n[1]})};
  }
  // A bound that is left out would be the largest finite number.
  Expr low = largest ? n[1] : scalar(-kPlusInfinity, x.dtype());
  const Expr high = largest ? scalar(kPlusInfinity, x.dtype()) : n[1];
  if (!largest && x.is(prim::maximum) && isBound(x.node()[1]) &&
      x.node()[1].number() <= high.number()) {
    low = x.node()[1];
    x = x.node()[0];
  }
  return {out.node("Clip", {x, low, high})};
}

}  // namespace

void lowerArithmetic(Lowerings& table) {
  table[&prim::add] = {
      .legalise = widenIntegers,
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        return {shiftingNode(out, "Add", n)};
      },
  };
  table[&prim::subtract] = {.legalise = widenIntegers, .onnx = subtractInOnnx};
  table[&prim::multiply] = {
      .legalise = widenIntegers,
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names { return {scalingNode(out, "Mul", n)}; },
  };
  table[&prim::divide] = {.legalise = legaliseIntegerDivision, .onnx = divideInOnnx};
  table[&prim::negate] = {.legalise = widenIntegers, .onnx = onnxAs<"Neg">};
  table[&prim::remainder] = {
      .legalise = [](const Node& n, const Target& target) -> Exprs {
        if (supports(target, can::integerMod)) return legaliseIntegerDivision(n, target);
        return {withSignOfDivisor(fmod(n[0], n[1]), n[1])};
      },
      .onnx = onnxAs<"Mod">,
  };
  table[&prim::fmod] = {
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        out.needOpset(10);
        return {out.node("Mod", {n[0], n[1]}, {{"fmod", 1}})};
      },
  };
  table[&prim::pow] = {.legalise = legalisePow, .onnx = onnxAs<"Pow">};
  table[&prim::maximum] = {.legalise = legaliseExtreme, .onnx = extremeInOnnx};
  table[&prim::minimum] = {.legalise = legaliseExtreme, .onnx = extremeInOnnx};
}

}  // namespace oge
