#include "primitives/pooling.h"

#include <algorithm>

#include "ops/families.h"
#include "ops/positions.h"
#include "ops/spatial.h"
#include "primitives/resizing.h"

namespace oge {
namespace {

/// ceil_mode is more padding at the end: enough for one more window, if that starts in the image.
Window poolingWindow(const Call& c, const Ints& kernel, const Shape& sizes) {
  Window window = windowOf(c, kernel.size());
  if (c.list("stride").empty()) window.stride = kernel;
  if (!c.flag("ceil_mode")) return window;
  for (size_t a = 0; a < kernel.size(); ++a) {
    const int64_t reach = (kernel[a] - 1) * window.dilation[a];
    int64_t& after = window.after[a];
    after = std::min(after + window.stride[a] - 1, reach);
    if (const std::optional<int64_t> size = sizes[a].integer()) {
      const int64_t unread = (*size + window.before[a] + after - reach - 1) % window.stride[a];
      after = std::max<int64_t>(after - unread, 0);
    }
  }
  return window;
}

/// Where the kernel or the stride is dynamic, a table of each axis's windows. Otherwise nothing.
Exprs dynamicWindows(const Call& c, const Shape& sizes) {
  const Shape kernel = sizesPerAxis(c, "kernel_size", sizes.size());
  const Shape stride = c.list("stride").empty() ? kernel : sizesPerAxis(c, "stride", sizes.size());
  if (staticSizes(kernel) && staticSizes(stride)) return {};
  const Window plain = Window::plain(sizes.size());
  if (fixedPerAxis(c, "padding", sizes.size(), 0) != plain.before ||
      fixedPerAxis(c, "dilation", sizes.size(), 1) != plain.dilation ||
      (c.flag("ceil_mode") && kernel != sizes)) {
    refuse("a dynamic kernel size or stride does not go with padding, dilation or ceil_mode",
           "Pad the input first, or use adaptive pooling.");
  }
  Exprs positions;
  for (size_t a = 0; a < sizes.size(); ++a) {
    const Expr outputs = divideSizes(sizes[a] - kernel[a], stride[a]) + 1;
    positions.push_back(unsqueeze(iota(outputs) * stride[a], 1) + iota(kernel[a]));
  }
  return positions;
}

bool coverWholeImage(const Exprs& windows, Expr x) {
  Shape kernel;
  for (const Expr table : windows) kernel.push_back(table.size(1));
  return kernel == spatialSizes(x);
}

Exprs maximaAt(Expr x, Expr indices) { return {readPixels(x, indices), indices}; }

Exprs globalMaxPooling(Expr x) {
  return maximaAt(x, unflatten(unsqueeze(winnerAlongLast(flatten(x, 2)), 2), 2,
                               Shape(spatialSizes(x).size(), 1)));
}

Expr averageOverWindows(const Call& c, Expr x, const Exprs& windows) {
  Expr total = inWorkingPrecision(x);
  Expr count = 1;
  for (size_t a = 0; a < windows.size(); ++a) {
    const int64_t axis = imageAxis(a);
    count = count * windows[a].size(1);
    total = windows[a].size(1) == x.size(axis) ? sum(total, {axis}, true)
                                               : sum(gather(total, axis, windows[a]), {axis + 1});
  }
  return cast(total / (c.has("divisor_override") ? c["divisor_override"] : count), x.dtype());
}

Exprs maxPooling(const Call& c, Expr x) {
  if (const Exprs windows = dynamicWindows(c, spatialSizes(x)); !windows.empty()) {
    return coverWholeImage(windows, x) ? globalMaxPooling(x)
                                       : maximaAt(x, indicesOfMaxima(x, windows));
  }
  const Ints kernel = fixedPerAxis(c, "kernel_size", spatialSizes(x).size());
  const Window window = poolingWindow(c, kernel, spatialSizes(x));
  return {maxPool(x, kernel, window), maxPoolIndices(x, kernel, window)};
}

Expr averagePooling(const Call& c, Expr x) {
  if (const Exprs windows = dynamicWindows(c, spatialSizes(x)); !windows.empty()) {
    return averageOverWindows(c, x, windows);
  }
  const Ints kernel = fixedPerAxis(c, "kernel_size", spatialSizes(x).size());
  const Window window = poolingWindow(c, kernel, spatialSizes(x));
  Expr y = avgPool(x, kernel, window);
  if (c.has("divisor_override")) return y * (numel(toShape(kernel)) / c["divisor_override"]);
  // The padding that ceil_mode adds never counts.
  for (size_t a = 0; a < kernel.size(); ++a) {
    const int64_t counted = c.flag("count_include_pad") ? window.before[a] : 0;
    if (std::max(window.before[a], window.after[a]) <= counted) continue;
    const Expr start = iota(y.size(imageAxis(a))) * window.stride[a] - window.before[a];
    const Expr end = minimum(start + kernel[a], x.size(imageAxis(a)) + counted);
    const Expr count = cast(end - maximum(start, -counted), y.dtype());
    y = y * alongAxis(kernel[a] / count, imageAxis(a), y.rank());
  }
  return y;
}

/// The kernel that tiles the image with adaptive windows, if those are known to be all alike.
std::optional<Ints> tilingKernel(const Shape& sizes, const Shape& outputs) {
  const std::optional<Ints> from = staticSizes(sizes);
  const std::optional<Ints> to = staticSizes(outputs);
  if (!from || !to) return std::nullopt;
  Ints kernel;
  for (size_t a = 0; a < sizes.size(); ++a) {
    if ((*to)[a] == 0 || (*from)[a] % (*to)[a] != 0) return std::nullopt;
    kernel.push_back((*from)[a] / (*to)[a]);
  }
  return kernel;
}

Window tiling(const Ints& kernel) {
  Window window = Window::plain(kernel.size());
  window.stride = kernel;
  return window;
}

/// Window o runs from floor(o * size / outputs) to ceil((o + 1) * size / outputs). A short window
/// repeats its last position, whose weight the repeats share: a weight of 0 would make NaN of an
/// infinity.
Taps adaptiveTaps(Expr size, Expr outputs, DType dtype) {
  const Expr o = unsqueeze(iota(outputs), 1);
  const Expr start = truncDivide(o * size, outputs);
  const Expr end = truncDivide((o + 1) * size + (outputs - 1), outputs);
  const Expr longest = outputs == 1 ? size : divideSizes(size - 1, largerSize(outputs, 1)) + 2;
  const Expr positions = start + iota(longest);
  const Expr repeats = where(positions < end - 1, 1, longest - (end - start) + 1);
  return {minimum(positions, end - 1), 1 / cast((end - start) * repeats, dtype)};
}

Expr adaptiveAveragePooling(const Call& c, Expr x) {
  const Shape sizes = spatialSizes(x);
  const Shape outputs = sizesPerAxis(c, "output_size", sizes.size());
  if (numel(outputs) == 1) return mean(x, spatialAxes(x), true);
  if (const auto kernel = tilingKernel(sizes, outputs)) return avgPool(x, *kernel, tiling(*kernel));
  Expr y = inWorkingPrecision(x);
  for (size_t a = 0; a < sizes.size(); ++a) {
    if (outputs[a] == sizes[a]) continue;
    y = outputs[a] == 1 ? mean(y, {imageAxis(a)}, true)
                        : resample(y, imageAxis(a), adaptiveTaps(sizes[a], outputs[a], y.dtype()));
  }
  return cast(y, x.dtype());
}

Exprs adaptiveMaxPooling(const Call& c, Expr x) {
  const Shape sizes = spatialSizes(x);
  const Shape outputs = sizesPerAxis(c, "output_size", sizes.size());
  if (numel(outputs) == 1) return globalMaxPooling(x);
  if (const auto kernel = tilingKernel(sizes, outputs)) {
    return {maxPool(x, *kernel, tiling(*kernel)), maxPoolIndices(x, *kernel, tiling(*kernel))};
  }
  Exprs positions;
  for (size_t a = 0; a < sizes.size(); ++a) {
    positions.push_back(adaptiveTaps(sizes[a], outputs[a], DType::Float).positions);
  }
  return maximaAt(x, indicesOfMaxima(x, positions));
}

/// (batch, channels, outputs): where each window starts, given a sample in [0, 1) for each channel.
Expr fractionalStarts(Expr sample, Expr last, Expr outputs) {
  const Expr step = cast(last, sample.dtype()) / cast(largerSize(outputs - 1, 1), sample.dtype());
  const Expr o = iota(outputs);
  const Expr starts = cast((cast(o, sample.dtype()) + sample) * step, DType::Int64) -
                      cast(sample * step, DType::Int64);
  return where(eq(o, outputs - 1), last, starts);
}

Exprs fractionalMaxPooling(const Call& c, Expr x) {
  const Shape sizes = spatialSizes(x);
  const Shape kernel = sizesPerAxis(c, "kernel_size", sizes.size());
  const Shape outputs = sizesPerAxis(c, "output_size", sizes.size());
  const Expr samples = slice(stopGradient(c["random_samples"]), 0, 0, x.size(0));
  Expr corners = zeros({x.size(0), x.size(1), 1}, DType::Int64);
  for (size_t a = 0; a < sizes.size(); ++a) {
    // In two dimensions the width's sample comes first.
    const Expr sample = slice(samples, 2, sizes.size() == 2 ? 1 - a : a, 1);
    const Expr starts = fractionalStarts(sample, sizes[a] - kernel[a], outputs[a]);
    corners = flatten(unsqueeze(corners, 3) * sizes[a] + unsqueeze(starts, 2), 2);
  }
  const Exprs taps = windowPositions(Window::plain(sizes.size()), Shape(sizes.size(), 1), kernel);
  const Expr offsets = flatten(joinPositions(taps, sizes));
  const Expr best = winnerAlongLast(readPixels(x, unsqueeze(corners, 3) + offsets));
  return maximaAt(x, unflatten(corners + gather(offsets, 0, best), 2, outputs));
}

Expr maxPoolingBackward(const Call& c, Expr x) {
  const Expr g =
      c["grad_output"].rank() == x.rank() ? c["grad_output"] : unsqueeze(c["grad_output"], 0);
  return addToPixels(g, reshape(c["indices"], g.shape()), spatialSizes(x));
}

Expr maxUnpooling(const Call& c, Expr x) {
  const Shape sizes = sizesPerAxis(c, "output_size", spatialSizes(x).size());
  const Expr values = flatten(x, 2);
  const Expr blank = zeros({x.size(0), x.size(1), numel(sizes)}, x.dtype());
  const Expr indices = within(reshape(c["indices"], values.shape()), numel(sizes), Negative::Fails);
  return unflatten(scatterElements(blank, 2, indices, values, Combine::Replace), 2, sizes);
}

}  // namespace

void addPooling(OpTable& ops) {
  for (size_t axes = 1; axes <= 3; ++axes) {
    const std::string suffix = std::to_string(axes) + "d";
    const auto add = [&](const std::string& name, auto rule) {
      ops.add(name, [axes, rule](const Call& c) {
        return onBatch(c["self"], axes, [&](Expr x) { return rule(c, x); });
      });
    };
    add("max_pool" + suffix, [](const Call& c, Expr x) { return maxPooling(c, x).front(); });
    add("max_pool" + suffix + "_with_indices", maxPooling);
    add("avg_pool" + suffix, averagePooling);
    add("adaptive_avg_pool" + suffix, adaptiveAveragePooling);
    add("adaptive_max_pool" + suffix, adaptiveMaxPooling);
    if (axes == 1) continue;
    add("_adaptive_avg_pool" + suffix, adaptiveAveragePooling);
    add("fractional_max_pool" + suffix, fractionalMaxPooling);
    add("max_pool" + suffix + "_with_indices_backward", maxPoolingBackward);
    add("max_unpool" + suffix, maxUnpooling);
  }
}

}  // namespace oge
