// ONNX Runtime's DFT is 20 to 90 times slower than PyTorch's, and its matrix product is fast. So a
// short transform is one product, and one of n = n1 n2 points is two, with j = n2 j1 + j2 and
// k = k1 + n1 k2:
//
//   x[j1, j2]  --- n1 points --->  [k1, j2]  --- times w^(k1 j2) --->  --- n2 points --->  [k1, k2]
//
// A length with a large prime factor becomes a convolution, of a length that has small ones.
#include "primitives/dft.h"

#include <cmath>
#include <numbers>

#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/branching.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Up to this many entries of the basis, one product is faster than two stages.
constexpr int64_t kLargestBasis = 1 << 15;
/// Up to this many entries, the second stage has a basis of its own for each k1.
constexpr int64_t kLargestStack = 1 << 19;
constexpr int64_t kLargestFactor = 128, kLargestPrime = 1024;
/// A dynamic length is split at run time by a divisor up to this one.
constexpr int64_t kLargestSoughtFactor = 2048;
/// Beyond this, a dynamic length is worth three stages.
constexpr int64_t kLongestInTwoStages = 1 << 14;

/// sin(2 pi quarters / 4n). The angle is folded in integers, so its zeros and ones are exact.
Expr sineOfQuarters(Expr quarters, Expr n, DType dtype) {
  const Expr folded = abs(remainder(quarters + 3 * n, 4 * n) - 2 * n) - n;
  return sin(cast(folded, dtype) / cast(n, dtype) * (std::numbers::pi / 2));
}

Expr roundedUp(Expr a, Expr b) { return divideSizes(a + b - 1, b); }

/// The largest divisor of n up to its root of this degree.
Expr largestDivisor(Expr n, int degree) {
  const Expr root = cast(pow(cast(n, DType::Float), 1.0 / degree), DType::Int64).asWeak();
  const Expr tried = iota(smallerSize(root, kLargestSoughtFactor)) + 1;
  return amax(tried * cast(eq(remainder(n, tried), 0), DType::Int64), {0}).asWeak();
}

class Transform {
 public:
  Transform(DType dtype, int64_t direction) : dtype_(partOf(dtype)), direction_(direction) {}

  Expr along(Expr x, int64_t axis, Expr n, Expr count) const {
    const auto fixed = staticSizes({n, x.size(axis), count});
    if (fixed && (*fixed)[1] * (*fixed)[2] <= kLargestBasis && axis == x.rank() - 2) {
      return product(x, -2, n, count);
    }
    const Expr rows = moved(x, axis, -1);
    return moved(n.integer() ? ofFixedLength(rows, n, count) : ofAnyLength(rows, n, count), -1,
                 axis);
  }

  Expr between(Expr x, int64_t axis, Expr n, Expr positions, Expr frequencies) const {
    if (axis == x.rank() - 2) return matmul(powers(unsqueeze(frequencies, 1) * positions, n), x);
    return moved(matmul(moved(x, axis, -1), powers(unsqueeze(positions, 1) * frequencies, n)), -1,
                 axis);
  }

 private:
  static Expr moved(Expr z, int64_t from, int64_t to) {
    return onParts(z, [&](Expr x) { return moveAxis(x, from, to); });
  }

  /// w^exponents, for the nth root of unity.
  Expr roots(Expr exponents, Expr n) const {
    const Expr sine = sineOfQuarters(4 * exponents + (direction_ < 0 ? 2 * n : 0), n, dtype_);
    return complex(sineOfQuarters(4 * exponents + n, n, dtype_), sine);
  }

  /// The same, read from the n powers that there are.
  Expr powers(Expr exponents, Expr n) const {
    return onParts(roots(iota(n), n),
                   [&](Expr all) { return gather(all, 0, remainder(exponents, n)); });
  }

  /// w^(j k)
  Expr basis(Expr rows, Expr columns, Expr n) const {
    return powers(unsqueeze(iota(rows), 1) * iota(columns), n);
  }

  /// Along the last axis, or the one before it.
  Expr product(Expr x, int64_t axis, Expr n, Expr count) const {
    return axis == -1 ? matmul(x, basis(x.size(-1), count, n))
                      : matmul(basis(count, x.size(-2), n), x);
  }

  using Rest = std::function<Expr(Expr x, Expr n, Expr count)>;

  Expr inTwoStages(Expr x, Expr n1, Expr n2, Expr count, const Rest& rest) const {
    const Expr length = x.size(-1), rows = length == n1 * n2 ? n1 : roundedUp(length, n2);
    const Expr grid = onParts(x, [&](Expr part) {
      return unflatten(pad(part, -1, 0, rows * n2 - length), -1, {rows, n2});
    });
    const Expr turned =
        product(grid, -2, n1, n1) * roots(unsqueeze(iota(n1), 1) * iota(n2), n1 * n2);
    return onParts(rest(turned, n2, count == n1 * n2 ? n2 : roundedUp(count, n1)), [&](Expr part) {
      return slice(flatten(transpose(part), -2, -1), -1, 0, count);
    });
  }

  /// Two stages that are nothing but long products. The transforms lie side by side along the last
  /// axis, both parts share one tensor, and the factors between the stages are in the second's
  /// bases.
  Expr sideBySide(Expr x, Expr n1, Expr n2, Expr count) const {
    const Expr n = n1 * n2, many = numel({x.shape().begin(), x.shape().end() - 1});
    const bool isReal = isAll(imag(x), 0);
    const Expr rows = x.size(-1).integer() ? roundedUp(x.size(-1), n2) : n1;
    const auto laidOut = [&](Expr part) {
      const Expr columns = transpose(reshape(part, {many, x.size(-1)}));
      return reshape(pad(columns, 0, 0, rows * n2 - x.size(-1)), {rows, n2 * many});
    };
    // What gives each part of a product with z, from both parts of the other factor in turn.
    const auto toReal = [](Expr z) { return concat({real(z), -imag(z)}, -1); };
    const auto toImag = [](Expr z) { return concat({imag(z), real(z)}, -1); };
    const Expr b = basis(n1, rows, n1);
    const Expr first =
        flatten(isReal ? stack({real(b), imag(b)}, 1) : stack({toReal(b), toImag(b)}, 1), 0, 1);
    const Expr given = isReal ? laidOut(real(x)) : concat({laidOut(real(x)), laidOut(imag(x))}, 0);
    const Expr halfway = reshape(matmul(first, given), {n1, 2 * n2, many});

    const Expr kept = count.integer() ? roundedUp(count, n1) : n2, k = iota(count);
    const Expr second =
        powers(unsqueeze(unsqueeze(iota(n1), 1) + iota(kept) * n1, 2) * iota(n2), n);
    const auto finished = [&](Expr bases) {
      const Expr y = gather(flatten(matmul(bases, halfway), 0, 1), 0,
                            remainder(k, n1) * kept + floorDivide(k, n1));
      return reshape(transpose(y), withSize(x.shape(), -1, count));
    };
    return complex(finished(toReal(second)), finished(toImag(second)));
  }

  Rest byProduct() const {
    return [this](Expr x, Expr n, Expr count) { return product(x, -1, n, count); };
  }

  /// Of a a b points.
  Expr inThreeStages(Expr x, Expr a, Expr b, Expr count) const {
    return inTwoStages(x, a, a * b, count, [&](Expr rows, Expr, Expr kept) {
      return inTwoStages(rows, a, b, kept, byProduct());
    });
  }

  /// With c(t) = w^(t^2 / 2), w^(j k) is c(j) c(k) / c(k - j).
  Expr asConvolution(Expr x, Expr n, Expr count) const {
    const Expr least = x.size(-1) + count;
    const Expr a = cast(ceil(pow(cast(least + 1, DType::Float), 1.0 / 3)), DType::Int64).asWeak();
    const Expr b = roundedUp(least, a * a), size = a * a * b;
    const auto chirp = [&](Expr t) { return roots(remainder(t * t, 2 * n), 2 * n); };
    const Expr t = iota(size), kernel = conj(chirp(where(t < count, t, size - t)));
    const Expr spectrum = inThreeStages(x * chirp(iota(x.size(-1))), a, b, size) *
                          (inThreeStages(kernel, a, b, size) / size);
    return Transform(dtype_, -direction_).inThreeStages(spectrum, a, b, count) * chirp(iota(count));
  }

  Expr ofFixedLength(Expr x, Expr n, Expr count) const {
    const int64_t points = n.integer().value_or(0);
    if (x.size(-1).integer().value_or(points) * count.integer().value_or(points) <= kLargestBasis) {
      return product(x, -1, n, count);
    }
    int64_t factor = std::min(kLargestFactor, static_cast<int64_t>(std::sqrt(points)));
    while (points % factor != 0) --factor;
    if (factor == 1)
      return points <= kLargestPrime ? product(x, -1, n, count) : asConvolution(x, n, count);
    if (points * factor <= kLargestStack && points <= 8 * factor * factor) {
      return sideBySide(x, points / factor, factor, count);
    }
    if (points <= kLargestPrime) return product(x, -1, n, count);
    return inTwoStages(x, factor, points / factor, count, [&](Expr rows, Expr rest, Expr kept) {
      return ofFixedLength(rows, rest, kept);
    });
  }

  /// No basis has more than a few times n entries, or kLargestFactor squared.
  Expr ofAnyLength(Expr x, Expr n, Expr count) const {
    n = checked(n, n >= 1, "a Fourier transform has no points");
    const Expr n1 = largestDivisor(n, 2);
    const Expr n2 = divideSizes(n, n1);
    const auto parts = [&](Expr z) {
      const Shape shape = withSize(x.shape(), -1, count);
      return Exprs{reshape(real(z), shape), reshape(imag(z), shape)};
    };
    const auto inTwo = [&] { return parts(inTwoStages(x, n1, n2, count, byProduct())); };
    // The first stage takes a small factor, and the other two what is left.
    const auto inThree = [&] {
      const Expr a = largestDivisor(n, 3), rest = divideSizes(n, a), b = largestDivisor(rest, 2);
      return parts(inTwoStages(x, a, rest, count, [&](Expr rows, Expr, Expr kept) {
        return inTwoStages(rows, b, divideSizes(rest, b), kept, byProduct());
      }));
    };
    const auto inStages = [&] { return branch(n > kLongestInTwoStages, inThree, inTwo); };
    const Exprs y = branch(onlyForSpeed((n2 <= kLargestFactor) | (n2 <= 8 * n1)), inStages,
                           [&] { return parts(asConvolution(x, n, count)); });
    return complex(y[0], y[1]);
  }

  DType dtype_;
  int64_t direction_;
};

}  // namespace

const Primitive prim::dft = {
    .name = "dft",
    .infer = [](const Node& n) -> Types {
      return {{n[0].dtype(), withSize(n[0].shape(), n.integer("axis"), n[2])}};
    },
    .gradient =
        [](const Node& n, size_t, Expr g) {
          const int64_t axis = n.integer("axis");
          return oge::dft(g, axis, n[1], n[0].size(axis),
                          static_cast<Direction>(-n.integer("direction")));
        },
    .batch = batchAlongAxes,
    .expand = [](const Node& n) -> Exprs {
      const Transform transform(n[0].dtype(), n.integer("direction"));
      return {transform.along(n[0], n.integer("axis"), n[1].asWeak(), n[2].asWeak())};
    },
    .takesComplex = true,
    .composite = true,
};

Expr dft(Expr x, int64_t axis, Expr n, Expr count, Direction direction) {
  return emit(prim::dft, {cast(x, complexOf(x.dtype())), n, count},
              {{"axis", wrapAxis(axis, x.rank())}, {"direction", static_cast<int64_t>(direction)}});
}

Expr partialDft(Expr x, int64_t axis, int64_t n, const Ints& positions, const Ints& frequencies,
                Direction direction) {
  return Transform(x.dtype(), static_cast<int64_t>(direction))
      .between(x, axis, n, integerVector(positions), integerVector(frequencies));
}

}  // namespace oge
