#include "ops/formulas.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "ops/conventions.h"

namespace oge::formulas {
namespace {

Exprs gradientOfNumberBounds(const Exprs& in, Expr /*result*/, Expr g) {
  const bool closed = conventions().clampPassesAtBounds;
  const Expr x = in[0], low = in[1], high = in[2];
  Expr inside;
  if (low) inside = closed ? x >= low : x > low;
  if (high) {
    const Expr below = closed ? x <= high : x < high;
    inside = inside ? inside & below : below;
  }
  return {masked(g, inside), Expr(), Expr()};
}

Exprs gradientOfTensorBounds(const Exprs& in, Expr /*result*/, Expr g) {
  const Expr x = in[0];
  const Expr low = in[1] ? in[1] : Expr(-kInfinity), high = in[2] ? in[2] : Expr(kInfinity);
  const Expr toHigh = masked(g, (x > high) | (high < low));
  if (conventions().clampPassesAtBounds) {
    return {masked(g, (x >= low) & (x <= high)), masked(g, (x < low) & (low < high)), toHigh};
  }
  const Expr atLow = masked(g / 2, eq(x, low) & (low < high));
  const Expr atHigh = masked(g / 2, eq(x, high) & (low < high));
  return {masked(g, ~((x < low) | (x > high))) - atLow - atHigh,
          masked(g, (x < low) & (low <= high)) + atLow, toHigh + atHigh};
}

/// The gradient of a norm that kept its axes. It is 0 wherever the formula would divide by 0.
Expr gradientOfNorm(Expr x, double order, Expr norm, Expr g) {
  if (order == 2) return x * (g / where(eq(norm, 0), kInfinity, norm));
  if (order < 1)
    return sign(x) * masked(pow(abs(x), order - 1), ne(x, 0)) * g * pow(norm, 1 - order);
  const Expr power = order < 2 ? sign(x) * pow(abs(x), order - 1) : x * pow(abs(x), order - 2);
  return power * masked(g / pow(norm, order - 1), ne(norm, 0));
}

/// Each step doubles the reach, and combines all elements.
Expr scanByDoubling(Expr x, int64_t axis, Expr identity, Expr (*combine)(Expr, Expr)) {
  constexpr int64_t kMostSteps = 40;
  const Expr size = x.size(axis);
  Ints reaches;
  for (int64_t step = 0; step < kMostSteps; ++step) reaches.push_back(int64_t{1} << step);
  if (const auto fixed = size.integer()) {
    for (size_t step = 0; reaches.at(step) < *fixed; ++step) {
      x = combine(pad(trimmed(x, axis, 0, reaches[step]), axis, reaches[step], 0, identity), x);
    }
    return x;
  }
  const Expr steps = sum(integerVector(reaches) < size, Ints(1, 0));
  return iterate(steps, {x}, [&](Expr step, const Exprs& carried) {
    const Expr reach = gather(integerVector(reaches), 0, step);
    const Expr earlier = slice(pad(carried[0], axis, size, 0, identity), axis, size - reach, size);
    return Exprs{combine(earlier, carried[0])};
  })[0];
}

}  // namespace

Expr asTensor(Expr x) {
  if (!x.weak()) return x;
  return cast(x, defaultTypeOf(x.dtype()));
}

DType floatingType(const Exprs& operands) {
  const DType dtype = resultType(operands);
  const bool weak = std::ranges::all_of(operands, [](Expr x) { return !x || x.weak(); });
  if (!isInexact(dtype)) return Builder::current().defaultFloat;
  return weak ? defaultTypeOf(dtype) : dtype;
}

Rule realFunction(std::function<Expr(Expr, const Call&)> function) {
  return [function = std::move(function)](const Call& c) {
    const DType dtype = floatingType({c.at(0)});
    return cast(function(cast(c.at(0), computeType(dtype)), c), dtype);
  };
}

Rule realFunction(std::function<Expr(Expr)> function) {
  return realFunction(
      [function = std::move(function)](Expr x, const Call&) { return function(x); });
}

Rule realFunctionOfTwo(std::function<Expr(Expr, Expr)> function) {
  return [function = std::move(function)](const Call& c) {
    const DType dtype = floatingType({c.at(0), c.at(1)}), wide = computeType(dtype);
    return cast(function(cast(c.at(0), wide), cast(c.at(1), wide)), dtype);
  };
}

Expr withSlope(Expr y, Expr x, std::function<Expr(Expr, Expr)> slope) {
  return withGradient(y, {x}, [slope = std::move(slope)](const Exprs& in, Expr result, Expr g) {
    return Exprs{g * conj(slope(in[0], result))};
  });
}

Expr clampAsTorch(Expr x, Expr low, Expr high) {
  const Expr y = clamp(x, low, high);
  if (!isFloating(y.dtype())) return y;
  const bool numbers = (!low || low.weak()) && (!high || high.weak());
  const auto convert = [&](Expr value) { return value ? cast(value, y.dtype()) : value; };
  return withGradient(y, {convert(x), convert(low), convert(high)},
                      numbers ? gradientOfNumberBounds : gradientOfTensorBounds);
}

Expr rootOrZero(Expr x) {
  return withGradient(sqrt(x), {x}, [](const Exprs&, Expr y, Expr g) {
    return Exprs{masked(g / (2 * y), ne(y, 0))};
  });
}

Expr signBit(Expr x) { return isFloating(x.dtype()) ? (x < 0) | (1 / x < 0) : x < 0; }

Expr scaled(Expr x, Expr factor) {
  if (!factor || factor.number() == 1) return x;
  return x * (isInexact(x.dtype()) ? factor.asWeak() : cast(factor, x.dtype()));
}

Expr rsqrt(Expr x) {
  return withSlope(1 / sqrt(x), x, [](Expr, Expr y) { return -0.5 * y * square(y); });
}

Expr logAddExp(Expr a, Expr b) {
  // Two equal infinities have no difference.
  const Expr gap = masked(abs(a - b), ne(a, b));
  return withGradient(maximum(a, b) + log1p(exp(-gap)), {a, b}, [](const Exprs& in, Expr, Expr g) {
    return Exprs{g / (1 + exp(in[1] - in[0])), g / (1 + exp(in[0] - in[1]))};
  });
}

Expr xLogY(Expr x, Expr y) {
  const Expr value = masked(x * log(y), ne(x, 0) | isNan(y));
  return withGradient(value, {x, y}, [](const Exprs& in, Expr, Expr g) {
    const Expr x = in[0], y = in[1];
    return Exprs{masked(xLogY(g, y), ~(eq(x, 0) & (y <= 0))), g * x / y};
  });
}

Ints reducedAxes(const Call& call, Expr x) {
  Ints axes = call.integers("dim");
  if (axes.empty() || x.rank() == 0) return allAxes(x);
  for (int64_t& axis : axes) axis = wrapAxis(axis, x.rank());
  std::ranges::sort(axes);
  return axes;
}

Expr dropAxes(Expr x, const Ints& axes, bool keep) {
  if (keep) return x;
  Shape shape;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const auto names = [&](int64_t other) { return wrapAxis(other, x.rank()) == axis; };
    if (std::ranges::none_of(axes, names)) shape.push_back(x.size(axis));
  }
  return reshape(x, shape);
}

Expr alongDim(Expr x, int64_t dim, const std::function<Expr(Expr, int64_t)>& function) {
  if (x.rank() == 0) return squeeze(function(unsqueeze(x, 0), 0), 0);
  return function(x, wrapAxis(dim, x.rank()));
}

Expr trimmed(Expr x, int64_t axis, int64_t front, int64_t back) {
  const Expr size = x.size(axis);
  return slice(x, axis, smallerSize(front, size), largerSize(size - (front + back), 0));
}

Expr logSumExp(Expr x, const Ints& axes, bool keep) {
  if (countOver(x, axes).integer() == 0) return log(sum(x, axes, keep));
  const Expr largest = amax(stopGradient(x), axes, true);
  const Expr shift = masked(largest, ~isInf(largest));
  return dropAxes(log(sum(exp(x - shift), axes, true)) + shift, axes, keep);
}

Expr extremeOrZero(Expr x, const Ints& axes, bool largest, bool keep) {
  // A spare element where there is none, since ATen refuses an empty axis.
  for (const int64_t axis : x.rank() > 0 ? axes : Ints{}) {
    x = pad(x, axis, 0, largerSize(1 - x.size(axis), 0));
  }
  return (largest ? amax : amin)(x, axes, keep);
}

Expr vectorNorm(Expr x, double order, const Ints& axes, bool keep) {
  if (isComplex(x.dtype()) && order != 2) x = abs(x);
  if (order == 0) return sum(cast(ne(x, 0), x.dtype()), axes, keep);
  if (order == 1 || countOver(x, axes).integer() == 0) return sum(abs(x), axes, keep);
  if (std::isinf(order)) return extremeOrZero(abs(x), axes, order > 0, keep);
  const Expr wide = widened(x);
  const Expr value = order == 2 ? sqrt(sum(squaredMagnitude(wide), axes, true))
                                : pow(sum(pow(abs(wide), order), axes, true), 1 / order);
  const Expr norm = withGradient(value, {wide}, [order](const Exprs& in, Expr result, Expr g) {
    return Exprs{gradientOfNorm(in[0], order, result, g)};
  });
  return cast(dropAxes(norm, axes, keep), partOf(x.dtype()));
}

Expr scan(Expr x, int64_t axis, Expr identity, Expr (*combine)(Expr, Expr)) {
  // Within blocks the elements are taken one after another, and only the blocks' totals by
  // doubling.
  constexpr int64_t kBlock = 8;
  axis = wrapAxis(axis, x.rank());
  const Expr size = x.size(axis), blocks = divideSizes(size + (kBlock - 1), kBlock);
  if (provablyAtLeast(4 * kBlock, size)) return scanByDoubling(x, axis, identity, combine);
  const Expr whole = pad(x, axis, 0, blocks * kBlock - size, identity);
  const Expr lanes = moveAxis(unflatten(whole, axis, {blocks, kBlock}), axis + 1, 0);
  Exprs running{slice(lanes, 0, 0, 1)};
  for (int64_t k = 1; k < kBlock; ++k)
    running.push_back(combine(running.back(), slice(lanes, 0, k, 1)));
  const Expr earlier = slice(pad(running.back(), axis + 1, 1, 0, identity), axis + 1, 0, blocks);
  const Expr all =
      combine(scanByDoubling(earlier, axis + 1, identity, combine), concat(running, 0));
  return slice(flatten(moveAxis(all, 0, axis + 1), axis, axis + 1), axis, 0, size);
}

Expr runningProduct(Expr x, int64_t axis) {
  return cast(scan(widened(x), axis, 1, [](Expr a, Expr b) { return a * b; }), x.dtype());
}

Expr productOver(Expr x, const Ints& axes, bool keep) {
  if (!isComplex(x.dtype()) || x.rank() == 0) return prod(x, axes, keep);
  for (const int64_t axis : axes) {
    x = slice(runningProduct(pad(x, axis, 1, 0, 1), axis), axis, x.size(axis), 1);
  }
  return dropAxes(x, axes, keep);
}

Exprs iterate(Expr count, const Exprs& initial,
              const std::function<Exprs(Expr, const Exprs&)>& body) {
  if (const auto steps = count.integer(); steps && *steps <= kMostUnrolledSteps) {
    Exprs carried = initial;
    for (int64_t step = 0; step < *steps; ++step) carried = body(step, carried);
    return carried;
  }
  // Reshaping tells the builder that the sizes stay.
  const auto shaped = [&](Exprs values) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = reshape(values[i], initial[i].shape());
    return values;
  };
  return shaped(loop(count, initial, [&](Expr step, const Exprs& carried) {
    return Step{shaped(body(step.asWeak(), shaped(carried))), {}, {}};
  }));
}

Exprs loopOrUnroll(Expr count, const Exprs& initial, const LoopBody& body) {
  const int64_t steps = count.integer().value_or(0);
  if (steps <= 0 || steps > kMostUnrolledSteps) return loop(count, initial, body);
  std::vector<Exprs> pieces;
  Step last{initial, {}, {}};
  for (int64_t step = 0; step < steps; ++step) {
    last = body(step, last.carried);
    pieces.resize(last.scanned.size());
    for (size_t i = 0; i < pieces.size(); ++i) pieces[i].push_back(last.scanned[i]);
  }
  for (const Exprs& each : pieces) last.carried.push_back(stack(each, 0));
  return last.carried;
}

Exprs collect(Expr count, const Exprs& initial, const LoopBody& body) {
  const Exprs results = loopOrUnroll(count, initial, body);
  return {results.begin() + std::ssize(initial), results.end()};
}

}  // namespace oge::formulas
