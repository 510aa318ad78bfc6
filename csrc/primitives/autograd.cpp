#include "primitives/autograd.h"

#include <algorithm>

#include "ir/leaves.h"
#include "primitives/nodes.h"
#include "primitives/presence.h"

namespace oge {
namespace {

Types sameType(const Node& node) { return {typeOf(node[0])}; }

struct CustomRule : Payload {
  GradientRule rule;
  /// Which of the rule's inputs are not None, and so are operands of the node.
  std::vector<bool> present;
};

Exprs pullBackCustom(const Node& node, const Exprs& g, const std::vector<bool>& /*wanted*/) {
  const auto& custom = node.data<CustomRule>();
  Exprs inputs;
  size_t next = 1;
  for (const bool present : custom.present) inputs.push_back(present ? node[next++] : Expr());
  Exprs given = custom.rule(inputs, node.result(), g[0]);
  given.resize(inputs.size());

  Exprs gradients(1);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i]) gradients.push_back(given[i]);
  }
  return gradients;
}

Types inferOpaque(const Node& node) {
  Types types;
  for (int64_t i = 0; i < node.integer("count"); ++i) types.push_back(typeOf(node[i]));
  return types;
}

Exprs pullBackOpaque(const Node& /*node*/, const Exprs& /*g*/,
                     const std::vector<bool>& /*wanted*/) {
  refuse("its backward is code that did not run while the model was recorded",
         "Take the gradient with torch.autograd.grad or backward in eager code, or write the "
         "function with ordinary operators.");
}

}  // namespace

namespace prim {

const Primitive tap{
    .name = "tap",
    .unique = true,
    .alwaysActive = true,
    .infer = sameType,
    .gradient = [](const Node& node, size_t i,
                   Expr g) { return i + 1 == node.inputs.size() ? g : Expr(); },
    .takesComplex = true,
};

const Primitive stop{
    .name = "stop",
    .infer = sameType,
    .takesComplex = true,
};
const Primitive custom{
    .name = "custom",
    .infer = sameType,
    .pullback = pullBackCustom,
    .takesComplex = true,
};
const Primitive opaque{
    .name = "opaque",
    .unique = true,
    .infer = inferOpaque,
    .pullback = pullBackOpaque,
    .takesComplex = true,
};

}  // namespace prim

bool isForAutograd(const Node& node) {
  return isOneOf(node, {&prim::tap, &prim::stop, &prim::custom, &prim::opaque, &prim::optional});
}

Expr tap(Expr x) { return emit(prim::tap, {x}); }
Expr tap(Expr x, Expr path) { return emit(prim::tap, {stopGradient(x), path}); }

Expr stopGradient(Expr x) {
  // In a block, what is active is only settled when the block is differentiated.
  const bool mayBeActive = x.active() || (x && isInexact(x.dtype()) && !x.is(prim::constant) &&
                                          Builder::current().block()->depth > 0);
  return mayBeActive && !x.is(prim::stop) ? emit(prim::stop, {x}).asWeak(x.weak()) : x;
}

Expr stripped(Expr x) {
  while (x && isForAutograd(x.node())) {
    x = x.node()[x.value()->index];
  }
  return x;
}

Expr withGradient(Expr result, const Exprs& inputs, GradientRule rule) {
  const auto fixed = [](Expr x) { return !x || !isInexact(x.dtype()) || x.is(prim::constant); };
  if (!isInexact(result.dtype()) || std::all_of(inputs.begin(), inputs.end(), fixed)) return result;
  auto custom = std::make_shared<CustomRule>();
  custom->rule = std::move(rule);
  Exprs operands{stopGradient(result)};
  for (const Expr x : inputs) {
    custom->present.push_back(static_cast<bool>(x));
    if (x) operands.push_back(x);
  }
  return emit(prim::custom, std::move(operands), {}, std::move(custom)).asWeak(result.weak());
}

Exprs opaque(const Exprs& values, const Exprs& inputs) {
  Exprs operands;
  for (const Expr x : values) operands.push_back(stopGradient(x));
  operands.insert(operands.end(), inputs.begin(), inputs.end());
  return emitAll(prim::opaque, std::move(operands),
                 {{"count", static_cast<int64_t>(values.size())}});
}

}  // namespace oge
