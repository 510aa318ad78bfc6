#include "primitives/repeats.h"

#include "primitives/all.h"
#include "primitives/rules.h"

namespace oge {

Expr unexpanded(Expr x) {
  if (!x.is(prim::expand)) return x;
  const Expr source = x.node()[0];
  Shape shape = source.shape();
  shape.insert(shape.begin(), x.rank() - source.rank(), Expr(1));
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] != x.shape()[i] && !isAll(shape[i], 1)) return x;
  }
  return reshape(source, shape);
}

Expr rowIndex(Expr x, int64_t axis, Expr index) {
  if (index.rank() == 1) return index;
  const Expr source = unexpanded(index);
  for (int64_t i = 0; i < x.rank(); ++i) {
    if (i != axis && (!isAll(source.size(i), 1) || index.size(i) != x.size(i))) return {};
  }
  return expand(flatten(source), {index.size(axis)});
}

}  // namespace oge
