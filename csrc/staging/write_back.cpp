#include "staging/write_back.h"

#include <optional>

#include "primitives/all.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

/// The nodes that lead from `source` to `view`, the last first, if each has a cheap inverse.
std::optional<std::vector<const Node*>> invertibleSteps(Expr source, Expr view) {
  std::vector<const Node*> steps;
  for (; view != source; view = view.node()[0]) {
    if (!isOneOf(view.node(),
                 {&prim::reshape, &prim::permute, &prim::slice, &prim::real, &prim::imag,
                  &prim::conj, &prim::as_pairs, &prim::from_pairs, &prim::negate, &prim::stop})) {
      return std::nullopt;
    }
    steps.push_back(&view.node());
  }
  return steps;
}

Expr undo(const Node& step, Expr before, Expr after) {
  if (step.op == &prim::reshape) return reshape(after, before.shape());
  if (step.op == &prim::stop) return after;
  if (step.op == &prim::real) return complex(after, imag(before));
  if (step.op == &prim::imag) return complex(real(before), after);
  if (step.op == &prim::as_pairs) return fromPairs(after);
  if (step.op == &prim::from_pairs) return asPairs(after);
  if (isOneOf(step, {&prim::conj, &prim::negate})) return emitLike(step, {after}).front();
  if (step.op == &prim::slice) {
    return replaceSlice(before, after, step.integer("axis"), step[1], step.integer("step"));
  }
  const Ints& order = step.integers("order");
  Ints inverse(order.size());
  for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<int64_t>(i);
  return permute(after, inverse);
}

}  // namespace

Expr writeBack(Expr parent, const ViewRule& view, Expr part) {
  // A tap hides how the parent was computed, so that the view's steps cannot fold into that.
  const Expr source = tap(parent);
  if (const auto steps = invertibleSteps(source, view(source))) {
    Exprs before{parent};
    for (size_t i = steps->size(); i > 1; --i) {
      Exprs inputs = (*steps)[i - 1]->inputs;
      inputs[0] = before.back();
      before.push_back(emitLike(*(*steps)[i - 1], inputs).front());
    }
    for (const Node* step : *steps) {
      part = undo(*step, before.back(), part);
      before.pop_back();
    }
    return part;
  }
  // Any view of the elements' positions says where its own elements lie.
  const Expr positions = view(reshape(iota(numel(parent.shape())), parent.shape()));
  return reshape(scatter(flatten(parent), 0, flatten(positions), flatten(part)), parent.shape());
}

}  // namespace oge
