// Fake quantisation, for quantisation-aware training. The steps are those of PyTorch's kernels,
// since another rounding would give another level.
#include "ops/families.h"
#include "ops/formulas.h"
#include "ops/positions.h"

namespace oge {
namespace {

using namespace formulas;

/// The levels from `low` to `high`, where level q stands for (q - zero) * scale.
struct Grid {
  Expr scale, zero, low, high;

  Expr steps(Expr x) const { return x * cast(1 / cast(scale, DType::Float), x.dtype()); }
  Expr holds(Expr level) const { return (level >= low) & (level <= high); }
  /// NaN becomes the lowest.
  Expr nearest(Expr level) const { return where(level >= low, minimum(level, high), low); }
};

/// With one scale and one zero point, or with one of each for each channel along `axis`.
Grid gridOf(const Call& c, Expr x, Expr scale, Expr zero, std::optional<int64_t> axis) {
  const auto shaped = [&](Expr y) {
    y = cast(cast(stopGradient(y), DType::Float), x.dtype());
    return axis ? alongAxis(y, *axis, x.rank()) : reshape(y, {});
  };
  return {shaped(scale), shaped(zero), c["quant_min"], c["quant_max"]};
}

std::optional<int64_t> channelAxis(const Call& c) {
  return c.has("axis") ? std::optional(axisOf(c, "axis", c["self"])) : std::nullopt;
}

/// The nearest value on the grid, and the mask of the elements through which the gradient passes.
Exprs onGrid(Expr x, const Grid& grid, bool zeroIsWhole = true) {
  const Expr steps = grid.steps(x);
  const Expr level = zeroIsWhole ? grid.zero + round(steps) : round(grid.zero + steps);
  const Expr inside = grid.holds(level), y = (grid.nearest(level) - grid.zero) * grid.scale;
  const auto gradient = [](const Exprs& in, Expr, Expr g) -> Exprs {
    return {g * cast(in[1], g.dtype()), {}};
  };
  return {withGradient(y, {x, inside}, gradient), inside};
}

Exprs fakeQuantise(const Call& c) {
  const Expr x = widened(c["self"]), zero = c["zero_point"];
  const bool zeroIsWhole = !c.has("axis") || !isFloating(zero.dtype());
  const Exprs both = onGrid(x, gridOf(c, x, c["scale"], zero, channelAxis(c)), zeroIsWhole);
  return {cast(both[0], c["self"].dtype()), both[1]};
}

/// The scale and the zero point have gradients too, as in learned step size quantisation.
Expr learnable(const Call& c) {
  const Expr x = widened(c["self"]), low = c["quant_min"], high = c["quant_max"];
  const auto axis = channelAxis(c);
  const auto shaped = [&](Expr y) { return axis ? alongAxis(y, *axis, x.rank()) : reshape(y, {}); };
  const Expr zero = stopGradient(c["zero_point"]);
  const Grid grid = gridOf(c, x, c["scale"], clamp(round(zero), low, high), axis);
  // With one zero point, PyTorch's backward rounds it in another way than its forward.
  const Expr zeroForGradient = axis ? grid.zero : shaped(trunc(clamp(zero + 0.5, low, high)));
  const auto gradient = [factor = c.number("grad_factor")](const Exprs& in, Expr, Expr g) -> Exprs {
    const Grid own{stopGradient(in[1]), in[3], in[4], in[5]};
    const Expr steps = own.steps(stopGradient(in[0])), level = round(own.zero + steps);
    const Expr inside = own.holds(level);
    const Expr slope = own.nearest(level) - own.zero - masked(steps, inside);
    return {masked(g, inside),
            g * slope * factor,
            masked(-g * own.scale * factor, ~inside),
            {},
            {},
            {}};
  };
  const Exprs inputs{x, shaped(c["scale"]), shaped(c["zero_point"]), zeroForGradient, low, high};
  return cast(withGradient(onGrid(x, grid)[0], inputs, gradient), c["self"].dtype());
}

/// The scale and the zero point of a grid that holds [least, most] and 0.
Exprs gridFor(const Call& c, Expr least, Expr most) {
  constexpr double kSmallestScale = 6.1e-5F;
  const int64_t low = c.integer("quant_min"), high = c.integer("quant_max");
  const auto wide = [](Expr x) { return cast(x, DType::Double); };
  const auto narrow = [](Expr x) { return cast(x, DType::Float); };
  Expr isCentred = false;
  if (c.flag("symmetric_quant")) {
    const int64_t above = (high - low) / 2, below = -above - 1;
    const Expr step = wide(maximum(abs(least / below), abs(most / above)));
    isCentred = (least < 0) & (most > 0);
    least = where(isCentred, narrow(step * below), least);
    most = where(isCentred, narrow(step * above), most);
  }
  least = wide(minimum(least, 0));
  const Expr exact = (wide(maximum(most, 0)) - least) / (high - low);
  const Expr scale = where(isInf(1 / narrow(exact)), 0.1, exact);
  const Expr zero = where(isCentred, static_cast<double>(low + high) / 2, low - least / scale);
  return {narrow(maximum(scale, kSmallestScale)), round(clamp(zero, low, high))};
}

/// Updates a moving average of the input's range, fits a grid to that, and quantises.
Exprs observeAndQuantise(const Call& c) {
  const Expr x = widened(c["self"]);
  const auto axis =
      c.flag("per_row_fake_quant") ? std::optional(axisOf(c, "ch_axis", x)) : std::nullopt;
  if (axis && c["running_min"].size(0) != x.size(*axis)) {
    refuse("its observer does not have a range for each channel yet",
           "Call the model once before the export.");
  }
  const auto isOn = [&](const char* key) { return ne(reshape(c[key], {}), 0); };
  const auto update = [&](const char* key, const char* when, Expr value) {
    const Expr next =
        where(isOn(when), cast(reshape(value, c[key].shape()), c[key].dtype()), c[key]);
    c.write(key, next);
    return next;
  };
  Ints others = allAxes(x);
  if (axis) std::erase(others, *axis);
  const auto average = [&](const char* key, Expr seen) {
    const Expr old = c[key], now = reshape(stopGradient(seen), old.shape());
    return update(key, "observer_on",
                  where(isInf(old), now, old + c["averaging_const"] * (now - old)));
  };
  const Expr least = average("running_min", amin(x, others));
  const Exprs fitted = gridFor(c, least, average("running_max", amax(x, others)));
  const Expr scale = update("scale", "fake_quant_on", fitted[0]);
  const Expr zero = update("zero_point", "fake_quant_on", fitted[1]);
  const Exprs both = onGrid(x, gridOf(c, x, scale, zero, axis));
  return {cast(where(isOn("fake_quant_on"), both[0], x), c["self"].dtype()),
          both[1] | ~isOn("fake_quant_on")};
}

}  // namespace

void addQuantisation(OpTable& ops) {
  ops.add({"fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"},
          [](const Call& c) { return fakeQuantise(c).front(); });
  ops.add(
      {"fake_quantize_per_tensor_affine_cachemask", "fake_quantize_per_channel_affine_cachemask"},
      fakeQuantise);
  ops.add(
      {"_fake_quantize_learnable_per_tensor_affine", "_fake_quantize_learnable_per_channel_affine"},
      learnable);
  ops.add("fused_moving_avg_obs_fake_quant",
          [](const Call& c) { return observeAndQuantise(c).front(); });
  ops.add("_fused_moving_avg_obs_fq_helper", observeAndQuantise);
}

}  // namespace oge
