// Signs, and the order of factors. Sums are left alone: formulas rely on how they round.
#include "passes/simplify/rules.h"
#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Whether a tensor of this shape is broadcast to make `whole`.
bool isSmaller(const Shape& shape, Expr whole) {
  const int64_t added = whole.rank() - std::ssize(shape);
  for (int64_t axis = 0; axis < whole.rank(); ++axis) {
    if ((axis < added || isAll(shape[axis - added], 1)) && !isAll(whole.size(axis), 1)) return true;
  }
  return false;
}

Expr regroupSum(const Node& n, const Usage& usage) {
  const Expr a = n[0], b = n[1];
  const bool adds = n.op == &prim::add;
  if (b.is(prim::negate)) return adds ? a - b.node()[0] : a + b.node()[0];
  if (a.is(prim::negate) && adds) return b - a.node()[0];
  // Below the reshapes may be pads that can be joined.
  if (adds && a.is(prim::reshape) && b.is(prim::reshape) && a.shape() == b.shape() &&
      a.node()[0].shape() == b.node()[0].shape() && usage.single(a) && usage.single(b)) {
    return reshape(a.node()[0] + b.node()[0], a.shape());
  }
  return {};
}

/// A sign moves to a smaller operand, or else outwards, where a sum may absorb it.
Expr moveSign(const Node& n, const Usage& usage) {
  for (size_t i = 0; i < 2; ++i) {
    if (!n[i].is(prim::negate) || !usage.single(n[i]) || isSmaller(n[i].shape(), n.result()))
      continue;
    Exprs inputs = n.inputs;
    inputs[i] = n[i].node()[0];
    const bool absorbed = isSmaller(n[1 - i].shape(), n.result()) || n[1 - i].is(prim::negate);
    if (absorbed) inputs[1 - i] = -n[1 - i];
    const Expr result = emitLike(n, inputs).front();
    return absorbed ? result : -result;
  }
  return {};
}

Expr regroupNegation(const Node& n, const Usage& usage) {
  const Expr x = n[0];
  if ((!x.is(prim::multiply) && !x.is(prim::divide)) || !usage.single(x)) return {};
  Exprs inputs = x.node().inputs;
  for (Expr& operand : inputs) {
    if (!isSmaller(operand.shape(), x)) continue;
    operand = -operand;
    return emitLike(x.node(), inputs).front();
  }
  return {};
}

/// (a * b) * c as a * (b * c), where b * c is small, or is needed elsewhere too. In the model's own
/// code only constants move: its author may have ordered the other factors to avoid overflow.
Expr regroupFactors(const Node& n, const Usage& usage) {
  if (isReducedFloat(n[0].dtype())) return {};
  for (size_t i = 0; i < 2; ++i) {
    if (!n[i].is(prim::multiply) || !usage.single(n[i]) || n[0] == n[1]) continue;
    for (size_t j = 0; j < 2; ++j) {
      const Expr a = n[i].node()[j], b = n[i].node()[1 - j], c = n[1 - i];
      if (!isModerate(b) || !isModerate(c)) continue;
      if (!Builder::current().origin().gradient && !(b.number() && c.number())) continue;
      const bool smaller = isSmaller(broadcastShapes(b.shape(), c.shape()), n[i]);
      if (smaller || usage.recurs(b, c)) return a * (b * c);
    }
  }
  return {};
}

}  // namespace

Expr regroupArithmetic(const Node& node, const Usage& usage) {
  const Primitive* op = node.op;
  if (!isFloating(node.result().dtype())) return {};
  if (op == &prim::add || op == &prim::subtract) return regroupSum(node, usage);
  if (op == &prim::negate) return regroupNegation(node, usage);
  if (op != &prim::multiply && op != &prim::divide) return {};
  if (const Expr moved = moveSign(node, usage)) return moved;
  return op == &prim::multiply ? regroupFactors(node, usage) : Expr{};
}

}  // namespace oge
