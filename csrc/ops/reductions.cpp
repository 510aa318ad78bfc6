// Sums, extremes and moments over axes, and their running forms.
#include <algorithm>
#include <numbers>

#include "ops/families.h"
#include "ops/formulas.h"

namespace oge {
namespace {

using namespace formulas;

using Reducer = Expr (*)(Expr x, const Ints& axes, bool keep);

Expr reduce(Reducer reduction, Expr x, const Call& c) {
  return reduction(x, reducedAxes(c, x), c.flag("keepdim"));
}

/// `self` in the dtype that a sum or a product of it has.
Expr accumulated(const Call& c) {
  const Expr x = c["self"];
  const DType plain = isInexact(x.dtype()) ? x.dtype() : DType::Int64;
  return cast(x, c.dtype("dtype", c.has("out") ? c["out"].dtype() : plain));
}

Rule accumulating(Reducer reduction) {
  return [reduction](const Call& c) {
    const Expr x = accumulated(c);
    return cast(reduce(reduction, x, c), x.dtype());
  };
}

Expr nanSum(Expr x, const Ints& axes, bool keep) { return sum(masked(x, ~isNan(x)), axes, keep); }

Expr nanMean(Expr x, const Ints& axes, bool keep) {
  return nanSum(x, axes, keep) / sum(~isNan(x), axes, keep);
}

/// any or all. Unlike other reductions, they take an empty list of axes literally.
Rule logical(Reducer reduction) {
  return [reduction](const Call& c) {
    const Expr x = cast(c["self"], DType::Bool);
    const Expr result = c.has("dim") && c.list("dim").empty() ? x : reduce(reduction, x, c);
    return cast(result, c["self"].dtype() == DType::UInt8 ? DType::UInt8 : DType::Bool);
  };
}

Expr positionOfExtreme(const Call& c, bool largest, bool keep) {
  const Expr x = c["self"];
  const auto find = largest ? argmax : argmin;
  if (c.has("dim") && x.rank() > 0) return find(x, c.integer("dim"), keep);
  return reshape(find(flatten(x), 0, false), Shape(keep ? x.rank() : 0, 1));
}

/// torch.max or torch.min. Along an axis, the first of equals gets the whole gradient.
Rule extreme(bool largest) {
  return [largest](const Call& c) -> Results {
    const Expr x = c["self"];
    if (c.has("other")) return largest ? maximum(x, c["other"]) : minimum(x, c["other"]);
    if (!c.has("dim")) return reduce(largest ? amax : amin, x, c);
    const Expr index = positionOfExtreme(c, largest, true);
    if (x.rank() == 0) return Exprs{x, index};
    const int64_t axis = c.integer("dim");
    return Exprs{dropAxes(gatherElements(x, axis, index), {axis}, c.flag("keepdim")),
                 dropAxes(index, {axis}, c.flag("keepdim"))};
  };
}

/// PyTorch sums the squares of float32 numbers in float64. This power of two, one for each result,
/// keeps them within float32 instead. It is 1 for all but huge or tiny numbers.
Expr scaleForSquares(Expr x, const Ints& axes) {
  if (partOf(x.dtype()) == DType::Double) return scalar(1, DType::Double);
  const Expr total = roughSum(abs(x), axes, true);
  const auto power = [](double value) { return scalar(value, DType::Float); };
  return where(total > 1e15, power(0x1p-72), where(total < 1e-9, power(0x1p76), power(1)));
}

/// The variance, or with `root` the standard deviation, and the mean.
Exprs spreadAndMean(Expr x, const Ints& axes, Expr correction, bool root) {
  const Expr freedom = cast(maximum(countOver(x, axes) - correction, 0), partOf(x.dtype()));
  const Expr scale = scaleForSquares(stopGradient(x), axes), y = x * scale;
  const Expr centre = mean(y, axes, true);
  const Expr variance = sum(squaredMagnitude(y - centre), axes, true) / freedom;
  const Expr spread = (root ? sqrt(variance) : variance / scale) / scale;
  // The deviations sum to 0, so nothing needs to flow through the mean.
  const auto gradient = [axes, root](const Exprs& in, Expr result, Expr g) {
    const Expr deviation = in[0] - mean(in[0], axes, true);
    if (root) g = masked(g / (2 * result), ne(result, 0));
    return Exprs{(in[1].number() == 0 ? abs(deviation) : deviation) * (g * (2 / in[1])), Expr()};
  };
  return {withGradient(spread, {x, freedom}, gradient), centre / scale};
}

Rule moments(bool root, bool withMean) {
  return [=](const Call& c) {
    const Expr x = widened(c["self"]);
    const Ints axes = reducedAxes(c, x);
    const Expr correction = c.has("correction") ? c["correction"] : Expr(c.integer("unbiased", 1));
    Exprs results = spreadAndMean(x, axes, correction, root);
    if (!withMean) results.pop_back();
    for (Expr& result : results) {
      result = cast(dropAxes(result, axes, c.flag("keepdim")),
                    result.dtype() == x.dtype() ? c["self"].dtype() : result.dtype());
    }
    return results;
  };
}

Expr runningLogSumExp(Expr x, int64_t axis) {
  return scan(x, axis, -kInfinity, [](Expr a, Expr b) {
    // Unlike that of logaddexp, this gradient is finite at -inf to any order.
    return withGradient(logAddExp(a, b), {a, b}, [](const Exprs& in, Expr, Expr g) {
      const Expr lead = masked(in[0] - in[1], ~(isInf(in[0]) & eq(in[0], in[1])));
      return Exprs{g * sigmoid(lead), g * sigmoid(-lead)};
    });
  });
}

/// cummax or cummin: the last of equals wins.
Rule runningExtreme(bool largest) {
  return [largest](const Call& c) {
    const Expr x = c["self"];
    if (x.rank() == 0) return Exprs{x, zeros({}, DType::Int64)};
    const int64_t axis = wrapAxis(c.integer("dim"), x.rank());
    const Expr plain = stopGradient(x);
    using Limits = std::numeric_limits<int64_t>;
    const Expr best =
        isFloating(x.dtype())
            ? scan(plain, axis, largest ? -kInfinity : kInfinity, largest ? maximum : minimum)
            : scan(cast(plain, DType::Int64), axis, largest ? Limits::min() : Limits::max(),
                   largest ? maximum : minimum);
    const Expr positions = alongAxis(iota(x.size(axis)), axis, x.rank());
    const Expr index = scan(masked(positions, eq(plain, best) | isNan(plain)), axis, 0, maximum);
    return Exprs{gatherElements(x, axis, index), index};
  };
}

}  // namespace

void addReductions(OpTable& ops) {
  ops.add("sum", accumulating(sum));
  ops.add("mean", accumulating(mean));
  ops.add("prod", accumulating(productOver));
  ops.add("sum_to_size", [](const Call& c) { return sumTo(accumulated(c), c.list("size")); });
  ops.add("nansum", accumulating(nanSum));
  ops.add("nanmean", accumulating(nanMean));
  ops.add({"logsumexp", "special_logsumexp"},
          realFunction([](Expr x, const Call& c) { return reduce(logSumExp, x, c); }));
  ops.add("count_nonzero",
          [](const Call& c) { return reduce(sum, cast(ne(c["self"], 0), DType::Int64), c); });
  ops.add({"any", "_is_any_true"}, logical(any));
  ops.add({"all", "_is_all_true"}, logical(all));

  ops.add("amax", [](const Call& c) { return reduce(amax, c["self"], c); });
  ops.add("amin", [](const Call& c) { return reduce(amin, c["self"], c); });
  ops.add("aminmax", [](const Call& c) {
    return Exprs{reduce(amin, c["self"], c), reduce(amax, c["self"], c)};
  });
  ops.add("max", extreme(true));
  ops.add("min", extreme(false));
  ops.add("argmax", [](const Call& c) { return positionOfExtreme(c, true, c.flag("keepdim")); });
  ops.add("argmin", [](const Call& c) { return positionOfExtreme(c, false, c.flag("keepdim")); });

  ops.add("var", moments(/*root=*/false, /*withMean=*/false));
  ops.add("std", moments(/*root=*/true, /*withMean=*/false));
  ops.add("var_mean", moments(/*root=*/false, /*withMean=*/true));
  ops.add("std_mean", moments(/*root=*/true, /*withMean=*/true));

  ops.add("cumsum", [](const Call& c) {
    const Expr x = accumulated(c);
    return x.rank() == 0 ? x : cast(cumsum(x, c.integer("dim")), x.dtype());
  });
  ops.add("cumprod",
          [](const Call& c) { return alongDim(accumulated(c), c.integer("dim"), runningProduct); });
  ops.add("logcumsumexp", realFunction([](Expr x, const Call& c) {
            return alongDim(x, c.integer("dim"), runningLogSumExp);
          }));
  ops.add("cummax", runningExtreme(true));
  ops.add("cummin", runningExtreme(false));
}

}  // namespace oge
