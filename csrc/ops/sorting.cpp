// Sorting and order statistics. Equal elements keep their order, and NaN is the largest.
#include <cmath>

#include "ops/families.h"
#include "ops/positions.h"

namespace oge {
namespace {

Expr sortingOrder(Expr x, int64_t axis, bool descending = false) {
  return topIndices(x, axis, x.size(axis), descending);
}

/// A rule that gives values and their positions along `dim`, which `choose` finds. With `reduces`
/// it finds one, and the axis is dropped unless `keepdim` says otherwise.
Rule choosing(bool reduces, Expr (*choose)(const Call&, Expr x, int64_t axis)) {
  return [=](const Call& c) {
    const Expr x = atLeastVector(c["self"]);
    const int64_t axis = axisOf(c, "dim", x);
    const Expr positions = choose(c, x, axis);
    Exprs results = {gatherElements(x, axis, positions), positions};
    if (c["self"].rank() == 0 || (reduces && !c.flag("keepdim"))) {
      for (Expr& result : results) result = squeeze(result, axis);
    }
    return results;
  };
}

Expr countOfNumbers(Expr x, int64_t axis) { return sum(~isNan(x), {axis}, true); }

/// The lower of the middle two; or else the first NaN, unless those are skipped.
Expr medianPosition(Expr x, int64_t axis, bool skipNan) {
  const Expr size = x.size(axis), middle = divideSizes(size - 1, 2);
  const Expr order = topIndices(x, axis, middle + 1, false);
  if (!isFloating(x.dtype())) return slice(order, axis, middle, 1);
  if (skipNan) {
    return gatherElements(order, axis, maximum(truncDivide(countOfNumbers(x, axis) - 1, 2), 0));
  }
  const Expr firstNan = argmax(cast(isNan(x), DType::Float), axis, true);
  return where(any(isNan(x), {axis}, true), firstNan, slice(order, axis, middle, 1));
}

/// Unlike the form with an axis, it shares the gradient among all that equal the median.
Expr medianOfAll(Expr x, bool skipNan) {
  // The median of no numbers is NaN.
  const Expr missing = isFloating(x.dtype()) ? largerSize(1 - numel(x.shape()), 0) : Expr(0);
  const Expr flat = pad(flatten(x), 0, 0, missing, std::nan(""));
  const Expr middle = squeeze(gather(flat, 0, medianPosition(flat, 0, skipNan)), 0);
  if (!isFloating(x.dtype())) return middle;
  return withGradient(middle, {x}, [](const Exprs& in, Expr result, Expr g) {
    const Expr equal = cast(eq(in[0], result) | (isNan(in[0]) & isNan(result)), g.dtype());
    return Exprs{equal * (g / sum(equal, allAxes(equal)))};
  });
}

/// The last occurrence of the smallest of the most frequent values.
Expr modePosition(const Call&, Expr x, int64_t axis) {
  x = moveAxis(stopGradient(x), axis, -1);
  const Expr order = sortingOrder(x, -1), sorted = gatherElements(x, -1, order);
  const Expr earlierEquals = iota(x.size(-1)) - searchSorted(sorted, sorted, false);
  return moveAxis(gatherElements(order, -1, argmax(earlierEquals, -1, true)), -1, axis);
}

Expr quantile(const Call& c, bool skipNan) {
  const Expr self = c["self"], given = cast(c["q"], self.dtype());
  const Expr q = checked(given, all((given >= 0) & (given <= 1), allAxes(given)),
                         "a quantile is not between 0 and 1");
  const bool alongAxis = c.has("dim") && self.rank() > 0;
  const Expr x = alongAxis ? moveAxis(self, c.integer("dim"), -1) : flatten(self);

  // Ranks have the quantiles along the last axis. A NaN sorts last, and is then every quantile.
  const Expr size = x.size(-1), last = cast(size - 1, x.dtype());
  const Expr ranks = skipNan ? flatten(q) * cast(maximum(countOfNumbers(x, -1) - 1, 0), x.dtype())
                             : where(any(isNan(x), {-1}, true), last, flatten(q) * last);
  // A high quantile needs only the largest elements in order. Flipped, equal ones keep their ranks.
  const bool fromTop = !skipNan && given.number() >= 0.5;
  const Expr lowest = fromTop ? clamp(cast(floor(q * last), DType::Int64), 0, size) : Expr(0);
  const Expr order = fromTop
                         ? size - 1 - topIndices(flip(x, -1), -1, size - reshape(lowest, {}), true)
                         : sortingOrder(x, -1);
  const auto at = [&](Expr rank) {
    const Expr place = cast(rank, DType::Int64);
    return gatherElements(x, -1, gatherElements(order, -1, fromTop ? size - 1 - place : place));
  };
  const std::string how = c.text("interpolation");
  Expr result = at(how == "higher" ? ceil(ranks) : how == "nearest" ? round(ranks) : floor(ranks));
  if (how == "linear" || how == "midpoint") {
    result = result + (how == "linear" ? ranks - floor(ranks) : 0.5) * (at(ceil(ranks)) - result);
  }

  Shape shape = sizesOf(x, 0, x.rank() - 1);
  if (c.flag("keepdim")) {
    shape = alongAxis ? withSize(self.shape(), c.integer("dim"), 1) : Shape(self.rank(), Expr(1));
  }
  shape.insert(shape.begin(), q.shape().begin(), q.shape().end());
  return reshape(moveAxis(result, -1, 0), shape);
}

}  // namespace

void addSorting(OpTable& ops) {
  const Rule sort = choosing(false, [](const Call& c, Expr x, int64_t axis) {
    return sortingOrder(x, axis, c.flag("descending"));
  });
  ops.add("sort", sort);
  ops.add("argsort", [sort](const Call& c) { return sort(c).values.at(1); });
  ops.add("msort", [](const Call& c) {
    const Expr x = c["self"];
    return x.rank() == 0 ? x : gatherElements(x, 0, sortingOrder(x, 0));
  });
  ops.add("topk", choosing(false, [](const Call& c, Expr x, int64_t axis) {
            return topIndices(x, axis, asSize(c["k"]), c.flag("largest"));
          }));
  ops.add("kthvalue", choosing(true, [](const Call& c, Expr x, int64_t axis) {
            const Expr k = asSize(c["k"]);
            const Expr last = within(k - 1, x.size(axis), Negative::Fails, "k is out of range");
            return slice(topIndices(x, axis, k, false), axis, last, 1);
          }));
  ops.add("mode", choosing(true, modePosition));

  const Rule median = choosing(true, [](const Call& c, Expr x, int64_t axis) {
    return medianPosition(x, axis, c.name == "aten::nanmedian");
  });
  ops.add({"median", "nanmedian"}, [median](const Call& c) {
    return c.has("dim") ? median(c) : medianOfAll(c["self"], c.name == "aten::nanmedian");
  });
  ops.add("quantile", [](const Call& c) { return quantile(c, false); });
  ops.add("nanquantile", [](const Call& c) { return quantile(c, true); });
}

}  // namespace oge
