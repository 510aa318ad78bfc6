// Random numbers, drawn in the graph: PyTorch's distributions, but the runtime's generator. As in
// PyTorch, no gradient reaches a distribution's parameters.
#include <numbers>

#include "ops/families.h"
#include "ops/positions.h"

namespace oge {
namespace {

/// The shape and dtype of a draw: those given, or else those of `self`.
Type drawnType(const Call& c, DType ifNone = Builder::current().defaultFloat) {
  if (c.has("self")) return {c.dtype("dtype", c["self"].dtype()), c["self"].shape()};
  return {c.dtype("dtype", ifNone), asSizes(c.list("size"))};
}

DType drawingDType(DType dtype) { return dtype == DType::Double ? dtype : DType::Float; }

/// A rule that transforms a standard draw, made in float32 at least.
Rule transformed(Expr (*draw)(const Shape&, DType), Expr (*transform)(const Call&, Expr)) {
  return [=](const Call& c) {
    const Type type = drawnType(c);
    return cast(stopGradient(transform(c, draw(type.shape, drawingDType(type.dtype)))), type.dtype);
  };
}

Expr integersBetween(Expr low, Expr high, const Type& type) {
  const Expr span = asSize(high) - asSize(low);
  const Expr drawn = randomUniform(type.shape, DType::Double) * cast(span, DType::Double);
  return cast(minimum(cast(drawn, DType::Int64), span - 1) + asSize(low), type.dtype);
}

/// The bound of random_() without one: past the integers that the dtype holds exactly.
int64_t integerLimit(DType dtype) {
  if (isFloating(dtype)) return static_cast<int64_t>(2 / epsilonOf(dtype)) + 1;
  if (dtype == DType::Bool) return 2;
  if (dtype == DType::Int64) return int64_t{1} << 62;
  return int64_t{1} << (8 * byteSize(dtype) - (dtype == DType::UInt8 ? 0 : 1));
}

/// Exponentially distributed, and never zero.
Expr waitingTime(Expr uniform) { return maximum(-log1p(-uniform), tinyOf(uniform.dtype())); }

Expr multinomial(const Call& c) {
  const DType dtype = drawingDType(c["self"].dtype());
  const Expr weights = cast(stopGradient(c["self"]), dtype), count = asSize(c["num_samples"]);
  if (!c.flag("replacement")) {
    // A race, in which each category arrives at a rate that is its weight.
    const Expr times = waitingTime(randomUniform(weights.shape(), dtype));
    return topIndices(weights / times, -1, count, true);
  }
  const Expr totals = cumsum(weights, -1);
  const Expr total = slice(totals, -1, totals.size(-1) - 1, 1);
  // In (0, total], so that a category without weight is never the first to reach it.
  const Expr drawn = (1 - randomUniform(withSize(weights.shape(), -1, count), dtype)) * total;
  return searchSorted(totals, drawn, false);
}

}  // namespace

void addRandom(OpTable& ops) {
  ops.add({"rand", "rand_like"}, [](const Call& c) {
    const Type type = drawnType(c);
    return randomUniform(type.shape, type.dtype);
  });
  ops.add({"randn", "randn_like"}, [](const Call& c) {
    const Type type = drawnType(c);
    return randomNormal(type.shape, type.dtype);
  });
  ops.add({"randint", "randint_like"}, [](const Call& c) {
    return integersBetween(c.has("low") ? c["low"] : 0, c["high"], drawnType(c, DType::Int64));
  });
  ops.add("random", [](const Call& c) {
    const Expr high = c.has("to") ? c["to"] : integerLimit(c["self"].dtype());
    return integersBetween(c.has("from") ? c["from"] : 0, high, drawnType(c));
  });
  ops.add("randperm", [](const Call& c) {
    const Expr count = asSize(c["n"]);
    const Expr order = topIndices(randomUniform({count}, DType::Float), 0, count, true);
    return cast(order, c.dtype("dtype", DType::Int64));
  });

  ops.add("uniform", transformed(randomUniform, [](const Call& c, Expr u) {
            return c["from"] + u * (c["to"] - c["from"]);
          }));
  ops.add("exponential", transformed(randomUniform, [](const Call& c, Expr u) {
            return waitingTime(u) / c["lambd"];
          }));
  ops.add("geometric", transformed(randomUniform, [](const Call& c, Expr u) {
            return ceil(waitingTime(u) / -log1p(-c["p"]));
          }));
  ops.add("cauchy", transformed(randomUniform, [](const Call& c, Expr u) {
            const Expr angle = std::numbers::pi * (u - 0.5);
            return c["median"] + c["sigma"] * sin(angle) / cos(angle);
          }));
  ops.add("bernoulli", transformed(randomUniform, [](const Call& c, Expr u) {
            return u < (c.has("p") ? c["p"] : c["self"]);
          }));
  ops.add("log_normal", transformed(randomNormal, [](const Call& c, Expr z) {
            return exp(c["mean"] + c["std"] * z);
          }));
  ops.add({"normal", "normal_functional"}, [](const Call& c) {
    const Expr centre = c["mean"], spread = c["std"];
    const Type type = c.has("self") || c.has("size") ? drawnType(c) : typeOf(centre + spread);
    return cast(stopGradient(centre + spread * randomNormal(type.shape, type.dtype)), type.dtype);
  });
  ops.add("multinomial", multinomial);

  ops.refuseAll({"poisson", "binomial"}, "ONNX cannot draw from this distribution");
}

}  // namespace oge
