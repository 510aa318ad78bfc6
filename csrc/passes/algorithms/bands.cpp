#include "passes/algorithms/bands.h"

#include <algorithm>

#include "passes/algorithms/linear.h"
#include "passes/algorithms/shortcut.h"
#include "primitives/all.h"
#include "primitives/convolution.h"
#include "primitives/map.h"
#include "primitives/nodes.h"
#include "primitives/pooling.h"
#include "primitives/resizing.h"
#include "primitives/rules.h"

namespace oge {
namespace {

constexpr size_t kMostDigits = 6;
/// Keeps the arithmetic on bands far from overflow.
constexpr int64_t kWidest = 1 << 12;
/// A margin of up to this many elements is followed as a small shift, whatever is done to it.
constexpr int64_t kWidestMargin = 4;

/// The band of a result whose position p reads positions p * stride - before + (0 .. extent - 1).
Band afterReading(Band band, int64_t stride, Expr before, int64_t extent) {
  band.offset = band.offset + band.positionScale * (before - (extent - 1));
  band.width += band.positionScale * (extent - 1);
  band.positionScale *= stride;
  return band;
}

/// The band of a result to whose positions p * stride - before + (0 .. extent - 1) position p adds.
Band afterSpreading(Band band, int64_t stride, Expr before, int64_t extent) {
  if (band.positionScale % stride == 0) {
    band.positionScale /= stride;
  } else {
    band.digitScale *= stride;
    band.offset = band.offset * stride;
    band.width = (band.width - 1) * stride + 1;
  }
  band.offset = band.offset - band.positionScale * before;
  band.width += band.positionScale * (extent - 1);
  return band;
}

/// The terms of a size, with max(a, 0) as a where `digit` having any value at all shows that.
std::vector<Expr> termsGiven(Expr size, const Digit& digit) {
  const auto known = [&](Expr x) {
    return x.is(prim::size_relu) && provablyAtLeast(x.node()[0], digit.size - 1) ? x.node()[0] : x;
  };
  const auto terms = [](Expr x) {
    return x.is(prim::polynomial) ? termsOf(x.node()) : std::vector<Term>{{1, {x}}};
  };
  Expr total = 0;
  for (Term term : terms(size)) {
    for (Expr& factor : term.factors) factor = known(factor);
    total = total + term.coefficient * numel(term.factors);
  }
  Exprs products;
  for (const Term& term : terms(total)) products.push_back(term.coefficient * numel(term.factors));
  return products;
}

/// Follows one digit through the nodes of a map.
class Follower {
 public:
  Follower(const Digit& digit, Expr level) : level_(level) { bands_.digit = digit; }

  Bands follow(const Nodes& nodes) {
    for (const Node* node : nodes) {
      if (!dependsOnDigit(*node)) continue;
      std::optional<Band> band = bandOf(*node);
      if (band && isNarrow(*band)) {
        bands_.banded.emplace(node->result(), *band);
      } else {
        bands_.mixed.insert(node->outputs.begin(), node->outputs.end());
      }
    }
    return std::move(bands_);
  }

  /// If the digit should be two, the size of the inner one.
  Expr split() const { return split_; }

 private:
  const Digit& digit() const { return bands_.digit; }
  bool isBanded(Expr x) const { return bands_.banded.contains(x); }

  bool isNarrow(const Band& band) const {
    return std::max({band.width, band.positionScale, band.digitScale}) <= kWidest &&
           2 * band.period() <= digit().size.integer().value_or(2 * kWidest);
  }

  bool dependsOnDigit(const Node& n) const {
    if (n.op == &prim::enter_map && n[1] == level_) return true;
    if (n.op == &prim::one_hot && n[0] == level_) {
      return !exactQuotient(n[1], digit().stride * digit().size) &&
             !exactQuotient(digit().stride, n[1] * n[2]);
    }
    return std::ranges::any_of(n.dependencies(),
                               [&](Expr x) { return isBanded(x) || bands_.mixed.contains(x); });
  }

  /// Asks for a new digit to start at this stride, if that lies within the present one.
  void splitAt(Expr stride, Expr ownStride) {
    const Expr inner = exactQuotient(stride, ownStride);
    if (!split_ && inner && !isAll(inner, 1) && inner != digit().size &&
        exactQuotient(digit().size, inner)) {
      split_ = inner;
    }
  }

  std::optional<Band> bandOfSeed(const Node& n) {
    splitAt(n[1], digit().stride);
    splitAt(n[1] * n[2], digit().stride);
    const Expr inner = exactQuotient(digit().stride, n[1]);
    if (!inner || !exactQuotient(n[2], inner * digit().size)) return std::nullopt;
    return Band{.place = {0, inner, digit().size}};
  }

  /// Whether the result for several directions together is the sum of those for each, as long as
  /// their bands do not meet.
  bool keepsApart(const Node& n) const {
    if (!n.blocks.empty() || n.op == &prim::shortcut) return false;
    if (n.op == &prim::where && isBanded(n[0])) return isAll(n[2], 0);
    return isOneOf(n, {&prim::multiply, &prim::matmul, &prim::abs, &prim::logical_and}) ||
           isLinear(n, [&](Expr x) { return isBanded(x); });
  }

  std::optional<Band> bandOf(const Node& n) {
    if (n.op == &prim::one_hot) return bandOfSeed(n);
    if (!keepsApart(n)) return std::nullopt;
    std::optional<Band> all;
    for (size_t i = 0; i < n.inputs.size(); ++i) {
      if (bands_.mixed.contains(n[i])) return std::nullopt;
      if (!isBanded(n[i])) continue;
      const std::optional<Band> band = after(n, i, bands_.banded.at(n[i]));
      all = band && all ? united(*all, *band) : band;
      if (!all) return std::nullopt;
    }
    return all;
  }

  std::optional<Band> after(const Node& n, size_t i, Band band) {
    if (const auto place = carried(n, i, band.place)) {
      band.place = *place;
      return band;
    }
    if (n.op == &prim::reshape && band.isExact(digit())) {
      for (const int64_t axis : allAxes(n.result())) {
        splitAt(strideOf({axis, 1, {}}, n.result().shape()), strideOf(band.place, n[0].shape()));
      }
    }
    if (!band.place.isWholeAxisOf(n[i]) || n.result().rank() != n[i].rank()) return std::nullopt;
    std::optional<Band> moved = movedAlongAxis(n, i, band);
    if (moved) moved->place.extent = n.result().size(band.place.axis);
    return moved;
  }

  /// An amount as a constant if it is one, and how much more than that it can be. The start of
  /// x[2:] is 2 only if x has two elements.
  std::pair<Expr, int64_t> rangeOf(Expr amount) const {
    Expr known = 0;
    for (const Expr term : termsGiven(amount, digit())) known = known + term;
    for (int64_t most = 1; !known.integer() && most <= kWidestMargin; ++most) {
      if (provablyAtLeast(amount, 0) && provablyAtLeast(most, amount)) return {0, most};
    }
    return {known, 0};
  }

  std::optional<Band> movedAlongAxis(const Node& n, size_t i, const Band& band) const {
    const int64_t axis = band.place.axis;
    const bool isAlong = n.has("axis") && n.integer("axis") == axis;
    const auto isShared = [](Expr size) { return size.value()->levels.empty(); };
    if (isAlong && n.op == &prim::slice && isShared(n[1])) {
      const auto [start, more] = rangeOf(n[1]);
      return afterReading(band, n.integer("step"), -start, more + 1);
    }
    if (isAlong && ((n.op == &prim::pad && isShared(n[1])) || n.op == &prim::concat)) {
      Expr before = n.op == &prim::pad ? n[1] : 0;
      for (size_t k = 0; k < i; ++k) before = before + n[k].size(axis);
      const auto [start, more] = rangeOf(before);
      return afterSpreading(band, 1, -start, more + 1);
    }
    // The margins of reflecting and replicating pads, and their gradients.
    const int64_t from = n[i].size(axis).integer().value_or(kWidest);
    const int64_t to = n.result().size(axis).integer().value_or(kWidest);
    if (isOneOf(n, {&prim::flip, &prim::expand, &prim::sum}) && std::min(from, to) > 0 &&
        std::max(from, to) <= kWidestMargin) {
      return afterReading(band, 1, to - 1, from + to - 1);
    }
    return i == 0 && axis >= 2 ? movedByWindow(n, band) : std::nullopt;
  }

  static std::optional<Band> movedByWindow(const Node& n, const Band& band) {
    const size_t k = band.place.axis - 2;
    if (n.op == &prim::enlarge) {
      return afterSpreading(band, n.integers("factors")[k], 0, n.integers("factors")[k]);
    }
    const bool pools = isOneOf(n, {&prim::avg_pool, &prim::max_pool_spread});
    if (!pools && !isOneOf(n, {&prim::conv, &prim::conv_input})) return std::nullopt;
    const Window window = Window::of(n);
    const Expr kernel = pools ? n.integers("kernel")[k] : n[1].size(band.place.axis);
    const std::optional<int64_t> extent = window.extent(k, kernel).integer();
    if (!extent) return std::nullopt;
    const auto rule = isOneOf(n, {&prim::conv, &prim::avg_pool}) ? afterReading : afterSpreading;
    return rule(band, window.stride[k], window.before[k], *extent);
  }

  /// A band that holds both.
  std::optional<Band> united(Band a, const Band& b) const {
    if (a.place != b.place || a.positionScale != b.positionScale || a.digitScale != b.digitScale) {
      return std::nullopt;
    }
    const Expr turn = a.digitScale * digit().size, distance = b.offset - a.offset;
    Expr reduced = 0;
    for (const Expr term : termsGiven(distance, digit())) {
      if (!exactQuotient(term, turn)) reduced = reduced + term;
    }
    std::optional<int64_t> gap = reduced.integer();
    if (!gap) return std::nullopt;
    if (const int64_t whole = turn.integer().value_or(0); whole > 0) {
      gap = ((*gap + whole / 2) % whole + whole) % whole - whole / 2;
    }
    if (std::abs(*gap) > kWidest) return std::nullopt;
    const int64_t low = std::min<int64_t>(*gap, 0);
    a.cyclic = a.cyclic || b.cyclic || distance.integer() != gap;
    a.width = std::max(a.width, *gap + b.width) - low;
    a.offset = a.offset + low;
    return a;
  }

  Expr level_, split_;
  Bands bands_;
};

}  // namespace

bool Band::isExact(const Digit& digit) const {
  return width == 1 && positionScale == 1 && digitScale == 1 && !cyclic && isAll(offset, 0) &&
         place.extent == digit.size;
}

std::vector<Bands> findBands(const Nodes& nodes, Expr level) {
  std::vector<Bands> found;
  // The outermost is last.
  std::vector<Digit> waiting{{1, sampleCount(level)}};
  while (!waiting.empty()) {
    const Digit digit = waiting.back();
    waiting.pop_back();
    Follower follower(digit, level);
    Bands bands = follower.follow(nodes);
    const Expr inner = follower.split();
    if (inner && found.size() + waiting.size() + 2 <= kMostDigits) {
      waiting.push_back({digit.stride, inner});
      waiting.push_back({digit.stride * inner, exactQuotient(digit.size, inner)});
    } else {
      found.push_back(std::move(bands));
    }
  }
  return found;
}

}  // namespace oge
