#include "frontends/eager/ranges.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ir/walk.h"
#include "primitives/all.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

constexpr double kEndless = std::numeric_limits<double>::infinity();
/// A condition is searched as a tree, so a larger one is left open.
constexpr size_t kMostConditionNodes = 24;

std::vector<const Node*> scalarsBehind(Expr x) {
  return nodesBehind({x}, [](Expr each) { return each.rank() == 0; });
}

}  // namespace

void Ranges::bound(Expr size, double low, double high) {
  if (find(size) == nullptr) declared_.push_back({size, {low, high}, {}});
}

void Ranges::derive(Expr size, Expr root, int64_t factor, int64_t offset) {
  bound(size, 0, kEndless);
  std::ranges::find(declared_, size, &Declared::size)->equals =
      factor * (root ? root : divideSizes(size - offset, factor)) + offset;
}

const Ranges::Declared* Ranges::find(Expr size) const {
  const auto found = std::ranges::find(declared_, size, &Declared::size);
  return found == declared_.end() ? nullptr : &*found;
}

Expr Ranges::withDerivedSizes(Expr x) const {
  if (const Declared* own = find(x)) return own->equals ? own->equals : x;
  const Node& node = x.node();
  const auto isScalar = [](Expr each) { return each.rank() == 0; };
  if (node.inputs.empty() || node.outputs.size() != 1 ||
      !std::ranges::all_of(node.inputs, isScalar)) {
    return x;
  }
  Exprs inputs;
  for (const Expr each : node.inputs) inputs.push_back(withDerivedSizes(each));
  return inputs == node.inputs ? x : emitLike(node, inputs).front();
}

Ranges::Interval Ranges::ofComparison(const Node& n) const {
  if (!isSizeLike(n[0]) || !isSizeLike(n[1])) return {0, 1};
  const auto [low, high] = intervalOf(n[1] - n[0]);
  const double least = n.op == &prim::less ? 1 : 0, most = n.op == &prim::equal ? 0 : kEndless;
  return {low >= least && high <= most ? 1.0 : 0.0, high < least || low > most ? 0.0 : 1.0};
}

Ranges::Interval Ranges::intervalOf(Expr x) const {
  if (const auto value = x.integer())
    return {static_cast<double>(*value), static_cast<double>(*value)};
  if (const Declared* own = find(x)) return own->range;
  const Node& n = x.node();
  if (isOneOf(n, {&prim::less, &prim::less_equal, &prim::equal})) return ofComparison(n);
  if (x.is(prim::size_of)) return {0, kEndless};
  if (x.is(prim::polynomial)) {
    Interval total{0, 0};
    for (const Term& term : termsOf(n)) {
      const auto coefficient = static_cast<double>(term.coefficient);
      Interval product{coefficient, coefficient};
      for (const Expr factor : term.factors) {
        const auto times = [](double a, double b) { return a == 0 || b == 0 ? 0 : a * b; };
        const auto [low, high] = intervalOf(factor);
        const auto ends = std::minmax({times(product.low, low), times(product.low, high),
                                       times(product.high, low), times(product.high, high)});
        product = {ends.first, ends.second};
      }
      total = {total.low + product.low, total.high + product.high};
    }
    return total;
  }
  if (x.is(prim::size_quotient) && n[1].integer() > 0) {
    const auto [low, high] = intervalOf(n[0]);
    const double divisor = n[1].number().value_or(1);
    return {std::floor(low / divisor), std::floor(high / divisor)};
  }
  if (isOneOf(n, {&prim::size_relu, &prim::logical_not})) {
    const auto [low, high] = intervalOf(n[0]);
    return x.is(prim::size_relu) ? Interval{std::max(low, 0.0), std::max(high, 0.0)}
                                 : Interval{1 - high, 1 - low};
  }
  if (isOneOf(n, {&prim::logical_and, &prim::logical_or})) {
    const Interval a = intervalOf(n[0]), b = intervalOf(n[1]);
    return x.is(prim::logical_and) ? Interval{std::min(a.low, b.low), std::min(a.high, b.high)}
                                   : Interval{std::max(a.low, b.low), std::max(a.high, b.high)};
  }
  return x.dtype() == DType::Bool ? Interval{0, 1} : Interval{-kEndless, kEndless};
}

std::optional<bool> Ranges::truthOf(Expr condition) const {
  if (declared_.empty() || condition.value()->varies != kWithSizes ||
      scalarsBehind(condition).size() > kMostConditionNodes) {
    return std::nullopt;
  }
  Interval truth = intervalOf(condition);
  if (truth.low != truth.high) truth = intervalOf(withDerivedSizes(condition));
  if (truth.low != truth.high) return std::nullopt;
  return truth.low == 1;
}

std::optional<bool> Ranges::settle(Expr condition, Assumptions& assumptions) const {
  const std::optional<bool> truth = truthOf(condition);
  // Outside the declared sizes the file need only fail where it would go another way.
  if (truth) assumptions.add(*truth ? condition : ~condition, "the sizes are as declared", false);
  return truth;
}

std::vector<std::string> axesBehind(Expr x) {
  std::vector<std::string> names;
  for (const Node* node : scalarsBehind(x)) {
    if (node->op != &prim::size_of || !(*node)[0].is(prim::input)) continue;
    const std::string key = "axis" + std::to_string(node->integer("axis"));
    names.push_back((*node)[0].node().text(key.c_str()));
  }
  return names;
}

}  // namespace oge
