// Casts, comparisons, logical and bitwise operators, and selection.
#include <array>

#include "backends/onnx/lowerings/common.h"
#include "primitives/bitwise.h"

namespace oge {
namespace {

constexpr std::array kBitwiseNames{"BitwiseAnd", "BitwiseOr", "BitwiseXor"};

/// One bit at a time, from the lowest. What remains after the last is 0, or -1 for a negative
/// number.
Expr byArithmetic(BitOperation kind, Expr left, Expr right) {
  const DType dtype = left.dtype();
  const auto bits = static_cast<int>(8 * byteSize(dtype)) - (dtype == DType::UInt8 ? 0 : 1);
  Expr a = cast(left, DType::Int64), b = cast(right, DType::Int64);
  Exprs digits;
  for (int bit = 0; bit < bits; ++bit) {
    const Expr lowA = remainder(a, 2), lowB = remainder(b, 2);
    digits.push_back(cast(bitwise(kind, lowA > 0, lowB > 0), DType::Int64));
    a = truncDivide(a - lowA, 2);
    b = truncDivide(b - lowB, 2);
  }
  Expr result = -cast(bitwise(kind, a < 0, b < 0), DType::Int64);
  for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit) result = 2 * result + *digit;
  return cast(result, dtype);
}

}  // namespace

void lowerLogic(Lowerings& table) {
  table[&prim::cast] = {
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        if (dtypeAttribute(n) == DType::BFloat16 || n[0].dtype() == DType::BFloat16) {
          out.needOpset(13);
        }
        return {castNode(out, n[0], dtypeAttribute(n))};
      },
  };
  table[&prim::equal] = {
      .legalise = [](const Node& n, const Target& target) -> Exprs {
        if (!supports(target, can::floatEqual) && isFloating(n[0].dtype()))
          return {(n[0] <= n[1]) & (n[1] <= n[0])};
        return widenIntegers(n, target);
      },
      .onnx = onnxAs<"Equal">,
  };
  table[&prim::less] = {.legalise = widenIntegers, .onnx = onnxAs<"Less">};
  table[&prim::less_equal] = {
      .legalise = [](const Node& n, const Target& target) -> Exprs {
        if (!supports(target, can::lessOrEqual))
          return {~((n[1] < n[0]) | isNan(n[0]) | isNan(n[1]))};
        return widenIntegers(n, target);
      },
      .onnx = onnxAs<"LessOrEqual">,
  };
  table[&prim::logical_and] = {.onnx = onnxAs<"And">};
  table[&prim::logical_or] = {.onnx = onnxAs<"Or">};
  table[&prim::logical_not] = {.onnx = onnxAs<"Not">};
  table[&prim::is_nan] = {
      .legalise = [](const Node& n, const Target& target) -> Exprs {
        if (!supports(target, can::isNan) && supports(target, can::floatEqual))
          return {ne(n[0], n[0])};
        return {};
      },
      .onnx = onnxAs<"IsNaN">,
  };
  table[&prim::where] = {
      .legalise = [](const Node& n, const Target&) -> Exprs {
        const DType dtype = n[1].dtype();
        if (dtype == DType::Bool) return {where(n[0], n[1], n[2])};
        return dtype < DType::Int32 ? computedIn(n, dtype, DType::Int32) : Exprs{};
      },
      .onnx = onnxAs<"Where">,
  };
  table[&prim::bitwise] = {
      .legalise = [](const Node& n, const Target& target) -> Exprs {
        if (supports(target, can::bitwise)) return {};
        return {byArithmetic(static_cast<BitOperation>(n.integer("kind")), n[0], n[1])};
      },
      .onnx = [](const Node& n, OnnxEmitter& onnx) -> Names {
        return {onnx.node(kBitwiseNames.at(n.integer("kind")), {n[0], n[1]})};
      },
  };
}

}  // namespace oge
