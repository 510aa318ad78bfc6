#include "backends/onnx/lowerings/common.h"

#include "primitives/guards.h"
#include "primitives/resizing.h"

namespace oge {

Exprs widenIntegers(const Node& node, const Target&) {
  const DType dtype = node[0].dtype();
  return dtype < DType::Int32 ? computedIn(node, dtype, DType::Int32) : Exprs{};
}

std::string nodeWithAxes(OnnxEmitter& out, const std::string& type, const OnnxOperand& x,
                         const Ints& axes, int64_t inputSince) {
  if (out.opset() < inputSince) return out.node(type, {x}, {{"axes", axes}});
  return out.node(type, {x, out.vector(toShape(axes))});
}

std::string castNode(OnnxEmitter& out, const OnnxOperand& x, DType dtype) {
  return out.node("Cast", {x}, {{"to", onnxTypeCode(dtype)}});
}

std::string isNanNode(OnnxEmitter& out, const OnnxOperand& x) {
  if (supports(out.target(), can::isNan) || !supports(out.target(), can::floatEqual))
    return out.node("IsNaN", {x});
  return out.node("Not", {out.node("Equal", {x, x})});
}

Names onnxOnOperands(const Node& node, OnnxEmitter& out, const char* type, int64_t since) {
  out.needOpset(since);
  return {out.node(type, {node.inputs.begin(), node.inputs.end()})};
}

std::string secondCopy(OnnxEmitter& out, Expr x) {
  if (!avoids(out.target(), fault::cachedSquareWeight)) return out.name(x);
  return out.node("Neg", {out.node("Neg", {x})});
}

OnnxAttributes windowAttributes(const Window& window) {
  Ints pads = window.before;
  pads.insert(pads.end(), window.after.begin(), window.after.end());
  OnnxAttributes result{{"strides", window.stride}, {"pads", pads}};
  if (window.dilated()) result["dilations"] = window.dilation;
  return result;
}

std::string barrierNode(OnnxEmitter& out, const OnnxOperand& x, int64_t rank) {
  // In a Reshape, 0 stands for the size that the axis has.
  return out.node("Reshape", {x, integerVector(Ints(rank, 0))});
}

Exprs eitherOf(Expr condition, const Exprs& like, const std::function<Exprs()>& first,
               const std::function<Exprs()>& second) {
  const auto shaped = [&](Exprs values) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = reshape(values[i], like[i].shape());
    return values;
  };
  return shaped(branch(
      condition, [&] { return shaped(first()); }, [&] { return shaped(second()); }));
}

Expr areFinite(const Exprs& tested) {
  Expr finite = true;
  for (Expr x : tested) {
    while (isOneOf(x.node(), {&prim::reshape, &prim::permute, &prim::expand, &prim::enlarge}))
      x = x.node()[0];
    if (!isStoredAndFinite(x)) finite = finite & allFinite(x);
  }
  return finite;
}

Exprs whileFinite(const Target& target, const Exprs& tested, const Exprs& like,
                  const std::function<Exprs()>& fast, const std::function<Exprs()>& exact) {
  const Expr finite = areFinite(tested);
  const bool mayAsk = supports(target, can::branchForSpeed) || finite.integer();
  return eitherOf(mayAsk ? finite : Expr(false), like, fast, exact);
}

}  // namespace oge
