#include <cmath>

#include "ir/polynomial.h"
#include "primitives/all.h"
#include "primitives/exact_forms.h"
#include "primitives/nodes.h"
#include "primitives/promotion.h"
#include "primitives/rules.h"
#include "primitives/unfused.h"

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

/// ONNX Runtime turns (1 / x) * y into y / x. It does so for integers too, and it loses y if it
/// then removes the node that makes it.
Names divideInOnnx(const Node& n, OnnxEmitter& out) {
  if (!isAll(n[0], 1)) return {scalingNode(out, "Div", n)};
  if (isFloating(n[1].dtype())) {
    if (n[1].shape() != n.result().shape()) return {scalingNode(out, "Div", n)};
    return {out.node("Reciprocal", {n[1]})};
  }
  return {out.node("Div", {-n[0], out.node("Neg", {n[1]})})};
}

/// Between convolutions, ONNX Runtime keeps its blocked layout through HardSigmoid, but not through
/// Sub. For a number from 0 to 1 the two give the same.
Names subtractInOnnx(const Node& n, OnnxEmitter& out) {
  const Expr x = n[1];
  if (isAll(n[0], 1) && n[0].rank() == 0 && x.rank() == 4 && x.dtype() == DType::Float &&
      x.is(prim::sigmoid) && n.origin->gradient) {
    return {out.node("HardSigmoid", {x}, {{"alpha", -1.0}, {"beta", 1.0}})};
  }
  return {shiftingNode(out, "Sub", n)};
}

/// ONNX Runtime fails at an integer divisor of 0 even where there is nothing to divide. The lowest
/// int32 or int64 divided by -1 ends its process.
Exprs legaliseIntegerDivision(const Node& n, const Target& target) {
  if (isFloating(n[1].dtype()) || n[1].integer() || n.has("safe")) return widenIntegers(n, target);
  const Expr count = numel(n.result().shape());
  const bool mayTrap =
      n[1].dtype() >= DType::Int32 && !(isSizeLike(n[1]) && provablyAtLeast(n[1], 0));
  const Expr negates = mayTrap ? eq(n[1], -1) : Expr(false);
  const Expr idle =
      n[1].shape() == n.result().shape() || provablyAtLeast(count, 1) ? Expr(false) : eq(count, 0);
  const Expr result = emit(*n.op, {n[0], where(negates | idle, 1, n[1])}, {{"safe", 1}});
  return {n.op == &prim::divide ? where(negates, -n[0], result) : result};
}

Exprs foldRemainder(const Node& n) {
  if (divisorCanTrap(n)) return {};
  if (dividesAsSizes(n[0], n[1])) return {n[0] - n[1] * divideSizes(n[0], n[1])};
  return foldBinary(n, nullptr, [](int64_t a, int64_t b) {
    return a % b != 0 && (a % b < 0) != (b < 0) ? a % b + b : a % b;
  });
}

Expr differInSign(Expr a, Expr b) { return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0)); }

/// Turns C's remainder into Python's.
Expr withSignOfDivisor(Expr rest, Expr b) { return where(differInSign(rest, b), rest + b, rest); }

Expr powerBySquaring(Expr x, int64_t exponent) {
  if (exponent == 0) return fullLike(x, 1);
  const Expr even = square(powerBySquaring(x, exponent / 2));
  return exponent % 2 == 0 ? even : even * x;
}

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

/// Pow takes several times as long as a few products.
Exprs legalisePow(const Node& n, const Target& target) {
  const Expr x = n[0];
  if (!isFloating(x.dtype())) return integerPower(n, target);
  const auto exponent = n[1].number();
  if (!exponent) return {};
  const double size = std::abs(*exponent);
  Expr power;
  if (size == 0.5) power = sqrt(x);
  if (size <= 8 && size == std::floor(size)) power = powerBySquaring(x, static_cast<int64_t>(size));
  if (!power || (*exponent < -1 && x.dtype() == DType::Half)) return {};
  return spread(n, *exponent < 0 ? 1 / power : power);
}

Exprs legaliseExtreme(const Node& n, const Target& target) {
  if (isFloating(n[0].dtype()) || target.opset >= 12) return widenIntegers(n, target);
  return {where(n.op == &prim::maximum ? n[0] < n[1] : n[1] < n[0], n[1], n[0])};
}

bool isBound(Expr x) { return x.rank() == 0 && !std::isnan(x.number().value_or(std::nan(""))); }

/// Clip is faster than Max and Min, and does the work of both.
Names extremeInOnnx(const Node& n, OnnxEmitter& out) {
  const bool largest = n.op == &prim::maximum;
  Expr x = n[0];
  if (out.opset() < 12 || x.dtype() != DType::Float || !isBound(n[1])) {
    return {out.node(largest ? "Max" : "Min", {n[0], n[1]})};
  }
  // A bound that is left out would be the largest finite number.
  Expr low = largest ? n[1] : scalar(-kPlusInfinity, x.dtype());
  const Expr high = largest ? scalar(kPlusInfinity, x.dtype()) : n[1];
  if (!largest && x.is(prim::maximum) && isBound(x.node()[1]) &&
      x.node()[1].number() <= high.number()) {
    low = x.node()[1];
    x = x.node()[0];
  }
  return {out.node("Clip", {x, low, high})};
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
    .legalise = widenIntegers,
    .onnx = [](const Node& n, OnnxEmitter& out) -> Names { return {shiftingNode(out, "Add", n)}; },
    .aten = atenAs<"aten::add.Tensor">,
    .takesComplex = true,
};

const Primitive prim::subtract = {
    .name = "subtract",
    .elementwise = true,
    .infer = inferBroadcast,
    .fold = foldSubtract,
    .gradient = [](const Node&, size_t i, Expr g) { return i == 0 ? g : -g; },
    .legalise = widenIntegers,
    .onnx = subtractInOnnx,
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
    .legalise = widenIntegers,
    .onnx = [](const Node& n, OnnxEmitter& out) -> Names { return {scalingNode(out, "Mul", n)}; },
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
    .legalise = legaliseIntegerDivision,
    .onnx = divideInOnnx,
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
    .legalise = widenIntegers,
    .onnx = onnxAs<"Neg">,
    .aten = atenAs<"aten::neg">,
    .takesComplex = true,
};

const Primitive prim::remainder = {
    .name = "remainder",
    .elementwise = true,
    .infer = inferBroadcast,
    .fold = foldRemainder,
    .legalise = [](const Node& n, const Target& target) -> Exprs {
      if (target.opset >= 10 && !target.portable) return legaliseIntegerDivision(n, target);
      return {withSignOfDivisor(oge::fmod(n[0], n[1]), n[1])};
    },
    .onnx = onnxAs<"Mod">,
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
    .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
      out.needOpset(10);
      return {out.node("Mod", {n[0], n[1]}, {{"fmod", 1}})};
    },
    .aten = atenAs<"aten::fmod.Tensor">,
};

const Primitive prim::pow = {
    .name = "pow",
    .elementwise = true,
    .infer = inferBroadcast,
    .fold = foldPow,
    .gradient = powGradient,
    .legalise = legalisePow,
    .onnx = onnxAs<"Pow">,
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
    .legalise = legaliseExtreme,
    .onnx = extremeInOnnx,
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
    .legalise = legaliseExtreme,
    .onnx = extremeInOnnx,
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
