// Moves what a program does with the result of a map into that map, where other passes can see
// how little of each sample is needed:
//
//     exit_map(row).diagonal()        becomes    exit_map(sum(where(one_hot, row, 0)))
//     exit_map(row) @ v               becomes    exit_map(sum(row * v))
//     exit_map(g).square().sum(1)     becomes    exit_map(sum(square(g)))
//
// Where the map is a Jacobian and its directions are summed or sliced, the seed takes their place:
//
//     u @ exit_map(row(seed))         becomes    row(u)
#include <algorithm>

#include "passes/algorithms/algorithms.h"
#include "passes/algorithms/linear.h"
#include "passes/algorithms/stacked.h"
#include "primitives/all.h"
#include "primitives/map.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

using Result = std::optional<Stacked>;

/// Each slice of the directions gets a copy of the linear part.
constexpr size_t kMostSlices = 4;
/// A product with more columns than this share of its length is left to the matrix kernel.
constexpr double kMostColumnsPerTerm = 0.25;

bool isJacobian(const Stacked& s, Expr level) {
  return LinearPart::behind(s.sample, level).contains(s.sample);
}

/// Gives the pieces of a level these sizes, under a new level. `seedFrom` gets that one's one_hot
/// in those sizes, and returns the seed for the linear value x in the old sizes.
Result reseeded(const Stacked& s, Expr x, Expr level, const Shape& sizes,
                const std::function<Expr(Expr)>& seedFrom) {
  const LinearPart part = LinearPart::behind(x, level);
  if (!part.contains(x)) return std::nullopt;
  const Expr fewer = mapLevel(numel(sizes));
  const Expr seed = seedFrom(oneHot(fewer, 1, numel(sizes)));
  if (part.crossesMapOf(seed)) return std::nullopt;
  std::vector<Piece> pieces = s.pieces;
  const Ints own = s.piecesOf(level);
  for (size_t k = 0; k < own.size(); ++k) pieces[own[k]] = {fewer, sizes[k]};
  return s.with(part.valueFor(x, reshapedPlainly(seed, {sampleCount(level)})), pieces);
}

/// The sum over some pieces of a level, if the sample is linear in the seed, apart from a weight.
Result summedBySeed(const Stacked& s, Expr level, const Ints& summed) {
  const Ints own = s.piecesOf(level);
  const Shape all = s.sizesOf(own);
  Shape sizes = all;
  for (size_t k = 0; k < own.size(); ++k) {
    if (std::ranges::count(summed, own[k]) != 0) sizes[k] = 1;
  }
  const DType dtype = s.sample.dtype();
  const auto ones = [&](Expr hot) { return expand(reshape(cast(hot, dtype), sizes), all); };
  if (Result plain = reseeded(s, s.sample, level, sizes, ones)) return plain;
  const Node& n = s.sample.node();
  for (size_t i = 0; i < 2 && n.op == &prim::multiply; ++i) {
    const Node& weight = unreshaped(n[i]).node();
    if (!isAll(numel(n[i].shape()), 1) || weight.op != &prim::enter_map || weight[1] != level) {
      continue;
    }
    return reseeded(s, n[1 - i], level, sizes, [&](Expr hot) {
      return masked(reshapedPlainly(weight[0], all), reshape(hot, sizes));
    });
  }
  return std::nullopt;
}

Result summed(Stacked s, const Ints& axes) {
  const auto piecesToSum = [&](Expr level) {
    Ints found;
    for (const int64_t axis : axes) {
      std::ranges::copy_if(s.axes[axis], std::back_inserter(found),
                           [&](int64_t k) { return s.pieces[k].level == level; });
    }
    return found;
  };
  for (const Expr level : s.levels()) {
    const Ints pieces = piecesToSum(level);
    if (pieces.empty()) continue;
    if (const Result fewer = summedBySeed(s, level, pieces)) {
      s = *fewer;
    } else if (pieces.size() != s.piecesOf(level).size()) {
      return std::nullopt;
    }
  }
  std::vector<Piece> pieces = s.pieces;
  Ints sampleAxes;
  for (const int64_t k : piecesToSum({})) sampleAxes.push_back(s.sampleAxis(k));
  Expr x = sum(s.sample, sampleAxes, true);
  for (const Expr level : s.levels()) x = piecesToSum(level).empty() ? x : sumOverMap(x, level);
  for (const int64_t axis : axes) {
    for (const int64_t k : s.axes[axis]) pieces[k].size = 1;
  }
  return s.with(x, pieces);
}

/// A gather that reads the elements whose direction is their position on an axis of the sample.
Result diagonalOf(const Stacked& s, const Node& gather) {
  const Ints& pair = s.axes[gather.integer("axis")];
  const std::optional<Ramp> ramp = gather[1].rank() == 1 ? rampOf(gather[1]) : std::nullopt;
  if (pair.size() != 2 || !ramp || !isAll(ramp->offset, 0)) return std::nullopt;
  const int64_t direction = std::min(pair[0], pair[1]), position = std::max(pair[0], pair[1]);
  const auto [level, size] = s.pieces[direction];
  if (!level || s.pieces[position] != Piece{{}, size} || gather[1].size(0) != size ||
      ramp->steps[0] != size + 1) {
    return std::nullopt;
  }
  Ints later = s.piecesOf(level);
  std::erase_if(later, [&](int64_t k) { return k <= direction; });
  const int64_t axis = s.sampleAxis(position);
  const Expr own = alongAxis(oneHot(level, numel(s.sizesOf(later)), size), axis, s.sample.rank());
  std::vector<Piece> pieces = s.pieces;
  pieces[position].size = 1;
  return s.with(sum(masked(s.sample, own), {axis}, true), pieces);
}

class Uses {
 public:
  explicit Uses(const Exprs& results) : body_(results) {}

  Exprs moved() {
    Forms forms;
    for (const Node* node : body_.nodes()) {
      const Expr y = node->result();
      if (!isPrecise(y) || !node->blocks.empty() || node->inputs.empty()) continue;
      const OriginScope origin(*node);
      const Result s = resultOf(*node);
      if (!s || s->shape() != y.shape()) continue;
      if (!s->levels().empty()) stacked_.emplace(y, *s);
      // Other nodes move only as far as one of these needs them.
      if (isOneOf(*node, {&prim::sum, &prim::gather, &prim::slice, &prim::matmul})) {
        forms[y] = s->whole();
      }
    }
    return body_.resultsWith(std::move(forms));
  }

 private:
  const Stacked* find(Expr x) const {
    const auto found = stacked_.find(x);
    return found == stacked_.end() ? nullptr : &found->second;
  }

  Result resultOf(const Node& n) const {
    const Stacked* first = find(n[0]);
    if (n.op == &prim::exit_map && n.integer("sum") == 0) {
      const bool isNew = first != nullptr && first->piecesOf(n[1]).empty();
      return (isNew ? *first : Stacked::of(n[0])).exited(n[1]);
    }
    if (n.op->elementwise) return elementwise(n);
    if (n.op == &prim::matmul) {
      const Result left = product(n, 0);
      return left ? left : product(n, 1);
    }
    if (first == nullptr) return std::nullopt;
    if (n.op == &prim::reshape) return first->reshaped(n.result().shape());
    if (n.op == &prim::permute) return first->permuted(n.integers("order"));
    if (n.op == &prim::sum) return summed(*first, n.integers("axes"));
    if (n.op == &prim::gather) return diagonalOf(*first, n);
    if (n.op == &prim::slice) return sliced(*first, n);
    return n.op == &prim::concat ? joined(*first, n) : std::nullopt;
  }

  Expr partner(const Stacked& s, Expr x) const {
    const Stacked* own = find(x);
    if (own != nullptr && own->pieces == s.pieces && own->axes == s.axes) return own->sample;
    // Back inside the same map, the sample's number would stand for two indices.
    const auto isOpen = [&](Expr level) { return variesOver(x, level); };
    return std::ranges::any_of(s.levels(), isOpen) ? Expr() : s.partnerIn(x);
  }

  Result elementwise(const Node& n) const {
    const auto spans = [&](Expr x) { return find(x) && x.shape() == n.result().shape(); };
    const auto found = std::ranges::find_if(n.inputs, spans);
    if (found == n.inputs.end()) return std::nullopt;
    const Stacked& s = *find(*found);
    Exprs inputs;
    for (const Expr x : n.inputs) {
      if (!inputs.emplace_back(partner(s, x)) || !(isPrecise(x) || x.dtype() == DType::Bool)) {
        return std::nullopt;
      }
    }
    return s.with(emitLike(n, inputs).front(), s.pieces);
  }

  /// Operand i is stacked, and the other has one column, or a few.
  Result product(const Node& n, size_t i) const {
    const Stacked* s = find(n[i]);
    if (s == nullptr || n[0].size(-1) != n[1].size(-2)) return std::nullopt;
    const int64_t along = n[i].rank() - (i == 0 ? 1 : 2), across = i == 0 ? -2 : -1;
    Expr other = transpose(n[1 - i]), columns;
    if (!isAll(other.size(across), 1)) {
      Estimate estimate;
      const auto isLinear = [&](Expr level) { return isJacobian(*s, level); };
      if (estimate.size(other.size(across)) > kMostColumnsPerTerm * estimate.size(n[0].size(-1)) ||
          find(n[1 - i]) != nullptr || std::ranges::none_of(s->levels(), isLinear)) {
        return std::nullopt;
      }
      columns = mapLevel(other.size(across));
      other = unsqueeze(enterMap(moveAxis(other, across, 0), columns), across);
    }
    const Expr factor = partner(*s, other);
    Result result = factor ? summed(s->with(s->sample * factor, s->pieces), {along}) : std::nullopt;
    if (!result || !columns) return result;
    result = result->exited(columns);
    std::swap(result->axes[0], result->axes[along + 1]);
    result->axes.erase(result->axes.begin());
    return result;
  }

  Result sliced(const Stacked& s, const Node& n) const {
    const Ints& axis = s.axes[n.integer("axis")];
    const Nodes& users = body_.usersOf(n[0]);
    const auto isSlice = [](const Node* user) { return user && user->op == &prim::slice; };
    const auto isFixed = [](Expr size) { return size.value()->levels.empty(); };
    if (axis.size() != 1 || users.size() > kMostSlices || !std::ranges::all_of(users, isSlice) ||
        !std::ranges::all_of(n.inputsFrom(1), isFixed)) {
      return std::nullopt;
    }
    const int64_t k = axis[0], step = n.integer("step");
    const Expr level = s.pieces[k].level;
    if (!level) {
      std::vector<Piece> pieces = s.pieces;
      pieces[k].size = n[2];
      return s.with(slice(s.sample, s.sampleAxis(k), n[1], n[2], step), pieces);
    }
    const Ints own = s.piecesOf(level);
    const Shape sizes = withSize(s.sizesOf(own), k - own[0], n[2]);
    return reseeded(s, s.sample, level, sizes, [&](Expr hot) {
      const Expr seed = reshape(cast(hot, s.sample.dtype()), sizes);
      return embedSlice(seed, k - own[0], s.pieces[k].size, n[1], step);
    });
  }

  /// Rows of the same map side by side, as in cat([g.flatten(1) for g in gradients], 1).
  Result joined(const Stacked& first, const Node& n) const {
    const Exprs levels = first.levels();
    if (levels.size() != 1 || n[0].rank() != 2 || n.integer("axis") != 1) return std::nullopt;
    Exprs rows;
    for (const Expr x : n.inputs) {
      const Stacked* s = find(x);
      if (s == nullptr || s->levels() != levels || s->axes[0] != s->piecesOf(levels[0])) {
        return std::nullopt;
      }
      Ints order;
      for (const int64_t k : s->axes[1]) order.push_back(s->sampleAxis(k));
      rows.push_back(flatten(permute(s->sample, order)));
    }
    return Stacked::of(concat(rows, 0)).exited(levels[0]);
  }

  Body body_;
  std::unordered_map<Expr, Stacked> stacked_;
};

}  // namespace

Exprs moveUsesIntoMaps(const Exprs& results) { return Uses(results).moved(); }

}  // namespace oge
