#include "primitives/rules.h"

#include <cmath>

#include "primitives/all.h"

namespace oge {

Types inferSame(const Node& node) { return {typeOf(node[0])}; }

Shape broadcastOperands(const Exprs& operands) {
  Shape shape = operands.front().shape();
  for (size_t i = 1; i < operands.size(); ++i) shape = broadcastShapes(shape, operands[i].shape());
  return shape;
}

Types inferBroadcast(const Node& node) {
  return {{node.inputs.back().dtype(), broadcastOperands(node.inputs)}};
}

Types inferPredicate(const Node& node) { return {{DType::Bool, broadcastOperands(node.inputs)}}; }

Expr noGradient(const Node&, size_t, Expr) { return {}; }

bool isModerate(Expr factor) {
  const double size = std::abs(factor.number().value_or(1));
  return size > 1e-6 && size < 1e6;
}

Expr repeatedScalar(Expr x) {
  if (!x.number()) return {};
  while (x.is(prim::expand)) x = x.node()[0];
  return x;
}

Expr beforeReshapes(Expr x) {
  while (x.is(prim::reshape)) x = x.node()[0];
  return x;
}

Exprs foldUnary(const Node& node, double (*real)(double), int64_t (*whole)(int64_t)) {
  const Expr x = node[0];
  if (isFloating(x.dtype())) {
    const auto value = x.number();
    if (value && real != nullptr) return {expand(scalar(real(*value), x.dtype()), x.shape())};
  } else if (const auto value = x.integer(); value && whole != nullptr) {
    return {expand(integerScalar(whole(*value), x.dtype()), x.shape())};
  }
  return {};
}

Exprs foldBinary(const Node& node, double (*real)(double, double),
                 int64_t (*whole)(int64_t, int64_t)) {
  const DType dtype = node[0].dtype();
  Expr value;
  if (isFloating(dtype)) {
    const auto a = node[0].number(), b = node[1].number();
    if (a && b && real != nullptr) value = scalar(real(*a, *b), dtype);
  } else {
    const auto a = node[0].integer(), b = node[1].integer();
    if (a && b && whole != nullptr) value = integerScalar(whole(*a, *b), dtype);
  }
  if (!value) return {};
  return {expand(value, broadcastOperands(node.inputs))};
}

Exprs computedIn(const Node& node, DType narrow, DType wide) {
  Exprs inputs = node.inputs;
  for (Expr& x : inputs) {
    if (x && x.dtype() == narrow) x = cast(x, wide);
  }
  Exprs outputs = emitLike(node, std::move(inputs));
  for (size_t i = 0; i < outputs.size(); ++i)
    outputs[i] = cast(outputs[i], node.outputs[i].dtype());
  return outputs;
}

Exprs marked(const Node& node, const char* attribute) {
  Attributes attributes = node.attributes;
  attributes[attribute] = int64_t{1};
  return emitAll(*node.op, node.inputs, std::move(attributes), node.payload);
}

DType dtypeAttribute(const Node& node) { return static_cast<DType>(node.integer("dtype")); }

AtenValues atenOnOperands(const Node& node, AtenEmitter& out, const char* overload) {
  return out.call(overload, {node.inputs.begin(), node.inputs.end()});
}

}  // namespace oge
