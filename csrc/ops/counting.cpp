// Searching, counting and finding distinct values. None of these has a gradient.
#include <limits>

#include "ops/families.h"
#include "ops/positions.h"

namespace oge {
namespace {

Expr search(const Call& c, Expr sorted) {
  if (c.has("sorter"))
    sorted = gatherElements(sorted, -1, within(c["sorter"], sorted.size(-1), Negative::Fails));
  const bool right = c.flag("right") || c.text("side") == "right";
  const Expr counts = searchSorted(stopGradient(sorted), stopGradient(c["self"]), right);
  return cast(counts, c.flag("out_int32") ? DType::Int32 : DType::Int64);
}

Expr bincount(const Call& c) {
  const Expr given = cast(c["self"], DType::Int64);
  const Expr size = asSize(amax(pad(given + 1, 0, 0, 1, asSize(c["minlength"])), {0}));
  const Expr x = within(given, size, Negative::Fails, "bincount() met a negative number");
  if (!c.has("weights")) return scatterAdd(fullLike(x, 1), 0, x, size);
  const Expr weights = stopGradient(c["weights"]);
  const DType dtype = weights.dtype() == DType::Float ? DType::Float : DType::Double;
  return scatterAdd(cast(weights, dtype), 0, x, size);
}

Expr histogram(const Call& c) {
  const Expr x = flatten(stopGradient(c["self"])), bins = asSize(c["bins"]);
  Expr low = cast(c["min"], x.dtype()), high = cast(c["max"], x.dtype());
  if (c.number("min") == c.number("max")) {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    low = amin(pad(x, 0, 0, 1, kInfinity), {0});
    high = amax(pad(x, 0, 0, 1, -kInfinity), {0});
  }
  const Expr margin = cast(eq(low, high), x.dtype());
  low = low - margin;
  high = high + margin;
  const Expr inside = (x >= low) & (x <= high);
  const Expr bin = cast(masked((x - low) * bins / (high - low), inside), DType::Int64);
  return scatterAdd(cast(inside, x.dtype()), 0, minimum(bin, bins - 1), bins);
}

/// The order that sorts the rows of a matrix as a dictionary would.
Expr rowOrder(Expr rows) {
  Expr order = iota(rows.size(0));
  for (int64_t column = fixedSize(rows.size(1), "the size of each compared slice"); column-- > 0;) {
    const Expr keys = gather(select(rows, 1, column), 0, order);
    order = gather(order, 0, topIndices(keys, 0, rows.size(0), false));
  }
  return order;
}

/// The distinct slices along `dim`, or elements; which of them each one is; and their counts.
Exprs distinct(const Call& c, bool sorts) {
  const Expr self = stopGradient(c["self"]);
  // unique_consecutive takes axis 0 of a vector for no axis, and then skips unwanted results.
  const bool asFlat = c.name == "aten::unique_consecutive" && self.rank() == 1 && c["dim"] == 0;
  const bool slices = c.has("dim") && self.rank() > 0 && !asFlat;
  const Expr x = slices ? self : flatten(self);
  const int64_t axis = slices ? axisOf(c, "dim", x) : 0;
  const Expr size = x.size(axis);
  const Expr rows = reshape(moveAxis(x, axis, 0), {size, numel(withSize(x.shape(), axis, 1))});

  const Expr order = sorts ? rowOrder(rows) : iota(size), i = iota(size);
  const Expr sorted = gather(rows, 0, order);
  const Expr isFirst = any(ne(sorted, gather(sorted, 0, maximum(i - 1, 0))), {1}) | eq(i, 0);
  const Expr firsts = nonzero(isFirst), groups = cumsum(cast(isFirst, DType::Int64), 0) - 1;

  Expr inverse = scatter(zerosLike(groups), 0, order, groups);
  if (!slices) inverse = reshape(inverse, self.shape());
  const Expr counts = scatterAdd(fullLike(groups, 1), 0, groups, firsts.size(0));
  const Expr none = integerVector({});
  return {gather(x, axis, gather(order, 0, firsts)),
          slices || c.flag("return_inverse") ? inverse : none,
          slices || c.flag("return_counts") ? counts : none};
}

}  // namespace

void addCounting(OpTable& ops) {
  ops.add("searchsorted", [](const Call& c) { return search(c, c["sorted_sequence"]); });
  ops.add("bucketize", [](const Call& c) { return search(c, c["boundaries"]); });
  ops.add("bincount", bincount);
  ops.add("histc", histogram);

  ops.add({"_unique2", "unique_dim"}, [](const Call& c) { return distinct(c, true); });
  ops.add("_unique", [](const Call& c) {
    const Exprs results = distinct(c, true);
    return Exprs{results[0], results[1]};
  });
  ops.add({"unique_consecutive", "unique_dim_consecutive"},
          [](const Call& c) { return distinct(c, false); });
}

}  // namespace oge
