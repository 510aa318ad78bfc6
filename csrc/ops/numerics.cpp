// Finite differences, quadrature and covariance.
#include "ops/families.h"
#include "ops/formulas.h"
#include "ops/matrices.h"

namespace oge {
namespace {

using namespace formulas;

Expr difference(Expr x, int64_t axis) {
  const Expr later = trimmed(x, axis, 1, 0), earlier = trimmed(x, axis, 0, 1);
  return x.dtype() == DType::Bool ? later ^ earlier : later - earlier;
}

Expr differences(const Call& c) {
  const int64_t axis = c.integer("dim"), count = c.integer("n");
  if (count == 0) return c["self"];
  Exprs parts{c["prepend"], c["self"], c["append"]};
  std::erase(parts, Expr());
  Expr x = concat(parts, axis);
  for (int64_t k = 0; k < count; ++k) x = difference(x, axis);
  return x;
}

/// The area of each trapezoid, and the axis that they lie along, counted from the end.
std::pair<Expr, int64_t> trapezoids(const Call& c) {
  const Expr y = c["y"], x = c["x"];
  const int64_t front = wrapAxis(c.integer("dim"), y.rank()), axis = front - y.rank();
  const Expr heights = trimmed(y, axis, 1, 0) + trimmed(y, axis, 0, 1);
  if (!x) return {heights * (c["dx"] / 2), axis};
  if (x.rank() > y.rank()) refuse("`x` has more axes than `y`", "Expand `y` to the shape of `x`.");
  const Expr points =
      x.rank() == 1 ? alongAxis(x, front, y.rank()) : x + zeros(Shape(y.rank(), 1), x.dtype());
  return {heights * difference(points, axis) / 2, axis};
}

/// torch.gradient along one axis. `spacing` is a distance, or a vector of coordinates.
Expr derivative(Expr f, int64_t axis, Expr spacing, int64_t edgeOrder) {
  const Expr steps = difference(f, axis), size = steps.size(axis);
  const Expr widths =
      alongAxis(spacing.rank() == 0 ? full({size}, spacing, f.dtype()) : difference(spacing, 0),
                axis, f.rank());
  const Expr slopes = steps / widths;
  // Through each three points runs a parabola, with this leading coefficient.
  const Expr left = trimmed(widths, axis, 0, 1), right = trimmed(widths, axis, 1, 0);
  const Expr bend = difference(slopes, axis) / (left + right);
  const auto first = [&](Expr x) { return slice(x, axis, 0, 1); };
  const auto last = [&](Expr x) { return slice(x, axis, x.size(axis) - 1, 1); };
  const Expr start = edgeOrder == 1 ? first(slopes) : first(slopes) - first(bend) * first(widths);
  const Expr end = edgeOrder == 1 ? last(slopes) : last(slopes) + last(bend) * last(widths);
  const Expr inside = trimmed(slopes, axis, 0, 1) + bend * left;
  return reshape(concat({start, inside, end}, axis), f.shape());
}

Exprs derivatives(const Call& c) {
  const Expr f = toFloating(c["self"]);
  const Ints axes = c.has("dim") ? c.integers("dim") : allAxes(f);
  const Exprs spacings = c.has("spacing") ? c.list("spacing") : Exprs(1, 1);
  Exprs results;
  for (size_t k = 0; k < axes.size(); ++k) {
    const Expr spacing = spacings.at(c.argument("spacing").isList ? k : 0);
    results.push_back(derivative(f, wrapAxis(axes[k], f.rank()), spacing, c.integer("edge_order")));
  }
  return results;
}

/// The matrix of covariances between the rows of `self`.
Expr covariance(const Call& c) {
  const Expr given = toFloating(c["self"]);
  const Expr x = given.rank() == 2 ? given : unsqueeze(flatten(given), 0);
  const DType part = partOf(x.dtype());
  Expr weights = full({x.size(1)}, 1, part);
  for (const char* key : {"fweights", "aweights"}) {
    if (c.has(key)) weights = weights * cast(c[key], part);
  }
  const Expr total = sum(weights, {-1}), centred = x - sum(x * weights, {1}, true) / total;
  const Expr lost =
      c.has("aweights") ? sum(weights * cast(c["aweights"], part), {-1}) / total : Expr(1);
  const Expr freedom = total - c.integer("correction", 1) * lost;
  return matmul(centred, adjoint(centred * weights)) / masked(freedom, freedom > 0);
}

/// Of a single variable, PyTorch returns a scalar. A graph has one rank, so it keeps the example's.
Expr squeezed(Expr matrix) {
  const Expr count = matrix.size(0);
  const bool single = exampleOf(count) == 1;
  const Expr same = checked(matrix, single ? eq(count, 1) : ne(count, 1),
                            "a covariance is of one variable, or of several, as in the example");
  return single ? reshape(same, {}) : same;
}

Expr correlation(const Call& c) {
  const Expr matrix = squeezed(covariance(c));
  if (matrix.rank() == 0) return matrix / matrix;
  const Expr deviations = sqrt(real(matrices::diagonalOf(matrix)));
  return onParts(matrix / unsqueeze(deviations, 1) / deviations,
                 [](Expr x) { return clampAsTorch(x, -1, 1); });
}

}  // namespace

void addNumerics(OpTable& ops) {
  ops.add("diff", differences);
  ops.add("gradient", derivatives);
  ops.add({"trapezoid", "trapz"}, [](const Call& c) {
    const auto [areas, axis] = trapezoids(c);
    return sum(areas, {axis});
  });
  ops.add("cumulative_trapezoid", [](const Call& c) {
    const auto [areas, axis] = trapezoids(c);
    return cumsum(areas, axis);
  });
  ops.add("cov", [](const Call& c) { return squeezed(covariance(c)); });
  ops.add("corrcoef", correlation);
}

}  // namespace oge
