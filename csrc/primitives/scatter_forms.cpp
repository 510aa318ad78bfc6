#include "primitives/scatter_forms.h"

#include "primitives/all.h"
#include "primitives/rules.h"

namespace oge {
namespace {

Expr nonNegative(Expr index, Expr size) { return index + cast(index < 0, DType::Int64) * size; }

Expr neutralOf(Combine combine, DType dtype) {
  if (combine == Combine::Add) return 0;
  if (combine == Combine::Multiply) return 1;
  const bool lowest = combine == Combine::Max;
  if (isFloating(dtype)) return lowest ? -kPlusInfinity : kPlusInfinity;
  const int64_t most = dtype == DType::Int64 ? std::numeric_limits<int64_t>::max()
                                             : std::numeric_limits<int32_t>::max();
  return lowest ? -most - 1 : most;
}

/// Each row combined with all earlier rows of the same key. The reach doubles at every step.
Expr scanWithinKeys(Expr rows, Expr keys, Combine combine) {
  const Expr count = keys.size(0);
  const auto body = [&](Expr, const Exprs& carried) {
    const Expr partial = reshape(carried[0], rows.shape()), reach = carried[1];
    const Expr earlier = iota(count) - reach, source = maximum(earlier, 0);
    const Expr joins = (earlier >= 0) & eq(gather(keys, 0, source), keys);
    const Expr next = where(alongAxis(joins, 0, rows.rank()),
                            combined(partial, gather(partial, 0, source), combine), partial);
    return Step{{next, reach * 2}, {}, any(joins, {0})};
  };
  return reshape(loop(64, {rows, integerScalar(1)}, body)[0], rows.shape());
}

}  // namespace

Expr flatPositions(Expr x, int64_t axis, Expr index) {
  Expr positions = 0, stride = 1;
  for (int64_t i = x.rank() - 1; i >= 0; --i) {
    const Expr along =
        i == axis ? nonNegative(index, x.size(i)) : alongAxis(iota(index.size(i)), i, x.rank());
    positions = positions + along * stride;
    stride = stride * x.size(i);
  }
  return reshape(positions, index.shape());
}

Expr combineRowsBySorting(Expr updates, Expr index, Expr size, Combine combine) {
  const Expr count = index.size(0);
  index = nonNegative(index, size);
  const Expr order = topIndices(index, 0, count, false), keys = gather(index, 0, order);
  const Expr totals = scanWithinKeys(gather(updates, 0, order), keys, combine);
  // The last row of each key has its total. The others go to places of their own, beyond the end.
  const Expr isLast = ne(keys, slice(pad(keys, 0, 0, 1, -1), 0, 1, count));
  const Expr places = where(isLast, keys, size + iota(count));
  const Expr rowOf = scatterElements(full({size + count}, count, DType::Int64), 0, places,
                                     iota(count), Combine::Replace);
  return gather(pad(totals, 0, 0, 1, neutralOf(combine, updates.dtype())), 0,
                slice(rowOf, 0, 0, size));
}

bool slotsPay(Expr updates, int64_t axis, Expr size) {
  const Shape& shape = updates.shape();
  const auto rows = exampleOf(shape[axis]), targets = exampleOf(size);
  const auto width = exampleOf(numel({shape.begin() + axis + 1, shape.end()}));
  // With fewer rows than targets, most slots would be empty.
  return rows && targets && width && *width >= 16 && *rows >= *targets;
}

Expr addRowsInSlots(Expr updates, int64_t axis, Expr index, Expr size) {
  const Expr count = index.size(0);
  const Expr sizes = addRowsByElements(zeros({size}, DType::Int64), fullLike(index, 1), 0, index);
  const Expr starts = cumsum(sizes, 0) - sizes;
  index = nonNegative(index, size);
  const Expr order = topIndices(index, 0, count, false);
  // Enough for the busiest target, unless that would take more than twice the rows' memory.
  const Expr slots = minimum(amax(pad(sizes, 0, 0, 1, 1), {0}),
                             cast(2.0 * count / maximum(size, 1), DType::Int64) + 1);
  const Expr places =
      where(iota(slots) < unsqueeze(sizes, 1), unsqueeze(starts, 1) + iota(slots), count);
  const Expr rows = gather(pad(order, 0, 0, 1, count), 0, places);
  // Both parts read the padded rows, so that only one copy of them lives.
  const Expr padded = pad(updates, axis, 0, 1);
  // PyTorch adds them one by one too.
  const Expr totals = roughSum(gather(padded, axis, rows), {axis + 1});

  const Expr rank = iota(count) - gather(starts, 0, gather(index, 0, order));
  const Expr rest = gather(order, 0, nonzero(rank >= slots));
  return addRowsByElements(totals, gather(padded, axis, rest), axis, gather(index, 0, rest));
}

Expr addRowsByElements(Expr x, Expr updates, int64_t axis, Expr index) {
  const Expr spread = expand(alongAxis(index, axis, updates.rank()), updates.shape());
  return scatterElements(x, axis, spread, updates, Combine::Add);
}

Expr combined(Expr a, Expr b, Combine combine) {
  switch (combine) {
    case Combine::Add:
      return a + b;
    case Combine::Multiply:
      return a * b;
    case Combine::Max:
      return maximum(a, b);
    case Combine::Min:
      return minimum(a, b);
    case Combine::Replace:
      break;
  }
  return b;
}

}  // namespace oge
