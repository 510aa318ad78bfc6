// Normalisation layers. Half-precision inputs are computed in float, as PyTorch does.
#include "primitives/normalisation.h"

#include "ops/families.h"
#include "ops/spatial.h"

namespace oge {
namespace {

/// An argument with one value for each channel, shaped and typed to go with x.
Expr perChannel(const Call& c, const char* key, Expr x) {
  return c.has(key) ? alongAxis(cast(c[key], x.dtype()), 1, x.rank()) : Expr{};
}

Expr affine(Expr x, Expr weight, Expr bias) {
  if (weight) x = x * cast(weight, x.dtype());
  return bias ? x + cast(bias, x.dtype()) : x;
}

/// The output of a layer with a weight and a bias for each channel.
Expr channelAffine(const Call& c, Expr x) {
  return cast(affine(x, perChannel(c, "weight", x), perChannel(c, "bias", x)), c["input"].dtype());
}

/// A mean or an rstd as the native operators return it.
Expr statistic(const Call& c, Expr value, const Shape& shape) {
  const Expr like = c.has("weight") ? c["weight"] : c["input"];
  const Expr result = cast(reshape(value, shape), like.dtype());
  return c.name == "aten::native_group_norm" ? result : stopGradient(result);
}

/// Updates the running statistics with those of x over `axes`, averaged over any batch axis left.
void updateStatistics(const Call& c, Expr x, const Ints& axes) {
  const auto update = [&](const char* key, Expr seen) {
    if (!c.has(key)) return;
    const Expr average = reshape(mean(stopGradient(seen), Ints{0}), c[key].shape());
    c.write(key, cast(c[key], x.dtype()) * (1 - c["momentum"]) + average * c["momentum"]);
  };
  const Expr count = cast(countOver(x, axes), x.dtype());
  update("running_mean", mean(x, axes, true));
  update("running_var", varianceOver(x, axes) * (count / (count - 1)));
}

/// One product and one sum, which runtimes fold into a convolution before them.
Expr withRunningStatistics(const Call& c) {
  const Expr x = inWorkingPrecision(c["input"]);
  const Expr centre = stopGradient(perChannel(c, "running_mean", x));
  const Expr rstd = 1 / sqrt(stopGradient(perChannel(c, "running_var", x)) + c["eps"]);
  const Expr weight = perChannel(c, "weight", x);
  const Expr scale = affine(rstd, weight, {});
  const Expr shift = affine(-centre, scale, perChannel(c, "bias", x));
  // The weight's gradient centres x before it sums, or a large mean would cancel its digits.
  const auto gradient = [](const Exprs& in, Expr /*result*/, Expr g) -> Exprs {
    const Shape& channels = in[3].shape();
    const Expr forWeight = in[1] ? sumTo(g * (in[0] - in[3]), channels) * in[4] : Expr{};
    return {g * affine(in[4], in[1], {}), forWeight, in[2] ? sumTo(g, channels) : Expr{}, {}, {}};
  };
  const Exprs inputs{x, weight, perChannel(c, "bias", x), centre, rstd};
  return cast(withGradient(x * scale + shift, inputs, gradient), c["input"].dtype());
}

Exprs batchNorm(const Call& c, bool training) {
  if (!training) {
    // Some schemas say that these are written. They are still not where the results go.
    for (const char* key : {"running_mean", "running_var"}) {
      if (c.argument(key).written) c.write(key, c[key]);
    }
    const Expr none = statistic(c, zeros({Expr(0)}, DType::Float), {Expr(0)});
    return {withRunningStatistics(c), none, none};
  }
  const Expr x = inWorkingPrecision(c["input"]);
  Ints axes = spatialAxes(x);
  axes.insert(axes.begin(), 0);
  const Standardised y = standardise(x, axes, c.number("eps"));
  updateStatistics(c, x, axes);
  return {channelAffine(c, y.value), statistic(c, mean(x, axes, true), {x.size(1)}),
          statistic(c, y.rstd, {x.size(1)})};
}

Expr instanceNorm(const Call& c) {
  if (!c.flag("use_input_stats")) return withRunningStatistics(c);
  const Expr x = flatten(inWorkingPrecision(c["input"]), 2);
  updateStatistics(c, x, {2});
  return channelAffine(c, reshape(standardise(x, {2}, c.number("eps")).value, c["input"].shape()));
}

Exprs groupNorm(const Call& c, Expr groups) {
  const Expr x = inWorkingPrecision(c["input"]);
  const Expr size = divideSizes(x.size(1), groups) * numel(spatialSizes(x));
  const Expr rows = reshape(x, {x.size(0), groups, size});
  const Standardised y = standardise(rows, {2}, c.number("eps"));
  return {channelAffine(c, reshape(y.value, x.shape())),
          statistic(c, mean(rows, {2}, true), {x.size(0), groups}),
          statistic(c, y.rstd, {x.size(0), groups})};
}

/// The trailing axes that normalized_shape names.
Ints normalisedAxes(const Call& c) {
  Ints axes = allAxes(c["input"]);
  axes.erase(axes.begin(), axes.end() - std::ssize(c.list("normalized_shape")));
  return axes;
}

Exprs layerNorm(const Call& c) {
  const Expr x = inWorkingPrecision(c["input"]);
  const Ints axes = normalisedAxes(c);
  const Standardised y = standardise(flatten(x, axes.front()), {axes.front()}, c.number("eps"));
  const Expr centre = mean(x, axes, true);
  return {cast(affine(reshape(y.value, x.shape()), c["weight"], c["bias"]), c["input"].dtype()),
          statistic(c, centre, centre.shape()), statistic(c, y.rstd, centre.shape())};
}

Exprs rmsNorm(const Call& c) {
  const Expr x = inWorkingPrecision(c["input"]);
  const Expr eps = c.has("eps") ? c["eps"] : Expr(epsilonOf(x.dtype()));
  const Expr scale = 1 / sqrt(mean(square(x), normalisedAxes(c), true) + eps);
  return {cast(affine(x * scale, c["weight"], {}), c["input"].dtype()), stopGradient(scale)};
}

}  // namespace

void addNormalisation(OpTable& ops) {
  ops.add("batch_norm", [](const Call& c) { return batchNorm(c, c.flag("training")).front(); });
  ops.add({"native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"},
          [](const Call& c) { return batchNorm(c, c.flag("training")); });
  ops.add({"_batch_norm_with_update", "_batch_norm_no_update"}, [](const Call& c) {
    Exprs results = batchNorm(c, c.name == "aten::_batch_norm_with_update");
    results.push_back(zeros({Expr(0)}, DType::UInt8));  // cuDNN's workspace.
    return results;
  });
  ops.add("instance_norm", instanceNorm);

  ops.add("group_norm", [](const Call& c) { return groupNorm(c, c["num_groups"]).front(); });
  ops.add("native_group_norm", [](const Call& c) { return groupNorm(c, c["group"]); });
  ops.add("layer_norm", [](const Call& c) { return layerNorm(c).front(); });
  ops.add("native_layer_norm", layerNorm);
  ops.add("rms_norm", [](const Call& c) { return rmsNorm(c).front(); });
  ops.add("_fused_rms_norm", rmsNorm);
}

}  // namespace oge
