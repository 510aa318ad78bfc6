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

Expr addRowsByElements(Expr x, Expr updates, int64_t axis, Expr index) {
  const Expr spread = expand(alongAxis(index, axis, updates.rank()), updates.shape());
  return scatterElements(x, axis, spread, updates, Combine::Add);
}

/// Gives each target a few slots, so that a Gather can collect its rows. In each round all rows
/// that are left write their number to a slot of their target, and those that then read it back
/// have that slot. With as many slots as rows, about two in three get one.
class Slots {
 public:
  /// Each target gets at least `fewest`.
  Slots(Expr given, Expr size, int64_t fewest)
      : index(nonNegative(given, size)), rest(iota(index.size(0))), size_(size) {
    if (isStored(index) && isStored(size)) {
      assignBySorting(fewest);
      return;
    }
    const Expr targets = largerSize(size, 1);
    for (int round = 0; round < kRounds; ++round) {
      const Expr count = rest.size(0), each = divideSizes(count + targets - 1, targets);
      // A few rows are not worth one more slot for every target.
      const Expr fewer = divideSizes(4 * count + 3 * targets, 4 * targets);
      addRound(round == 0 ? largerSize(each, fewest) : fewer, round % 2 == 0);
    }
  }

  /// (targets, slots): the row in each slot, or the number of rows for an empty one.
  Expr rows() const { return concat(tables_, 1); }

  Expr index;
  /// The rows that got no slot.
  Expr rest;

 private:
  static constexpr int kRounds = 4;

  /// A runtime does this once, when it loads the file, which it does not do behind a NonZero. Each
  /// target gets as many slots as the busiest needs, up to twice the rows' memory.
  void assignBySorting(int64_t fewest) {
    const Expr count = index.size(0), order = topIndices(index, 0, count, false);
    const Expr sizes =
        addRowsByElements(zeros({size_}, DType::Int64), fullLike(index, 1), 0, index);
    const Expr starts = cumsum(sizes, 0) - sizes, most = divideSizes(2 * count, size_ + 1) + 1;
    const Expr slots = amax(minimum(pad(sizes, 0, 0, 1, fewest), most), {0});
    const Expr places =
        where(iota(slots) < unsqueeze(sizes, 1), unsqueeze(starts, 1) + iota(slots), count);
    tables_ = {gather(pad(order, 0, 0, 1, count), 0, places)};
    rest = gather(order, 0, nonzero(rest - gather(starts, 0, gather(index, 0, order)) >= slots));
  }

  /// Neighbouring rows that take slots `inTurn` never meet if the index is sorted. Otherwise they
  /// take the same slot, which suits an index that counts through the targets again and again.
  void addRound(Expr slots, bool inTurn) {
    const Expr count = rest.size(0), width = largerSize(slots, 1), numbers = iota(count);
    const Expr stretch = inTurn ? width : divideSizes(count, width) + 1;
    const Expr quotient = truncDivide(numbers, stretch);
    const Expr targets = tables_.empty() ? index : gatherElements(index, 0, rest);
    const Expr places = targets * width + (inTurn ? numbers - quotient * width : quotient);
    const Expr table = scatterElements(full({size_ * width}, index.size(0), DType::Int64), 0,
                                       places, rest, Combine::Replace);
    tables_.push_back(slice(reshape(table, {size_, width}), 1, 0, slots));
    const Expr isLeft = ne(gatherElements(table, 0, places), rest) | eq(slots, 0);
    rest = gatherElements(rest, 0, nonzero(isLeft));
  }

  Expr size_;
  Exprs tables_;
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
  const Expr isFilled = slots.rows() < slots.index.size(0);
  const Expr rows = slots.rows() * cast(isFilled, DType::Int64);
  Expr factors = cast(isFilled, DType::Float);
  if (weights) factors = factors * gather(flatten(weights), 0, rows);
  const Expr totals = squeeze(matmul(unsqueeze(factors, 1), rowsOf(plain, rows)), 1);
  const auto added = [&, plain = plain, weights = weights](Expr start, Expr some) {
    const Expr part = rowsOf(plain, some);
    return Exprs{addRowsByElements(start, weights ? part * gather(weights, 0, some) : part, 0,
                                   gather(slots.index, 0, some))};
  };
  return whileFinite(
      target, {totals}, {totals}, [&] { return added(totals, slots.rest); },
      [&] { return added(zerosLike(totals), iota(slots.index.size(0))); })[0];
}

Expr addRowsInSlots(Expr updates, int64_t axis, Expr index, Expr size, const Target& target) {
  if (axis == 0 && updates.dtype() == DType::Float) {
    // Without rows there is none to read, and so no slot.
    const Expr totals = addByProduct(flatten(updates, 1), Slots(index, size, 0), target);
    return reshape(totals, withSize(updates.shape(), 0, size));
  }
  const Slots slots(index, size, 1);
  // Both parts read the padded rows, so that only one copy of them lives.
  const Expr padded = pad(updates, axis, 0, 1);
  // PyTorch adds them one by one too.
  const Expr totals = roughSum(gather(padded, axis, slots.rows()), {axis + 1});
  return addRowsByElements(totals, gather(padded, axis, slots.rest), axis,
                           gather(slots.index, 0, slots.rest));
}

Expr widthOfRows(Expr updates, int64_t axis) {
  return numel({updates.shape().begin() + axis + 1, updates.shape().end()});
}

/// Slots pay where the rows are wide and many, and would not leave most slots empty. They do if
/// none of these sizes is negative.
Shape marginsForSlots(Expr updates, int64_t axis, Expr size) {
  constexpr int64_t kNarrowestRow = 24, kFewestElements = 1 << 15;
  return {widthOfRows(updates, axis) - kNarrowestRow, 2 * updates.size(axis) - size,
          numel(updates.shape()) - kFewestElements};
}

bool holdInExample(const Shape& margins) {
  return std::ranges::all_of(margins, [](Expr x) { return exampleOf(x).value_or(-1) >= 0; });
}

/// By ScatterElements. That is twice as fast along the last axis, and its index ten times as fast
/// to expand.
Expr addSingleNumbers(Expr updates, int64_t axis, Expr index, Expr size, const Target& target) {
  Estimate estimate;
  const Shape shape = withSize(updates.shape(), axis, size);
  if (!supports(target, can::tuneForCpu) || updates.dtype() != DType::Float ||
      4 * estimate.size(index.size(0)) < estimate.size(size)) {
    return addRowsByElements(zeros(shape, updates.dtype()), updates, axis, index);
  }
  const Expr turned = moveAxis(updates, axis, -1);
  const Expr blank = zeros(withSize(turned.shape(), -1, size), updates.dtype());
  return moveAxis(addRowsByElements(blank, turned, turned.rank() - 1, index), -1, axis);
}

/// For few targets: a product with a matrix of zeros and ones, which is right while all is finite.
Expr addByDenseProduct(Expr updates, Expr index, Expr size) {
  const Expr hits = eq(unsqueeze(iota(size), 1), nonNegative(index, size));
  return matmul(cast(hits, updates.dtype()), flatten(updates, 1));
}

}  // namespace

Expr addRows(Expr updates, int64_t axis, Expr index, Expr size, const Target& target) {
  constexpr int64_t kMostDenseTargets = 64;
  const auto singly = [&] { return Exprs{addSingleNumbers(updates, axis, index, size, target)}; };
  const auto inSlots = [&] { return Exprs{addRowsInSlots(updates, axis, index, size, target)}; };
  const Shape margins = marginsForSlots(updates, axis, size);
  if (!supports(target, can::branchForSpeed) || exampleOf(margins[0]).value_or(-1) < 0) {
    return singly().front();
  }
  if (holdInExample(margins)) return inSlots().front();

  // An example is often far smaller than the inputs in use, so the file chooses.
  const Exprs like{zeros(withSize(updates.shape(), axis, size), updates.dtype())};
  const auto sparsely = [&] {
    return eitherOf((margins[1] >= 0) & (margins[2] >= 0), like, inSlots, singly);
  };
  if (axis != 0 || updates.dtype() != DType::Float ||
      exampleOf(size).value_or(0) > kMostDenseTargets) {
    return sparsely().front();
  }
  const auto densely = [&] { return Exprs{addByDenseProduct(updates, index, size)}; };
  const auto few = [&] { return whileFinite(target, {updates}, like, densely, singly); };
  return eitherOf(size <= kMostDenseTargets, like, few, sparsely).front();
}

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

Expr placeDistinctRows(Expr updates, int64_t axis, Expr index, Expr size) {
  const Expr source = beforeReshapes(index);
  if (!source.is(prim::nonzero) && !(source.is(prim::top_indices) && source.rank() == 1)) return {};
  const Expr count = index.size(0);
  const Expr rows =
      scatterElements(full({size}, count, DType::Int64), 0, index, iota(count), Combine::Replace);
  return gather(pad(updates, axis, 0, 1), axis, rows);
}

Expr extremeOfRowsInSlots(Expr x, Expr updates, int64_t axis, Expr index, Combine combine) {
  const Shape margins = marginsForSlots(updates, axis, x.size(axis));
  if (!holdInExample({margins[0], margins[1]})) return {};
  const Slots slots(index, x.size(axis), 1);
  const Expr padded = pad(updates, axis, 0, 1, neutralOf(combine, x.dtype()));
  const Expr filled = gather(padded, axis, slots.rows()), rest = gather(padded, axis, slots.rest);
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
