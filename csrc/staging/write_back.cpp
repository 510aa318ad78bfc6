#include "staging/write_back.h"

#include <optional>

#include "primitives/all.h"

namespace oge {
namespace {

/// The nodes that lead from `source` to `view`, the last first, if each has a cheap inverse.
std::optional<std::vector<const Node*>> invertibleSteps(Expr source, Expr view) {
  std::vector<const Node*> steps;
  for (; view != source; view = view.node()[0]) {
    if (!view.is(prim::reshape) && !view.is(prim::permute) && !view.is(prim::slice)) {
      return std::nullopt;
    }
    steps.push_back(&view.node());
  }
  return steps;
}

Expr undo(const Node& step, Expr before, Expr after) {
  if (step.op == &prim::reshape) return reshape(after, before.shape());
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
