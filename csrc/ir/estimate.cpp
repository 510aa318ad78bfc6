#include "ir/estimate.h"

#include <algorithm>

#include "ir/sizes.h"

namespace oge {
namespace {

constexpr int64_t kLeastDynamicSize = 32;

}  // namespace

double Estimate::sizeWithin(Expr size, int depth) {
  if (const auto fixed = size.number()) return *fixed;
  if (const auto found = sizes_.find(size); found != sizes_.end()) return found->second;
  const Node& node = size.node();
  const auto inner = [&](Expr x) { return sizeWithin(x, depth - 1); };
  double guess = 0;
  if (depth > 0 && size.is(prim::polynomial)) {
    for (const Term& term : termsOf(node)) {
      auto product = static_cast<double>(term.coefficient);
      for (const Expr factor : term.factors) product *= inner(factor);
      guess += product;
    }
  } else if (depth > 0 && size.is(prim::size_quotient)) {
    guess = inner(node[0]) / std::max(inner(node[1]), 1.0);
  } else if (depth > 0 && (size.is(prim::size_relu) || size.is(prim::size_broadcast))) {
    for (const Expr x : node.inputs) guess = std::max(guess, inner(x));
  } else {
    guess = static_cast<double>(std::max(exampleOf(size).value_or(0), kLeastDynamicSize));
  }
  return sizes_[size] = guess;
}

double Estimate::elements(Expr x) {
  double count = 1;
  for (const Expr each : x.shape()) count *= std::max(size(each), 0.0);
  return count;
}

double Estimate::bytes(Expr x) { return elements(x) * static_cast<double>(byteSize(x.dtype())); }

}  // namespace oge
