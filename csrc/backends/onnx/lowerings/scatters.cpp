#include "backends/onnx/lowerings/scatters.h"

#include "backends/onnx/lowerings/common.h"
#include "ir/estimate.h"

namespace oge {
namespace {

Expr nonNegative(Expr index, Expr size) {
  const Expr source = beforeReshapes(index);
  return source.is(prim::look_up) ? index : index + cast(index < 0, DType::Int64) * size;
}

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

/// Gives each target as many slots as the busiest needs, unless that would take more than twice the
/// rows' memory.
struct Slots {
  Slots(Expr given, Expr size, int64_t fewest) : index(nonNegative(given, size)) {
    const Expr count = index.size(0);
    const Expr sizes = addRowsByElements(zeros({size}, DType::Int64), fullLike(index, 1), 0, index);
    const Expr starts = cumsum(sizes, 0) - sizes;
    const Expr most = divideSizes(2 * count, size + 1) + 1;
    const Expr slots = amax(minimum(pad(sizes, 0, 0, 1, fewest), most), {0});
    order = topIndices(index, 0, count, false);
    isFilled = iota(slots) < unsqueeze(sizes, 1);
    places = where(isFilled, unsqueeze(starts, 1) + iota(slots), count);
    rest = gather(order, 0,
                  nonzero(iota(count) - gather(starts, 0, gather(index, 0, order)) >= slots));
  }

  /// (targets, slots): the row in each slot, or `spare`.
  Expr rows(Expr spare) const { return gather(pad(order, 0, 0, 1, spare), 0, places); }

  Expr index;
  /// The rows, sorted by their targets.
  Expr order;
  Expr isFilled, places;
  /// The rows that got no slot.
  Expr rest;
};

/// A matrix as its rows and a factor for each, or as itself and nothing.
std::pair<Expr, Expr> asWeightedRows(Expr x) {
  for (size_t i = 0; i < 2 && x.is(prim::multiply); ++i) {
    const Expr rows = x.node()[i], weights = x.node()[1 - i];
    if (rows.shape() == x.shape() && weights.shape() == Shape{x.size(0), 1}) return {rows, weights};
  }
  return {x, {}};
}

/// gather(x, 0, which). Rows that are themselves gathered, as a graph's messages are, come straight
/// from their source.
Expr rowsOf(Expr x, Expr which) {
  const Node& n = x.node();
  if (!x.is(prim::gather) || n.integer("axis") != 0 || n[1].rank() != 1) return gather(x, 0, which);
  return gather(n[0], 0, gather(n[1], 0, which));
}

/// An empty slot reads the first row with a weight of 0, which is right while all is finite.
Expr addByProduct(Expr updates, const Slots& slots, const Target& target) {
  const auto [plain, weights] = asWeightedRows(updates);
  const Expr rows = slots.rows(0);
  Expr factors = cast(slots.isFilled, DType::Float);
  if (weights) factors = factors * gather(flatten(weights), 0, rows);
  const Expr totals = squeeze(matmul(unsqueeze(factors, 1), rowsOf(plain, rows)), 1);
  const auto added = [&, plain = plain, weights = weights](Expr start, Expr some) {
    const Expr part = rowsOf(plain, some);
    return Exprs{addRowsByElements(start, weights ? part * gather(weights, 0, some) : part, 0,
                                   gather(slots.index, 0, some))};
  };
  return whileFinite(
      target, {totals}, {totals}, [&] { return added(totals, slots.rest); },
      [&] { return added(zerosLike(totals), slots.order); })[0];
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

Expr addRowsInSlots(Expr updates, int64_t axis, Expr index, Expr size, const Target& target) {
  // Below this, a choice at run time takes longer than the copy that it saves.
  constexpr double kLargeUpdates = 1 << 17;
  if (axis == 0 && updates.dtype() == DType::Float &&
      Estimate().elements(updates) >= kLargeUpdates) {
    // Without rows there is none to read, and so no slot.
    const Expr totals = addByProduct(flatten(updates, 1), Slots(index, size, 0), target);
    return reshape(totals, withSize(updates.shape(), 0, size));
  }
  const Slots slots(index, size, 1);
  // Both parts read the padded rows, so that only one copy of them lives.
  const Expr padded = pad(updates, axis, 0, 1);
  // PyTorch adds them one by one too.
  const Expr totals = roughSum(gather(padded, axis, slots.rows(index.size(0))), {axis + 1});
  return addRowsByElements(totals, gather(padded, axis, slots.rest), axis,
                           gather(slots.index, 0, slots.rest));
}

Expr addRowsByElements(Expr x, Expr updates, int64_t axis, Expr index) {
  const Expr spread = expand(alongAxis(index, axis, updates.rank()), updates.shape());
  return scatterElements(x, axis, spread, updates, Combine::Add);
}

Expr placeDistinctRows(Expr updates, int64_t axis, Expr index, Expr size) {
  const Expr source = beforeReshapes(index);
  if (!source.is(prim::nonzero) && !(source.is(prim::top_indices) && source.rank() == 1)) return {};
  const Expr count = index.size(0);
  const Expr rows =
      scatterElements(full({size}, count, DType::Int64), 0, index, iota(count), Combine::Replace);
  return gather(pad(updates, axis, 0, 1), axis, rows);
}

Expr extremeOfRowsInSlots(Expr x, Expr updates, int64_t axis, Expr index, Combine combine) {
  const Slots slots(index, x.size(axis), 1);
  const Expr padded = pad(updates, axis, 0, 1, neutralOf(combine, x.dtype()));
  const Expr filled = gather(padded, axis, slots.rows(index.size(0))),
             rest = gather(padded, axis, slots.rest);
  const Expr best = (combine == Combine::Max ? amax : amin)(filled, {axis + 1}, false);
  const Expr targets =
      expand(alongAxis(gather(slots.index, 0, slots.rest), axis, x.rank()), rest.shape());
  return marked(scatterElements(combined(x, best, combine), axis, targets, rest, combine).node(),
                "few")
      .front();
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
