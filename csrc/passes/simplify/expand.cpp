// An expanded tensor, such as the gradient of a sum, repeats a few numbers. Work on those few.
#include "passes/simplify/rules.h"
#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Whether x repeats one element along this axis.
bool repeatsAlong(Expr x, int64_t axis) { return unexpanded(x).size(axis) != x.size(axis); }

Expr throughElementwise(const Node& n, const Usage& usage) {
  Exprs inputs = n.inputs;
  for (Expr& x : inputs) {
    if (x.is(prim::expand) && (x.number() || unexpanded(x) != x)) x = x.node()[0];
  }
  if (inputs == n.inputs) return {};
  return tidied(emitLike(n, inputs).front(), usage);
}

Expr throughReshape(const Node& n, Expr source) {
  const Shape& shape = n.result().shape();
  const auto groups = groupAxes(n[0].shape(), shape);
  if (!groups) return {};
  Shape small = shape;
  for (const AxisGroup& group : *groups) {
    const auto repeats = std::count_if(group.from.begin(), group.from.end(),
                                       [&](int64_t axis) { return repeatsAlong(n[0], axis); });
    if (repeats == 0) continue;
    if (repeats != std::ssize(group.from)) return {};
    for (const int64_t axis : group.to) small[axis] = 1;
  }
  return reshape(source, small);
}

Expr throughSum(const Node& n, Expr source) {
  // A count may overflow a narrow dtype, and nothing is gained there.
  if (source.dtype() == DType::Half) return {};
  Expr copies = 1;
  for (const int64_t axis : n.integers("axes")) {
    if (repeatsAlong(n[0], axis)) copies = copies * n[0].size(axis);
  }
  // The sum of no copies is zero, even of an infinity.
  return masked(sum(source, n.integers("axes"), true) * copies, copies > 0);
}

/// For pad and concat: the parts shrink along the other axes that they all repeat.
Expr throughJoin(const Node& n) {
  const size_t parts = n.op == &prim::pad ? 1 : n.inputs.size();
  Shape small = n.result().shape();
  for (int64_t axis = 0; axis < n[0].rank(); ++axis) {
    bool repeats = axis != n.integer("axis");
    for (size_t i = 0; i < parts; ++i) repeats = repeats && repeatsAlong(n[i], axis);
    if (repeats) small[axis] = 1;
  }
  if (small == n.result().shape()) return {};
  Exprs inputs = n.inputs;
  for (size_t i = 0; i < parts; ++i) {
    const int64_t axis = n.integer("axis");
    inputs[i] = expand(unexpanded(n[i]), withSize(small, axis, n[i].size(axis)));
  }
  return emitLike(n, inputs).front();
}

Expr throughMatmul(const Node& n) {
  // All but the inner axis may shrink: equal rows, columns or batches give equal results.
  const auto shrunk = [](Expr x, int64_t inner) {
    const Expr source = unexpanded(x);
    return expand(source, withSize(source.shape(), inner, x.size(inner)));
  };
  const Expr a = shrunk(n[0], -1), b = shrunk(n[1], -2);
  return a == n[0] && b == n[1] ? Expr{} : matmul(a, b);
}

/// The node's result before it is expanded, if that is less work.
Expr beforeExpanding(const Node& n, const Usage& usage) {
  const Primitive* op = n.op;
  if (op->elementwise) return throughElementwise(n, usage);
  if (op == &prim::matmul) return throughMatmul(n);
  if (n.inputs.empty() || !n[0].is(prim::expand)) return {};
  if (op == &prim::expand) return n[0].node()[0];
  const Expr source = unexpanded(n[0]);
  if (source == n[0]) return {};
  if (op == &prim::reshape) return throughReshape(n, source);
  if (op == &prim::sum) return throughSum(n, source);
  if (op == &prim::pad || op == &prim::concat) return throughJoin(n);
  if (op == &prim::permute) return tidied(permute(source, n.integers("order")), usage);
  if (op != &prim::slice && op != &prim::flip) return {};
  if (repeatsAlong(n[0], n.integer("axis"))) return source;
  Exprs inputs = n.inputs;
  inputs[0] = source;
  return emitLike(n, inputs).front();
}

}  // namespace

Expr sinkExpand(const Node& node, const Usage& usage) {
  const Shape& shape = node.result().shape();
  if (node.op == &prim::expand && !node[0].number()) {
    const Expr source = unexpanded(node.result());
    if (source.shape() == shape && source != node.result()) return source;
  }
  const Expr small = beforeExpanding(node, usage);
  return small ? expand(small, shape) : Expr{};
}

Expr indexByRows(const Node& node) {
  const bool adds = node.op == &prim::scatter_elements &&
                    node.integer("combine") == static_cast<int64_t>(Combine::Add);
  if (!adds && node.op != &prim::gather_elements) return {};
  const int64_t axis = node.integer("axis");
  const Expr x = node[0], index = rowIndex(x, axis, node[1]);
  if (!index) return {};
  if (!adds) return gather(x, axis, index);
  return x + scatterAdd(reshape(node[2], node[1].shape()), axis, index, x.size(axis));
}

}  // namespace oge
