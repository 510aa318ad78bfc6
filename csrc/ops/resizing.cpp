// torch.nn.functional.interpolate. Every mode is separable: one resampling for each axis.
#include "primitives/resizing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "ops/families.h"
#include "ops/spatial.h"

namespace oge {
namespace {

/// A .vec overload takes sizes or factors. The others take sizes, and then maybe a factor an axis.
std::vector<Rescaling> rescalingsOf(const Call& c, DType dtype) {
  const Shape sizes = spatialSizes(c.at(0));
  const Exprs outputs = c.list("output_size");
  Exprs factors = c.list("scale_factors");
  if (factors.empty()) {
    constexpr std::array kNames{"scales_d", "scales_h", "scales_w"};
    for (size_t a = 0; a < sizes.size(); ++a) {
      const Expr factor = c[sizes.size() == 1 ? "scales" : kNames.at(3 - sizes.size() + a)];
      factors.push_back(factor && factor.number().value_or(1) > 0 ? factor : Expr{});
    }
  }
  std::vector<Rescaling> axes;
  for (size_t a = 0; a < sizes.size(); ++a) {
    const double factor = factors[a] ? factors[a].number().value_or(0) : 0;
    const bool whole = factor >= 1 && factor == std::floor(factor);
    const Expr multiple = sizes[a] * static_cast<int64_t>(factor);
    Expr to = whole ? multiple : Expr{};
    if (!outputs.empty()) to = outputs.at(outputs.size() == 1 ? 0 : a);
    if (!to) to = cast(cast(sizes[a], DType::Double) * factors[a], DType::Int64).asWeak();
    const bool isRatio = whole && to == multiple;
    axes.push_back({sizes[a], to, dtype, c.flag("align_corners"), isRatio ? Expr{} : factors[a]});
  }
  return axes;
}

/// The whole number of times that nearest resizing repeats each pixel, or 0 if there is none.
int64_t repetitions(const Rescaling& axis) {
  const int64_t times = divideSizes(axis.to, axis.from).integer().value_or(0);
  if (axis.factor || times < 1 || axis.from * times != axis.to) return 0;
  // A step that rounds down would start some runs a pixel late.
  const auto exact = static_cast<double>(times);
  return static_cast<float>(1 / exact) * exact >= 1 ? times : 0;
}

Expr nearestPositions(const Rescaling& axis, bool exact) {
  const Expr outputs = cast(iota(axis.to), axis.dtype);
  const Expr place = cast((exact ? outputs + 0.5 : outputs) * axis.step(), DType::Float);
  return minimum(cast(place, DType::Int64), axis.from - 1);
}

/// Some of PyTorch's kernels ignore the factor on an axis that keeps or doubles its size.
Expr shortcutPositions(const Rescaling& axis) {
  const Expr positions =
      nearestPositions({axis.from, axis.to, DType::Float, false, axis.factor}, false);
  if (!axis.factor) return positions;
  const Expr regular = eq(axis.to, axis.from) | eq(axis.to, 2 * axis.from);
  return where(regular, truncDivide(iota(axis.to) * axis.from, axis.to), positions);
}

/// Reads x at `forward`. PyTorch's backward pass rounds in its own way, and writes at `backward`.
Expr pick(Expr x, int64_t axis, Expr forward, Expr backward) {
  const auto again = [axis](const Exprs& in, Expr /*result*/, Expr g) -> Exprs {
    return {pick(g, axis, in[1], in[2]), {}, {}};
  };
  const auto spread = [axis, again](const Exprs& in, Expr /*result*/, Expr g) -> Exprs {
    const Expr sums = resampleAdjoint(g, axis, {unsqueeze(in[2], 1), {}}, in[0].size(axis));
    return {withGradient(sums, {g, in[1], in[2]}, again), {}, {}};
  };
  return withGradient(gather(x, axis, forward), {x, forward, backward}, spread);
}

Expr nearest(const Call& c, bool exact) {
  Expr x = c.at(0);
  const std::vector<Rescaling> axes = rescalingsOf(c, promote(x.dtype(), DType::Float));
  Ints times;
  Expr girth = 0;
  for (const Rescaling& axis : axes) {
    times.push_back(repetitions(axis));
    girth = girth + axis.to;
  }
  if (std::ranges::count(times, 0) == 0) return enlarge(x, times);
  // Those kernels serve the backward pass, and small outputs of two or three dimensions.
  const Expr small = axes.size() == 1 ? Expr(false) : girth <= 128;
  for (size_t a = 0; a < axes.size(); ++a) {
    const Rescaling single{axes[a].from, axes[a].to, DType::Float, false, axes[a].factor};
    const Expr backward = exact ? nearestPositions(single, true) : shortcutPositions(axes[a]);
    const Expr forward = where(small, backward, nearestPositions(axes[a], exact));
    x = pick(x, imageAxis(a), forward, backward);
  }
  return x;
}

Taps cubicTaps(const Rescaling& axis) {
  const Expr place = axis.coordinates();
  const Expr second = minimum(floor(place), cast(axis.from - 1, axis.dtype));
  const Expr positions = unsqueeze(cast(second, DType::Int64), 1) + integerVector({-1, 0, 1, 2});
  return {clamp(positions, 0, axis.from - 1), stack(cubicWeights(minimum(place - second, 1)), 1)};
}

/// A filter, of the distance in pixels, which is 0 from `radius` on.
struct Filter {
  double radius = 0;
  Expr (*weight)(Expr distance) = nullptr;
};

Expr sincOf(Expr x) {
  const Expr angle = maximum(x, 1e-20) * std::numbers::pi;
  return sin(angle) / angle;
}

constexpr Filter kTriangle{1, [](Expr d) { return 1 - d; }};
constexpr Filter kCubic{2,
                        [](Expr d) { return where(d < 1, cubicNear(d, -0.5), cubicFar(d, -0.5)); }};
constexpr Filter kLanczos{3, [](Expr d) { return sincOf(d) * sincOf(d / 3); }};

/// Shrinking widens the filter. Pixels outside the image are left out of the average.
Taps antialiasedTaps(const Rescaling& axis, const Filter& filter) {
  // PyTorch copies an axis whose size stays, whatever the factor.
  const Expr step = where(eq(axis.from, axis.to), 1, axis.step());
  const Expr width = maximum(step, 1);
  const Expr reach = width * filter.radius;
  const Expr centre = unsqueeze((cast(iota(axis.to), axis.dtype) + 0.5) * step, 1);
  const Expr count = cast(ceil(reach), DType::Int64).asWeak() * 2 + 1;
  const Expr positions = cast(relu(centre - reach + 0.5), DType::Int64) + iota(count);
  const Expr distance = abs(cast(positions, axis.dtype) + 0.5 - centre) / width;
  const Expr weights =
      masked(filter.weight(distance), (distance < filter.radius) & (positions < axis.from));
  const Expr total = sum(weights, {1}, true);
  return {minimum(positions, axis.from - 1), weights / where(eq(total, 0), 1, total)};
}

Expr floatingImage(const Call& c) {
  if (!isFloating(c.at(0).dtype())) {
    refuse("PyTorch rounds integer images in fixed point", "Convert the image to float first.");
  }
  return inWorkingPrecision(c.at(0));
}

Expr resizeWith(const Call& c, const std::function<Taps(const Rescaling&)>& tapsOf) {
  Expr x = floatingImage(c);
  const std::vector<Rescaling> axes = rescalingsOf(c, x.dtype());
  for (size_t a = axes.size(); a-- > 0;) {
    if (axes[a].factor || axes[a].from != axes[a].to)
      x = resample(x, imageAxis(a), tapsOf(axes[a]));
  }
  return cast(x, c.at(0).dtype());
}

Expr linear(const Call& c) {
  const Expr x = floatingImage(c);
  const std::vector<Rescaling> axes = rescalingsOf(c, x.dtype());
  if (axes.size() != 2 || axes[0].factor || axes[1].factor) {
    return resizeWith(c, &Rescaling::linearTaps);
  }
  return cast(bilinear(x, {axes[0].to, axes[1].to}, c.flag("align_corners")), c.at(0).dtype());
}

Rule antialiased(const Filter& filter) {
  return [filter](const Call& c) {
    return resizeWith(c, [&](const Rescaling& axis) { return antialiasedTaps(axis, filter); });
  };
}

}  // namespace

void addResizing(OpTable& ops) {
  ops.add({"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"},
          [](const Call& c) { return nearest(c, false); });
  ops.add({"_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"},
          [](const Call& c) { return nearest(c, true); });
  ops.add({"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"}, linear);
  ops.add("upsample_bicubic2d", [](const Call& c) { return resizeWith(c, cubicTaps); });
  ops.add("_upsample_bilinear2d_aa", antialiased(kTriangle));
  ops.add("_upsample_bicubic2d_aa", antialiased(kCubic));
  ops.add("_upsample_lanczos2d_aa", antialiased(kLanczos));
}

}  // namespace oge
