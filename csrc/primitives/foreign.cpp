#include "primitives/foreign.h"

namespace oge {
namespace {

constexpr const char* kAdvice =
    "Write it in other operators with onnx_grad_ext.register_decomposition, or compute it outside "
    "the exported model.";

Types infer(const Node& node) {
  Types types;
  for (const auto& [dtype, sizes] : node.data<ForeignCall>().types) {
    if (isComplex(dtype)) node.data<ForeignCall>().refuseIt();
    Shape& shape = types.emplace_back(Type{dtype, {}}).shape;
    for (const int64_t size : sizes) shape.push_back(size < 0 ? Expr() : Expr(size));
  }
  return types;
}

Exprs refuseGradient(const Node& node, const Exprs& /*g*/, const std::vector<bool>& /*wanted*/) {
  refuse(node.data<ForeignCall>().problem,
         std::string(kAdvice) + " If no gradient should pass through it, detach() its input.");
}

}  // namespace

void ForeignCall::refuseIt() const { refuse(problem, kAdvice); }

const Primitive prim::foreign{
    .name = "foreign",
    .infer = infer,
    .pullback = refuseGradient,
    .aten =
        [](const Node& node, AtenEmitter& aten) {
          const auto& call = node.data<ForeignCall>();
          return aten.call(call.overload, call.arguments(node.inputs));
        },
    .ofComplex = [](const Node& n) -> Exprs { n.data<ForeignCall>().refuseIt(); },
};

}  // namespace oge
