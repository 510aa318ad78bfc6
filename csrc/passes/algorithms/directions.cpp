// Forward mode. The rows of a Jacobian are a linear function of their seeds, so its columns are the
// transpose of that function, applied to seeds of their own. For a decoder from 4 numbers to 512:
//
//     512 rows      ((seed @ w3 * slope2) @ w2 * slope1) @ w1
//     4 columns     ((seed @ w1.T * slope1) @ w2.T * slope2) @ w3.T
//
// What is transposed is the backward pass as it was recorded, with its hooks, its custom backward
// functions and its cuts by no_grad. The matrix is therefore the user's, also where forward-mode
// autograd would give another. A hook that is not linear, such as a clamp, ends the linear part.
// The same rewrite turns a wide jacfwd into reverse mode.
//
// Where all rows of a batch share the seed and never mix, as for grad(y[:, i].sum(), x), they share
// the transpose's seed too.
#include <algorithm>

#include "passes/algorithms/algorithms.h"
#include "passes/algorithms/linear.h"
#include "passes/algorithms/shortcut.h"
#include "primitives/all.h"
#include "primitives/map.h"
#include "primitives/rules.h"

namespace oge {
namespace {

constexpr double kMostWorkLeft = 0.75;

/// The linear values that anything else uses.
Exprs endsOf(const LinearPart& part, const Body& body) {
  const auto isOutside = [&](const Node* user) {
    return user == nullptr || !part.contains(user->result());
  };
  Exprs ends;
  for (const Node* node : part.nodes()) {
    if (std::ranges::any_of(body.usersOf(node->result()), isOutside))
      ends.push_back(node->result());
  }
  return ends;
}

/// Pulls the cotangents back through the nodes after `start`, and returns its own.
Expr pulledBackTo(Expr start, const LinearPart& part, Transposition& transposed) {
  for (auto it = part.nodes().rbegin(); *it != &start.node(); ++it) {
    for (const auto& [x, share] : transposed.sharesOf(**it)) transposed.add(x, share);
  }
  return transposed.cotangentOf(start);
}

/// Where each end begins when all are flattened and joined, and then their total size.
Exprs startsOf(const Exprs& ends) {
  Exprs starts{0};
  for (const Expr x : ends) starts.push_back(starts.back() + numel(x.shape()));
  return starts;
}

/// [directions, elements of all the ends], by one sample for each of those elements.
Expr byElements(const LinearPart& part, const Exprs& ends) {
  const Exprs starts = startsOf(ends);
  const Expr level = mapLevel(starts.back()), seed = seedOf(level, ends[0].dtype());
  Transposition transposed(part);
  for (size_t i = 0; i < ends.size(); ++i) {
    const Expr piece = slice(seed, 0, starts[i], starts[i + 1] - starts[i]);
    transposed.add(ends[i], reshape(piece, ends[i].shape()));
  }
  const Expr column = pulledBackTo(part.seed(), part, transposed);
  return column ? transpose(exitMap(cast(column, seed.dtype()), level)) : column;
}

/// The seed as [rows, directions], if it is used in no other way. The rows may be several axes.
Expr repeatedSeed(const LinearPart& part, const Body& body) {
  for (const Node* node : part.nodes()) {
    if (node->op == &prim::expand) return node->result();
    const bool isSeed = unreshaped(node->result()) == part.seed();
    if (!isSeed || body.usersOf(node->result()).size() != 1) break;
  }
  return {};
}

/// The same for one end, by one sample for each element of one of its rows. Nothing without rows.
Expr byElementsOfARow(const LinearPart& part, Expr end, Expr level, const Body& body) {
  const Expr start = repeatedSeed(part, body);
  if (!start || start.node()[0].rank() != start.rank()) return {};
  Ints rows, others = allAxes(start), endRows, endOthers = allAxes(end);
  for (const int64_t axis : allAxes(start)) {
    if (start.node()[0].size(axis) == start.size(axis)) continue;
    Rows followed(start, axis, level);
    for (const Node* node : part.nodes()) followed.in(node->result());
    const std::optional<Place> place = followed.in(end);
    if (!isAll(start.node()[0].size(axis), 1) || !place || !place->isWholeAxisOf(end) ||
        std::erase(endOthers, place->axis) == 0) {
      return {};
    }
    std::erase(others, axis);
    rows.push_back(axis);
    endRows.push_back(place->axis);
  }
  Shape own = end.shape();
  for (const int64_t axis : endRows) own[axis] = 1;
  const Expr columns = mapLevel(numel(own));
  Transposition transposed(part);
  transposed.add(end, expand(reshape(seedOf(columns, end.dtype()), own), end.shape()));
  const Expr column = pulledBackTo(start, part, transposed);
  if (!column) return {};

  // [directions, rows..., the end's other axes...], and then the end's own order.
  others.insert(others.end(), rows.begin(), rows.end());
  endRows.insert(endRows.end(), endOthers.begin(), endOthers.end());
  Shape shape{sampleCount(level)};
  Ints order(end.rank() + 1, 0);
  for (const int64_t axis : endRows) {
    order[axis + 1] = std::ssize(shape);
    shape.push_back(end.size(axis));
  }
  const Expr all = moveAxis(exitMap(permute(cast(column, end.dtype()), others), columns), 0, -1);
  return reshape(permute(reshape(all, shape), order), {shape[0], numel(end.shape())});
}

void chooseDirection(const Body& body, Expr level, Work& work, Forms& forms) {
  const LinearPart part(body.nodesOver(level), level);
  const Exprs ends = endsOf(part, body);
  // A value under two maps is transposed for one of them.
  const auto fits = [&](Expr x) {
    return x.dtype() == ends[0].dtype() && x.value()->levels == ends[0].value()->levels &&
           !forms.contains(x);
  };
  if (ends.empty() || !std::ranges::all_of(ends, fits) || part.crossesMapOf(ends[0])) return;
  const OriginScope origin(ends[0].node());
  const Exprs starts = startsOf(ends);
  Expr fast = ends.size() == 1 ? byElementsOfARow(part, ends[0], level, body) : Expr();
  Estimate estimate;
  if (!fast && estimate.size(starts.back()) < estimate.size(sampleCount(level))) {
    fast = byElements(part, ends);
  }
  const int64_t first = level.node().id;
  if (!fast || work.behind({fast}, first) > kMostWorkLeft * work.behind(ends, first)) return;
  Exprs rows;
  for (const Expr x : separateCopies(ends, level)) rows.push_back(exitMap(flatten(x), level));
  const Expr matrix = shortcut(fast, concat(rows, 1));
  for (size_t i = 0; i < ends.size(); ++i) {
    const Expr piece = slice(matrix, 1, starts[i], starts[i + 1] - starts[i]);
    forms[ends[i]] = enterMap(unflatten(piece, 1, ends[i].shape()), level);
  }
}

}  // namespace

Exprs chooseDirections(const Exprs& results) {
  const Body body(results);
  Work work(body.levels());
  Forms forms;
  for (const Expr level : body.levels()) chooseDirection(body, level, work, forms);
  return body.resultsWith(std::move(forms));
}

}  // namespace oge
