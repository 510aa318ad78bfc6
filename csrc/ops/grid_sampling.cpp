// grid_sample and affine_grid. A grid's last axis holds x, y and z: the spatial axes in reverse.
#include "ops/families.h"
#include "ops/spatial.h"
#include "primitives/resizing.h"

namespace oge {
namespace {

enum Interpolation : uint8_t { kLinear, kNearest, kCubic };
enum Outside : uint8_t { kZeros, kBorder, kReflection };

/// A pixel to read for each point. An undefined weight is 1.
struct Corner {
  Expr position;
  Expr inside;
  Expr weight;
};

/// Brings a coordinate into the image as the padding mode says. No gradient passes on the border.
Expr folded(const Call& c, Expr place, Expr size) {
  const int64_t outside = c.integer("padding_mode");
  if (outside == kZeros) return place;
  const Expr last = size - 1;
  if (outside == kReflection) {
    const double low = c.flag("align_corners") ? 0 : -0.5;
    const Expr span = c.flag("align_corners") ? maximum(last, 1) : size;
    const Expr distance = abs(place - low);
    const Expr rest = distance - floor(distance / (2 * span)) * (2 * span);
    place = where(rest > span, 2 * span - rest, rest) + low;
  }
  return where(place > 0, where(place < last, place, last), 0);
}

/// The pixels that each point reads along one axis, given its coordinate in [-1, 1].
std::vector<Corner> cornersAlong(const Call& c, Expr coordinate, Expr pixels) {
  const Expr size = cast(pixels, coordinate.dtype());
  const auto corner = [&](Expr place, Expr weight) {
    const Expr inside = (place >= 0) & (place < size);
    return Corner{cast(where(inside, place, 0), DType::Int64), inside, weight};
  };
  Expr place = c.flag("align_corners") ? (coordinate + 1) * ((size - 1) / 2)
                                       : (coordinate + 1) * (size / 2) - 0.5;
  const int64_t interpolation = c.integer("interpolation_mode");
  if (interpolation != kCubic) place = folded(c, place, size);
  if (interpolation == kNearest) return {corner(round(place), {})};

  const Expr left = floor(stopGradient(place));
  const Expr fraction = place - left;
  if (interpolation == kLinear) return {corner(left, 1 - fraction), corner(left + 1, fraction)};
  std::vector<Corner> corners;
  for (const Expr weight : cubicWeights(fraction)) {
    corners.push_back(corner(folded(c, left + (std::ssize(corners) - 1), size), weight));
  }
  return corners;
}

Expr gridSample(const Call& c) {
  const Expr x = inWorkingPrecision(c["input"]);
  const Shape sizes = spatialSizes(x);
  const Expr grid = flatten(inWorkingPrecision(c["grid"]), 1, -2);  // (batch, points, axes)

  // Positions count the pixels of the whole batch, after which a row of zeros stands for outside.
  std::vector<Corner> corners{{unsqueeze(iota(x.size(0)), 1), true, {}}};
  for (size_t a = 0; a < sizes.size(); ++a) {
    std::vector<Corner> joined;
    for (const Corner& next : cornersAlong(c, select(grid, 2, sizes.size() - 1 - a), sizes[a])) {
      for (const Corner& outer : corners) {
        joined.push_back({outer.position * sizes[a] + next.position, outer.inside & next.inside,
                          outer.weight ? outer.weight * next.weight : next.weight});
      }
    }
    corners = std::move(joined);
  }
  const Expr pixels = flatten(toPixelRows(x), 0, 1);
  const Expr rows = pad(pixels, 0, 0, 1);
  Expr total;
  for (const Corner& corner : corners) {
    Expr term = gather(rows, 0, where(corner.inside, corner.position, pixels.size(0)));
    if (corner.weight) term = term * unsqueeze(corner.weight, 2);
    total = total ? total + term : term;
  }
  const Shape& shape = c["grid"].shape();
  return cast(fromPixelRows(total, Shape(shape.begin() + 1, shape.end() - 1)), c["input"].dtype());
}

Expr affineGrid(const Call& c) {
  const Expr theta = inWorkingPrecision(c["theta"]);
  const Exprs size = c.list("size");
  const Shape sizes(size.begin() + 2, size.end());
  Exprs columns;
  for (size_t a = sizes.size(); a-- > 0;) {
    const Expr span = c.flag("align_corners") ? largerSize(sizes[a] - 1, 1) : sizes[a];
    const Expr centres = cast(iota(sizes[a]) * 2 + (1 - sizes[a]), theta.dtype()) / span;
    columns.push_back(
        expand(alongAxis(centres, static_cast<int64_t>(a), std::ssize(sizes)), sizes));
  }
  columns.push_back(full(sizes, 1, theta.dtype()));
  const Expr points = flatten(stack(columns, -1), 0, -2);
  return cast(unflatten(matmul(points, transpose(theta)), 1, sizes), c["theta"].dtype());
}

}  // namespace

void addGridSampling(OpTable& ops) {
  ops.add({"grid_sampler", "grid_sampler_2d", "grid_sampler_3d"}, gridSample);
  ops.add("affine_grid_generator", affineGrid);
}

}  // namespace oge
