// Comparisons, logical operators and selection.
#include <cmath>

#include "primitives/all.h"
#include "primitives/nodes.h"
#include "primitives/promotion.h"
#include "primitives/rules.h"

namespace oge {
namespace {

Exprs known(const Node& n, bool truth) {
  return {full(broadcastOperands(n.inputs), truth, DType::Bool)};
}

template <class Compare>
Exprs foldComparison(const Node& n, Compare compare) {
  if (isFloating(n[0].dtype())) {
    const auto a = n[0].number(), b = n[1].number();
    return a && b ? known(n, compare(*a, *b)) : Exprs{};
  }
  if (n[0] == n[1]) return known(n, compare(0, 0));
  const auto a = n[0].integer(), b = n[1].integer();
  return a && b ? known(n, compare(*a, *b)) : Exprs{};
}

bool onUnknownSizes(const Node& n) {
  if (!isSizeLike(n[0]) || !isSizeLike(n[1]) || (n[0].integer() && n[1].integer())) return false;
  // Proofs take the ends of int64 to be out of reach.
  const auto mayReach = [](Expr x, Expr bound) {
    return mayBeExtreme(x) && std::abs(bound.number().value_or(0)) > 0x1p62;
  };
  return !mayWrap(n[0]) && !mayWrap(n[1]) && !mayReach(n[0], n[1]) && !mayReach(n[1], n[0]);
}

bool provablyAbove(Expr a, Expr b) { return provablyAtLeast(a, b) && provablyDifferent(a, b); }

Exprs foldEqual(const Node& n) {
  if (onUnknownSizes(n) && provablyDifferent(n[0], n[1])) return known(n, false);
  return foldComparison(n, std::equal_to<>());
}

Exprs foldLess(const Node& n) {
  if (onUnknownSizes(n) && provablyAtLeast(n[0], n[1])) return known(n, false);
  if (onUnknownSizes(n) && provablyAbove(n[1], n[0])) return known(n, true);
  return foldComparison(n, std::less<>());
}

Exprs foldLessEqual(const Node& n) {
  if (onUnknownSizes(n) && provablyAtLeast(n[1], n[0])) return known(n, true);
  if (onUnknownSizes(n) && provablyAbove(n[0], n[1])) return known(n, false);
  return foldComparison(n, std::less_equal<>());
}

/// `deciding` is the value of one operand that settles the result.
Exprs foldConnective(const Node& n, bool deciding) {
  if (n[0] == n[1]) return {n[0]};
  for (size_t i = 0; i < 2; ++i) {
    if (!n[i].integer()) continue;
    if (isAll(n[i], deciding ? 1 : 0)) return known(n, deciding);
    return {expand(n[1 - i], broadcastOperands(n.inputs))};
  }
  return {};
}

Exprs foldWhere(const Node& n) {
  const auto condition = n[0].integer();
  if (n[1] == n[2]) return {expand(n[1], broadcastOperands(n.inputs))};
  if (condition && !n[*condition != 0 ? 2 : 1].active()) {
    return {expand(n[*condition != 0 ? 1 : 2], broadcastOperands(n.inputs))};
  }
  if (n[0].is(prim::logical_not)) return {emit(prim::where, {n[0].node()[0], n[2], n[1]})};
  return {};
}

}  // namespace

const Primitive prim::equal = {
    .name = "equal",
    .elementwise = true,
    .infer = inferPredicate,
    .fold = foldEqual,
    .aten = atenAs<"aten::eq.Tensor">,
    .ofComplex = [](const Node& n) -> Exprs {
      return {eq(oge::real(n[0]), oge::real(n[1])) & eq(oge::imag(n[0]), oge::imag(n[1]))};
    },
};

const Primitive prim::less = {
    .name = "less",
    .elementwise = true,
    .infer = inferPredicate,
    .fold = foldLess,
    .aten = atenAs<"aten::lt.Tensor">,
};

const Primitive prim::less_equal = {
    .name = "less_equal",
    .elementwise = true,
    .infer = inferPredicate,
    .fold = foldLessEqual,
    .aten = atenAs<"aten::le.Tensor">,
};

const Primitive prim::logical_and = {
    .name = "logical_and",
    .elementwise = true,
    .infer = inferPredicate,
    .fold = [](const Node& n) { return foldConnective(n, false); },
    .aten = atenAs<"aten::logical_and">,
};

const Primitive prim::logical_or = {
    .name = "logical_or",
    .elementwise = true,
    .infer = inferPredicate,
    .fold = [](const Node& n) { return foldConnective(n, true); },
    .aten = atenAs<"aten::logical_or">,
};

const Primitive prim::logical_not = {
    .name = "logical_not",
    .elementwise = true,
    .infer = inferPredicate,
    .fold = [](const Node& n) -> Exprs {
      if (n[0].is(logical_not)) return {n[0].node()[0]};
      return foldUnary(n, nullptr, [](int64_t x) { return 1 - x; });
    },
    .aten = atenAs<"aten::logical_not">,
};

const Primitive prim::is_nan = {
    .name = "is_nan",
    .elementwise = true,
    .infer = inferPredicate,
    .fold = [](const Node& n) -> Exprs {
      if (!isFloating(n[0].dtype())) return known(n, false);
      const auto value = n[0].number();
      return value ? known(n, std::isnan(*value)) : Exprs{};
    },
    .aten = atenAs<"aten::isnan">,
    .ofComplex = [](const Node& n) -> Exprs {
      return {isNan(oge::real(n[0])) | isNan(oge::imag(n[0]))};
    },
};

const Primitive prim::where = {
    .name = "where",
    .elementwise = true,
    .infer = inferBroadcast,
    .fold = foldWhere,
    .gradient = [](const Node& n, size_t i, Expr g) { return masked(g, i == 1 ? n[0] : ~n[0]); },
    .aten = atenAs<"aten::where.self">,
    .takesComplex = true,
};

Expr where(Expr condition, Expr a, Expr b) {
  const bool weak = condition.weak() && a.weak() && b.weak();
  DType dtype = resultType({a, b});
  if (dtype == DType::Bool) return (condition & a) | (~condition & b);
  if (!weak && a.weak() && b.weak()) dtype = defaultTypeOf(dtype);
  return emit(prim::where, {cast(condition, DType::Bool), cast(a, dtype), cast(b, dtype)})
      .asWeak(weak);
}

Expr masked(Expr x, Expr keep) { return where(keep, x, false); }

Expr eq(Expr a, Expr b) { return applyPromoted(prim::equal, {a, b}); }
Expr ne(Expr a, Expr b) { return ~eq(a, b); }
Expr operator<(Expr a, Expr b) { return applyPromoted(prim::less, {a, b}); }
Expr operator<=(Expr a, Expr b) { return applyPromoted(prim::less_equal, {a, b}); }
Expr operator>(Expr a, Expr b) { return b < a; }
Expr operator>=(Expr a, Expr b) { return b <= a; }

Expr operator&(Expr a, Expr b) { return applyIn(DType::Bool, prim::logical_and, {a, b}); }
Expr operator|(Expr a, Expr b) { return applyIn(DType::Bool, prim::logical_or, {a, b}); }
Expr operator^(Expr a, Expr b) { return (a | b) & ~(a & b); }
Expr operator~(Expr x) { return applyIn(DType::Bool, prim::logical_not, {x}); }

Expr isNan(Expr x) { return applyPromoted(prim::is_nan, {x}); }

Expr isInf(Expr x) {
  if (isComplex(x.dtype())) return isInf(real(x)) | isInf(imag(x));
  return isFloating(x.dtype()) ? abs(x) > largestOf(x.dtype()) : isNan(x);
}

}  // namespace oge
