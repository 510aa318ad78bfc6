// Each step takes, for every pair of rows, the angle that Jacobi's method would turn it by.
// Together those are a skew matrix k, and x becomes about exp(k) x. The first steps are shortened,
// and the last converge quadratically. Ten to twenty suffice, and a few for each order of magnitude
// that the eigenvalues span.
#include "ops/rotations.h"

#include <cmath>

#include "ops/formulas.h"
#include "ops/matrices.h"

namespace oge::matrices {
namespace {

using namespace formulas;

constexpr int64_t kMostTurns = 100, kMostCorrections = 8;
/// The bound on the norm of k. With it, 1 + k + k^2 / 2 stretches no vector by more than 1.43.
constexpr double kWidestTurn = 1.7;
/// A pair whose gap and coupling are below this share of all that is off the diagonal waits.
/// Turning within a cluster of eigenvalues would only stir what is still coupled to it.
constexpr double kShareThatWaits = 0.1;

/// [..., 1, 1]
Expr squaredNorm(Expr a) { return roughSum(squaredMagnitude(a), {-2, -1}, true); }
Expr anyOf(Expr flags) { return any(flags, allAxes(flags)); }

/// By the iteration of Newton and Schulz, until x x^H is within about `error` of the identity.
Expr madeUnitary(Expr x, Expr one, Expr error) {
  return loop(kMostCorrections, {x}, [&](Expr, const Exprs& carried) {
    const Expr half = 0.5 * (one - matmul(carried[0], adjoint(carried[0])));
    const Expr next = reshape(carried[0] + matmul(half, carried[0]), x.shape());
    return Step{{next}, {}, anyOf(squaredNorm(half) > error)};
  })[0];
}

}  // namespace

Expr rotateAllPairs(Expr given) {
  const DType part = partOf(given.dtype());
  const Expr n = given.size(-1), one = identity(n, n, part), elsewhere = 1 - one;
  // Without their mean, the eigenvalues suffer less from an x that is not quite unitary.
  const Expr a = given - one * unsqueeze(mean(real(diagonalOf(given)), {-1}, true), -1);
  const Expr whole = squaredNorm(a) + tinyOf(part);
  const Expr enough = squaredNorm(given) * std::pow(kRoundingsLeft * epsilonOf(part), 2);
  // Of two equal eigenvalues, the earlier counts as the larger.
  const Expr tieBreak =
      cast(sign(iota(n) - unsqueeze(iota(n), 1)), part) * std::sqrt(tinyOf(part)) + one;
  const auto couplings = [&](Expr b) { return (b + adjoint(b)) * elsewhere; };  // Twice their size.

  const Expr off = couplings(a), left = squaredNorm(off);
  const Exprs initial{expand(cast(one, a.dtype()), a.shape()), real(diagonalOf(a)), off, left};
  const auto turn = [&](Expr, const Exprs& carried) {
    const Expr x = carried[0], coupling = carried[2], remaining = carried[3];
    const Expr gap = unsqueeze(carried[1], -1) - unsqueeze(carried[1], -2) + tieBreak;
    const Expr spread =
        squaredMagnitude(coupling) + remaining * (kShareThatWaits * kShareThatWaits);
    const Expr k = coupling * (gap / abs(gap)) / (abs(gap) + sqrt(square(gap) + spread));
    const Expr squared = matmul(k, k);
    const Expr share = cast(remaining > enough, part) * kWidestTurn /
                       maximum(sqrt(sqrt(squaredNorm(squared))), kWidestTurn);
    const Expr turned = x + matmul(k * share + squared * (0.5 * square(share)), x);
    const Expr next = madeUnitary(reshape(turned, a.shape()), one,
                                  sqrt(remaining / whole) * 0.002 + epsilonOf(part));
    const Expr b = matmul(matmul(next, a), adjoint(next)), fewer = couplings(b),
               less = squaredNorm(fewer);
    Exprs results{next, real(diagonalOf(b)), fewer, less};
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = reshape(results[i], initial[i].shape());
    return Step{results, {}, anyOf(less > enough)};
  };
  const Expr x = loop(kMostTurns, initial, turn, anyOf(left > enough))[0];
  return madeUnitary(x, one, scalar(epsilonOf(part) / 4, part));
}

}  // namespace oge::matrices
