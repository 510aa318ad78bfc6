#include "ops/positions.h"

#include <algorithm>
#include <bit>
#include "primitives/nodes.h"

namespace oge {
namespace {

/// Bounds beyond this stand for "no bound", and would overflow in sums.
constexpr int64_t kUnbounded = int64_t{1} << 61;

bool neverNegative(Expr positions) {
  return isSizeLike(positions) && provablyAtLeast(positions, 0);
}

/// A bound of a slice, counted from the start, and not yet clamped.
Expr wrapBound(Expr bound, Expr size) {
  // Where size - 1 or size - 2 is negative, it is clamped to 0 whether or not it is wrapped first.
  if (!bound.integer() && (bound == size - 1 || bound == size - 2)) return bound;
  return wrapPosition(bound, size);
}

/// Whether positions were found along an axis of this size, and so lie within it.
bool comeFromAxis(Expr positions, Expr size) {
  const Node& n = positions.node();
  if (n.op == &prim::iota) return provablyAtLeast(size, n[0]);
  if (n.op == &prim::nonzero) return provablyAtLeast(size, n[0].size(0));
  return isOneOf(n, {&prim::argmax, &prim::argmin, &prim::top_indices}) &&
         provablyAtLeast(size, n[0].size(n.integer("axis")));
}

}  // namespace

Expr asSize(Expr x) { return cast(x.rank() == 0 ? x : reshape(x, {}), DType::Int64).asWeak(); }

Shape asSizes(const Exprs& numbers) {
  Shape sizes;
  for (Expr number : numbers) sizes.push_back(asSize(number));
  return sizes;
}

Expr atLeastVector(Expr x) { return x.rank() == 0 ? unsqueeze(x, 0) : x; }

Expr withRank(Expr x, int64_t rank) {
  if (x.rank() == rank) return x;
  if (x.rank() > rank) return reshape(x, sizesOf(x, x.rank() - rank, x.rank()));
  Shape shape(rank - x.rank(), Expr(1));
  shape.insert(shape.end(), x.shape().begin(), x.shape().end());
  return reshape(x, shape);
}

int64_t axisOf(const Call& c, const char* key, Expr x) {
  return wrapAxis(c.integer(key), x.rank());
}

Shape sizesOf(Expr x, int64_t first, int64_t last) {
  return Shape(x.shape().begin() + first, x.shape().begin() + last);
}

Expr within(Expr positions, Expr size, Negative negative, const char* message) {
  // An expansion stays outermost: it tells that whole rows are meant.
  if (positions.is(prim::expand) && !positions.number()) {
    const Expr source = positions.node()[0];
    // No position is read from an expansion to nothing.
    const Expr count = numel(positions.shape());
    const Expr some =
        provablyAtLeast(count, numel(source.shape())) ? Expr(1) : cast(count > 0, DType::Int64);
    const Expr valid = within(source * some, size + (1 - some), negative, message);
    return expand(valid, positions.shape());
  }
  Expr source = positions;
  while (isOneOf(source.node(), {&prim::reshape, &prim::permute, &prim::slice})) {
    source = source.node()[0];
  }
  const bool weak = positions.weak();
  positions = cast(positions, DType::Int64).asWeak(weak);
  if (comeFromAxis(source, size)) return positions;
  const Expr lowest = negative == Negative::Wraps ? -size : Expr(0);
  if (const std::optional<Ints> fixed = integersOf(positions)) {
    if (fixed->empty()) return positions;
    const auto [least, most] = std::ranges::minmax(*fixed);
    return checked(positions, (Expr(least) >= lowest) & (Expr(most) < size), message);
  }
  const Expr holds = ~any((positions < lowest) | (positions >= size), allAxes(positions));
  return checkedPositions(positions, holds, size, negative == Negative::Wraps, message);
}

Expr wrapPosition(Expr position, Expr size) {
  if (neverNegative(position)) return position;
  if (isSizeLike(position) && provablyAtLeast(-1, position)) return position + size;
  return where(position < 0, position + size, position).asWeak(position.weak());
}

Expr onePosition(Expr position, Expr size) {
  position = asSize(position);
  // These are out of range only on an empty axis, where there is no element to give.
  if (position == 0 || position == -1) return wrapPosition(position, size);
  const Expr holds = (position >= -size) & (position < size);
  return checked(wrapPosition(position, size), holds, "an index is out of range");
}

Range pythonRange(Expr size, Expr start, Expr end, int64_t step) {
  const auto bound = [&](Expr given, Expr ifNone) -> Expr {
    if (!given) return ifNone;
    const int64_t fixed = given.integer().value_or(0);
    if (fixed >= kUnbounded) return size;
    if (fixed <= -kUnbounded) return 0;
    return wrapBound(asSize(given), size);
  };
  // Each bound is clamped on one side only, so that x[1:] and x[:-1] get the same length.
  const Expr first = largerSize(bound(start, 0), 0);
  const Expr span = largerSize(smallerSize(bound(end, size), size) - first, 0);
  return {smallerSize(first, size), divideSizes(span + (step - 1), step)};
}

Exprs unravel(Expr positions, const Shape& shape) {
  Exprs coordinates(shape.size());
  for (size_t axis = shape.size(); axis-- > 1;) {
    const Expr size = largerSize(shape[axis], 1);
    const Expr outer = truncDivide(positions, size);
    coordinates[axis] = positions - outer * size;
    positions = outer;
  }
  if (!shape.empty()) coordinates[0] = positions;
  return coordinates;
}

Expr diagonalNumbers(Expr rows, Expr columns) { return iota(columns) - unsqueeze(iota(rows), 1); }

Expr searchSorted(Expr sorted, Expr values, bool right) {
  const DType dtype = resultType({sorted, values});
  const Expr size = sorted.size(-1);
  // A spare first element lets a count serve as a position, even in an empty sequence.
  const Expr table = pad(cast(sorted, dtype), -1, 1, 0);
  values = cast(values, dtype);

  // A binary search, which settles one bit of the count at each step.
  const auto longest = static_cast<uint64_t>(size.integer().value_or((int64_t{1} << 31) - 1));
  Expr count = zeros(values.shape(), DType::Int64);
  for (auto bit = static_cast<int64_t>(std::bit_floor(longest)); bit > 0; bit /= 2) {
    const Expr tried = minimum(count + bit, size);
    const Expr met = table.rank() == 1 ? gather(table, 0, tried) : gatherElements(table, -1, tried);
    count = where(right ? met > values : met >= values, count, tried);
  }
  return count;
}

}  // namespace oge
