#include "frontends/eager/facts.h"

#include <algorithm>

#include "primitives/all.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

/// With larger numbers than this, a sum or a product of sizes may wrap around.
constexpr int64_t kLargestCoefficient = int64_t{1} << 30;

bool isPlainSize(Expr atom) {
  return atom.is(prim::size_of) || atom.is(prim::size_broadcast) || atom.value()->isSize;
}

/// Whether p is computed from sizes as on paper.
bool isExact(const Polynomial& p) {
  return std::ranges::all_of(p.terms(), [](const auto& term) {
    return term.second >= -kLargestCoefficient && term.second <= kLargestCoefficient &&
           std::ranges::all_of(term.first, isPlainSize);
  });
}

}  // namespace

Polynomial Facts::substituted(Expr atom) const {
  if (const auto found = equals_.find(atom); found != equals_.end()) {
    return substituted(found->second);
  }
  if (!atom.is(prim::size_broadcast)) return {1, {atom}};
  const Exprs& sizes = atom.node().inputs;
  const Polynomial first = substituted(Polynomial::of(sizes.front()));
  const bool areEqual = std::all_of(sizes.begin() + 1, sizes.end(), [&](Expr size) {
    return substituted(Polynomial::of(size)).terms() == first.terms();
  });
  return areEqual ? first : Polynomial(1, {atom});
}

Polynomial Facts::substituted(const Polynomial& p) const {
  Polynomial sum;
  for (const auto& [monomial, coefficient] : p.terms()) {
    Polynomial product = Polynomial::constant(coefficient);
    for (const Expr atom : monomial) product = product * substituted(atom);
    sum = sum + product;
  }
  return sum;
}

std::optional<Facts::Range> Facts::rangeOf(Expr comparison) const {
  const Node& n = comparison.node();
  if (!isOneOf(n, {&prim::less, &prim::less_equal, &prim::equal})) return std::nullopt;
  if (!isSizeLike(n[0]) || !isSizeLike(n[1])) return std::nullopt;
  const Polynomial a = Polynomial::of(stripped(n[0])), b = Polynomial::of(stripped(n[1]));
  const Polynomial difference = substituted(b - a);
  if (!isExact(a) || !isExact(b) || !isExact(difference)) return std::nullopt;

  const auto constant = difference.terms().find({});
  const int64_t offset = constant == difference.terms().end() ? 0 : constant->second;
  const Polynomial sizes = difference - Polynomial::constant(offset);
  const int64_t end = (n.op == &prim::less ? 1 : 0) - offset;
  const bool isEqual = n.op == &prim::equal;
  if (sizes.terms().empty() || sizes.terms().rbegin()->second > 0) {
    return Range{sizes, end, isEqual ? end : kHighest};
  }
  return Range{Polynomial() - sizes, isEqual ? -end : kLowest, -end};
}

Facts::Range Facts::knownOf(const Polynomial& sizes) const {
  const auto latest = std::find_if(ranges_.rbegin(), ranges_.rend(), [&](const Range& each) {
    return each.sizes.terms() == sizes.terms();
  });
  if (latest != ranges_.rend()) return *latest;
  const bool isSum = std::ranges::all_of(sizes.terms(), [](auto& x) { return x.second > 0; });
  return {sizes, isSum ? 0 : kLowest, sizes.terms().empty() ? 0 : kHighest};
}

void Facts::narrow(const Range& range, bool isInside) {
  Range known = knownOf(range.sizes);
  if (isInside) {
    known.low = std::max(known.low, range.low);
    known.high = std::min(known.high, range.high);
  } else if (range.low == range.high) {
    known.holes.push_back(range.low);
  } else if (range.low == kLowest) {
    known.low = std::max(known.low, range.high + 1);
  } else {
    known.high = std::min(known.high, range.low - 1);
  }
  while (std::ranges::count(known.holes, known.low) != 0) ++known.low;
  while (std::ranges::count(known.holes, known.high) != 0) --known.high;
  ranges_.push_back(known);
  if (known.low != known.high || known.sizes.terms().empty()) return;

  // The last term has the highest degree and the latest size, so substitution comes to an end.
  const auto& [last, coefficient] = *known.sizes.terms().rbegin();
  if (last.size() == 1 && coefficient == 1) {
    const Polynomial others = known.sizes - Polynomial(1, last);
    equals_.emplace(last.front(), Polynomial::constant(known.low) - others);
  }
}

void Facts::learn(Expr condition, bool truth) {
  condition = stripped(condition);
  truths_[condition] = truth;
  const Node& n = condition.node();
  if (n.op == &prim::logical_not) return learn(n[0], !truth);
  if (n.op == (truth ? &prim::logical_and : &prim::logical_or)) {
    for (const Expr part : n.inputs) learn(part, truth);
  } else if (const std::optional<Range> range = rangeOf(condition)) {
    narrow(*range, truth);
  }
}

std::optional<bool> Facts::truthOf(Expr condition) const {
  condition = stripped(condition);
  if (const auto found = truths_.find(condition); found != truths_.end()) return found->second;
  if (condition.is(prim::logical_not)) {
    const std::optional<bool> opposite = truthOf(condition.node()[0]);
    return opposite ? std::optional(!*opposite) : std::nullopt;
  }
  const std::optional<Range> range = truths_.empty() ? std::nullopt : rangeOf(condition);
  if (!range) return std::nullopt;
  const Range known = knownOf(range->sizes);
  if (range->low <= known.low && known.high <= range->high) return true;
  const bool isHole = range->low == range->high && std::ranges::count(known.holes, range->low) != 0;
  if (isHole || known.high < range->low || range->high < known.low) return false;
  return std::nullopt;
}

}  // namespace oge
