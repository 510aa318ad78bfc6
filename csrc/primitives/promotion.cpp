#include "primitives/promotion.h"

#include <array>
#include <cmath>

#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

int kindOf(DType dtype) {
  if (isInexact(dtype)) return isComplex(dtype) ? 3 : 2;
  return static_cast<int>(isInteger(dtype));
}

Expr castComplex(Expr x, DType dtype) {
  if (dtype == DType::Bool) return real(x) | imag(x);
  const DType part = partOf(dtype);
  return isComplex(dtype) ? complex(cast(real(x), part), cast(imag(x), part))
                          : cast(real(x), dtype);
}

/// Whether `to` holds every value of `from`.
bool isLossless(DType from, DType to) {
  if (from == DType::Bool) return true;
  if (kindOf(from) == kindOf(to)) return promote(from, to) == to;
  return isInteger(from) && isFloating(to) && byteSize(from) < byteSize(to) && !isReducedFloat(to);
}

Expr castConstant(Expr x, DType dtype) {
  const auto value = x.number();
  if (!value) return {};
  if (dtype == DType::Bool) return integerScalar(*value != 0 ? 1 : 0, dtype);
  if (isFloating(dtype)) return scalar(*value, dtype);
  if (!isFloating(x.dtype())) return integerScalar(x.integer().value_or(0), dtype);
  // What becomes of a float out of range is the machine's business.
  if (!(std::abs(*value) < 0x1p63)) return {};
  return integerScalar(static_cast<int64_t>(*value), dtype);
}

Exprs foldCast(const Node& node) {
  const Expr x = node[0];
  const DType dtype = dtypeAttribute(node);
  if (x.dtype() == dtype) return {x};
  if (const Expr value = castConstant(x, dtype)) return {expand(value, x.shape())};
  if (x.is(prim::cast) && isLossless(x.node()[0].dtype(), x.dtype())) {
    return {cast(x.node()[0], dtype)};
  }
  return {};
}

}  // namespace

const Primitive prim::cast = {
    .name = "cast",
    .elementwise = true,
    .infer = [](const Node& n) -> Types {
      return {{dtypeAttribute(n), n[0].shape()}};
    },
    .fold = foldCast,
    .gradient = [](const Node& n, size_t, Expr g) { return oge::cast(g, n[0].dtype()); },
    .aten =
        [](const Node& n, AtenEmitter& out) {
          return out.call("aten::to.dtype", {n[0], dtypeAttribute(n)});
        },
};

DType defaultTypeOf(DType number) {
  const DType usual = Builder::current().defaultFloat;
  if (isComplex(number)) return complexOf(usual);
  return isFloating(number) ? usual : number;
}

DType resultType(const Exprs& operands) {
  // Tensors with axes, tensors without, and numbers. A later class counts only with a higher kind.
  std::array<std::optional<DType>, 3> classes;
  for (const Expr x : operands) {
    if (!x) continue;
    auto& dtype = classes[x.weak() ? 2 : static_cast<size_t>(x.rank() == 0)];
    dtype = promote(dtype.value_or(x.dtype()), x.dtype());
  }
  if (classes[0] || classes[1]) classes[2] = defaultTypeOf(classes[2].value_or(DType::Bool));
  DType result = DType::Bool;
  for (const auto& dtype : classes) {
    if (!dtype || kindOf(*dtype) <= kindOf(result)) continue;
    result = isFloating(result) ? complexOf(result) : *dtype;
  }
  return result;
}

Expr cast(Expr x, DType dtype) {
  if (x.dtype() == dtype) return x.asWeak(false);
  if (isComplex(x.dtype()) || isComplex(dtype)) return castComplex(x, dtype).asWeak(false);
  return emit(prim::cast, {x}, {{"dtype", static_cast<int64_t>(dtype)}}).asWeak(false);
}

Expr toFloating(Expr x) {
  if (isInexact(x.dtype())) return x;
  return x.weak() ? cast(x, DType::Double).asWeak() : cast(x, Builder::current().defaultFloat);
}

Expr applyIn(DType dtype, const Primitive& op, const Exprs& operands) {
  Exprs inputs;
  inputs.reserve(operands.size());
  bool weak = true;
  for (const Expr x : operands) {
    expect(static_cast<bool>(x), "an operand is missing");
    weak = weak && x.weak();
    inputs.push_back(cast(x, dtype));
  }
  return emit(op, std::move(inputs)).asWeak(weak);
}

Expr applyPromoted(const Primitive& op, const Exprs& operands) {
  return applyIn(resultType(operands), op, operands);
}

}  // namespace oge
