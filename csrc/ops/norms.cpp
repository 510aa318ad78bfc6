// Norms and distances.
#include <cmath>

#include "ops/decompositions.h"
#include "ops/families.h"
#include "ops/formulas.h"
#include "ops/lu.h"
#include "ops/matrices.h"
#include "ops/spatial.h"
#include "primitives/branching.h"

namespace oge {
namespace {

using namespace formulas;
using matrices::singularValues;

/// Beyond this many points, torch.cdist computes Euclidean distances by a matrix product.
constexpr int64_t kMostPointsWithoutProduct = 25;

Expr operand(const Call& c) { return cast(c["self"], c.dtype("dtype", c["self"].dtype())); }

Expr normOver(const Call& c, double order) {
  const Expr x = operand(c);
  return vectorNorm(x, order, reducedAxes(c, x), c.flag("keepdim"));
}

/// The order is the argument `key`: a number, "fro" or "nuc". The axes stay.
Expr matrixNorm(Expr x, const Call& c, const char* key, const Ints& axes) {
  if (c.text(key) == "fro") return vectorNorm(x, 2, axes, true);
  if (c.text(key) == "nuc" || std::abs(c.number(key, 2)) == 2) {
    const int64_t rows = wrapAxis(axes.at(0), x.rank()), columns = wrapAxis(axes.at(1), x.rank());
    const Expr values =
        singularValues(moveAxis(moveAxis(x, rows, -1), columns - (columns > rows ? 1 : 0), -1));
    const Expr norm = c.text(key) == "nuc"
                          ? sum(values, {-1})
                          : extremeOrZero(values, {-1}, c.number(key, 2) > 0, false);
    return reshape(norm, withSize(withSize(x.shape(), rows, 1), columns, 1));
  }
  // Order 1 is the largest sum of a column, and infinity that of a row.
  const double order = c.number(key);
  const bool rows = std::isinf(order);
  const Expr sums = sum(abs(x), {axes.at(rows ? 1 : 0)}, true);
  return extremeOrZero(sums, {axes.at(rows ? 0 : 1)}, order > 0, true);
}

Expr vectorOrMatrixNorm(const Call& c) {
  const Ints axes = c.has("dim") ? c.integers("dim") : allAxes(c["self"]);
  if (!c.has("ord") || axes.size() != 2) return normOver(c, c.number("ord", 2));
  return dropAxes(matrixNorm(operand(c), c, "ord", axes), axes, c.flag("keepdim"));
}

Ints axesExcept(Expr x, int64_t dim) {
  Ints axes = allAxes(x);
  std::erase(axes, wrapAxis(dim, x.rank()));
  return axes;
}

/// As weight normalisation has it, -1 stands for no axis.
Expr normExcept(Expr x, double order, int64_t dim) {
  return vectorNorm(x, order, dim == -1 ? allAxes(x) : axesExcept(x, dim), dim != -1);
}

Expr weightNorm(const Call& c) {
  const Expr v = c["v"];
  const int64_t dim = c.integer("dim");
  const Expr value = v * (c["g"] / normExcept(v, 2, dim));
  if (dim < 0 || (dim != 0 && dim != v.rank() - 1)) return value;
  // For these axes PyTorch has a kernel, whose second derivative takes the norm for a constant.
  return withGradient(value, {v, c["g"]}, [dim](const Exprs& in, Expr, Expr g) {
    const Expr v = in[0], norm = stopGradient(normExcept(v, 2, dim));
    const Expr along = sum(g * v, axesExcept(v, dim), true) / norm;
    return Exprs{(in[1] / norm) * (g - v * (along / norm)), along};
  });
}

/// The norm along the last axis, as cdist and pdist have it: ties each get the whole gradient.
Expr distance(Expr difference, double order) {
  const Expr norm = vectorNorm(difference, order, {-1}, false);
  if (!std::isinf(order)) return norm;
  return withGradient(norm, {difference}, [](const Exprs& in, Expr y, Expr g) {
    return Exprs{masked(sign(in[0]) * unsqueeze(g, -1), eq(abs(in[0]), unsqueeze(y, -1)))};
  });
}

Expr distancesBetween(const Call& c) {
  const Expr a = c["x1"], b = c["x2"];
  const double order = c.number("p");
  const int64_t mode = c.integer("compute_mode", 0);
  const auto byDifferences = [&] {
    return Exprs{distance(unsqueeze(a, -2) - unsqueeze(b, -3), order)};
  };
  if (order != 2 || mode == 2) return byDifferences()[0];
  const auto byProduct = [&] {
    const Expr lengths = sum(square(a), {-1}, true) + transpose(sum(square(b), {-1}, true));
    return Exprs{rootOrZero(relu(lengths + matmul(-2 * a, transpose(b))))};
  };
  const Expr many =
      (a.size(-2) > kMostPointsWithoutProduct) | (b.size(-2) > kMostPointsWithoutProduct);
  return branch(mode == 1 ? Expr(true) : onlyForSpeed(many), byProduct, byDifferences)[0];
}

Expr distancesWithin(const Call& c) {
  const Expr points = c["self"], count = points.size(0), positions = iota(count);
  const Expr pairs = reshape(nonzero(flatten(unsqueeze(positions, 1) < positions)),
                             {divideSizes(count * (count - 1), 2)});
  // All pairs both ways take less time than scattering the gradient of half of them.
  return gather(flatten(distance(unsqueeze(points, 1) - points, c.number("p"))), 0, pairs);
}

Expr cosineSimilarity(const Call& c) {
  const Shape shape = broadcastShapes(c["x1"].shape(), c["x2"].shape());
  const DType dtype = floatingType({c["x1"], c["x2"]});
  const auto direction = [&](Expr given) {
    const Expr x = expand(cast(given, dtype), shape);
    const Expr norm = vectorNorm(x, 2, reducedAxes(c, x), true);
    // PyTorch raises the norm to eps where autograd does not see it.
    return x / withGradient(clamp(norm, c["eps"], {}), {norm},
                            [](const Exprs&, Expr, Expr g) { return Exprs{g}; });
  };
  const Expr product = direction(c["x1"]) * direction(c["x2"]);
  return sum(product, reducedAxes(c, product), c.flag("keepdim"));
}

}  // namespace

void addNorms(OpTable& ops) {
  ops.add("linalg_vector_norm", [](const Call& c) { return normOver(c, c.number("ord", 2)); });
  ops.add({"norm", "frobenius_norm"}, [](const Call& c) { return normOver(c, c.number("p", 2)); });
  ops.add({"linalg_norm", "linalg_matrix_norm"}, vectorOrMatrixNorm);
  ops.add("nuclear_norm", [](const Call& c) {
    Call asNorm = c;
    asNorm.arguments.emplace_back("ord", Argument()).second.text = "nuc";
    return vectorOrMatrixNorm(asNorm);
  });
  ops.allowComplex({"nuclear_norm"});
  ops.add("linalg__powsum", [](const Call& c) {
    const Expr x = operand(c);
    return sum(pow(abs(x), c["ord"]), reducedAxes(c, x), c.flag("keepdim"));
  });
  ops.add("linalg_cond", [](const Call& c) {
    const Ints axes{-2, -1};
    if (c.text("p").empty() && std::abs(c.number("p", 2)) == 2) {
      const Expr values = singularValues(c["self"]);
      // Slices, so that a matrix without elements has the condition number 0.
      const Expr count = values.size(-1), one = smallerSize(count, 1);
      const Expr largest = slice(values, -1, 0, one),
                 smallest = slice(values, -1, count - one, one);
      return sum(c.number("p", 2) > 0 ? largest / smallest : smallest / largest, {-1});
    }
    const Expr x = c["self"], norm = matrixNorm(x, c, "p", axes);
    const Expr product = dropAxes(norm * matrixNorm(matrices::inverse(x), c, "p", axes), axes);
    return where(isNan(product), kInfinity, product);
  });
  ops.add("norm_except_dim",
          [](const Call& c) { return normExcept(c["v"], c.number("pow"), c.integer("dim")); });
  ops.add("_weight_norm", weightNorm);
  ops.add("_weight_norm_interface", [](const Call& c) {
    const Expr norm = normExcept(inWorkingPrecision(c["v"]), 2, c.integer("dim"));
    return Exprs{weightNorm(c), stopGradient(norm)};
  });
  ops.add("renorm", realFunction([](Expr x, const Call& c) {
            const Expr norm = vectorNorm(x, c.number("p"), axesExcept(x, c.integer("dim")), true);
            return x * where(norm > c["maxnorm"], c["maxnorm"] / (norm + 1e-7), 1);
          }));

  ops.add("dist", [](const Call& c) {
    const Expr difference = c["self"] - c["other"];
    return vectorNorm(difference, c.number("p"), allAxes(difference), false);
  });
  ops.add("pairwise_distance", [](const Call& c) {
    const Expr difference = c["x1"] - c["x2"] + c["eps"];
    const Ints last = difference.rank() == 0 ? Ints{} : Ints{-1};
    return vectorNorm(difference, c.number("p"), last, c.flag("keepdim"));
  });
  ops.add("cdist", distancesBetween);
  ops.add("pdist", distancesWithin);
  ops.add("cosine_similarity", cosineSimilarity);
}

}  // namespace oge
