// Comparisons, logic, bits, and choosing between values.
#include "ops/conventions.h"
#include "ops/families.h"
#include "ops/formulas.h"
#include "primitives/bitwise.h"

namespace oge {
namespace {

using namespace formulas;

Rule binary(Expr (*function)(Expr, Expr)) {
  return [function](const Call& c) { return asTensor(function(c.at(0), c.at(1))); };
}

Rule onBits(BitOperation kind) {
  return [kind](const Call& c) { return asTensor(bitwise(kind, c.at(0), c.at(1))); };
}

Expr isClose(const Call& c) {
  const Expr a = c.at(0), b = c.at(1);
  const DType dtype = floatingType({a, b});
  const Expr distance = abs(cast(a, dtype) - cast(b, dtype));
  const Expr near = isFinite(distance) & (distance <= c["atol"] + abs(c["rtol"] * cast(b, dtype)));
  const Expr close = eq(a, b) | near;
  return c.flag("equal_nan") ? close | (isNan(a) & isNan(b)) : close;
}

Expr allEqual(Expr a, Expr b) {
  if (a.rank() != b.rank()) return false;
  Expr same = true;
  for (int64_t axis = 0; axis < a.rank(); ++axis) {
    same = same & eq(a.size(axis), b.size(axis));
    // Where the sizes differ the answer is known, but the graph must still run.
    const Expr common = smallerSize(a.size(axis), b.size(axis));
    a = slice(a, axis, 0, common);
    b = slice(b, axis, 0, common);
  }
  return (same & all(eq(a, b), allAxes(a))).asWeak();
}

constexpr int64_t kBits = 64;

/// 2^n in wrapping int64 arithmetic, for n from 0 to 64.
Expr powerOfTwo(Expr n) {
  if (const auto fixed = n.integer()) {
    return *fixed < kBits ? static_cast<int64_t>(uint64_t{1} << *fixed) : 0;
  }
  Ints powers(kBits + 1, 0);
  for (int64_t bit = 0; bit < kBits; ++bit) powers[bit] = static_cast<int64_t>(uint64_t{1} << bit);
  return gather(integerVector(powers), 0, n);
}

/// A negative count shifts all bits out, as one that is too large does.
Expr shiftCount(Expr count) {
  const Expr n = cast(count, DType::Int64);
  return where((n < 0) | (n > kBits), kBits, n);
}

Expr shiftLeft(Expr x, Expr count) {
  return cast(cast(x, DType::Int64) * powerOfTwo(shiftCount(count)), resultType({x, count}));
}

Expr shiftRight(Expr x, Expr count) {
  // 2^63 is no int64, so the longest shifts take two steps.
  const Expr n = shiftCount(count), first = minimum(n, kBits - 2);
  const Expr partly = floorDivide(cast(x, DType::Int64), powerOfTwo(first));
  return cast(floorDivide(partly, powerOfTwo(n - first)), resultType({x, count}));
}

Expr invertBits(const Call& c) {
  const Expr x = c.at(0);
  if (x.dtype() == DType::Bool) return ~x;
  return (x.dtype() == DType::UInt8 ? 255 : -1) - x;
}

/// fmax or fmin: a NaN yields to a number.
Expr ignoringNan(Expr extreme, Expr a, Expr b) {
  if (!isFloating(extreme.dtype())) return extreme;
  const Expr takesFirst = conventions().firstWinsTies ? isNan(b) | eq(a, b) : isNan(b);
  return where(takesFirst, a, where(isNan(a), b, extreme));
}

Expr replaceNonFinite(const Call& c, Expr x) {
  if (isComplex(x.dtype())) return onParts(x, [&](Expr part) { return replaceNonFinite(c, part); });
  if (!isFloating(x.dtype())) return x;
  const auto given = [&](const char* key, double ifNone) {
    return cast(c.has(key) ? c[key] : Expr(ifNone), x.dtype());
  };
  const double largest = largestOf(x.dtype());
  const Expr infinite = where(x > 0, given("posinf", largest), given("neginf", -largest));
  return where(isFinite(x), x, where(isNan(x), given("nan", 0), infinite));
}

/// torch.where with one argument: for each axis, the coordinates of what is not zero.
Exprs coordinatesOfNonzero(Expr condition) {
  Expr position = nonzero(flatten(condition));
  Exprs coordinates(std::max<int64_t>(condition.rank(), 1));
  for (int64_t axis = condition.rank() - 1; axis > 0; --axis) {
    const Expr size = largerSize(condition.size(axis), 1);
    coordinates[axis] = fmod(position, size);
    position = truncDivide(position, size);
  }
  coordinates[0] = position;
  return coordinates;
}

void addPredicates(OpTable& ops) {
  ops.add("eq", binary(eq));
  ops.add({"ne", "not_equal"}, binary(ne));
  ops.add({"lt", "less"}, binary([](Expr a, Expr b) { return a < b; }));
  ops.add({"le", "less_equal"}, binary([](Expr a, Expr b) { return a <= b; }));
  ops.add({"gt", "greater"}, binary([](Expr a, Expr b) { return a > b; }));
  ops.add({"ge", "greater_equal"}, binary([](Expr a, Expr b) { return a >= b; }));
  ops.add("isnan", [](const Call& c) { return isNan(c.at(0)); });
  ops.add("isinf", [](const Call& c) { return isInf(c.at(0)); });
  ops.add("isfinite", [](const Call& c) { return isFinite(c.at(0)); });
  ops.add("isposinf", [](const Call& c) { return isInf(c.at(0)) & (c.at(0) > 0); });
  ops.add("isneginf", [](const Call& c) { return isInf(c.at(0)) & (c.at(0) < 0); });
  ops.add("isclose", isClose);
  ops.add("allclose", [](const Call& c) {
    const Expr close = isClose(c);
    return all(close, allAxes(close)).asWeak();
  });
  ops.add("equal", [](const Call& c) { return allEqual(c.at(0), c.at(1)); });
  ops.add("isin", [](const Call& c) {
    const DType dtype = resultType({c.at(0), c.at(1)});
    const Expr found =
        any(eq(unsqueeze(cast(c.at(0), dtype), -1), flatten(cast(c.at(1), dtype))), {-1});
    return c.flag("invert") ? ~found : found;
  });
}

void addLogic(OpTable& ops) {
  ops.add("logical_and", binary([](Expr a, Expr b) { return a & b; }));
  ops.add("logical_or", binary([](Expr a, Expr b) { return a | b; }));
  ops.add("logical_xor", binary([](Expr a, Expr b) { return a ^ b; }));
  ops.add("logical_not", [](const Call& c) { return ~c.at(0); });
  ops.add({"bitwise_and", "__and__"}, onBits(BitOperation::And));
  ops.add({"bitwise_or", "__or__"}, onBits(BitOperation::Or));
  ops.add({"bitwise_xor", "__xor__"}, onBits(BitOperation::Xor));
  ops.add("bitwise_not", invertBits);
  ops.add({"bitwise_left_shift", "__lshift__"}, binary(shiftLeft));
  ops.add({"bitwise_right_shift", "__rshift__"}, binary(shiftRight));
}

void addChoices(OpTable& ops) {
  ops.add("where", [](const Call& c) -> Results {
    const Expr condition = c["condition"], a = c["self"], b = c["other"];
    if (!a) return coordinatesOfNonzero(condition);
    const bool numbers = a.weak() && b.weak();
    return where(cast(condition, DType::Bool), numbers ? asTensor(a) : a,
                 numbers ? asTensor(b) : b);
  });
  ops.add("masked_fill", [](const Call& c) {
    return where(c["mask"], cast(c["value"], c["self"].dtype()), c["self"]);
  });
  ops.add("maximum", binary(maximum));
  ops.add("minimum", binary(minimum));
  ops.add("fmax", binary([](Expr a, Expr b) { return ignoringNan(maximum(a, b), a, b); }));
  ops.add("fmin", binary([](Expr a, Expr b) { return ignoringNan(minimum(a, b), a, b); }));
  ops.add({"clamp", "clip"},
          [](const Call& c) { return asTensor(clampAsTorch(c.at(0), c["min"], c["max"])); });
  ops.add("clamp_min", binary([](Expr x, Expr low) { return clampAsTorch(x, low, {}); }));
  ops.add("clamp_max", binary([](Expr x, Expr high) { return clampAsTorch(x, {}, high); }));
  ops.add("nan_to_num", [](const Call& c) { return replaceNonFinite(c, c.at(0)); });
}

}  // namespace

void addComparisons(OpTable& ops) {
  addPredicates(ops);
  addLogic(ops);
  addChoices(ops);
}

}  // namespace oge
