// The operators that rest on eigenvalues and singular values. Those whose result is smooth where
// values repeat have a gradient of their own, since that of the vectors is not finite there.
#include "ops/decompositions.h"
#include "ops/families.h"
#include "ops/formulas.h"
#include "ops/lu.h"
#include "ops/matrices.h"

namespace oge {
namespace {

using namespace formulas;
using namespace matrices;

Expr nothing(DType dtype) { return zeros(Shape(1, 0), dtype); }
Expr hermitianPart(Expr a) { return 0.5 * (a + adjoint(a)); }

/// left diag(values) right^H.
Expr assembled(Expr left, Expr values, Expr right) {
  return matmul(left * unsqueeze(values, -2), adjoint(right));
}

/// With the given triangle as its lower one.
Expr hermitianOperand(const Call& c) {
  const std::string triangle = c.text("UPLO");
  return triangle == "U" || triangle == "u" ? adjoint(c.at(0)) : c.at(0);
}

SingularSystem singularSystemOf(Expr a, bool full) {
  const auto [left, values, right] = singularSystem(a);
  return {full ? completedBasis(left) : left, values, full ? completedBasis(right) : right};
}

/// torch.svd, which gives the right vectors as columns.
Exprs olderSvd(const Call& c) {
  const Expr a = c["self"];
  const auto [left, values, right] = singularSystemOf(a, !c.flag("some"));
  if (c.flag("compute_uv")) return {left, values, right};
  return {zeros(withSize(a.shape(), -1, a.size(-2)), a.dtype()), values,
          zeros(withSize(a.shape(), -2, a.size(-1)), a.dtype())};
}

/// For a Hermitian matrix, the values keep their signs.
SingularSystem plainFactors(Expr a, bool hermitian) {
  if (!hermitian) return singularSystem(stopGradient(a));
  const auto [values, vectors] = eigensystem(stopGradient(a));
  return {vectors, values, vectors};
}

/// Which values count as more than zero. Either tolerance may be undefined.
Expr significant(Expr a, Expr values, Expr absolute, Expr relative) {
  const auto forEach = [&](Expr x) { return unsqueeze(cast(stopGradient(x), values.dtype()), -1); };
  if (!relative) {
    relative = epsilonOf(a.dtype()) * largerSize(a.size(-2), a.size(-1));
    if (absolute) relative = masked(forEach(relative), ~(forEach(absolute) > 0));
    if (absolute) relative = squeeze(relative, -1);
  }
  const Expr least = forEach(relative) * amax(pad(abs(values), -1, 0, 1), {-1}, true);
  return abs(values) > (absolute ? maximum(least, forEach(absolute)) : least);
}

/// For a tall matrix, no product here has more entries than the matrix.
Expr pseudoInverseGradient(Expr a, Expr p, Expr g) {
  const Expr outside = matmul(adjoint(g), matmul(p, adjoint(p)));
  const Expr unreached = matmul(adjoint(p), matmul(p, adjoint(g)));
  return outside - matmul(a, matmul(p, outside)) + unreached - matmul(unreached, matmul(p, a)) -
         matmul(adjoint(p), matmul(g, adjoint(p)));
}

Expr pseudoInverse(Expr a, Expr absolute, Expr relative, bool hermitian) {
  const auto [left, values, right] = plainFactors(a, hermitian);
  const Expr inverted = masked(1 / values, significant(a, values, absolute, relative));
  return withGradient(assembled(right, inverted, left), {a}, [](const Exprs& in, Expr p, Expr g) {
    const Expr a = in[0];
    const bool isWide = exampleOf(a.size(-2)).value_or(0) < exampleOf(a.size(-1)).value_or(0);
    return Exprs{isWide ? adjoint(pseudoInverseGradient(adjoint(a), adjoint(p), adjoint(g)))
                        : pseudoInverseGradient(a, p, g)};
  });
}

Expr rankOf(Expr a, Expr absolute, Expr relative, bool hermitian) {
  const Expr values = plainFactors(a, hermitian).values;
  return checked(sum(significant(a, values, absolute, relative), {-1}),
                 ~any(isNan(values), allAxes(values)),
                 "a matrix whose rank is needed is not finite");
}

Exprs leastSquares(const Call& c) {
  const Expr a = c["self"], m = a.size(-2), n = a.size(-1);
  const std::string driver = c.has("driver") ? c.text("driver") : "gelsy";
  // b is a batch of vectors if its shape is that of a without the last axis.
  bool vectors = c["b"].rank() == a.rank() - 1;
  for (int64_t axis = 0; vectors && axis < c["b"].rank(); ++axis) {
    vectors = exampleOf(a.size(axis)) == exampleOf(c["b"].size(axis));
  }
  Expr b = c["b"];
  if (b.rank() == a.rank() - 1 && b.rank() > 1) {
    Expr alike = true;
    for (int64_t axis = 0; axis < b.rank(); ++axis) alike = alike & eq(a.size(axis), b.size(axis));
    b = c.assuming(b, vectors ? alike : ~alike, "lstsq reads b as vectors or as matrices");
  }
  if (vectors || b.rank() == 1) b = unsqueeze(b, -1);

  const Expr relative = driver == "gels" ? Expr(0.0) : c["rcond"];
  const Expr x = matmul(pseudoInverse(a, {}, relative, false), b);
  const Expr rank = rankOf(a, {}, relative, false);
  const bool hasValues = driver == "gelsd" || driver == "gelss";
  Expr residuals = nothing(partOf(a.dtype()));
  if (driver != "gelsy") {
    const Expr exist = (m > n) & all(eq(rank, n), allAxes(rank));
    const bool inExample = exampleOf(m).value_or(1) > exampleOf(n).value_or(0);
    if (inExample) residuals = sum(squaredMagnitude(matmul(a, x) - b), {-2});
    residuals =
        checked(residuals, inExample ? exist : ~exist, "lstsq gives residuals as in the example");
  }
  return {b.rank() > c["b"].rank() ? squeeze(x, -1) : x, residuals,
          driver == "gels" ? nothing(DType::Int64) : rank,
          hasValues ? singularValues(stopGradient(a)) : nothing(partOf(a.dtype()))};
}

/// The x with h x + x h = b, for positive definite h.
Expr solveSylvester(Expr h, Expr b) {
  const auto [values, v] = eigensystem(stopGradient(h));
  const Expr inBasis =
      matmul(adjoint(v), matmul(b, v)) / (unsqueeze(values, -1) + unsqueeze(values, -2));
  return withGradient(matmul(v, matmul(inBasis, adjoint(v))), {h, b},
                      [](const Exprs& in, Expr x, Expr g) {
                        const Expr toB = solveSylvester(in[0], g);
                        return Exprs{-(matmul(toB, adjoint(x)) + matmul(adjoint(x), toB)), toB};
                      });
}

Expr hermitianRoot(Expr a) {
  const auto [values, v] = eigensystem(stopGradient(a));
  // Rounding may leave a semidefinite matrix with values a little below zero. Lower ones give NaN.
  const Expr noise = ~significant(a, values, {}, {});
  const Expr roots = sqrt(masked(values, ~(noise & (values < 0))));
  return withGradient(assembled(v, roots, v), {a}, [](const Exprs&, Expr y, Expr g) {
    return Exprs{solveSylvester(y, hermitianPart(g))};
  });
}

Exprs polarFactors(Expr a) {
  const auto [left, values, right] = singularSystem(stopGradient(a));
  const Expr q =
      withGradient(matmul(left, adjoint(right)), {a}, [](const Exprs& in, Expr q, Expr g) {
        const Expr h = hermitianPart(matmul(adjoint(q), in[0])), inside = matmul(adjoint(q), g);
        const Expr turn = matmul(q, solveSylvester(h, inside - adjoint(inside)));
        if (q.size(-2) == q.size(-1)) return Exprs{turn};
        return Exprs{turn + matmul(g - matmul(q, inside), inverse(h))};
      });
  return {q, hermitianPart(matmul(adjoint(q), a))};
}

}  // namespace

void addSpectra(OpTable& ops) {
  const auto add = [&](std::initializer_list<const char*> names, const Rule& rule) {
    ops.add(names, rule);
    ops.allowComplex(names);
  };
  add({"linalg_eigh"}, [](const Call& c) {
    const auto [values, vectors] = eigensystem(hermitianOperand(c));
    return Exprs{values, vectors};
  });
  add({"linalg_eigvalsh"}, [](const Call& c) { return eigenvalues(hermitianOperand(c)); });
  add({"linalg_svd"}, [](const Call& c) {
    const auto [left, values, right] = singularSystemOf(c["A"], c.flag("full_matrices"));
    return Exprs{left, values, adjoint(right)};
  });
  add({"svd"}, olderSvd);
  add({"linalg_svdvals"}, [](const Call& c) { return singularValues(c["A"]); });
  add({"linalg_pinv", "pinverse"}, [](const Call& c) {
    return pseudoInverse(c["self"], c["atol"], c[c.has("rcond") ? "rcond" : "rtol"],
                         c.flag("hermitian"));
  });
  add({"linalg_matrix_rank"}, [](const Call& c) {
    if (c.has("tol")) return rankOf(c.at(0), c["tol"], 0.0, c.flag("hermitian"));
    return rankOf(c.at(0), c["atol"], c["rtol"], c.flag("hermitian"));
  });
  add({"linalg_lstsq"}, leastSquares);
  add({"linalg_matrix_sqrth"}, [](const Call& c) { return hermitianRoot(c["self"]); });
  add({"linalg_polar"}, [](const Call& c) { return polarFactors(c["A"]); });
  ops.refuseAll({"linalg_eig", "linalg_eigvals"},
                "only the eigenvalues of Hermitian matrices, as by eigh, are supported");
}

}  // namespace oge
