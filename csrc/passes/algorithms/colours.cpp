// Sparse Jacobians. Directions whose bands (bands.h) never meet can share one sample, whose seed is
// the sum of theirs. A stencil that reaches one cell to each side needs three such colours, however
// many cells there are:
//
//     colour 0    1 0 0 1 0 0 1       a a b b b c c        row 0    a a 0 0 0 0 0
//     colour 1    0 1 0 0 1 0 0   ->  d d d e e e 0   ->   row 3    0 0 b b b 0 0
//     colour 2    0 0 1 0 0 1 0       0 f f f g g g        row 6    0 0 0 0 0 c c
//
// Rows of a batch that never mix, or particles before they are pooled, need one colour. The nodes
// stay the same up to where the bands end. There the dense value is restored.
#include <algorithm>
#include <numeric>

#include "passes/algorithms/algorithms.h"
#include "passes/algorithms/bands.h"
#include "passes/algorithms/linear.h"
#include "primitives/all.h"
#include "primitives/map.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

constexpr double kMostWorkLeft = 0.75;
/// Each choice of digits is built, and a graph has a limit on its nodes.
constexpr size_t kMostNodesTried = 500'000;
/// Scattering an element takes as long as masking this many.
constexpr double kScatterWork = 8;

/// The colours of one digit.
struct Palette {
  const Bands* bands = nullptr;
  /// Without sharing, each value of the digit is a colour of its own.
  bool isShared = false;
  int64_t period = 1;
  bool cyclic = false;

  Expr size() const { return bands->digit.size; }
  /// Around a cycle, the digits after the last whole period would meet the first ones.
  Expr regular() const { return cyclic ? divideSizes(size(), period) * period : size(); }

  Expr count() const {
    if (!isShared) return size();
    return period == 1 ? 1 : smallerSize(regular(), period) + size() - regular();
  }

  /// The colour of each value of the digit.
  Expr colours() const {
    const Expr digits = iota(size());
    if (!isShared) return digits;
    const Expr repeating = remainder(digits, period);
    return cyclic ? where(digits < regular(), repeating, digits - (size() - count())) : repeating;
  }

  /// [colours, positions]: the digit of that colour whose band holds the position, or else any of
  /// it.
  Expr owners(const Band& band) const {
    const Expr last =
        floorDivide(iota(band.place.extent) * band.positionScale - band.offset, band.digitScale);
    Expr near = last - unsqueeze(iota(period), 1);
    near = band.cyclic ? remainder(near, largerSize(size(), 1)) : clamp(near, 0, size() - 1);
    const Expr each = iota(count());
    const Expr any = cyclic ? where(each < period, each, each + size() - count()) : each;
    return scatterElements(expand(unsqueeze(any, 1), {count(), band.place.extent}), 0,
                           gather(colours(), 0, near), near, Combine::Replace);
  }
};

/// [the digit's values, positions]: whether the position is within that direction's band.
Expr withinBand(const Band& band, const Digit& digit) {
  const Expr turn = band.digitScale * digit.size;
  Expr positions = iota(band.place.extent) * band.positionScale - band.offset;
  if (band.cyclic) positions = remainder(positions, largerSize(turn, 1));
  const Expr low = unsqueeze(iota(digit.size) * band.digitScale, 1), high = low + band.width;
  const Expr within =
      band.width == 1 ? eq(positions, low) : (low <= positions) & (positions < high);
  return band.cyclic ? within | (positions < high - turn) : within;
}

/// A map's values with some of its digits coloured.
class Colouring {
 public:
  /// `chosen` has one bit for each digit.
  Colouring(const Nodes& nodes, Expr level, const std::vector<Bands>& digits, unsigned chosen)
      : level_(level) {
    for (size_t j = 0; j < digits.size(); ++j) {
      palettes_.push_back({.bands = &digits[j], .isShared = ((chosen >> j) & 1U) != 0});
    }
    std::unordered_set<Expr> dense;
    const auto isDense = [&](Expr x) { return dense.contains(x); };
    for (const Node* node : nodes) {
      if (isSparse(node->result()) && std::ranges::none_of(node->inputs, isDense)) {
        sparse_.push_back(node);
      } else {
        dense.insert(node->outputs.begin(), node->outputs.end());
      }
    }
    for (Palette& palette : palettes_) {
      for (const Node* node : sparse_) {
        const Band* band = bandOf(node->result(), palette);
        if (band == nullptr) continue;
        palette.period = std::max(palette.period, band->period());
        palette.cyclic = palette.cyclic || band->cyclic;
      }
      palette.cyclic = palette.cyclic && palette.period > 1;
      counts_.push_back(palette.count());
    }
    colour_ = mapLevel(numel(counts_));
  }

  Forms forms(const Body& body) {
    for (const Node* node : sparse_) {
      const OriginScope origin(*node);
      Exprs inputs = node->inputs;
      for (Expr& x : inputs) x = shared_.contains(x) ? shared_.at(x) : x;
      const Expr x = coloured(*node, inputs);
      if (!x || x.shape() != node->result().shape()) return {};
      shared_[node->result()] = x;
    }
    Forms forms;
    for (const Node* node : sparse_) {
      const Expr x = node->result();
      const OriginScope origin(*node);
      for (const Node* user : body.usersOf(x)) {
        if (user != nullptr && shared_.contains(user->result())) continue;
        if (const Expr total = user != nullptr ? sumFromColours(*user) : Expr()) {
          forms[user->result()] = total;
        } else if (isPrecise(x) && !isSeed(unreshaped(x), level_)) {
          forms[x] = restored(x, shared_.at(x));
        }
      }
    }
    return forms;
  }

 private:
  bool isSparse(Expr x) const {
    return x.node().blocks.empty() && x.node().outputs.size() == 1 &&
           std::ranges::none_of(palettes_, [&](const Palette& palette) {
             return palette.isShared && palette.bands->mixed.contains(x);
           });
  }

  static const Band* bandOf(Expr x, const Palette& palette) {
    const auto found = palette.bands->banded.find(x);
    return palette.isShared && found != palette.bands->banded.end() ? &found->second : nullptr;
  }

  Expr coloured(const Node& node, const Exprs& inputs) const {
    if (node.op == &prim::one_hot) return sharedSeed(node);
    const auto repeats = [](const Palette& p) { return !p.isShared || p.period == 1; };
    if (!isSeed(node.result(), level_) || !std::ranges::all_of(palettes_, repeats)) {
      return plainForm(node, inputs);
    }
    // In this form it is still a seed to the pass that chooses the direction.
    Shape sizes;
    for (const Palette& palette : palettes_) sizes.push_back(palette.size());
    return flatten(expand(reshape(seedOf(colour_, node.result().dtype()), counts_), sizes));
  }

  /// A one_hot for all the directions of a colour, or nothing if it covers a part of a digit.
  Expr sharedSeed(const Node& hot) const {
    if (hot[0] != level_) return {};
    Expr seed = full({}, true, DType::Bool);
    for (size_t j = 0; j < palettes_.size(); ++j) {
      const Palette& palette = palettes_[j];
      const Expr inner = exactQuotient(palette.bands->digit.stride, hot[1]);
      if (!inner || !exactQuotient(hot[2], inner * palette.size())) continue;
      const Expr stride = numel({counts_.begin() + static_cast<ptrdiff_t>(j) + 1, counts_.end()});
      const Expr own = oneHot(colour_, stride, counts_[j]);
      const Expr members = isAll(counts_[j], 1) ? expand(own, {palette.size()})
                           : palette.isShared   ? gather(own, 0, palette.colours())
                                                : own;
      const Shape shape = broadcastShapes(unsqueeze(seed, -1).shape(), members.shape());
      seed = expand(unsqueeze(seed, -1) & members, shape);
    }
    return numel(seed.shape()) == hot[2] ? reshape(seed, {hot[2]}) : Expr();
  }

  /// [the colours of each digit..., the shape of x...]
  Expr allColours(Expr x) const { return unflatten(exitMap(x, colour_), 0, counts_); }

  /// A table [anything, positions of a band of x], shaped to broadcast against allColours(x).
  Expr broadcastable(Expr table, int64_t digit, Expr x, const Place& place) const {
    if (!place.isWholeAxisOf(x)) {
      const Expr outer = truncDivide(iota(x.size(place.axis)), largerSize(place.inner, 1));
      table = gather(table, 1, remainder(outer, largerSize(place.extent, 1)));
    }
    const auto digits = std::ssize(palettes_);
    const Shape shape = withSize(Shape(digits + x.rank(), Expr(1)), digit, table.size(0));
    return reshape(table, withSize(shape, digits + place.axis, table.size(1)));
  }

  /// Each direction copies its colour, and masks what is outside its bands.
  Expr restoredByMasks(Expr x, Expr all) const {
    Expr keep = true;
    for (int64_t j = 0; j < std::ssize(palettes_); ++j) {
      if (palettes_[j].isShared) all = gather(all, j, palettes_[j].colours());
      if (const Band* band = bandOf(x, palettes_[j])) {
        keep =
            keep & broadcastable(withinBand(*band, palettes_[j].bands->digit), j, x, band->place);
      }
    }
    return flatten(masked(all, keep), 0, std::ssize(palettes_) - 1);
  }

  /// Each element of a colour is written to its direction, among zeros.
  Expr restoredByScatter(Expr x, Expr all) const {
    const int64_t last = std::ssize(palettes_) - 1;
    Expr directions = 0;
    for (int64_t j = 0; j <= last; ++j) {
      const Palette& palette = palettes_[j];
      const Band* band = bandOf(x, palette);
      const Expr digits = band != nullptr ? broadcastable(palette.owners(*band), j, x, band->place)
                                          : alongAxis(iota(palette.size()), j, all.rank());
      directions = directions + digits * palette.bands->digit.stride;
    }
    const Expr updates = flatten(all, 0, last);
    return scatterElements(zeros(withSize(updates.shape(), 0, sampleCount(level_)), x.dtype()), 0,
                           flatten(expand(directions, all.shape()), 0, last), updates,
                           Combine::Replace);
  }

  /// The value for each direction. `coloured` has the bands of x, and its shape on their axes.
  Expr restored(Expr x, Expr coloured) const {
    // Without directions there must be no positions either, or those would have no owner.
    const auto hasOwners = [&](const Palette& palette) {
      const Band* band = bandOf(x, palette);
      return !palette.isShared || (band != nullptr && (band->place.extent == palette.size() ||
                                                       provablyAtLeast(palette.size(), 1)));
    };
    Estimate estimate;
    const bool isThin =
        kScatterWork * estimate.size(numel(counts_)) < estimate.size(sampleCount(level_));
    const Expr all = allColours(coloured);
    return enterMap(isThin && std::ranges::all_of(palettes_, hasOwners) ? restoredByScatter(x, all)
                                                                        : restoredByMasks(x, all),
                    level_);
  }

  /// A sum that needs no dense operand, or nothing.
  Expr sumFromColours(const Node& n) const {
    if (!isOneOf(n, {&prim::sum, &prim::exit_map}) || !isPrecise(n[0])) return {};
    const Expr x = n[0];
    const auto isBanded = [&](const Palette& p) { return !p.isShared || bandOf(x, p) != nullptr; };
    if (!std::ranges::all_of(palettes_, isBanded)) return {};
    if (n.op == &prim::exit_map) {
      return n[1] == level_ && n.integer("sum") != 0 ? sumOverMap(shared_.at(x), colour_) : Expr();
    }
    // Along an exact band each direction has one element, which is its sum.
    const auto digits = std::ssize(palettes_);
    Ints others = n.integers("axes"), order(digits + x.rank());
    std::iota(order.begin(), order.end(), 0);
    bool isExact = true;
    for (int64_t j = 0; j < digits; ++j) {
      const Band* band = bandOf(x, palettes_[j]);
      if (band == nullptr) continue;
      const bool isSummed = std::erase(others, band->place.axis) != 0;
      isExact = isExact && isSummed && palettes_[j].period == 1 && band->place.isWholeAxisOf(x) &&
                band->isExact(palettes_[j].bands->digit);
      std::swap(order[j], order[digits + band->place.axis]);
    }
    const Expr fewer = sum(shared_.at(x), others, true);
    if (!isExact) return sum(restored(x, fewer), n.integers("axes"), true);
    return enterMap(flatten(permute(allColours(fewer), order), 0, digits - 1), level_);
  }

  Expr level_, colour_;
  std::vector<Palette> palettes_;
  Shape counts_;
  Nodes sparse_;
  /// For each sparse value, its sum over the directions of one colour.
  Forms shared_;
};

}  // namespace

Exprs colourDirections(const Exprs& results) {
  const Body body(results);
  Work work(body.levels());
  Forms all;
  for (const Expr level : body.levels()) {
    const Nodes& nodes = body.nodesOver(level);
    const auto isSeed = [&](const Node* n) { return n->op == &prim::one_hot && (*n)[0] == level; };
    if (std::ranges::none_of(nodes, isSeed)) continue;
    const std::vector<Bands> digits = findBands(nodes, level);
    if (nodes.size() << digits.size() > kMostNodesTried) continue;
    Forms best;
    double mostSaved = 0;
    for (unsigned chosen = 1; chosen < (1U << digits.size()); ++chosen) {
      Forms forms = Colouring(nodes, level, digits, chosen).forms(body);
      Exprs old, fresh;
      for (const auto& [x, form] : forms) {
        old.push_back(x);
        fresh.push_back(form);
      }
      const int64_t first = level.node().id;
      const double saved = kMostWorkLeft * work.behind(old, first) - work.behind(fresh, first);
      if (saved > mostSaved) std::tie(mostSaved, best) = std::pair(saved, std::move(forms));
    }
    all.merge(best);
  }
  return body.resultsWith(std::move(all));
}

}  // namespace oge
