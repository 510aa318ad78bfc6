#include "primitives/bitwise.h"

#include <array>

#include "ir/aten_emitter.h"
#include "primitives/all.h"

namespace oge {
namespace {

constexpr std::array kAtenNames{"aten::bitwise_and.Tensor", "aten::bitwise_or.Tensor",
                                "aten::bitwise_xor.Tensor"};

Expr onBools(BitOperation kind, Expr a, Expr b) {
  if (kind == BitOperation::And) return a & b;
  return kind == BitOperation::Or ? a | b : a ^ b;
}

}  // namespace

const Primitive prim::bitwise{
    .name = "bitwise",
    .elementwise = true,
    .infer = [](const Node& n) -> Types {
      return {{n[0].dtype(), broadcastShapes(n[0].shape(), n[1].shape())}};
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
