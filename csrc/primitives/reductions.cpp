#include <numeric>

#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

Shape reducedShape(const Node& n) {
  Shape shape = n[0].shape();
  for (const int64_t axis : axesOf(n)) shape[axis] = 1;
  return shape;
}

Types inferReduced(const Node& n) { return {{n[0].dtype(), reducedShape(n)}}; }
Types inferPosition(const Node& n) { return {{DType::Int64, reducedShape(n)}}; }

/// An axis of size 1 needs no reducing, and runtimes are slow at it.
Exprs foldUnitAxes(const Node& n) {
  Ints axes = n.integers("axes");
  if (std::erase_if(axes, [&](int64_t axis) { return isAll(n[0].size(axis), 1); }) == 0) return {};
  Attributes attributes = n.attributes;
  attributes["axes"] = axes;
  return {axes.empty() ? n[0] : emit(*n.op, {n[0]}, std::move(attributes))};
}

/// Sorted and without repeats. A scalar has none, though PyTorch lets it name 0 and -1.
Ints wrapAxes(Expr x, Ints axes) {
  if (x.rank() == 0) return {};
  for (int64_t& axis : axes) axis = wrapAxis(axis, x.rank());
  std::sort(axes.begin(), axes.end());
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  return axes;
}

Expr withoutAxes(Expr x, const Ints& ascending) {
  Shape shape = x.shape();
  for (size_t i = ascending.size(); i-- > 0;) shape.erase(shape.begin() + ascending[i]);
  return reshape(x, shape);
}

Expr reduce(const Primitive& op, Expr x, const Ints& given, bool keep, Attributes attributes = {}) {
  const Ints axes = wrapAxes(x, given);
  if (axes.empty()) return x.asWeak(false);
  attributes["axes"] = axes;
  const Expr kept = emit(op, {x}, std::move(attributes));
  return keep ? kept : withoutAxes(kept, axes);
}

Expr position(const Primitive& op, Expr x, int64_t axis, bool keep) {
  if (x.rank() == 0) return integerScalar(0);
  if (x.dtype() == DType::Bool) x = cast(x, DType::Int32);
  const Expr kept = emit(op, {x}, {{"axis", wrapAxis(axis, x.rank())}});
  return keep ? kept : squeeze(kept, axis);
}

Expr counted(Expr x) { return x.dtype() == DType::Bool ? cast(x, DType::Int64) : x; }

/// The product of the other elements. Zeros are kept out of the quotient, and come back as factors
/// where up to two of them matter to a higher derivative.
Expr prodGradient(const Node& n, size_t, Expr g) {
  const Ints& axes = n.integers("axes");
  const auto sumOfOthers = [&](Expr x) { return sum(x, axes, true) - x; };
  const Expr isZero = eq(n[0], 0);
  const Expr safe = where(isZero, 1, n[0]), zero = masked(n[0], isZero);
  const Expr count = sumOfOthers(cast(isZero, DType::Float));
  const Expr single = sumOfOthers(zero), pair = (square(single) - sumOfOthers(square(zero))) * 0.5;
  const Expr factor =
      where(eq(count, 0), 1, where(eq(count, 1), single, masked(pair, eq(count, 2))));
  return g * (prod(safe, axes, true) / safe * factor);
}

Expr extremeGradient(const Node& n, size_t, Expr g) {
  const Expr chosen = cast(eq(n[0], n.result()), g.dtype());
  return g / sum(chosen, n.integers("axes"), true) * chosen;
}

template <Spelling Overload>
AtenValues extremeInAten(const Node& n, AtenEmitter& out) {
  return out.call(Overload.text, {n[0], n.integers("axes"), true});
}

template <Spelling Overload>
AtenValues positionInAten(const Node& n, AtenEmitter& out) {
  return out.call(Overload.text, {n[0], n.integer("axis"), true});
}

template <Spelling Overload>
AtenValues alongAxisInAten(const Node& n, AtenEmitter& out) {
  return out.call(Overload.text, {n[0], n.integer("axis")});
}

AtenValues prodInAten(const Node& n, AtenEmitter& out) {
  AtenValues result{out.tensor(n[0])};
  for (const int64_t axis : n.integers("axes")) {
    result = out.call("aten::prod.dim_int", {result[0], axis, true, n[0].dtype()});
  }
  return result;
}

AtenValues cumsumInAten(const Node& n, AtenEmitter& out) {
  const int64_t axis = n.integer("axis");
  const auto ordered = [&](AtenValue x) {
    return n.integer("reverse") != 0 ? out.call("aten::flip", {x, Ints{axis}})[0] : x;
  };
  return {ordered(out.call("aten::cumsum", {ordered(out.tensor(n[0])), axis, n[0].dtype()})[0])};
}

Expr normalise(const Primitive& op, Expr x, int64_t axis) {
  if (x.rank() == 0) return squeeze(normalise(op, unsqueeze(x, 0), 0), 0);
  return emit(op, {toFloating(x)}, {{"axis", wrapAxis(axis, x.rank())}});
}

}  // namespace

const Primitive prim::sum = {
    .name = "sum",
    .infer = inferReduced,
    .fold = foldUnitAxes,
    .gradient = [](const Node& n, size_t, Expr g) { return oge::expand(g, n[0].shape()); },
    .batch = batchAlongAxes,
    .aten =
        [](const Node& n, AtenEmitter& out) {
          return out.call("aten::sum.dim_IntList", {n[0], n.integers("axes"), true, n[0].dtype()});
        },
    .takesComplex = true,
};

const Primitive prim::prod = {
    .name = "prod",
    .infer = inferReduced,
    .fold = foldUnitAxes,
    .gradient = prodGradient,
    .batch = batchAlongAxes,
    .aten = prodInAten,
};

const Primitive prim::amax = {
    .name = "amax",
    .infer = inferReduced,
    .fold = foldUnitAxes,
    .gradient = extremeGradient,
    .batch = batchAlongAxes,
    .aten = extremeInAten<"aten::amax">,
};

const Primitive prim::amin = {
    .name = "amin",
    .infer = inferReduced,
    .fold = foldUnitAxes,
    .gradient = extremeGradient,
    .batch = batchAlongAxes,
    .aten = extremeInAten<"aten::amin">,
};

const Primitive prim::argmax = {
    .name = "argmax",
    .infer = inferPosition,
    .batch = batchAlongAxes,
    .aten = positionInAten<"aten::argmax">,
};

const Primitive prim::argmin = {
    .name = "argmin",
    .infer = inferPosition,
    .batch = batchAlongAxes,
    .aten = positionInAten<"aten::argmin">,
};

const Primitive prim::cumsum = {
    .name = "cumsum",
    .infer = inferSame,
    .gradient = [](const Node& n, size_t,
                   Expr g) { return oge::cumsum(g, n.integer("axis"), n.integer("reverse") == 0); },
    .batch = batchAlongAxes,
    .aten = cumsumInAten,
    .takesComplex = true,
};

const Primitive prim::softmax = {
    .name = "softmax",
    .infer = inferSame,
    .gradient = [](const Node& n, size_t,
                   Expr g) { return (g - oge::sum(g * n.result(), axesOf(n), true)) * n.result(); },
    .batch = batchAlongAxes,
    .aten = alongAxisInAten<"aten::softmax.int">,
};

const Primitive prim::log_softmax = {
    .name = "log_softmax",
    .infer = inferSame,
    .gradient = [](const Node& n, size_t,
                   Expr g) { return g - oge::exp(n.result()) * oge::sum(g, axesOf(n), true); },
    .batch = batchAlongAxes,
    .aten = alongAxisInAten<"aten::log_softmax.int">,
};

Ints allAxes(Expr x) {
  Ints axes(x.shape().size());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Expr countOver(Expr x, const Ints& axes) {
  Expr count = 1;
  for (const int64_t axis : wrapAxes(x, axes)) count = count * x.size(axis);
  return count.asWeak();
}

Expr sum(Expr x, const Ints& axes, bool keep) { return reduce(prim::sum, counted(x), axes, keep); }

Expr roughSum(Expr x, const Ints& axes, bool keep) {
  return reduce(prim::sum, x, axes, keep, {{"rough", 1}});
}

Expr mean(Expr x, const Ints& axes, bool keep) {
  // The sum may overflow half precision where the mean does not.
  if (isReducedFloat(x.dtype())) return cast(mean(cast(x, DType::Float), axes, keep), x.dtype());
  return sum(x, axes, keep) / countOver(x, axes);
}

Expr prod(Expr x, const Ints& axes, bool keep) {
  return reduce(prim::prod, counted(x), axes, keep);
}
Expr amax(Expr x, const Ints& axes, bool keep) { return reduce(prim::amax, x, axes, keep); }
Expr amin(Expr x, const Ints& axes, bool keep) { return reduce(prim::amin, x, axes, keep); }

Expr any(Expr x, const Ints& axes, bool keep) {
  // A sum of ones may round, but never to zero, and runtimes sum floats the fastest.
  return roughSum(cast(cast(x, DType::Bool), DType::Float), axes, keep) > 0;
}

Expr all(Expr x, const Ints& axes, bool keep) { return ~any(~x, axes, keep); }
Expr argmax(Expr x, int64_t axis, bool keep) { return position(prim::argmax, x, axis, keep); }
Expr argmin(Expr x, int64_t axis, bool keep) { return position(prim::argmin, x, axis, keep); }

Expr cumsum(Expr x, int64_t axis, bool reverse) {
  if (x.rank() == 0) return counted(x);
  return emit(prim::cumsum, {counted(x)},
              {{"axis", wrapAxis(axis, x.rank())}, {"reverse", static_cast<int64_t>(reverse)}});
}

Expr softmax(Expr x, int64_t axis) { return normalise(prim::softmax, x, axis); }
Expr logSoftmax(Expr x, int64_t axis) { return normalise(prim::log_softmax, x, axis); }

Expr sumTo(Expr x, const Shape& shape) {
  if (x.shape() == shape) return x;
  const int64_t added = x.rank() - static_cast<int64_t>(shape.size());
  expect(added >= 0, "a gradient has a lower rank than its tensor");
  Shape split;
  Ints certain, uncertain;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Expr have = x.size(axis), want = axis < added ? Expr(1) : shape[axis - added];
    if (isAll(want, 1)) {
      certain.push_back(axis);
      split.push_back(want);
    } else if (have == want || isAll(have, 1) || provablyDifferent(want, 1)) {
      split.push_back(have);
    } else {
      // Only run time can tell. The axis becomes [copies, want], of which one is 1.
      const Expr copies = where(eq(want, 1), have, 1);
      uncertain.push_back(std::ssize(split));
      split.insert(split.end(), {copies, want});
    }
  }
  return reshape(sum(reshape(sum(x, certain, true), split), uncertain, true), shape);
}

}  // namespace oge
