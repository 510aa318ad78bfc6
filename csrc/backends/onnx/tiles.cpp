// The logits of 1,024 tokens over 32,000 words take 131 MB, and several values of that size are
// alive together. But no token needs another's:
//
//     p = softmax(h @ w)                 for each tile of 64 rows:
//     dh = (p - target) @ w.T     ->         the same nodes on h[tile]
//     dw = h.T @ (p - target)                dh[tile] = ...;  dw += ...
//
// The region starts from the largest value, and follows its rows to where they are small again or
// are summed. A tile also stays in the CPU's cache from one node to the next.
#include "backends/onnx/tiles.h"

#include <algorithm>
#include <cmath>

#include "passes/algorithms/body.h"
#include "passes/places.h"
#include "passes/segments.h"
#include "primitives/all.h"
#include "primitives/convolution.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// The least bytes of a tile's largest value. Less would leave several threads too little each.
constexpr double kSmallestTile = 512 << 10;
/// The forms of a convolution's gradients take many small nodes in each tile.
constexpr double kSmallestTileOfImages = 4 << 20;
/// A region whose values take less, all together, is not worth a loop.
constexpr double kSmallestRegion = 48 << 20;
/// A tile is at least this share of a weight that it reads.
constexpr double kShareOfWeight = 0.75;
constexpr double kFewestTiles = 4;
/// The fewest elements of a tile that lie side by side. Runtimes are slow on shorter runs.
constexpr double kShortestRun = 64;
/// Values that are this share of the largest, or more, count as large.
constexpr double kLargeShare = 1.0 / 8;
/// What the loop reads or hands on whole may be this share of the largest value.
constexpr double kMostKeptShare = 0.5;
/// Each attempt takes a pass over the graph.
constexpr int kMostAttempts = 24;

/// As in the example, however small: a loop of one tile only rules out recomputing.
double exampleSize(Expr size) {
  const std::optional<int64_t> example = exampleOf(size);
  return example ? static_cast<double>(*example) : Estimate().size(size);
}

double exampleBytes(Expr x) {
  auto bytes = static_cast<double>(byteSize(x.dtype()));
  for (const Expr size : x.shape()) bytes *= exampleSize(size);
  return bytes;
}

/// How a node works on a tile: where the rows are in each operand that has them.
struct Tiled {
  std::vector<std::optional<Place>> operands;
  /// Without one, the node sums over the rows.
  std::optional<Place> result;
};

/// Whether operand i has the same values for all rows of the result, if it carries none.
bool isSharedByRows(const Node& n, size_t i, const Place& result) {
  if (n[i].rank() == 0) return true;
  if (!n.op->elementwise && !isOneOf(n, {&prim::expand, &prim::matmul})) {
    return isOneOf(n, {&prim::gather, &prim::conv, &prim::conv_input, &prim::scatter_add});
  }
  const int64_t axis = result.axis + n[i].rank() - n.result().rank();
  const bool isContracted = n.op == &prim::matmul && axis == n[i].rank() - (i == 0 ? 1 : 2);
  return axis < 0 || isContracted || isAll(n[i].size(axis), 1);
}

/// Rows can be cut out of x, or put together again, only if they are outermost on their axis.
bool isOutermost(const Place& rows, Expr x) {
  return rows.inner * rows.extent == x.size(rows.axis);
}

std::optional<Place> placeInOperand(const Node& n, size_t i, const Place& result) {
  if (n.op == &prim::reshape && i == 0) {
    return placeAfterReshape(result, n.result().shape(), n[0].shape());
  }
  for (const int64_t axis : allAxes(n[i])) {
    const Place place{axis, result.inner, result.extent};
    if (carried(n, i, place) == result) return place;
  }
  return std::nullopt;
}

std::optional<Tiled> tiledByResult(const Node& n, const Place& result) {
  // A checkpointed call saves its memory in the way that the user has chosen.
  if (!n.blocks.empty() || n.origin->checkpoint != 0) return {};
  Tiled tiled{.result = result};
  bool hasRows = n.op == &prim::expand;
  for (size_t i = 0; i < n.inputs.size(); ++i) {
    const std::optional<Place>& found = tiled.operands.emplace_back(placeInOperand(n, i, result));
    if (!found && !isSharedByRows(n, i, result)) return {};
    hasRows = hasRows || found;
  }
  return hasRows ? std::optional(tiled) : std::nullopt;
}

std::optional<Tiled> tiledByOperand(const Node& n, size_t i, const Place& place) {
  if (const auto result = carried(n, i, place)) return tiledByResult(n, *result);
  if (!isPrecise(n.result())) return {};
  Tiled tiled{.operands = std::vector<std::optional<Place>>(n.inputs.size())};
  Ints summed;
  if (n.op == &prim::sum) summed = {place.axis};
  if (n.op == &prim::matmul) summed = {n[0].rank() - 1, n[1].rank() - 2};
  if (n.op == &prim::conv_weight) summed = {0, 0};
  if (i >= summed.size() || summed[i] != place.axis) return {};
  for (size_t k = 0; k < summed.size(); ++k) {
    if (n[k].size(summed[k]) != n[i].size(place.axis)) return {};
    tiled.operands[k] = Place{summed[k], place.inner, place.extent};
  }
  return tiled;
}

class Region {
 public:
  Region(const Body& body, Expr largest, const Place& place)
      : body_(&body),
        rows_(place.extent),
        largest_(exampleBytes(largest)),
        stride_(exampleSize(strideOf(place, largest.shape()))) {
    grow(largest.node(), place);
    keepWhatLeadsToLargeValues();
    dropWhatWaitsForAllRows();
  }

  const Nodes& nodes() const { return nodes_; }

  /// Nothing if tiles would not lower the peak by much.
  Forms forms() const {
    Exprs ends;
    std::unordered_set<Expr> sources;
    double kept = 0, total = 0, tile = kSmallestTile;
    for (const Node* node : nodes_) {
      const Tiled& tiled = tiled_.at(node);
      const auto isOutside = [&](const Node* user) { return !tiled_.contains(user); };
      total += node->op == &prim::reshape ? 0 : exampleBytes(node->result());
      if (isOneOf(*node, {&prim::conv, &prim::conv_input, &prim::conv_weight})) {
        tile = std::max(tile, kSmallestTileOfImages);
      }
      // Each tile adds to all of a sum, and reads all of a weight. It must be worth that.
      for (const Expr y : node->outputs) {
        if (std::ranges::none_of(body_->usersOf(y), isOutside)) continue;
        if (tiled.result && !isOutermost(*tiled.result, y)) return {};
        ends.push_back(y);
        kept += tiled.result ? exampleBytes(y) : 0;
        tile = std::max(tile, tiled.result ? 0 : exampleBytes(y));
      }
      for (size_t i = 0; i < node->inputs.size(); ++i) {
        const Expr x = (*node)[i];
        if (!tiled.operands[i]) tile = std::max(tile, kShareOfWeight * exampleBytes(x));
        if (!tiled.operands[i] || !isOutside(&x.node())) continue;
        if (!isOutermost(*tiled.operands[i], x)) return {};
        if (!x.is(prim::input) && !isStored(x) && sources.insert(x).second) {
          kept += exampleBytes(x);
        }
      }
    }
    const double rows = exampleSize(rows_), rowBytes = largest_ / rows;
    tile = std::max(tile, rowBytes * kShortestRun / stride_);
    if (ends.empty() || total < kSmallestRegion || kept > kMostKeptShare * largest_ ||
        kFewestTiles * std::max(tile, rowBytes) > largest_) {
      return {};
    }
    return inLoop(ends, Segments(rows_, std::max<int64_t>(std::llround(tile / rowBytes), 1)));
  }

 private:
  bool isLarge(Expr x) const { return !isStored(x) && exampleBytes(x) >= kLargeShare * largest_; }

  /// Backwards through large values, and forwards through all.
  void grow(const Node& start, const Place& place) {
    Nodes waiting;
    const auto add = [&](const Node& node, const std::optional<Tiled>& tiled) {
      if (tiled && tiled_.emplace(&node, *tiled).second) waiting.push_back(&node);
    };
    add(start, tiledByResult(start, place));
    while (!waiting.empty()) {
      const Node& n = *waiting.back();
      waiting.pop_back();
      const Tiled tiled = tiled_.at(&n);
      for (size_t i = 0; i < n.inputs.size(); ++i) {
        if (!tiled.operands[i] || !isLarge(n[i]) || tiled_.contains(&n[i].node())) continue;
        add(n[i].node(), tiledByResult(n[i].node(), *tiled.operands[i]));
      }
      for (const Expr y : tiled.result ? n.outputs : Exprs{}) {
        for (const Node* user : body_->usersOf(y)) {
          if (user == nullptr || !user->blocks.empty() || tiled_.contains(user)) continue;
          const auto i = std::ranges::find(user->inputs, y) - user->inputs.begin();
          add(*user, tiledByOperand(*user, i, *tiled.result));
        }
      }
    }
  }

  void keepWhatLeadsToLargeValues() {
    const auto large = [&](Expr x) { return isLarge(x); };
    const auto isTiled = [&](const Node* user) { return tiled_.contains(user); };
    const Nodes& all = body_->nodes();
    for (auto it = all.rbegin(); it != all.rend(); ++it) {
      const Node& n = **it;
      const auto leadsOn = [&](Expr y) { return std::ranges::any_of(body_->usersOf(y), isTiled); };
      const auto isLargeTile = [&](Expr x) { return isTiled(&x.node()) && large(x); };
      if (isTiled(&n) && !large(n.result()) && std::ranges::none_of(n.inputs, isLargeTile) &&
          std::ranges::none_of(n.outputs, leadsOn)) {
        tiled_.erase(&n);
      }
    }
  }

  /// A node that needs all rows of a value from the loop has to come after the loop.
  void dropWhatWaitsForAllRows() {
    std::unordered_set<const Node*> later;
    const auto isLater = [&](Expr x) { return later.contains(&x.node()); };
    for (const Node* node : body_->nodes()) {
      const auto own = tiled_.find(node);
      const Exprs operands = node->dependencies();
      bool waits = std::ranges::any_of(operands, isLater);
      for (size_t i = 0; i < operands.size(); ++i) {
        const auto source = tiled_.find(&operands[i].node());
        if (source == tiled_.end()) continue;
        waits = waits || own == tiled_.end() || !source->second.result ||
                source->second.result != own->second.operands[i];
      }
      if (waits) {
        later.insert(node);
        tiled_.erase(node);
      } else if (own != tiled_.end()) {
        nodes_.push_back(node);
      }
    }
  }

  Forms valuesOfTile(Expr start, Expr length) const {
    Forms values;
    for (const Node* node : nodes_) {
      const OriginScope origin(*node);
      const Tiled& tiled = tiled_.at(node);
      Exprs inputs = node->inputs;
      for (size_t i = 0; i < inputs.size(); ++i) {
        const std::optional<Place>& place = tiled.operands[i];
        if (!place) continue;
        inputs[i] = values.contains(inputs[i]) ? values.at(inputs[i])
                                               : slice(inputs[i], place->axis, start * place->inner,
                                                       length * place->inner);
      }
      if (isOneOf(*node, {&prim::reshape, &prim::expand})) {
        Expr& size = inputs[1 + tiled.result->axis];
        size = exactQuotient(size, rows_) * length;
      }
      const Exprs outputs = emitLike(*node, inputs);
      for (size_t i = 0; i < outputs.size(); ++i) values[node->outputs[i]] = outputs[i];
    }
    return values;
  }

  Forms inLoop(Exprs ends, const Segments& tiles) const {
    const auto placeOf = [&](Expr y) { return tiled_.at(&y.node()).result; };
    std::stable_partition(ends.begin(), ends.end(), [&](Expr y) { return !placeOf(y); });
    Exprs sums;
    for (const Expr y : ends) {
      if (!placeOf(y)) sums.push_back(zerosLike(y));
    }
    const Exprs results = loop(tiles.count, sums, [&](Expr tile, const Exprs& carried) {
      const Expr length = tiles.lengthOf(tile);
      const Forms values = valuesOfTile(tiles.startOf(tile), length);
      Step next;
      for (const Expr y : ends) {
        const std::optional<Place> place = placeOf(y);
        if (place) {
          next.scanned.push_back(
              pad(values.at(y), place->axis, 0, (tiles.length - length) * place->inner));
        } else {
          next.carried.push_back(carried[next.carried.size()] + values.at(y));
        }
      }
      return next;
    });
    Forms forms;
    for (size_t i = 0; i < ends.size(); ++i) {
      Expr& form = forms[ends[i]] = results[i];
      if (const std::optional<Place> place = placeOf(ends[i])) {
        const int64_t axis = place->axis;
        form = slice(flatten(moveAxis(form, 0, axis), axis, axis + 1), axis, 0, ends[i].size(axis));
      }
      form = reshape(form, ends[i].shape());
    }
    return forms;
  }

  const Body* body_;
  Expr rows_;
  double largest_, stride_;
  std::unordered_map<const Node*, Tiled> tiled_;
  Nodes nodes_;
};

/// The rows of x may be an axis, or a dynamic factor of one, as in [50 * points, 128]. Dynamic ones
/// come first, since only their tiles bound the memory at every size.
std::vector<Place> candidateRows(Expr x) {
  std::vector<Place> places;
  for (const int64_t axis : allAxes(x)) {
    const Expr size = x.size(axis);
    for (const Expr rows : size.is(prim::polynomial) ? size.node().inputs : Exprs{}) {
      const Expr rest = exactQuotient(size, rows);
      if (rest) places.insert(places.end(), {{axis, rest, rows}, {axis, 1, rows}});
    }
    if (!isAll(size, 1)) places.push_back(Place::wholeAxis(x, axis));
  }
  std::stable_partition(places.begin(), places.end(),
                        [](const Place& rows) { return !rows.extent.integer(); });
  return places;
}

/// The forms for one more region, or none.
Forms nextRegion(const Body& body, int& attempts) {
  Nodes large;
  std::ranges::copy_if(body.nodes(), std::back_inserter(large), [&](const Node* node) {
    return node->blocks.empty() && !node->inputs.empty() && !isStored(node->result()) &&
           node->origin->checkpoint == 0 &&
           exampleBytes(node->result()) >= kFewestTiles * kSmallestTile;
  });
  std::ranges::stable_sort(large, std::greater{},
                           [&](const Node* node) { return exampleBytes(node->result()); });
  std::unordered_set<Expr> tried;
  for (const Node* node : large) {
    // A smaller region would not lower the peak.
    if (4 * exampleBytes(node->result()) < exampleBytes(large[0]->result())) break;
    if (tried.contains(node->result())) continue;
    for (const Place& place : candidateRows(node->result())) {
      if (++attempts > kMostAttempts) return {};
      const OriginScope origin(*node);
      Region region(body, node->result(), place);
      if (Forms forms = region.forms(); !forms.empty()) return forms;
      for (const Node* member : region.nodes()) {
        if (member->result().shape() == node->result().shape()) tried.insert(member->result());
      }
    }
  }
  return {};
}

}  // namespace

Exprs computeInTiles(const Exprs& results) {
  Exprs current = results;
  for (int attempts = 0;;) {
    const Body body(current);
    Forms forms = nextRegion(body, attempts);
    if (forms.empty()) return current;
    current = body.resultsWith(std::move(forms));
  }
}

}  // namespace oge
