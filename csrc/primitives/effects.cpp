#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/map.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

Types inferDraw(const Node& n) { return {{dtypeAttribute(n), n.inputs}}; }

template <Spelling Overload>
AtenValues drawInAten(const Node& n, AtenEmitter& out) {
  return out.call(Overload.text, {n.inputs, dtypeAttribute(n)});
}

/// Runtimes draw in float32 and float64 only.
Expr draw(const Primitive& op, const Shape& shape, DType dtype) {
  if (isComplex(dtype)) {
    Shape pairs = shape;
    pairs.emplace_back(2);
    // The variance of a complex normal number is that of both parts together.
    const double scale = &op == &prim::random_normal ? std::sqrt(0.5) : 1;
    return fromPairs(draw(op, pairs, partOf(dtype)) * scale);
  }
  const DType drawn = dtype == DType::Double ? dtype : DType::Float;
  const auto ofShape = [&](const Shape& sizes) {
    return emit(op, sizes, {{"dtype", static_cast<int64_t>(drawn)}});
  };
  return cast(SeparateDraws::forSample(shape, ofShape), dtype);
}

Exprs batchCheck(const Batch& b) {
  return emitLike(b.node, {b.whole(0), b.mapped[1] ? all(b[1], Ints{0}) : b[1]});
}

}  // namespace

const Primitive prim::random_uniform = {
    .name = "random_uniform",
    .unique = true,
    .varies = kAtRandom,
    .infer = inferDraw,
    .gradient = noGradient,
    .aten = drawInAten<"aten::rand">,
};

const Primitive prim::random_normal = {
    .name = "random_normal",
    .unique = true,
    .varies = kAtRandom,
    .infer = inferDraw,
    .gradient = noGradient,
    // It has no ONNX form: separateDraws makes it of uniform numbers.
    .aten = drawInAten<"aten::randn">,
};

const Primitive prim::check = {
    .name = "check",
    .infer = inferSame,
    .fold = [](const Node& n) { return isAll(n[1], 1) ? Exprs{n[0]} : Exprs{}; },
    .gradient =
        [](const Node& n, size_t, Expr g) {
          return emitLike(n, {g, n[1]}).front();
        },
    .batch = batchCheck,
    .aten =
        [](const Node& n, AtenEmitter& out) {
          out.call("aten::_assert_async.msg", {n[1], n.text("message")});
          return AtenValues{out.tensor(n[0])};
        },
    .takesComplex = true,
};

const Primitive prim::look_up = {
    .name = "look_up",
    .infer = inferSame,
};

Expr randomUniform(const Shape& shape, DType dtype) {
  const Expr x = draw(prim::random_uniform, shape, dtype);
  // Rounding must not reach 1.
  return isReducedFloat(dtype) ? minimum(x, 1 - epsilonOf(dtype) / 2) : x;
}

Expr randomNormal(const Shape& shape, DType dtype) {
  return draw(prim::random_normal, shape, dtype);
}

Expr checked(Expr x, Expr holds, const std::string& message) {
  if (isAll(holds, 0)) refuse(message);
  return emit(prim::check, {x, reshape(cast(holds, DType::Bool), {})}, {{"message", message}})
      .asWeak(x.weak());
}

Expr checkedPositions(Expr positions, Expr holds, Expr size, bool wraps,
                      const std::string& message) {
  if (positions.rank() == 0 || holds.integer()) return checked(positions, holds, message);
  return emit(prim::check, {positions, holds, size},
              {{"message", message}, {"wraps", static_cast<int64_t>(wraps)}});
}

}  // namespace oge
