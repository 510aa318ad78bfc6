#include "primitives/bitwise.h"

#include <array>

#include "ir/aten_emitter.h"
#include "ir/onnx_emitter.h"
#include "primitives/all.h"

namespace oge {
namespace {

constexpr int64_t kFirstBitwiseOpset = 18;
constexpr std::array kOnnxNames{"BitwiseAnd", "BitwiseOr", "BitwiseXor"};
constexpr std::array kAtenNames{"aten::bitwise_and.Tensor", "aten::bitwise_or.Tensor",
                                "aten::bitwise_xor.Tensor"};

Expr onBools(BitOperation kind, Expr a, Expr b) {
  if (kind == BitOperation::And) return a & b;
  return kind == BitOperation::Or ? a | b : a ^ b;
}

/// One bit at a time, from the lowest. What remains after the last is 0, or -1 for a negative
/// number.
Expr byArithmetic(BitOperation kind, Expr left, Expr right) {
  const DType dtype = left.dtype();
  const auto bits = static_cast<int>(8 * byteSize(dtype)) - (dtype == DType::UInt8 ? 0 : 1);
  Expr a = cast(left, DType::Int64), b = cast(right, DType::Int64);
  Exprs digits;
  for (int bit = 0; bit < bits; ++bit) {
    const Expr lowA = remainder(a, 2), lowB = remainder(b, 2);
    digits.push_back(cast(onBools(kind, lowA, lowB), DType::Int64));
    a = truncDivide(a - lowA, 2);
    b = truncDivide(b - lowB, 2);
  }
  Expr result = -cast(onBools(kind, a, b), DType::Int64);
  for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit) result = 2 * result + *digit;
  return cast(result, dtype);
}

}  // namespace

const Primitive prim::bitwise{
    .name = "bitwise",
    .elementwise = true,
    .infer = [](const Node& n) -> Types {
      return {{n[0].dtype(), broadcastShapes(n[0].shape(), n[1].shape())}};
    },
    .legalise = [](const Node& n, const Target& target) -> Exprs {
      if (target.opset >= kFirstBitwiseOpset && !target.portable) return {};
      return {byArithmetic(static_cast<BitOperation>(n.integer("kind")), n[0], n[1])};
    },
    .onnx = [](const Node& n, OnnxEmitter& onnx) -> Names {
      return {onnx.node(kOnnxNames.at(n.integer("kind")), {n[0], n[1]})};
    },
    .aten =
        [](const Node& n, AtenEmitter& aten) {
          return aten.call(kAtenNames.at(n.integer("kind")), {n[0], n[1]});
        },
};

Expr bitwise(BitOperation kind, Expr a, Expr b) {
  const DType dtype = resultType({a, b});
  if (dtype == DType::Bool) return onBools(kind, a, b);
  return emit(prim::bitwise, {cast(a, dtype), cast(b, dtype)},
              {{"kind", static_cast<int64_t>(kind)}});
}

}  // namespace oge
