// Tensors made from sizes and numbers, conversions and copies. Devices and layouts are ignored.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "ops/families.h"
#include "ops/positions.h"

namespace oge {
namespace {

DType floatUnlessGiven(const Call& c) { return c.dtype("dtype", Builder::current().defaultFloat); }

Expr fill(const Shape& shape, Expr value, DType dtype) {
  return expand(cast(withRank(value, 0), dtype), shape);
}

/// The factory itself, its `new_` form and its `_like` form.
void addFilled(OpTable& ops, const std::string& name, std::optional<int64_t> fixed) {
  const auto value = [fixed](const Call& c) { return fixed ? Expr(*fixed) : c["fill_value"]; };
  ops.add(name, [=](const Call& c) {
    const DType dtype =
        fixed ? floatUnlessGiven(c) : c.dtype("dtype", defaultTypeOf(value(c).dtype()));
    return fill(asSizes(c.list("size")), value(c), dtype);
  });
  ops.add("new_" + name, [=](const Call& c) {
    return fill(asSizes(c.list("size")), value(c), c.dtype("dtype", c["self"].dtype()));
  });
  ops.add(name + "_like", [=](const Call& c) {
    return fill(c["self"].shape(), value(c), c.dtype("dtype", c["self"].dtype()));
  });
}

/// start, start + step, ...: worked out in 64 bits, and then rounded.
Expr progression(Expr start, Expr step, Expr count, DType dtype) {
  const bool exact = !isFloating(dtype) || !isFloating(resultType({start, step}));
  const DType wide = exact ? DType::Int64 : DType::Double;
  return cast(cast(iota(count), wide) * cast(step, wide) + cast(start, wide), dtype);
}

Expr stepsBetween(Expr start, Expr end, Expr step) {
  return (cast(end, DType::Double) - cast(start, DType::Double)) / cast(step, DType::Double);
}

Expr arange(const Call& c) {
  const Expr start = c.has("start") ? c["start"] : 0, end = c["end"];
  const Expr step = c.has("step") ? c["step"] : 1;
  const bool whole = !isFloating(resultType({start, end, step}));
  Expr count;
  if (!whole) {
    count = asSize(ceil(stepsBetween(start, end, step)));
  } else if (provablyAtLeast(asSize(step), 0)) {
    count = divideSizes(asSize(end) - asSize(start) + asSize(step) - 1, asSize(step));
  } else {
    count = -divideSizes(asSize(start) - asSize(end), asSize(step));
  }
  const DType dtype = whole ? c.dtype("dtype", DType::Int64) : floatUnlessGiven(c);
  return progression(start, step, largerSize(count, 0), dtype);
}

/// Counts from whichever end is nearer, so that both ends are exact.
Expr linspace(const Call& c, DType endsType, DType dtype) {
  const Expr steps = asSize(c["steps"]);
  const Expr start = cast(cast(stopGradient(c["start"]), endsType), dtype);
  const Expr end = cast(cast(stopGradient(c["end"]), endsType), dtype);
  const Expr step = (end - start) / cast(largerSize(steps - 1, 1), dtype);
  const Expr i = iota(steps);
  return where(i < largerSize(divideSizes(steps, 2), 1), start + step * cast(i, dtype),
               end - step * cast(steps - 1 - i, dtype));
}

Expr triangleIndices(const Call& c, bool lower) {
  const Expr rows = asSize(c["row"]), columns = asSize(c["col"]), offset = asSize(c["offset"]);
  const Expr diagonals = diagonalNumbers(rows, columns);
  Expr positions = nonzero(flatten(lower ? diagonals <= offset : diagonals >= offset));
  if (const auto fixed = staticSizes({rows, columns, offset})) {
    const int64_t height = (*fixed)[0], width = (*fixed)[1], shift = (*fixed)[2];
    int64_t count = 0;
    for (int64_t row = 0; row < height; ++row) {
      count += std::clamp<int64_t>(lower ? row + shift + 1 : width - row - shift, 0, width);
    }
    positions = reshape(positions, {Expr(count)});
  }
  return cast(stack(unravel(positions, {rows, columns}), 0), c.dtype("dtype", DType::Int64));
}

/// A window function, given as a function of the phase, which runs from 0 to 1.
void addWindow(OpTable& ops, const char* name, Expr (*shape)(const Call&, Expr)) {
  ops.add(name, [shape](const Call& c) {
    const Expr length = asSize(c["window_length"]);
    const Expr period = largerSize(c.integer("periodic", 1) != 0 ? length : length - 1, 1);
    const DType dtype = floatUnlessGiven(c), wide = promote(dtype, DType::Float);
    const Expr phase = cast(iota(length), wide) / cast(period, wide);
    return cast(where(eq(length, 1), 1, shape(c, phase)), dtype);
  });
}

void addWindows(OpTable& ops) {
  static constexpr double kTurn = 2 * std::numbers::pi;
  addWindow(ops, "hann_window", [](const Call&, Expr t) { return 0.5 - 0.5 * cos(kTurn * t); });
  addWindow(ops, "hamming_window", [](const Call& c, Expr t) {
    return c.number("alpha", 0.54) - c.number("beta", 0.46) * cos(kTurn * t);
  });
  addWindow(ops, "blackman_window", [](const Call&, Expr t) {
    return 0.42 - 0.5 * cos(kTurn * t) + 0.08 * cos(2 * kTurn * t);
  });
  addWindow(ops, "bartlett_window", [](const Call&, Expr t) { return 1 - abs(2 * t - 1); });
}

void addConversions(OpTable& ops) {
  ops.add({"clone", "contiguous", "alias", "lift", "lift_fresh", "cpu", "cuda", "pin_memory",
           "_pin_memory", "_lazy_clone", "to_dense"},
          [](const Call& c) { return c.at(0); });
  ops.add({"to", "_to_copy", "type_as"}, [](const Call& c) {
    const Expr model = c.has("other") ? c["other"] : c["self"];
    return cast(c["self"], c.dtype("dtype", model.dtype()));
  });
  ops.add("copy", [](const Call& c) {
    const Expr x = c["self"];
    return expand(cast(withRank(c.at(1), x.rank()), x.dtype()), x.shape());
  });
  ops.add("fill",
          [](const Call& c) { return fill(c["self"].shape(), c["value"], c["self"].dtype()); });
  ops.add("zero", [](const Call& c) { return zerosLike(c["self"]); });
}

}  // namespace

void addFactories(OpTable& ops) {
  addFilled(ops, "zeros", 0);
  addFilled(ops, "empty", 0);
  addFilled(ops, "ones", 1);
  addFilled(ops, "full", std::nullopt);
  ops.add({"empty_strided", "empty_permuted", "_efficientzerotensor"},
          [](const Call& c) { return zeros(asSizes(c.list("size")), floatUnlessGiven(c)); });
  ops.add("new_empty_strided", [](const Call& c) {
    return zeros(asSizes(c.list("size")), c.dtype("dtype", c["self"].dtype()));
  });
  ops.add("scalar_tensor", [](const Call& c) { return cast(c["s"], floatUnlessGiven(c)); });
  ops.add("_shape_as_tensor", [](const Call& c) {
    const Shape& shape = c["self"].shape();
    return shape.empty() ? integerVector({}) : cast(stack(shape, 0), DType::Int64);
  });

  ops.add("arange", arange);
  ops.add("_dim_arange", [](const Call& c) { return iota(c["like"].size(c.integer("dim"))); });
  ops.add("range", [](const Call& c) {
    const Expr step = c.has("step") ? c["step"] : 1;
    const Expr count = asSize(stepsBetween(c["start"], c["end"], step) + 1);
    return progression(c["start"], step, count, floatUnlessGiven(c));
  });
  ops.add("linspace", [](const Call& c) {
    const DType dtype =
        c.dtype("dtype", defaultTypeOf(promote(resultType({c["start"], c["end"]}), DType::Float)));
    const DType wide = isInexact(dtype) ? promote(dtype, DType::Float) : DType::Double;
    return cast(linspace(c, dtype, wide), dtype);
  });
  ops.add("logspace", [](const Call& c) {
    const DType dtype = floatUnlessGiven(c);
    return cast(pow(c["base"], linspace(c, dtype, DType::Double)), dtype);
  });
  ops.add("eye", [](const Call& c) {
    const Expr rows = asSize(c["n"]), columns = c.has("m") ? asSize(c["m"]) : rows;
    return cast(eq(unsqueeze(iota(rows), 1), iota(columns)), floatUnlessGiven(c));
  });
  ops.add("tril_indices", [](const Call& c) { return triangleIndices(c, true); });
  ops.add("triu_indices", [](const Call& c) { return triangleIndices(c, false); });
  ops.add("one_hot", [](const Call& c) {
    const Expr x = c["self"];
    Expr classes = asSize(c["num_classes"]);
    if (classes == -1) classes = asSize(amax(x, allAxes(x))) + 1;
    const Expr valid = within(x, classes, Negative::Fails, "a class is out of range");
    return cast(eq(unsqueeze(valid, -1), iota(classes)), DType::Int64);
  });

  addWindows(ops);
  addConversions(ops);
}

}  // namespace oge
