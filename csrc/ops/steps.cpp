#include "ops/steps.h"

#include <algorithm>

#include "ops/formulas.h"

namespace oge::matrices {

using formulas::kMostUnrolledSteps;

Expr cycled(Expr x, int64_t count) {
  Ints order = allAxes(x);
  std::rotate(order.begin(), count > 0 ? order.end() - count : order.begin() - count, order.end());
  return permute(x, order);
}

Layout::Layout(Expr matrices)
    : rank_(matrices.rank()),
      batchLast_(rank_ > 2 && provablyAtLeast(kMostUnrolledSteps, matrices.size(-2)) &&
                 provablyAtLeast(kMostUnrolledSteps, matrices.size(-1))) {}

Expr Layout::at(Expr x, int64_t axis, Expr k) {
  return k.integer() ? slice(x, axis, k, 1) : gather(x, axis, unsqueeze(k, 0));
}

Expr Layout::turned(Expr vector) const { return transpose(vector, rows(), columns()); }

Expr Layout::products(Expr x, Expr row) const {
  return batchLast_ ? sum(x * row, {columns()}, true) : matmul(x, turned(row));
}

Expr Layout::positions(Expr x) const {
  return alongAxis(iota(x.size(columns())), columns(), rank_);
}

Exprs Layout::steps(Expr count, const Exprs& initial, const LoopBody& body) const {
  Exprs results = formulas::loopOrUnroll(count, initial, [&](Expr k, const Exprs& carried) {
    Step step = body(k, carried);
    for (size_t i = 0; i < initial.size(); ++i) {
      step.carried[i] = reshape(step.carried[i], initial[i].shape());
    }
    return step;
  });
  for (size_t i = initial.size(); i < results.size(); ++i) {
    const Expr stacked = moveAxis(squeeze(results[i], rows() + 1), 0, rows());
    results[i] = reshape(stacked, withSize(stacked.shape(), rows(), count));
  }
  return results;
}

}  // namespace oge::matrices
