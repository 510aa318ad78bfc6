// A scatter into zeros, as the gradient of picking one class is, has few elements that matter.
#include <cmath>
#include "passes/simplify/rules.h"
#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

bool addsElements(Expr x) {
  return x.is(prim::scatter_elements) && isFloating(x.dtype()) && !isReducedFloat(x.dtype()) &&
         static_cast<Combine>(x.node().integer("combine")) == Combine::Add;
}

bool addsIntoZeros(Expr x) { return addsElements(x) && isAll(x.node()[0], 0); }

Expr scatteredLike(Expr scatter, Expr base, Expr updates) {
  return emitLike(scatter.node(), {base, scatter.node()[1], updates}).front();
}

/// The sum along the scattered axis is that of the updates.
Expr sumOfUpdates(const Node& n) {
  const Node& scatter = n[0].node();
  const int64_t axis = scatter.integer("axis");
  return n.integers("axes") == Ints{axis} ? sum(scatter[2], {axis}, true) : Expr{};
}

/// The other term takes the place of the zeros.
Expr intoOtherTerm(const Node& n, const Usage& usage) {
  for (size_t i = 0; i < 2; ++i) {
    if (!addsIntoZeros(n[i]) || !usage.single(n[i]) || n[1 - i].shape() != n[i].shape()) continue;
    const Expr other = n[1 - i], updates = n[i].node()[2];
    if (n.op == &prim::add) return scatteredLike(n[i], other, updates);
    return i == 0 ? scatteredLike(n[i], tidied(-other, usage), updates)
                  : scatteredLike(n[i], other, -updates);
  }
  return {};
}

/// A moderate number scales the updates, and joins a factor of what they are added to.
Expr scaledBefore(const Node& n, const Usage& usage) {
  const double number = n[1].rank() == 0 ? n[1].number().value_or(0) : 0;
  const Expr x = n[0].is(prim::reshape) && usage.single(n[0]) ? n[0].node()[0] : n[0];
  if (!addsElements(x) || !usage.single(x) || !x.node()[0].is(prim::multiply) ||
      !(std::abs(number) > 1e-3 && std::abs(number) < 1e3)) {
    return {};
  }
  const double factor = n.op == &prim::divide ? 1 / number : number;
  const Expr base = tidied(x.node()[0] * factor, usage);
  return reshape(scatteredLike(x, base, x.node()[2] * factor), n[0].shape());
}

}  // namespace

Expr spareScatteredZeros(const Node& node, const Usage& usage) {
  if (!Builder::current().origin().gradient) return {};
  if (node.op == &prim::sum) return addsIntoZeros(node[0]) ? sumOfUpdates(node) : Expr{};
  if (isOneOf(node, {&prim::add, &prim::subtract})) return intoOtherTerm(node, usage);
  return isOneOf(node, {&prim::multiply, &prim::divide}) ? scaledBefore(node, usage) : Expr{};
}

}  // namespace oge
