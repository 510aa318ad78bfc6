#include "ops/matrices.h"

#include <cmath>
#include <numbers>

#include "ops/blocked.h"
#include "ops/formulas.h"
#include "primitives/rules.h"

namespace oge::matrices {
namespace {

using namespace formulas;

Expr rowNumbers(Expr a) { return unsqueeze(iota(a.size(-2)), 1); }
Expr columnNumbers(Expr a) { return iota(a.size(-1)); }

/// For a norm of at most 1. Horner's rule in a^4 takes few matrix products.
Expr exponentialSeries(Expr a) {
  const Expr squared = matmul(a, a), fourth = matmul(squared, squared);
  const Exprs powers{identity(a.size(-1), a.size(-1), a.dtype()), a, squared, matmul(squared, a)};
  Expr series;
  for (int first = partOf(a.dtype()) == DType::Double ? 16 : 8; first >= 0; first -= 4) {
    if (series) series = matmul(fourth, series);
    for (int k = 3; k >= 0; --k) {
      const Expr term = powers[k] * (1 / std::tgamma(first + k + 1));
      series = series ? series + term : term;
    }
  }
  return series;
}

}  // namespace

Expr identity(Expr rows, Expr columns, DType dtype) {
  return cast(eq(unsqueeze(iota(rows), 1), iota(columns)), dtype);
}

Expr lowerPart(Expr a, int64_t offset) {
  return masked(a, columnNumbers(a) <= rowNumbers(a) + offset);
}

Expr upperPart(Expr a, int64_t offset) {
  return masked(a, columnNumbers(a) >= rowNumbers(a) + offset);
}

Expr withRealDiagonal(Expr a) {
  return isComplex(a.dtype())
             ? complex(real(a), masked(imag(a), ne(rowNumbers(a), columnNumbers(a))))
             : a;
}

Expr diagonalOf(Expr a) {
  const Expr length = smallerSize(a.size(-2), a.size(-1));
  return gather(flatten(a, -2, -1), -1, iota(length) * (a.size(-1) + 1));
}

Expr asSquare(Expr a) { return reshape(a, withSize(a.shape(), -2, a.size(-1))); }

Expr broadcastOver(Expr b, Expr a) {
  Shape shape = broadcastShapes(batchOf(b), batchOf(a));
  shape.insert(shape.end(), {b.size(-2), b.size(-1)});
  return expand(b, shape);
}

Expr rowsInOrder(Expr a, Expr order) {
  if (order.rank() == 1) return gather(a, -2, order);
  // With the matrices end to end, one Gather copies whole rows.
  const Expr all = broadcastOver(a, unsqueeze(order, -1));
  const Expr starts = reshape(iota(numel(batchOf(all))) * a.size(-2), batchOf(all));
  return gather(flatten(all, 0, -2), 0, unsqueeze(starts, -1) + order);
}

Expr solveTriangular(Expr a, Expr b, Triangle triangle, bool unit) {
  const bool lower = triangle == Triangle::Lower;
  const Expr value = substitute(stopGradient(a), broadcastOver(stopGradient(b), a), lower, unit);
  return withGradient(value, {a, b}, [=](const Exprs& in, Expr x, Expr g) {
    const Triangle opposite = lower ? Triangle::Upper : Triangle::Lower;
    const Expr toB = solveTriangular(adjoint(in[0]), g, opposite, unit);
    const Expr toA = -matmul(toB, adjoint(x));
    return Exprs{lower ? lowerPart(toA, unit ? -1 : 0) : upperPart(toA, unit ? 1 : 0), toB};
  });
}

Expr cholesky(Expr a) {
  const Expr packed = choleskyTriangle(asSquare(stopGradient(a)));
  // The gradient is symmetric, as if both triangles had been read.
  return withGradient(withRealDiagonal(lowerPart(packed)), {a}, [](const Exprs&, Expr l, Expr g) {
    const Expr product = matmul(adjoint(l), g);
    const Expr middle = 0.5 * (lowerPart(product) + adjoint(lowerPart(product, -1)));
    const Expr one = identity(l.size(-1), l.size(-1), l.dtype());
    const Expr inverse = solveTriangular(l, one, Triangle::Lower);
    return Exprs{matmul(adjoint(inverse), matmul(middle, inverse))};
  });
}

Expr exponential(Expr a) {
  // Halves each matrix until its norm is at most 1, sums Taylor's series, and squares back.
  const Expr plain = stopGradient(a), norm = amax(sum(abs(plain), {-2}, true), {-1}, true);
  const Expr halvings = masked(ceil(log(norm) / std::numbers::ln2), (norm > 1) & ~isInf(norm));
  const Expr series = exponentialSeries(plain * pow(2, -halvings));
  const Expr most = cast(amax(pad(flatten(halvings), 0, 0, 1), {-1}), DType::Int64);
  const Expr value = iterate(most, {series}, [&](Expr step, const Exprs& x) {
    return Exprs{where(step < halvings, matmul(x[0], x[0]), x[0])};
  })[0];
  // The derivative in a direction is a corner of the exponential of [[a, direction], [0, a]].
  return withGradient(value, {a}, [](const Exprs& in, Expr, Expr g) {
    const Expr t = adjoint(in[0]), size = t.size(-1);
    // It is linear in g, which is scaled down so as not to add halvings.
    const Expr scale = 1 + sum(abs(stopGradient(g)), {-2, -1}, true);
    const Expr blocks = concat({concat({t, g / scale}, -1), pad(t, -1, size, 0)}, -2);
    return Exprs{scale * slice(slice(exponential(blocks), -2, 0, size), -1, size, size)};
  });
}

}  // namespace oge::matrices
