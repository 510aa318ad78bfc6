#include "ir/estimate.h"
#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/map.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

Types inferDraw(const Node& n) { return {{dtypeAttribute(n), n.inputs}}; }

template <Spelling Type>
Names drawInOnnx(const Node& n, OnnxEmitter& out) {
  const OnnxAttributes attributes{{"dtype", onnxTypeCode(dtypeAttribute(n))}};
  return {out.node(Type.text, {out.node("ConstantOfShape", {out.vector(n.inputs)})}, attributes)};
}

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

/// ONNX has no assertion. An index out of range fails, names the node, and survives the optimisers.
/// OpenVINO reads a 0 there instead, which makes floats NaN and the rest 0.
Names checkInOnnx(const Node& n, OnnxEmitter& out) {
  const std::string failed = castNode(out, out.name(~n[1]), DType::Int64);
  std::string factor =
      out.node("Gather", {out.vector({Expr(1)}), failed}, {{kNodeLabel, n.text("message")}});
  if (n[0].dtype() != DType::Int64) factor = castNode(out, factor, n[0].dtype());
  if (isFloating(n[0].dtype())) factor = out.node("Div", {factor, factor});
  return {out.node(n[0].dtype() == DType::Bool ? "And" : "Mul", {n[0], factor})};
}

/// Few positions on a short axis are tested fastest by reading them from a table of all.
Exprs legaliseCheck(const Node& n, const Target& target) {
  constexpr double kMostElements = 1 << 14;
  const Expr x = n[0];
  if (n.inputs.size() == 2 || target.portable || target.gpu ||
      std::max(Estimate().elements(x), Estimate().size(n[2])) > kMostElements) {
    return isInteger(x.dtype()) ? widenIntegers(n, target) : Exprs{};
  }
  const Expr read = n.integer("wraps") != 0 ? x : where(x < 0, n[2], x);
  return {emit(prim::look_up, {read, iota(n[2])}, {{"message", n.text("message")}})};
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
    .onnx = drawInOnnx<"RandomUniformLike">,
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
    .legalise = legaliseCheck,
    .onnx = checkInOnnx,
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
    .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
      return {out.node("Gather", {n[1], n[0]}, {{kNodeLabel, n.text("message")}})};
    },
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
