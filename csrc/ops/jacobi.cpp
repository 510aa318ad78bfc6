// A *round* rotates each row with a partner, all at once. In round r of n, the partner of row i is
// (r - i) mod n, so a *sweep* of n rounds meets every pair. For n = 5:
//
//   round 0: (1 4) (2 3)    round 1: (0 1) (2 4)    round 2: (0 2) (3 4)    ...
//
// The batch axes come last here, so that even for 3 x 3 matrices each operator works on long runs.
#include "ops/jacobi.h"

#include <cmath>

#include "ops/formulas.h"
#include "ops/matrices.h"
#include "ops/rotations.h"
#include "ops/steps.h"

namespace oge::matrices {
namespace {

using namespace formulas;

/// Ten or so suffice.
constexpr int64_t kMostSweeps = 60;
/// The largest element while it is rotated. The fourth powers of those that matter stay in range.
constexpr double kLargest = 1024;

/// For more rows than this, or a dynamic number, rotateAllPairs does nearly all of the work first.
constexpr int64_t kMostRowsUnprepared = 8;

bool isPrepared(Expr a) { return !provablyAtLeast(kMostRowsUnprepared, a.size(-2)); }

/// With axes of size 1 at the end, up to this rank.
Expr leading(Expr x, int64_t rank) {
  Shape shape = x.shape();
  shape.resize(rank, Expr(1));
  return reshape(x, shape);
}

/// [batch...]: what to divide each matrix by.
Expr largestElement(Expr a) {
  const Expr largest = amax(pad(flatten(abs(a), 0, 1), 0, 0, 1), {0});
  return where(eq(largest, 0), 1, largest);
}

Expr identityLike(Expr a) {
  const Expr n = a.size(0);
  return leading(identity(n, n, partOf(a.dtype())), a.rank());
}

struct Round {
  Expr partner, first, second;
  /// 1 for the first row of a pair, -1 for the second, and 0 for a row that has no partner.
  Expr side;

  Round(Expr number, Expr a) {
    const Expr rows = iota(a.size(0));
    partner = remainder(number + a.size(0) - rows, largerSize(a.size(0), 1));
    first = minimum(rows, partner);
    second = maximum(rows, partner);
    side = leading(cast(sign(partner - rows), partOf(a.dtype())), a.rank() - 1);
  }
};

/// The smaller rotation that makes each [[p, off], [conj(off), q]] diagonal.
class Rotation {
 public:
  Rotation(const Round& round, Expr p, Expr q, Expr off) : partner_(round.partner) {
    const Expr half = 0.5 * (q - p), squared = squaredMagnitude(off);
    const Expr root = sqrt(square(half) + squared + tinyOf(off.dtype()));
    const Expr divisor = half + root * (1 - 2 * cast(half < 0, half.dtype()));
    const Expr cosine = 1 / sqrt(1 + squared / square(divisor)), sine = off * (cosine / divisor);
    shift_ = round.side * (squared / divisor);
    cosine_ = unsqueeze(cosine, 1);
    const Expr turned = real(sine) * round.side;
    sine_ = unsqueeze(isComplex(off.dtype()) ? complex(turned, imag(sine)) : turned, 1);
  }

  Expr ofRows(Expr x) const { return cosine_ * x - sine_ * gather(x, 0, partner_); }
  Expr ofDiagonal(Expr diagonal) const { return diagonal - shift_; }

 private:
  Expr partner_, cosine_, sine_, shift_;
};

using Body = std::function<Exprs(const Exprs&)>;

/// Sweeps until `isOpen` holds for no matrix. `needed` says that of each at the start.
Exprs sweepWhile(const Exprs& initial, Expr needed, const Body& sweep,
                 const std::function<Expr(const Exprs&)>& isOpen) {
  const auto shaped = [&](Exprs values) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = reshape(values[i], initial[i].shape());
    return values;
  };
  return shaped(loop(
      kMostSweeps, initial,
      [&](Expr, const Exprs& carried) {
        const Exprs next = shaped(sweep(shaped(carried)));
        const Expr open = isOpen(next);
        return Step{next, {}, any(open, allAxes(open))};
      },
      any(needed, allAxes(needed))));
}

/// Rounding lets the rows of a rotation drift from length 1. `spoiler` is 1, or NaN.
Expr finished(Expr rotation, Expr spoiler) {
  return cycled(rotation * (spoiler / sqrt(sum(squaredMagnitude(rotation), {1}, true))), -2);
}

/// Whether moving the shorter row of each pair by mere rounding of the whole would make the rows
/// orthogonal. The eigenvectors of a a^H give that unless a's singular values lie far apart.
Expr isNearlyOrthogonal(Expr rows) {
  const Expr products = matmul(rows, adjoint(rows)), lengths = real(diagonalOf(products));
  const Expr longer =
      maximum(unsqueeze(lengths, -1), unsqueeze(lengths, -2)) + tinyOf(rows.dtype());
  const Expr moves = roughSum(squaredMagnitude(lowerPart(products, -1)) / longer, {-2, -1});
  return moves <= sum(lengths, {-1}) * std::pow(kRoundingsLeft * epsilonOf(rows.dtype()), 2);
}

Expr nanUnless(Expr holds, DType dtype) {
  return where(holds, scalar(1, dtype), scalar(kNan, dtype));
}

}  // namespace

Diagonalised diagonalise(Expr given) {
  const DType part = partOf(given.dtype());
  const Expr scale = largestElement(cycled(given, 2));
  Expr a = cycled(given, 2) / scale, first = expand(cast(identityLike(a), a.dtype()), a.shape());
  const double enough = std::pow(epsilonOf(part), 2);
  Expr tolerated = enough;
  if (isPrepared(given)) {
    const Expr scaled = cycled(a, -2), x = rotateAllPairs(scaled);
    const Expr b = matmul(matmul(x, scaled), adjoint(x));
    tolerated = roughSum(squaredMagnitude(a), {0, 1}) * (square(kRoundingsLeft) * enough) + enough;
    a = reshape(cycled(0.5 * (b + adjoint(b)), 2), a.shape());
    first = reshape(cycled(x, 2), a.shape());
  }
  const Expr n = a.size(0), elsewhere = 1 - identityLike(a);
  const auto entries = [&](Expr m, Expr i, Expr j) {
    return gather(flatten(m, 0, 1), 0, i * n + j);
  };

  // The diagonal is kept apart. What is left then rounds in proportion to itself, and so vanishes.
  const auto sweep = [&](const Exprs& start) {
    return iterate(n, start, [&](Expr number, const Exprs& in) {
      const Expr diagonal = in[0], rest = in[1];
      const Round round(number, a);
      const Rotation turn(round, gather(diagonal, 0, round.first),
                          gather(diagonal, 0, round.second),
                          entries(rest, round.first, round.second));
      const Expr turned = turn.ofRows(conj(transpose(turn.ofRows(rest), 0, 1)));
      return Exprs{turn.ofDiagonal(diagonal),
                   turned * (elsewhere * gather(elsewhere, 0, round.partner)), turn.ofRows(in[2])};
    });
  };
  const auto left = [](const Exprs& now) { return roughSum(squaredMagnitude(now[1]), {0, 1}); };
  const Exprs initial{real(entries(a, iota(n), iota(n))), a * elsewhere, first};
  const Exprs last = sweepWhile(initial, left(initial) > tolerated, sweep,
                                [&](const Exprs& now) { return left(now) > enough; });
  const Expr spoiler = nanUnless(left(last) <= tolerated, part);
  return {cycled(last[0] * (scale * spoiler), -1), finished(last[2], spoiler)};
}

Orthogonalised orthogonalise(Expr given) {
  const DType part = partOf(given.dtype());
  const Expr scale = largestElement(cycled(given, 2)), a = cycled(given, 2) / scale * kLargest;
  const Expr n = a.size(0);
  // Two rows are done when their cosine is that of rounding, or one of them is mere rounding.
  const Expr cosine = epsilonOf(part) * (8 + sqrt(cast(a.size(1), part)));
  const double negligible = kLargest * epsilonOf(part) / 16;

  const auto sweep = [&](Exprs start) {
    start[2] = zerosLike(start[2]);
    return iterate(n, start, [&](Expr number, const Exprs& in) {
      const Expr rows = in[0], lengths = sum(squaredMagnitude(rows), {1});
      const Round round(number, a);
      const Expr products = sum(rows * conj(gather(rows, 0, round.partner)), {1});
      const Expr p = gather(lengths, 0, round.first), q = gather(lengths, 0, round.second);
      const Expr off = gather(products, 0, round.first) * abs(round.side);
      const Expr open = (squaredMagnitude(off) > square(cosine) * p * q) &
                        (minimum(p, q) > negligible * negligible);
      const Rotation turn(round, p, q, off);
      return Exprs{turn.ofRows(rows), turn.ofRows(in[1]), in[2] | open};
    });
  };
  Exprs initial{a, expand(cast(identityLike(a), a.dtype()), withSize(a.shape(), 1, n)),
                zeros(sum(a, {1}).shape(), DType::Bool)};
  Expr needed = true;
  if (isPrepared(given)) {
    const Expr rows = cycled(a, -2),
               x = rotateAllPairs(matmul(rows, adjoint(rows)) / (kLargest * kLargest));
    const Expr turned = matmul(x, rows);
    needed = ~isNearlyOrthogonal(turned);
    initial[0] = reshape(cycled(turned, 2), a.shape());
    initial[1] = reshape(cycled(x, 2), initial[1].shape());
  }
  const Exprs last = sweepWhile(initial, needed, sweep, [](const Exprs& now) { return now[2]; });
  const Expr spoiler = nanUnless(~any(last[2], {0}) & isFinite(scale), part);
  return {cycled(last[0] * (spoiler / kLargest), -2), finished(last[1], spoiler),
          unsqueeze(scale, -1)};
}

}  // namespace oge::matrices
