#include "primitives/foreign.h"

#include "ir/onnx_emitter.h"

namespace oge {
namespace {

constexpr const char* kAdvice =
    "Write it in other operators with onnx_grad_ext.register_decomposition, or compute it outside "
    "the exported model.";

Types infer(const Node& node) {
  Types types;
  for (const auto& [dtype, sizes] : node.data<ForeignCall>().types) {
    if (isComplex(dtype)) refuse(node.data<ForeignCall>().problem, kAdvice);
    Shape& shape = types.emplace_back(Type{dtype, {}}).shape;
    for (const int64_t size : sizes) shape.push_back(size < 0 ? Expr() : Expr(size));
  }
  return types;
}

Names lower(const Node& node, OnnxEmitter& onnx) {
  const auto& call = node.data<ForeignCall>();
  std::optional<std::string> translated = call.translate(onnx.opset());
  if (!translated) refuse(call.problem, kAdvice);
  const auto model = std::make_shared<const std::string>(std::move(*translated));
  const auto bytes = std::make_shared<Bytes>();
  bytes->owner = model;
  bytes->data = model->data();
  bytes->size = model->size();
  const OnnxTensor attribute{"", DType::UInt8, Ints(1, std::ssize(*model)), bytes};
  return onnx.nodeWithOutputs("Foreign", {node.inputs.begin(), node.inputs.end()},
                              {{"model", attribute}}, node.outputs.size(), kForeignDomain);
}

Exprs refuseGradient(const Node& node, const Exprs& /*g*/, const std::vector<bool>& /*wanted*/) {
  refuse(node.data<ForeignCall>().problem,
         std::string(kAdvice) + " If no gradient should pass through it, detach() its input.");
}

}  // namespace

const Primitive prim::foreign{
    .name = "foreign",
    .infer = infer,
    .pullback = refuseGradient,
    .onnx = lower,
    .aten =
        [](const Node& node, AtenEmitter& aten) {
          const auto& call = node.data<ForeignCall>();
          return aten.call(call.overload, call.arguments(node.inputs));
        },
    .ofComplex = [](const Node& n) -> Exprs { refuse(n.data<ForeignCall>().problem, kAdvice); },
};

}  // namespace oge
