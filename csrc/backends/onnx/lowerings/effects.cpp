// Random numbers, run-time checks, and operators that have no rule.
#include "backends/onnx/lowerings/common.h"
#include "ir/estimate.h"
#include "primitives/foreign.h"

namespace oge {
namespace {

template <Spelling Type>
Names drawInOnnx(const Node& n, OnnxEmitter& out) {
  const OnnxAttributes attributes{{"dtype", onnxTypeCode(dtypeAttribute(n))}};
  return {out.node(Type.text, {out.node("ConstantOfShape", {out.vector(n.inputs)})}, attributes)};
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
  if (n.inputs.size() == 2 || !supports(target, can::failInGather) ||
      std::max(Estimate().elements(x), Estimate().size(n[2])) > kMostElements) {
    return isInteger(x.dtype()) ? widenIntegers(n, target) : Exprs{};
  }
  const Expr read = n.integer("wraps") != 0 ? x : where(x < 0, n[2], x);
  return {emit(prim::look_up, {read, iota(n[2])}, {{"message", n.text("message")}})};
}

Names foreignInOnnx(const Node& node, OnnxEmitter& onnx) {
  const auto& call = node.data<ForeignCall>();
  std::optional<std::string> translated = call.translate(onnx.opset());
  if (!translated) call.refuseIt();
  const auto model = std::make_shared<const std::string>(std::move(*translated));
  const auto bytes = std::make_shared<Bytes>();
  bytes->owner = model;
  bytes->data = model->data();
  bytes->size = model->size();
  const OnnxTensor attribute{"", DType::UInt8, Ints(1, std::ssize(*model)), bytes};
  return onnx.nodeWithOutputs("Foreign", {node.inputs.begin(), node.inputs.end()},
                              {{"model", attribute}}, node.outputs.size(), kForeignDomain);
}

}  // namespace

void lowerEffects(Lowerings& table) {
  table[&prim::random_uniform] = {.onnx = drawInOnnx<"RandomUniformLike">};
  table[&prim::check] = {.legalise = legaliseCheck, .onnx = checkInOnnx};
  table[&prim::look_up] = {
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        return {out.node("Gather", {n[1], n[0]}, {{kNodeLabel, n.text("message")}})};
      },
  };
  table[&prim::foreign] = {.onnx = foreignInOnnx};
}

}  // namespace oge
