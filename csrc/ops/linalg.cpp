// torch.linalg, as far as it takes a number of steps that the sizes decide.
#include <algorithm>

#include "ops/families.h"
#include "ops/formulas.h"
#include "ops/lu.h"
#include "ops/matrices.h"
#include "ops/qr.h"

namespace oge {
namespace {

using namespace formulas;
using namespace matrices;

Expr eyeLike(Expr a) { return identity(a.size(-2), a.size(-1), a.dtype()); }
Triangle triangleOf(bool upper) { return upper ? Triangle::Upper : Triangle::Lower; }

/// LAPACK's `info`: the first position along the last axis that has failed, from 1, or else 0.
Expr firstFailure(Expr failed) {
  const Expr flags = pad(cast(failed, DType::Int32), -1, 1, 0);
  return cast(argmax(flags, -1), DType::Int32);
}

Expr singularity(const LuFactors& lu) { return firstFailure(eq(diagonalOf(lu.packed), 0)); }

/// The factors whose product is the determinant: the diagonal of U, negated where rows swapped.
Expr signedPivots(Expr a) {
  const LuFactors lu = factorSquare(a);
  const Expr diagonal = diagonalOf(lu.packed);
  return where(ne(lu.pivots, iota(a.size(-1))), -diagonal, diagonal);
}

Expr asMatrices(Expr x) { return unsqueeze(unsqueeze(x, -1), -1); }

/// Up to three rows, the determinant's own polynomial is shorter than a factorisation.
Expr smallDeterminant(Expr a, int64_t size) {
  const auto at = [&](int64_t i, int64_t j) {
    return select(flatten(a, -2, -1), -1, i * size + j % size);
  };
  if (size == 1) return at(0, 0);
  Expr total;
  if (size == 2) total = at(0, 0) * at(1, 1) - at(0, 1) * at(1, 0);
  for (int64_t j = 0; size == 3 && j < size; ++j) {
    const Expr term = at(0, j) * (at(1, j + 1) * at(2, j + 2) - at(1, j + 2) * at(2, j + 1));
    total = total ? total + term : term;
  }
  return masked(total, ne(total, 0));
}

/// PyTorch gives a singular matrix no gradient.
Expr determinant(Expr a) {
  if (const auto size = a.size(-1).integer(); size && *size >= 1 && *size <= 3) {
    return smallDeterminant(a, *size);
  }
  return withGradient(productOver(signedPivots(a), {-1}), {a}, [](const Exprs& in, Expr y, Expr g) {
    // The determinant of one row is its element, whose gradient is 1 even at 0.
    const Expr single = eq(in[0].size(-1), 1);
    const Expr regular = where(asMatrices(eq(y, 0)) | single, eyeLike(in[0]), in[0]);
    const Expr scale = where(single, g, g * conj(y));
    return Exprs{asMatrices(scale) * adjoint(inverse(regular))};
  });
}

Exprs signAndLogDeterminant(Expr a) {
  const Expr pivots = signedPivots(a);
  Expr direction = productOver(sign(pivots), {-1});
  if (isComplex(a.dtype())) {
    direction = withGradient(direction, {a}, [](const Exprs& in, Expr y, Expr g) {
      return Exprs{asMatrices(timesI(imag(conj(y) * g))) * adjoint(inverse(in[0]))};
    });
  }
  return {direction,
          withGradient(sum(log(abs(pivots)), {-1}), {a}, [](const Exprs& in, Expr, Expr g) {
            return Exprs{asMatrices(g) * adjoint(inverse(in[0]))};
          })};
}

/// Solves a x = b or, without `left`, x a = b.
Expr solveFromSide(const Call& c) {
  const Expr a = c["A"], b = c["B"];
  if (!c.flag("left")) return transpose(solve(transpose(a), transpose(b)));
  // b is a batch of vectors if its shape is that of a without the last axis.
  Expr vectors = b.rank() == a.rank() - 1;
  for (int64_t axis = 0; axis < b.rank() && vectors.integer() != 0; ++axis) {
    vectors = vectors & eq(a.size(axis), b.size(axis));
  }
  if (b.rank() == 1 || vectors.integer() == 1) return squeeze(solve(a, unsqueeze(b, -1)), -1);
  if (vectors.integer() == 0) return solve(a, b);
  // Sizes decide the rank of the result, so the graph keeps to the reading of the example.
  bool inExample = true;
  for (int64_t axis = 0; axis < b.rank(); ++axis) {
    inExample = inExample && exampleOf(a.size(axis)) == exampleOf(b.size(axis));
  }
  const Expr same = checked(b, inExample ? vectors : ~vectors,
                            "linalg.solve reads B as vectors or as matrices as in the example");
  return inExample ? squeeze(solve(a, unsqueeze(same, -1)), -1) : solve(a, same);
}

Expr choleskyFactor(const Call& c) {
  const Expr a = c["self"];
  if (!c.flag("upper")) return cholesky(a);
  // PyTorch takes the gradient to be Hermitian, and so does not turn it back.
  return adjoint(
      cholesky(withGradient(adjoint(a), {a}, [](const Exprs&, Expr, Expr g) { return Exprs{g}; })));
}

Expr solveWithCholesky(Expr factor, Expr b, bool upper) {
  const Expr l = upper ? adjoint(factor) : factor;
  return solveTriangular(adjoint(l), solveTriangular(l, b, Triangle::Lower), Triangle::Upper);
}

Expr inverseFromCholesky(const Call& c) {
  const Expr factor = c["self"];
  const bool upper = c.flag("upper");
  // PyTorch's gradient reads both triangles of the factor.
  return withGradient(solveWithCholesky(factor, eyeLike(factor), upper), {factor},
                      [upper](const Exprs& in, Expr y, Expr g) {
                        const Expr both = -matmul(y, matmul(g + adjoint(g), y));
                        return Exprs{upper ? matmul(in[0], both) : matmul(both, in[0])};
                      });
}

Exprs packedLu(const Call& c) {
  if (!c.flag("pivot")) refuse("LU factors without pivoting are not supported", "Use pivot=True.");
  const Expr a = c.at(0);
  const LuFactors lu = a.size(-2) == a.size(-1) ? factorWithGradient(a) : factorLu(a);
  return {lu.packed, cast(lu.pivots + 1, DType::Int32), singularity(lu)};
}

/// The permutation matrix that undoes an order.
Expr permutation(Expr order, DType dtype) {
  return cast(eq(unsqueeze(iota(order.size(-1)), 1), unsqueeze(order, -2)), dtype);
}

Exprs unpackLu(Expr packed, Expr order) {
  const Expr steps = smallerSize(packed.size(-2), packed.size(-1));
  const Expr left = slice(packed, -1, 0, steps);
  return {permutation(order, packed.dtype()), lowerPart(left, -1) + eyeLike(left),
          upperPart(slice(packed, -2, 0, steps))};
}

Expr orderOf(Expr packed, Expr pivots) {
  return orderAfterSwaps(cast(pivots, DType::Int64) - 1, packed.size(-2));
}

Expr solveWithFactors(const Call& c) {
  const Expr packed = c["LU"], order = orderOf(packed, c["pivots"]);
  const bool left = c.flag("left");
  // x a = b is a^T x^T = b^T.
  Expr x = left ? c["B"] : transpose(c["B"]);
  if (c.flag("adjoint")) x = conj(x);
  x = solveWithLu(packed, order, x, left == c.flag("adjoint"));
  if (c.flag("adjoint")) x = conj(x);
  return left ? x : transpose(x);
}

Exprs qr(const Call& c) {
  const Expr a = c["A"], height = a.size(-2);
  Exprs factors = reducedQr(a);
  if (c.text("mode") == "r") return {zeros(Shape(1, 0), a.dtype()), factors[1]};
  const Expr count = factors[0].size(-1);
  if (c.text("mode") != "complete" || count == height) return factors;
  const Expr others = columnsOfQ(factorQr(stopGradient(a)), count, height - count);
  return {concat({factors[0], others}, -1), pad(factors[1], -2, 0, height - count)};
}

Expr matrixPower(const Call& c) {
  const int64_t n = c.integer("n");
  Expr base = n < 0 ? inverse(c["self"]) : c["self"], product;
  for (int64_t bits = std::abs(n); bits > 0; bits /= 2) {
    if (bits % 2 == 1) product = product ? matmul(product, base) : base;
    base = matmul(base, base);
  }
  return product ? product : expand(eyeLike(base), base.shape());
}

/// x^0, x^1, ... along a new last axis.
Expr powers(const Call& c) {
  const Expr given = c["x"].rank() == 0 ? unsqueeze(c["x"], 0) : c["x"];
  const Expr x = isInexact(given.dtype()) ? given : cast(given, DType::Int64);
  const Expr count = c.has("N") ? c["N"] : x.size(-1);
  if (isComplex(x.dtype())) {
    return runningProduct(where(eq(iota(count), 0), 1, unsqueeze(x, -1)), -1);
  }
  return pow(unsqueeze(x, -1), cast(iota(count), x.dtype()));
}

Expr tensorInverse(const Call& c) {
  const Expr a = c["self"];
  const auto middle = a.shape().begin() + c.integer("ind");
  Shape shape(middle, a.shape().end());
  const Expr size = numel(shape);
  shape.insert(shape.end(), a.shape().begin(), middle);
  return reshape(inverse(reshape(a, {size, size})), shape);
}

Expr tensorSolve(const Call& c) {
  Ints order = allAxes(c["self"]);
  for (int64_t dim : c.integers("dims")) {
    const int64_t axis = wrapAxis(dim, c["self"].rank());
    std::erase(order, axis);
    order.push_back(axis);
  }
  const Expr a = permute(c["self"], order), b = c["other"];
  const Shape shape(a.shape().begin() + b.rank(), a.shape().end());
  const Expr size = numel(shape);
  return reshape(solve(reshape(a, {size, size}), reshape(b, {size, 1})), shape);
}

void addSolvers(OpTable& ops) {
  ops.add({"linalg_inv", "inverse"}, [](const Call& c) { return inverse(c.at(0)); });
  ops.add("linalg_inv_ex", [](const Call& c) {
    return Exprs{inverse(c["A"]), singularity(factorSquare(c["A"]))};
  });
  ops.add("linalg_solve", solveFromSide);
  ops.add("linalg_solve_ex", [](const Call& c) {
    return Exprs{solveFromSide(c), singularity(factorSquare(c["A"]))};
  });
  ops.add("linalg_solve_triangular", [](const Call& c) {
    const bool upper = c.flag("upper"), unit = c.flag("unitriangular");
    if (c.flag("left")) return solveTriangular(c["self"], c["B"], triangleOf(upper), unit);
    return transpose(
        solveTriangular(transpose(c["self"]), transpose(c["B"]), triangleOf(!upper), unit));
  });
  ops.add("triangular_solve", [](const Call& c) {
    const bool flipped = c.flag("transpose");
    const Expr a = c["A"];
    const Expr x = solveTriangular(flipped ? transpose(a) : a, c["self"],
                                   triangleOf(c.flag("upper") != flipped), c.flag("unitriangular"));
    return Exprs{x, expand(a, withSize(x.shape(), -1, a.size(-1)))};
  });
  ops.add("cholesky_solve",
          [](const Call& c) { return solveWithCholesky(c["input2"], c["self"], c.flag("upper")); });
  ops.add("cholesky_inverse", inverseFromCholesky);
  ops.add("linalg_lu_solve", solveWithFactors);
  ops.add("lu_solve", [](const Call& c) {
    return solveWithLu(c["LU_data"], orderOf(c["LU_data"], c["LU_pivots"]), c["self"]);
  });
  ops.add("linalg_tensorinv", tensorInverse);
  ops.add("linalg_tensorsolve", tensorSolve);
}

void addFactorisations(OpTable& ops) {
  ops.add({"linalg_cholesky", "cholesky"}, choleskyFactor);
  ops.add("linalg_cholesky_ex", [](const Call& c) {
    const Expr factor = choleskyFactor(c);
    return Exprs{factor, firstFailure(~(real(diagonalOf(factor)) > 0))};
  });
  ops.add({"linalg_lu_factor_ex", "_lu_with_info"}, packedLu);
  ops.add("linalg_lu_factor", [](const Call& c) {
    const Exprs factors = packedLu(c);
    return Exprs{factors[0], factors[1]};
  });
  ops.add("linalg_lu", [](const Call& c) {
    const Exprs factors = packedLu(c);
    return unpackLu(factors[0], orderOf(factors[0], factors[1]));
  });
  ops.add("lu_unpack", [](const Call& c) {
    Exprs parts = unpackLu(c["LU_data"], orderOf(c["LU_data"], c["LU_pivots"]));
    const Expr nothing = zeros(Shape(1, 0), c["LU_data"].dtype());
    if (!c.flag("unpack_pivots")) parts[0] = nothing;
    if (!c.flag("unpack_data")) parts[1] = parts[2] = nothing;
    return parts;
  });
  ops.add("linalg_qr", qr);
  ops.add({"linalg_householder_product", "orgqr"}, [](const Call& c) {
    return columnsOfQ({c.at(0), c.at(1)}, 0, c.at(0).size(-1));
  });
  ops.add("ormqr", [](const Call& c) {
    const Reflectors q{c["self"], c["input2"]};
    if (c.flag("left")) return applyReflectors(q, c["input3"], c.flag("transpose"));
    return adjoint(applyReflectors(q, adjoint(c["input3"]), !c.flag("transpose")));
  });
}

void addMatrixFunctions(OpTable& ops) {
  ops.add({"linalg_det", "det"}, [](const Call& c) { return determinant(c.at(0)); });
  ops.add({"linalg_slogdet", "slogdet"},
          [](const Call& c) { return signAndLogDeterminant(c.at(0)); });
  ops.add("logdet", [](const Call& c) {
    const Exprs parts = signAndLogDeterminant(c["self"]);
    if (isComplex(parts[0].dtype()))
      return complex(parts[1], atan2(imag(parts[0]), real(parts[0])));
    return where(parts[0] < 0, kNan, parts[1]);
  });
  ops.add({"linalg_matrix_power", "matrix_power"}, matrixPower);
  ops.add({"linalg_matrix_exp", "matrix_exp"}, realFunction(exponential));
  ops.add("linalg_vander", powers);
  ops.add("vander",
          [](const Call& c) { return c.flag("increasing") ? powers(c) : flip(powers(c), -1); });
}

}  // namespace

void addLinearAlgebra(OpTable& ops) {
  addSolvers(ops);
  addFactorisations(ops);
  addMatrixFunctions(ops);
}

}  // namespace oge
