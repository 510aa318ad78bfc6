#include "backends/onnx/lowerings/common.h"
#include "backends/onnx/lowerings/exact.h"
#include "primitives/normalisation.h"

namespace oge {
namespace {

/// An axis of size 1 that is left out between two others would rule out the fast kernels.
Names sumInOnnx(const Node& n, OnnxEmitter& out) {
  const Ints& given = n.integers("axes");
  Ints axes;
  for (int64_t axis = given.front(); axis <= given.back(); ++axis) {
    if (std::ranges::count(given, axis) != 0 || isAll(n[0].size(axis), 1)) axes.push_back(axis);
  }
  return {nodeWithAxes(out, "ReduceSum", n[0], axes)};
}

/// Runtimes skip NaN when they compare. This sum is NaN just where the reduction meets one.
std::string nanWitness(const Node& n, OnnxEmitter& out) {
  return nodeWithAxes(out, "ReduceSum", out.node("Abs", {n[0]}), axesOf(n));
}

template <Spelling Type>
Names extremeInOnnx(const Node& n, OnnxEmitter& out) {
  const std::string extreme = nodeWithAxes(out, Type.text, n[0], n.integers("axes"), 18);
  if (!isFloating(n[0].dtype()) || n.has("rough")) return {extreme};
  const std::string witness = nanWitness(n, out);
  return {out.node("Where", {isNanNode(out, witness), witness, extreme})};
}

template <Spelling Type>
Names positionInOnnx(const Node& n, OnnxEmitter& out) {
  const OnnxAttributes along{{"axis", n.integer("axis")}};
  const std::string best = out.node(Type.text, {n[0]}, along);
  if (!isFloating(n[0].dtype()) || n.has("rough")) return {best};
  const std::string firstNan =
      out.node("ArgMax", {castNode(out, isNanNode(out, n[0]), DType::Float)}, along);
  return {out.node("Where", {isNanNode(out, nanWitness(n, out)), firstNan, best})};
}

Exprs legalisePosition(const Node& n, const Target& target) {
  if (supports(target, can::integerArgMax) || isFloating(n[0].dtype()))
    return widenIntegers(n, target);
  const Expr best = (n.op == &prim::argmax ? amax : amin)(n[0], axesOf(n), true);
  return {argmax(cast(eq(n[0], best), DType::Float), n.integer("axis"), true)};
}

/// Before opset 13, the softmax operators take all the axes from theirs on.
Exprs legaliseSoftmax(const Node& n, const Target& target) {
  const int64_t axis = n.integer("axis"), last = n[0].rank() - 1;
  if (supports(target, can::softmaxAlongAnyAxis) || axis == last) return {};
  return {transpose(emit(*n.op, {transpose(n[0], axis, last)}, {{"axis", last}}), axis, last)};
}

Exprs legaliseLogSoftmax(const Node& n, const Target& target) {
  if (n[0].dtype() != DType::Double && supports(target, can::logSoftmax))
    return legaliseSoftmax(n, target);
  // ONNX Runtime takes this logarithm in float32.
  const Ints axes{n.integer("axis")};
  const Expr shifted = n[0] - amax(n[0], axes, true);
  return {shifted - log(sum(exp(shifted), axes, true))};
}

template <Spelling Type>
Names alongAxisInOnnx(const Node& n, OnnxEmitter& out) {
  return {out.node(Type.text, {n[0]}, {{"axis", n.integer("axis")}})};
}

/// LayerNormalization takes trailing axes, and its second outputs are float whatever the input is.
bool isLayerNormalization(const Node& n, const Target& target) {
  const Ints& axes = n.integers("axes");
  return supports(target, can::layerNormalization) && n[0].dtype() == DType::Float &&
         axes == Ints{n[0].rank() - 1} && n[0].size(-1).integer().value_or(0) > 1;
}

Exprs legaliseStandardise(const Node& n, const Target& target) {
  return isLayerNormalization(n, target) ? Exprs{} : n.op->expand(n);
}

}  // namespace

void lowerReductions(Lowerings& table) {
  table[&prim::sum] = {.legalise = legaliseSum, .onnx = sumInOnnx};
  table[&prim::prod] = {
      .legalise = legaliseProd,
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        return {nodeWithAxes(out, "ReduceProd", n[0], n.integers("axes"), 18)};
      },
  };
  table[&prim::amax] = {.legalise = widenIntegers, .onnx = extremeInOnnx<"ReduceMax">};
  table[&prim::amin] = {.legalise = widenIntegers, .onnx = extremeInOnnx<"ReduceMin">};
  table[&prim::argmax] = {.legalise = legalisePosition, .onnx = positionInOnnx<"ArgMax">};
  table[&prim::argmin] = {.legalise = legalisePosition, .onnx = positionInOnnx<"ArgMin">};
  table[&prim::cumsum] = {
      .legalise = legaliseCumsum,
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        out.needOpset(11);
        return {out.node("CumSum", {n[0], Expr(n.integer("axis"))},
                         {{"reverse", n.integer("reverse")}})};
      },
  };
  table[&prim::softmax] = {.legalise = legaliseSoftmax, .onnx = alongAxisInOnnx<"Softmax">};
  table[&prim::log_softmax] = {.legalise = legaliseLogSoftmax,
                               .onnx = alongAxisInOnnx<"LogSoftmax">};
  table[&prim::standardise] = {
      .legalise = legaliseStandardise,
      .onnx = [](const Node& n, OnnxEmitter& onnx) -> Names {
        const Expr ones = full({n[0].size(-1)}, 1, n[0].dtype());
        const bool wouldFuse =
            n[0].is(prim::add) && avoids(onnx.target(), fault::fusedLayerNormalization);
        const std::string x =
            wouldFuse ? onnx.node("Sum", {n[0].node()[0], n[0].node()[1]}) : onnx.name(n[0]);
        const Names outputs = onnx.nodeWithOutputs("LayerNormalization", {x, ones},
                                                   {{"epsilon", n.number("eps")}}, 3, "");
        return {outputs[0], outputs[2]};
      },
  };
}

}  // namespace oge
