#include "passes/segments.h"

#include "primitives/all.h"

namespace oge {

Segments::Segments(Expr total, Expr longest)
    : total(total),
      count(largerSize(divideSizes(total + longest - 1, longest), 1)),
      length(divideSizes(total + count - 1, count)),
      longest_(longest),
      lengths_(minimum(total - iota(count) * length, length)) {}

Expr Segments::startOf(Expr segment) const { return segment * length; }

Expr Segments::lengthOf(Expr segment) const {
  // Estimates could not tell its size from a formula in `segment`.
  const Expr own = gather(lengths_, 0, segment);
  own.value()->isSize = true;
  own.value()->example = exampleOf(length);
  // This shows the bound, which spares a sum its form for long axes.
  return smallerSize(own, longest_);
}

}  // namespace oge
