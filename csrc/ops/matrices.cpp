#include "ops/matrices.h"

#include <numbers>

#include "ops/blocked.h"
#include "ops/formulas.h"

namespace oge::matrices {
namespace {

using namespace formulas;

// Every step works on whole matrices under masks, so that no shape depends on the step.
Expr rowNumbers(Expr a) { return unsqueeze(iota(a.size(-2)), 1); }
Expr columnNumbers(Expr a) { return iota(a.size(-1)); }
Expr row(Expr a, Expr k) { return slice(a, -2, k, 1); }
Expr column(Expr a, Expr k) { return slice(a, -1, k, 1); }

Shape batchOf(Expr x, int64_t coreRank = 2) {
  return {x.shape().begin(), x.shape().end() - coreRank};
}

Shape followedBy(Shape batch, const Shape& core) {
  batch.insert(batch.end(), core.begin(), core.end());
  return batch;
}

/// The matrices b, broadcast against another batch.
Expr broadcastOver(Expr b, const Shape& batch) {
  return expand(b, followedBy(broadcastShapes(batchOf(b), batch), {b.size(-2), b.size(-1)}));
}

/// 0, 1, ..., with k and `other`, of shape [..., 1], swapped.
Expr swapping(Expr count, Expr k, Expr other) {
  const Expr positions = iota(count);
  return where(eq(positions, k), other, where(eq(positions, other), k, positions));
}

/// What LAPACK chooses a pivot by.
Expr pivotSize(Expr x) { return abs(real(x)) + abs(imag(x)); }

/// (I - scale v v^H) b, for a column v.
Expr reflect(Expr v, Expr scale, Expr b) { return b - (scale * v) * matmul(adjoint(v), b); }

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

Expr rowsInOrder(Expr a, Expr order) {
  const Expr all = broadcastOver(a, batchOf(order, 1));
  return gatherElements(all, -2, expand(unsqueeze(order, -1), all.shape()));
}

LuFactors factorLu(Expr a) {
  const Expr count = a.size(-2), steps = smallerSize(count, a.size(-1));
  const Expr rows = rowNumbers(a), columns = columnNumbers(a);
  const Exprs initial{a, zeros(followedBy(batchOf(a), {steps}), DType::Int64),
                      expand(iota(count), batchOf(a, 1))};
  const Exprs last = iterate(steps, initial, [&](Expr k, const Exprs& carried) {
    const Expr pivot = argmax(where(rows >= k, pivotSize(column(carried[0], k)), -1), -2);
    const Expr swap = swapping(count, k, pivot), m = rowsInOrder(carried[0], swap);
    // Under a pivot of 0 there are only zeros, which stay.
    const Expr head = row(column(m, k), k), factors = column(m, k) / where(eq(head, 0), 1, head);
    const Expr eliminated = where(eq(columns, k), factors, m - factors * row(m, k));
    return Exprs{where((rows > k) & (columns >= k), eliminated, m),
                 where(eq(iota(steps), k), pivot, carried[1]),
                 gatherElements(carried[2], -1, swap)};
  });
  return {last[0], last[1], last[2]};
}

Expr orderAfterSwaps(Expr pivots, Expr rows) {
  const Expr initial = expand(iota(rows), withSize(pivots.shape(), -1, rows));
  return iterate(pivots.size(-1), {initial}, [&](Expr k, const Exprs& order) {
    return Exprs{gatherElements(order[0], -1, swapping(rows, k, column(pivots, k)))};
  })[0];
}

Expr solveWithLu(Expr packed, Expr order, Expr b) {
  const Expr halfway = solveTriangular(packed, rowsInOrder(b, order), Triangle::Lower, true);
  return solveTriangular(packed, halfway, Triangle::Upper);
}

Expr solveTriangular(Expr a, Expr b, Triangle triangle, bool unit) {
  const bool lower = triangle == Triangle::Lower;
  const Expr value =
      substitute(stopGradient(a), broadcastOver(stopGradient(b), batchOf(a)), lower, unit);
  return withGradient(value, {a, b}, [=](const Exprs& in, Expr x, Expr g) {
    const Triangle opposite = lower ? Triangle::Upper : Triangle::Lower;
    const Expr toB = solveTriangular(adjoint(in[0]), g, opposite, unit);
    const Expr toA = -matmul(toB, adjoint(x));
    return Exprs{lower ? lowerPart(toA, unit ? -1 : 0) : upperPart(toA, unit ? 1 : 0), toB};
  });
}

Expr solve(Expr a, Expr b) {
  const LuFactors lu = factorLu(stopGradient(a));
  const Expr value = solveWithLu(lu.packed, lu.order, stopGradient(b));
  return withGradient(value, {a, b}, [](const Exprs& in, Expr x, Expr g) {
    const Expr toB = solve(adjoint(in[0]), g);
    return Exprs{-matmul(toB, adjoint(x)), toB};
  });
}

Expr inverse(Expr a) {
  const Expr value = solve(stopGradient(a), identity(a.size(-1), a.size(-1), a.dtype()));
  return withGradient(value, {a}, [](const Exprs&, Expr y, Expr g) {
    return Exprs{-matmul(adjoint(y), matmul(g, adjoint(y)))};
  });
}

Expr cholesky(Expr a) {
  const Expr packed = choleskyTriangle(stopGradient(a));
  // The gradient is symmetric, as if both triangles had been read.
  return withGradient(withRealDiagonal(lowerPart(packed)), {a}, [](const Exprs&, Expr l, Expr g) {
    const Expr product = matmul(adjoint(l), g);
    const Expr middle = 0.5 * (lowerPart(product) + adjoint(lowerPart(product, -1)));
    const Expr half = solveTriangular(adjoint(l), middle, Triangle::Upper);
    const Expr flipped = solveTriangular(adjoint(l), adjoint(half), Triangle::Upper);
    return Exprs{isComplex(l.dtype()) ? adjoint(flipped) : flipped};
  });
}

Reflectors factorQr(Expr a) {
  const Expr steps = smallerSize(a.size(-2), a.size(-1));
  const Expr rows = rowNumbers(a), columns = columnNumbers(a);
  const Exprs initial{a, zeros(followedBy(batchOf(a), {steps}), a.dtype())};
  const Exprs last = iterate(steps, initial, [&](Expr k, const Exprs& carried) {
    const Expr m = carried[0], head = row(column(m, k), k), tail = masked(column(m, k), rows > k);
    const Expr rest = sum(squaredMagnitude(tail), {-2}, true),
               length = sqrt(squaredMagnitude(head) + rest);
    const Expr image = where(real(head) < 0, length, -length);
    // A column with nothing below a real head is not reflected.
    const Expr needed = (rest > 0) | ne(imag(head), 0),
               below = tail / where(needed, head - image, 1);
    const Expr scale = masked(1 - head / where(needed, image, 1), needed);
    const Expr reflected = reflect(below + cast(eq(rows, k), a.dtype()), conj(scale), m);
    return Exprs{where(eq(columns, k) & (rows > k), below, where(columns >= k, reflected, m)),
                 where(eq(iota(steps), k), squeeze(scale, -1), carried[1])};
  });
  return {last[0], last[1]};
}

Expr applyReflectors(const Reflectors& q, Expr b, bool transposed) {
  const Expr count = q.scales.size(-1), rows = rowNumbers(q.packed);
  return iterate(count, {broadcastOver(b, batchOf(q.packed))}, [&](Expr step, const Exprs& x) {
    const Expr k = transposed ? step : count - 1 - step;
    const Expr v = where(rows > k, column(q.packed, k), cast(eq(rows, k), b.dtype()));
    const Expr scale = unsqueeze(column(q.scales, k), -1);
    return Exprs{reflect(v, transposed ? conj(scale) : scale, x[0])};
  })[0];
}

Expr exponential(Expr a) {
  // Halves each matrix until its norm is at most 1, sums Taylor's series, and squares back.
  const Expr plain = stopGradient(a), norm = amax(sum(abs(plain), {-2}, true), {-1}, true);
  const Expr halvings = masked(ceil(log(norm) / std::numbers::ln2), (norm > 1) & ~isInf(norm));
  const Expr small = plain * pow(2, -halvings), one = identity(a.size(-1), a.size(-1), a.dtype());
  const int terms = partOf(a.dtype()) == DType::Double ? 18 : 11;
  Expr series = one + small / terms;
  for (int k = terms - 1; k > 0; --k) series = one + matmul(small, series) / k;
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
