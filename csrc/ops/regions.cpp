// torchvision's operators on boxes.
#include "ops/families.h"
#include "ops/formulas.h"
#include "ops/positions.h"
#include "primitives/window.h"

namespace oge {
namespace {

using namespace formulas;

/// For each box and bin along one axis: [boxes, bins, taps].
struct Taps {
  Expr pixels, weights;
};

/// A bin is the mean of some samples, each of which lies between two pixels.
Taps tapsOf(const Call& c, Expr start, Expr end, Expr bins, Expr size) {
  const DType dtype = start.dtype();
  const bool aligned = c.flag("aligned");
  start = start * c["spatial_scale"] - (aligned ? 0.5 : 0.0);
  const Expr extent = end * c["spatial_scale"] - (aligned ? 0.5 : 0.0) - start;
  const Expr width = (aligned ? extent : maximum(extent, 1)) / bins;
  const int64_t ratio = c.integer("sampling_ratio");
  const Expr samples = ratio > 0 ? scalar(static_cast<double>(ratio), dtype) : ceil(width);
  const Expr most = ratio > 0 ? ratio : asSize(amax(pad(flatten(samples), 0, 0, 1, 1), {0}));

  const Expr sample = cast(iota(most), dtype), count = maximum(samples, 1);
  const Expr at =
      start + unsqueeze(cast(iota(bins), dtype), 1) * width + (sample + 0.5) * width / count;
  const Expr share = masked(1 / count, (sample < samples) & (at >= -1) & (at <= size));
  const Expr inside = clamp(masked(at, ~isNan(at)), 0, size - 1), low = floor(inside);
  const Expr beyond = inside - low, pixel = cast(low, DType::Int64);
  return {concat({pixel, minimum(pixel + 1, size - 1)}, -1),
          concat({share * (1 - beyond), share * beyond}, -1)};
}

Expr roiAlign(const Call& c) {
  const Expr x = c["input"], boxes = widened(stopGradient(c["rois"])), count = boxes.size(0);
  const auto column = [&](int64_t i) { return reshape(select(boxes, 1, i), {count, 1, 1}); };
  const Expr height = asSize(c["pooled_height"]), width = asSize(c["pooled_width"]);
  const Taps down = tapsOf(c, column(2), column(4), height, x.size(2));
  const Taps across = tapsOf(c, column(1), column(3), width, x.size(3));

  // [boxes, height, width, taps down * taps across]
  const auto ofRows = [](Expr taps) { return unsqueeze(unsqueeze(taps, 2), 4); };
  const auto ofColumns = [](Expr taps) { return unsqueeze(unsqueeze(taps, 1), 3); };
  const Expr image = within(cast(column(0), DType::Int64), x.size(0), Negative::Fails);
  const Expr pixels =
      flatten(ofRows(image * x.size(2) + down.pixels) * x.size(3) + ofColumns(across.pixels), 3, 4);
  const Expr weights = flatten(ofRows(down.weights) * ofColumns(across.weights), 3, 4);
  const Expr read = gather(flatten(toPixelRows(widened(x)), 0, 1), 0, pixels);
  return cast(moveAxis(squeeze(matmul(unsqueeze(weights, 3), read), 3), 3, 1), x.dtype());
}

/// Greedily, the best box that is left, until none is. Memory grows only with the number of boxes.
Expr suppressOverlaps(const Call& c) {
  const Expr scores = stopGradient(c["scores"]), count = scores.size(0);
  const Expr order = topIndices(scores, 0, count, true);
  const Expr corners = transpose(gather(stopGradient(c["dets"]), 0, order));
  const auto areaOf = [](Expr extents) { return select(extents, 0, 0) * select(extents, 0, 1); };
  const Expr low = slice(corners, 0, 0, 2), high = slice(corners, 0, 2, 2),
             areas = areaOf(high - low);
  const auto step = [&](Expr, const Exprs& carried) {
    const Expr best = argmax(carried[0], 0);
    const Expr shared =
        areaOf(relu(minimum(high, slice(high, 1, best, 1)) - maximum(low, slice(low, 1, best, 1))));
    const Expr overlaps = shared / (select(areas, 0, best) + areas - shared) > c["iou_threshold"];
    const Expr left = reshape(carried[0] & ~overlaps & (iota(count) > best), {count});
    return Step{{left}, {best}, any(left, {0})};
  };
  return gather(order, 0, loop(count, {full({count}, true, DType::Bool)}, step, count > 0)[1]);
}

}  // namespace

void addRegions(OpTable& ops) {
  ops.add("torchvision::roi_align", roiAlign);
  ops.add("torchvision::nms", suppressOverlaps);
}

}  // namespace oge
