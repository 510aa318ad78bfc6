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
#include <algorithm>

#include "passes/algorithms/algorithms.h"
#include "passes/algorithms/linear.h"
#include "passes/algorithms/shortcut.h"
#include "primitives/all.h"
#include "primitives/map.h"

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

/// [directions, elements of all the ends], by one sample for each of those elements.
Expr byTransposing(const LinearPart& part, const Exprs& ends, const Exprs& starts) {
  const Expr level = mapLevel(starts.back()), seed = seedOf(level, ends[0].dtype());
  Transposition transposed(part);
  for (size_t i = 0; i < ends.size(); ++i) {
    const Expr piece = slice(seed, 0, starts[i], starts[i + 1] - starts[i]);
    transposed.add(ends[i], reshape(piece, ends[i].shape()));
  }
  for (size_t k = part.nodes().size() - 1; k > 0; --k) {
    for (const auto& [x, share] : transposed.sharesOf(*part.nodes()[k])) transposed.add(x, share);
  }
  const Expr column = transposed.cotangentOf(part.seed());
  return column ? transpose(exitMap(cast(column, seed.dtype()), level)) : column;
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
  Exprs starts{0};
  for (const Expr x : ends) starts.push_back(starts.back() + numel(x.shape()));
  const Expr count = sampleCount(level);
  if (Estimate estimate; estimate.size(starts.back()) >= estimate.size(count)) return;

  const OriginScope origin(ends[0].node());
  const Expr fast = byTransposing(part, ends, starts);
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
