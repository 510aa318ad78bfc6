#include <cmath>

#include "ir/polynomial.h"
#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/promotion.h"
#include "primitives/rules.h"

namespace oge {
namespace {

bool onSizes(const Node& n) { return isSizeLike(n[0]) && isSizeLike(n[1]); }

/// largerSize and smallerSize rest on the difference of the two, which must not wrap around.
bool onComparableSizes(const Node& n) {
  return onSizes(n) && !(mayBeExtreme(n[0]) || mayBeExtreme(n[1]));
}

/// divideSizes negates both operands where the divisor is negative, and moves terms out.
bool dividesAsSizes(Expr a, Expr b) {
  return isSizeLike(a) && isSizeLike(b) && !mayWrap(a) &&
         (!mayBeExtreme(a) || provablyAtLeast(b, 0));
}

/// x in the shape of the node's result.
Exprs spread(const Node& n, Expr x) { return {expand(x, broadcastOperands(n.inputs))}; }

Exprs foldAdd(const Node& n) {
  if (onSizes(n)) return {addSizes(n[0], n[1])};
  if (isAll(n[1], 0)) return spread(n, n[0]);
  if (isAll(n[0], 0)) return spread(n, n[1]);
  return foldBinary(
      n, [](double a, double b) { return a + b; }, wrappingSum);
}

Exprs foldSubtract(const Node& n) {
  if (onSizes(n)) return {subtractSizes(n[0], n[1])};
  if (isAll(n[1], 0)) return spread(n, n[0]);
  return foldBinary(
      n, [](double a, double b) { return a - b; },
      [](int64_t a, int64_t b) { return wrappingSum(a, wrappingProduct(b, -1)); });
}

/// A product with zero stays: the other factor may be infinite.
Exprs foldMultiply(const Node& n) {
  if (onSizes(n)) return {multiplySizes(n[0], n[1])};
  if (isAll(n[1], 1)) return spread(n, n[0]);
  if (isAll(n[0], 1)) return spread(n, n[1]);
  return foldBinary(
      n, [](double a, double b) { return a * b; }, wrappingProduct);
}

bool divisorCanTrap(const Node& n) {
  return isInteger(n[1].dtype()) && (isAll(n[1], 0) || isAll(n[1], -1));
}

Exprs foldDivide(const Node& n) {
  if (isAll(n[1], 1)) return spread(n, n[0]);
  if (isAll(n[1], -1)) return spread(n, -n[0]);
  if (divisorCanTrap(n)) return {};
  if (onSizes(n) && !mayWrap(n[0]) && provablyAtLeast(n[0], 0) && provablyAtLeast(n[1], 0)) {
    return {divideSizes(n[0], n[1])};
  }
  return foldBinary(
      n, [](double a, double b) { return a / b; }, [](int64_t a, int64_t b) { return a / b; });
}

Exprs foldRemainder(const Node& n) {
  if (divisorCanTrap(n)) return {};
  if (dividesAsSizes(n[0], n[1])) return {n[0] - n[1] * divideSizes(n[0], n[1])};
  return foldBinary(n, nullptr, [](int64_t a, int64_t b) {
    return a % b != 0 && (a % b < 0) != (b < 0) ? a % b + b : a % b;
  });
}

Expr differInSign(Expr a, Expr b) { return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0)); }

Exprs foldPow(const Node& n) {
  if (isAll(n[1], 1)) return spread(n, n[0]);
  if (isAll(n[1], 2)) return spread(n, square(n[0]));
  if (const auto exponent = n[1].number(); exponent && isInteger(n[0].dtype()) && *exponent >= 0) {
    return spread(n, powerBySquaring(n[0], n[1].integer().value_or(0)));
  }
  return foldBinary(n, [](double a, double b) { return std::pow(a, b); });
}

Expr powGradient(const Node& n, size_t i, Expr g) {
  const Expr base = n[0], exponent = n[1];
  if (i == 1) return g * where(eq(base, 0) & (exponent >= 0), 0, n.result() * log(base));
  if (isAll(exponent, 0)) return {};
  return where(eq(exponent, 0), 0, g * (exponent * pow(base, exponent - 1)));
}

/// The gradient of a maximum or minimum, for an operand that has `lost` or not.
Expr sharedAtTies(const Node& n, Expr g, Expr lost) {
  return where(lost, 0, g * (1 - 0.5 * cast(eq(n[0], n[1]), g.dtype())));
}

/// PyTorch scales half precision in float32, which matters if the number does not fit in half.
Expr scale(DType dtype, const Primitive& op, Expr a, Expr b) {
  const auto misfits = [](Expr x) {
    if (x.rank() > 0 || x.dtype() == DType::Half || x.dtype() == DType::Bool) return false;
    const double size = std::abs(x.number().value_or(kPlusInfinity));
    return size != 0 && (size < tinyOf(DType::Half) || size > largestOf(DType::Half));
  };
  if (dtype != DType::Half || (!misfits(a) && !misfits(b))) return applyIn(dtype, op, {a, b});
  return cast(applyIn(DType::Float, op, {a, b}), dtype);
}

/// As in Python, numbers that are bool count as integers.
DType arithmeticType(Expr a, Expr b) {
  const DType dtype = resultType({a, b});
  return dtype == DType::Bool && a.weak() && b.weak() ? DType::Int64 : dtype;
}

}  // namespace

const Primitive prim::add = {
    .name = "add",
    .elementwise = true,
    .infer = inferBroadcast,
    .fold = foldAdd,
    .gradient = [](const Node&, size_t, Expr g) { return g; },
    .aten = atenAs<"aten::add.Tensor">,
    .takesComplex = true,
};

const Primitive prim::subtract = {
    .name = "subtract",
    .elementwise = true,
    .infer = inferBroadcast,
    .fold = foldSubtract,
    .gradient = [](const Node&, size_t i, Expr g) { return i == 0 ? g : -g; },
    .aten = atenAs<"aten::sub.Tensor">,
    .takesComplex = true,
};

const Primitive prim::multiply = {
    .name = "multiply",
    .elementwise = true,
    .infer = inferBroadcast,
    .fold = foldMultiply,
    .gradient = [](const Node& n, size_t i, Expr g) -> Expr {
      if (n[0] == n[1]) return i == 0 ? g * (n[0] * 2) : Expr{};
      return g * n[1 - i];
    },
    .aten = atenAs<"aten::mul.Tensor">,
    .ofComplex = complexProduct,
};

const Primitive prim::divide = {
    .name = "divide",
    .elementwise = true,
    .infer = inferBroadcast,
    .fold = foldDivide,
    .gradient = [](const Node& n, size_t i,
                   Expr g) { return i == 0 ? g / n[1] : -g * (n.result() / n[1]); },
    .aten =
        [](const Node& n, AtenEmitter& out) {
          if (isFloating(n[0].dtype())) return out.call("aten::div.Tensor", {n[0], n[1]});
          return out.call("aten::div.Tensor_mode", {n[0], n[1], std::string("trunc")});
        },
    .ofComplex = complexQuotient,
};

const Primitive prim::negate = {
    .name = "negate",
    .elementwise = true,
    .infer = inferSame,
    .fold = [](const Node& n) -> Exprs {
      if (isSizeLike(n[0])) return {subtractSizes(0, n[0])};
      if (n[0].is(negate)) return {n[0].node()[0]};
      return foldUnary(
          n, [](double x) { return -x; }, [](int64_t x) { return wrappingProduct(x, -1); });
    },
    .gradient = [](const Node&, size_t, Expr g) { return -g; },
    .aten = atenAs<"aten::neg">,
    .takesComplex = true,
};

const Primitive prim::remainder = {
    .name = "remainder",
    .elementwise = true,
    .infer = inferBroadcast,
    .fold = foldRemainder,
    .aten = atenAs<"aten::remainder.Tensor">,
};

const Primitive prim::fmod = {
    .name = "fmod",
    .elementwise = true,
    .infer = inferBroadcast,
    .fold =
        [](const Node& n) {
          return foldBinary(n, [](double a, double b) { return std::fmod(a, b); });
        },
    .gradient = [](const Node& n, size_t i,
                   Expr g) { return i == 0 ? g : -g * truncDivide(n[0], n[1]); },
    .aten = atenAs<"aten::fmod.Tensor">,
};

const Primitive prim::pow = {
    .name = "pow",
    .elementwise = true,
    .infer = inferBroadcast,
    .fold = foldPow,
    .gradient = powGradient,
    .aten =
        [](const Node& n, AtenEmitter& out) {
          // The two differ at infinities: with a number, PyTorch takes roots as legalisePow does.
          const bool fixed = n[1].is(constant) && n[1].rank() == 0;
          return out.call(fixed ? "aten::pow.Tensor_Scalar" : "aten::pow.Tensor_Tensor",
                          {n[0], n[1]});
        },
};

const Primitive prim::maximum = {
    .name = "maximum",
    .elementwise = true,
    .infer = inferBroadcast,
    .fold = [](const Node& n) -> Exprs {
      if (onComparableSizes(n) || (isAll(n[1], 0) && onSizes(n) && !n[0].is(polynomial))) {
        return {largerSize(n[0], n[1])};
      }
      return foldBinary(
          n, [](double a, double b) { return a > b || std::isnan(a) ? a : b; },
          [](int64_t a, int64_t b) { return std::max(a, b); });
    },
    .gradient = [](const Node& n, size_t i, Expr g) { return sharedAtTies(n, g, n[i] < n[1 - i]); },
    .aten = atenAs<"aten::maximum">,
};

const Primitive prim::minimum = {
    .name = "minimum",
    .elementwise = true,
    .infer = inferBroadcast,
    .fold = [](const Node& n) -> Exprs {
      if (onComparableSizes(n)) return {smallerSize(n[0], n[1])};
      return foldBinary(
          n, [](double a, double b) { return a < b || std::isnan(a) ? a : b; },
          [](int64_t a, int64_t b) { return std::min(a, b); });
    },
    .gradient = [](const Node& n, size_t i, Expr g) { return sharedAtTies(n, g, n[i] > n[1 - i]); },
    .aten = atenAs<"aten::minimum">,
};

Expr operator+(Expr a, Expr b) {
  const DType dtype = arithmeticType(a, b);
  return dtype == DType::Bool ? a | b : applyIn(dtype, prim::add, {a, b});
}

Expr operator-(Expr a, Expr b) {
  const DType dtype = arithmeticType(a, b);
  return dtype == DType::Bool ? a ^ b : applyIn(dtype, prim::subtract, {a, b});
}

Expr operator*(Expr a, Expr b) {
  const DType dtype = arithmeticType(a, b);
  if (dtype == DType::Bool) return a & b;
  return a.number() ? scale(dtype, prim::multiply, b, a) : scale(dtype, prim::multiply, a, b);
}

Expr operator/(Expr a, Expr b) {
  DType dtype = resultType({a, b});
  if (!isInexact(dtype)) {
    dtype = a.weak() && b.weak() ? DType::Double : Builder::current().defaultFloat;
  }
  return scale(dtype, prim::divide, a, b);
}

Expr operator-(Expr x) { return applyIn(arithmeticType(x, x), prim::negate, {x}); }
Expr square(Expr x) { return x * x; }

Expr powerBySquaring(Expr x, int64_t exponent) {
  if (exponent == 0) return fullLike(x, 1);
  const Expr even = square(powerBySquaring(x, exponent / 2));
  return exponent % 2 == 0 ? even : even * x;
}

Expr withSignOfDivisor(Expr rest, Expr b) { return where(differInSign(rest, b), rest + b, rest); }

Expr floorDivide(Expr a, Expr b) {
  const DType dtype = arithmeticType(a, b);
  const bool weak = a.weak() && b.weak();
  a = cast(a, dtype);
  b = cast(b, dtype);
  if (dividesAsSizes(a, b)) return divideSizes(a, b).asWeak(weak);
  // Truncation has rounded up where the remainder and the divisor differ in sign.
  const Expr rest = fmod(a, b);
  const Expr below = cast(differInSign(rest, b), dtype);
  if (!isFloating(dtype)) return (truncDivide(a, b) - below).asWeak(weak);
  // Without the remainder the quotient is whole, but for rounding: floor(a / b) can be one too
  // high.
  return where(eq(b, 0), floor(a / b), round((a - rest) / b) - below).asWeak(weak);
}

Expr remainder(Expr a, Expr b) {
  const DType dtype = arithmeticType(a, b);
  if (!isFloating(dtype)) return applyIn(dtype, prim::remainder, {a, b});
  return withSignOfDivisor(fmod(a, b), cast(b, dtype)).asWeak(a.weak() && b.weak());
}

Expr truncDivide(Expr a, Expr b) {
  const DType dtype = arithmeticType(a, b);
  return isFloating(dtype) ? trunc(a / b) : applyIn(dtype, prim::divide, {a, b});
}

Expr fmod(Expr a, Expr b) {
  if (isFloating(resultType({a, b}))) return applyPromoted(prim::fmod, {a, b});
  return a - b * truncDivide(a, b);
}

Expr pow(Expr base, Expr exponent) {
  const DType dtype = arithmeticType(base, exponent);
  return dtype == DType::Bool ? base | ~exponent : applyIn(dtype, prim::pow, {base, exponent});
}

Expr maximum(Expr a, Expr b) {
  if (resultType({a, b}) == DType::Bool) return a | b;
  return applyPromoted(prim::maximum, a.number() ? Exprs{b, a} : Exprs{a, b});
}

Expr minimum(Expr a, Expr b) {
  if (resultType({a, b}) == DType::Bool) return a & b;
  return applyPromoted(prim::minimum, a.number() ? Exprs{b, a} : Exprs{a, b});
}

Expr clamp(Expr x, Expr low, Expr high) {
  const DType dtype = resultType({x, low, high});
  const bool weak = x.weak() && (!low || low.weak()) && (!high || high.weak());
  Exprs operands{x, low, high};
  for (Expr& operand : operands) operand = operand ? cast(operand, dtype) : operand;
  Expr result = operands[0];
  if (low) result = maximum(result, operands[1]);
  if (high) result = minimum(result, operands[2]);
  if (!result.active()) return result.asWeak(weak);
  return withGradient(result, operands, [](const Exprs& in, Expr, Expr g) -> Exprs {
    const Expr value = in[0], least = in[1], most = in[2];
    if (!least && !most) return {g, {}, {}};
    if (!most) return {masked(g, value >= least), masked(g, value < least), {}};
    if (!least) return {masked(g, value <= most), {}, masked(g, value > most)};
    return {masked(g, (value >= least) & (value <= most)),
            masked(g, (value < least) & (least < most)),
            masked(g, (value > most) | (most < least))};
  });
}

}  // namespace oge
