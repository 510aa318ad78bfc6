#include "passes/bounds.h"

#include <cmath>
#include <span>

#include "primitives/all.h"
#include "primitives/convolution.h"
#include "primitives/nodes.h"
#include "primitives/normalisation.h"
#include "primitives/rules.h"

namespace oge {
namespace {

using Range = Bounds::Range;
using Trust = Bounds::Trust;

constexpr double kAny = kPlusInfinity;
constexpr Range kUnknown{-kAny, kAny, Trust::None};

template <class T>
Range rangeOfElements(const void* data, size_t bytes) {
  T low = kAny, high = -kAny, witness = 0;
  for (const T x : std::span(static_cast<const T*>(data), bytes / sizeof(T))) {
    low = x < low ? x : low;
    high = x > high ? x : high;
    witness += x * 0;
  }
  // A number near the largest stands for infinity, and the next sum makes it one.
  constexpr double kHuge = 1e30;
  return witness == 0 && low > -kHuge && high < kHuge ? Range{low, high, Trust::Finite} : kUnknown;
}

Range rangeOfStored(const Node& node) {
  const Expr x = node.result();
  if (const auto value = x.number()) return rangeOfElements<double>(&*value, sizeof(double));
  // A matrix is there to be multiplied by, and reading all of them would take long.
  constexpr int64_t kMostElements = 1 << 16;
  if (numel(x.shape()).integer() > kMostElements) return {-kAny, kAny, Trust::AsInputs};
  const auto bytes = bytesOf(node);
  if (x.dtype() == DType::Float) return rangeOfElements<float>(bytes->data, bytes->size);
  return x.dtype() == DType::Double ? rangeOfElements<double>(bytes->data, bytes->size) : kUnknown;
}

Range negated(Range x) { return {-x.high, -x.low, x.trust}; }

Range product(Range a, Range b, Trust trust) {
  const auto times = [](double x, double y) { return x == 0 || y == 0 ? 0 : x * y; };
  const auto [low, high] = std::minmax(
      {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return {low, high, trust};
}

Range magnitude(Range x) {
  return {std::max({x.low, -x.high, 0.0}), std::max(-x.low, x.high), x.trust};
}

/// Whether x is the number of all the true elements of a mask, or if `inverted` of the false ones.
bool counts(Expr x, Expr mask, bool inverted) {
  if (x.rank() > 0) return false;
  while (x != mask && isOneOf(x.node(), {&prim::cast, &prim::reshape, &prim::sum})) x = x.node()[0];
  return inverted ? x.is(prim::logical_not) && x.node()[0] == mask : x == mask;
}

}  // namespace

bool Bounds::isFiniteUnlessNone(Expr x, Expr mask, bool inverted, int depth) const {
  const Node& n = x.node();
  if (isFinite(x)) return true;
  if (n.op == &prim::divide) return isFinite(n[0]) && counts(n[1], mask, inverted);
  return depth > 0 && isOneOf(n, {&prim::negate, &prim::multiply, &prim::reshape, &prim::expand}) &&
         std::all_of(n.inputs.begin(), n.inputs.end(), [&](Expr each) {
           return isFiniteUnlessNone(each, mask, inverted, depth - 1);
         });
}

Range Bounds::of(Expr x) const {
  if (x.dtype() == DType::Bool) return {0, 1, Trust::Finite};
  if (isSizeLike(x) && provablyAtLeast(x, 0) && !x.integer()) return {0, kAny, Trust::Finite};
  const auto found = ranges_.find(x);
  if (isFloating(x.dtype())) return found == ranges_.end() ? kUnknown : found->second;
  if (found == ranges_.end() || found->second.trust == Trust::None)
    return {-kAny, kAny, Trust::Finite};
  return {found->second.low, found->second.high, Trust::Finite};
}

Range Bounds::ofElementwise(const Node& n) const {
  const Range a = of(n[n.op == &prim::where ? 1 : 0]), b = of(n.inputs.back());
  const Trust trust = std::max(a.trust, b.trust);
  const auto onlyIf = [&](bool holds, double low, double high) {
    return holds ? Range{low, high, trust} : kUnknown;
  };
  const Primitive* op = n.op;
  if (op == &prim::cast)
    return isFloating(n.result().dtype()) || !isFloating(n[0].dtype()) ? a : kUnknown;
  if (op == &prim::add) return {a.low + b.low, a.high + b.high, trust};
  if (op == &prim::subtract) return {a.low - b.high, a.high - b.low, trust};
  if (op == &prim::negate) return negated(a);
  if (op == &prim::abs) return magnitude(a);
  if (op == &prim::multiply) {
    return n[0] == n[1] ? product(magnitude(a), magnitude(a), trust) : product(a, b, trust);
  }
  if (op == &prim::divide) {
    // A mean divides by a size. If that is 0, so is the number of elements that its gradient has.
    const bool bySize = n[1].is(prim::cast) && n[1].value()->varies == kWithSizes && b.low >= 0;
    if (bySize) return product(a, {0, 1}, trust);
    return b.low > 0 || b.high < 0 ? product(a, {1 / b.high, 1 / b.low}, trust) : kUnknown;
  }
  if (op == &prim::pow) {
    const double exponent = n[1].number().value_or(-1);
    return onlyIf(exponent >= 0 && (a.low >= 0 || exponent == std::floor(exponent)), -kAny, kAny);
  }
  if (op == &prim::maximum) return {std::max(a.low, b.low), std::max(a.high, b.high), trust};
  if (op == &prim::minimum) return {std::min(a.low, b.low), std::min(a.high, b.high), trust};
  // The gradient of a mean over a mask, as in a loss that ignores some labels.
  if (op == &prim::where && trust != Trust::Finite) {
    const bool inverted = isAll(n[1], 0);
    if (isAll(n[inverted ? 1 : 2], 0) &&
        isFiniteUnlessNone(n[inverted ? 2 : 1], n[0], inverted, 4)) {
      return {-kAny, kAny, Trust::Finite};
    }
  }
  if (op == &prim::where) return {std::min(a.low, b.low), std::max(a.high, b.high), trust};
  if (op == &prim::sqrt) return onlyIf(a.low >= 0, std::sqrt(a.low), std::sqrt(a.high));
  if (op == &prim::exp)
    return onlyIf(a.high<20, a.low> - 20 ? std::exp(a.low) : 0, std::exp(a.high));
  if (op == &prim::expm1) return onlyIf(a.high < 20, -1, std::exp(a.high));
  if (op == &prim::log) return onlyIf(a.low > 0, std::log(a.low), std::log(a.high));
  if (op == &prim::log1p) return onlyIf(a.low > -1, std::log1p(a.low), std::log1p(a.high));
  if (op == &prim::sign) return {-1, 1, Trust::Finite};
  if (op == &prim::sigmoid) return {0, 1, trust};
  if (isOneOf(n, {&prim::relu, &prim::softplus})) return {0, kAny, trust};
  if (isOneOf(n, {&prim::sin, &prim::cos, &prim::tanh, &prim::erf})) return {-1, 1, trust};
  return onlyIf(isOneOf(n, {&prim::floor, &prim::round, &prim::atan}), -kAny, kAny);
}

Range Bounds::ofOther(const Node& n, size_t output) const {
  Range all{kAny, -kAny, Trust::Finite};
  bool weighted = false;
  for (const Expr x : n.inputs) {
    if (x.dtype() != n.outputs[output].dtype()) continue;
    const Range each = of(x);
    all = {std::min(all.low, each.low), std::max(all.high, each.high),
           std::max(all.trust, each.trust)};
    weighted = weighted || x.value()->varies == kWithWeights;
  }
  if (!n.blocks.empty() || n.op == &prim::prod) return kUnknown;
  if (isOneOf(n, {&prim::reshape, &prim::expand, &prim::permute, &prim::slice, &prim::flip,
                  &prim::concat, &prim::pad, &prim::gather, &prim::gather_elements, &prim::amax,
                  &prim::amin, &prim::check})) {
    return all;
  }
  if (isOneOf(n, {&prim::sum, &prim::cumsum, &prim::scatter_add}))
    return product(all, {0, kAny}, all.trust);
  if (n.op == &prim::softmax) return {0, 1, all.trust};
  if (n.op == &prim::log_softmax) return {-kAny, 0, all.trust};
  if (n.op == &prim::standardise && n.number("eps") <= 0) return kUnknown;
  const bool multiplies = weighted && isOneOf(n, {&prim::matmul, &prim::conv, &prim::conv_input});
  return {-kAny, kAny, multiplies && all.trust == Trust::AsInputs ? Trust::Finite : all.trust};
}

void Bounds::add(const Node& node) {
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    Range range = kUnknown;
    if (node.op == &prim::input) {
      range.trust = Trust::AsInputs;
    } else if (node.op == &prim::constant || node.op == &prim::weight) {
      range = rangeOfStored(node);
    } else if (node.op != &prim::parameter) {
      range = node.op->elementwise ? ofElementwise(node) : ofOther(node, i);
    }
    // Half precision overflows in ordinary use.
    const bool useless = node.outputs[i].dtype() == DType::Half || !(range.low <= range.high);
    ranges_[node.outputs[i]] = useless ? kUnknown : range;
  }
}

}  // namespace oge
