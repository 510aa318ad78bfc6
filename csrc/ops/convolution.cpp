// Convolution, and the extraction of the patches that it reads.
#include "primitives/convolution.h"

#include <algorithm>

#include "ops/families.h"
#include "ops/spatial.h"

namespace oge {
namespace {

Window stridesOf(const Call& c, size_t axes) {
  Window window = Window::plain(axes);
  window.stride = fixedPerAxis(c, "stride", axes, 1);
  window.dilation = fixedPerAxis(c, "dilation", axes, 1);
  return window;
}

/// The padding before and after the image on one axis. "same" puts an odd pixel after.
std::pair<Expr, Expr> paddingOf(const Call& c, const Window& window, size_t axis) {
  if (c.text("padding") == "valid") return {0, 0};
  if (c.text("padding") == "same") {
    const Expr total = window.extent(axis, c["weight"].size(imageAxis(axis))) - 1;
    return {divideSizes(total, 2), total - divideSizes(total, 2)};
  }
  const Expr padding = sizesPerAxis(c, "padding", window.axes(), 0)[axis];
  return {padding, padding};
}

Expr convolve(const Call& c, Expr x) {
  Window window = stridesOf(c, spatialSizes(x).size());
  for (size_t a = 0; a < window.axes(); ++a) {
    const auto [before, after] = paddingOf(c, window, a);
    const std::optional<Ints> fixed = staticSizes({before, after});
    if (fixed) {
      window.before[a] = fixed->front();
      window.after[a] = fixed->back();
    } else {
      x = pad(x, imageAxis(a), before, after);
    }
  }
  return conv(x, c["weight"], c["bias"], window, c["groups"]);
}

/// Output padding gives back some of what the padding has cut from the end. Beyond that it is
/// zeros.
Expr convolveTransposed(const Call& c, Expr x) {
  const Expr w = c["weight"];
  Window window = stridesOf(c, spatialSizes(x).size());
  const Exprs padding = sizesPerAxis(c, "padding", window.axes(), 0);
  const Exprs extra = sizesPerAxis(c, "output_padding", window.axes(), 0);
  Shape computed;
  Shape wanted;
  for (size_t a = 0; a < window.axes(); ++a) {
    const Expr whole =
        (x.size(imageAxis(a)) - 1) * window.stride[a] + window.extent(a, w.size(imageAxis(a)));
    if (const std::optional<Ints> fixed = staticSizes({padding[a], extra[a]})) {
      window.before[a] = fixed->front();
      window.after[a] = std::max<int64_t>(fixed->front() - fixed->back(), 0);
    }
    computed.push_back(whole - (window.before[a] + window.after[a]));
    wanted.push_back(whole - 2 * padding[a] + extra[a]);
  }
  Expr y = convInput(x, w, computed, window, c["groups"]);
  for (size_t a = 0; a < window.axes(); ++a) {
    const Expr start = padding[a] - window.before[a];
    y = pad(y, imageAxis(a), 0, largerSize(start + wanted[a] - computed[a], 0));
    y = slice(y, imageAxis(a), start, wanted[a]);
  }
  return c.has("bias") ? y + alongAxis(c["bias"], 1, y.rank()) : y;
}

Results convolution(const Call& c, bool transposed) {
  return onBatch(c["input"], spatialSizes(c["weight"]).size(),
                 [&](Expr x) { return transposed ? convolveTransposed(c, x) : convolve(c, x); });
}

/// The modules that trace() makes call this, and they can be exported in turn.
Results convolutionBackward(const Call& c) {
  if (c.flag("transposed")) refuse("it is only supported for a convolution that is not transposed");
  const Expr g = c["grad_output"];
  Window window = stridesOf(c, spatialSizes(g).size());
  window.before = window.after = fixedPerAxis(c, "padding", window.axes(), 0);
  return Exprs{convInput(g, c["weight"], spatialSizes(c["input"]), window, c["groups"]),
               convWeight(c["input"], g, spatialSizes(c["weight"]), window, c["groups"]),
               sum(sum(g, spatialAxes(g)), Ints{0})};
}

/// (taps, outputs): the positions in the flattened, padded image that im2col reads.
Expr columnPositions(const Call& c, const Window& window, const Shape& sizes) {
  const Shape kernel = sizesPerAxis(c, "kernel_size", 2);
  const Exprs positions = windowPositions(window, window.outputSizes(sizes, kernel), kernel);
  return transpose(joinPositions(positions, window.paddedSizes(sizes)));
}

/// The kernel's sizes, if each tap is to be a slice. That moves whole rows of pixels, where a
/// Gather or a scatter moves one pixel at a time.
std::optional<Ints> slicedTaps(const Call& c, const Window& window) {
  const Shape kernel = sizesPerAxis(c, "kernel_size", 2);
  return !window.strided() && numel(kernel).integer() <= kMostSlicedTaps ? staticSizes(kernel)
                                                                         : std::nullopt;
}

/// The padded image that is the sum of (batch, channels, taps, outputs), each tap in its place.
Expr sumOfTaps(Expr columns, const Ints& taps, const Shape& padded, const Window& window) {
  const Shape outputs = window.unpadded().outputSizes(padded, toShape(taps));
  Expr image = 0;
  for (int64_t i = 0; i < taps[0]; ++i) {
    Expr strip = 0;
    for (int64_t j = 0; j < taps[1]; ++j) {
      const Expr part = unflatten(select(columns, 2, i * taps[1] + j), 2, outputs);
      strip = strip + embedSlice(part, 3, padded[1], j * window.dilation[1]);
    }
    image = image + embedSlice(strip, 2, padded[0], i * window.dilation[0]);
  }
  return image;
}

Results im2col(const Call& c) {
  return onBatch(c["self"], 2, [&](Expr x) {
    const Window window = windowOf(c, 2);
    const Shape kernel = sizesPerAxis(c, "kernel_size", 2);
    if (const auto taps = slicedTaps(c, window)) {
      const Shape outputs = window.outputSizes(spatialSizes(x), kernel);
      return flatten(stack(tapSlices(x, *taps, outputs, window), 2), 1, 2);
    }
    const Expr positions = columnPositions(c, window, spatialSizes(x));
    return flatten(gather(flatten(padImage(x, window), 2), 2, positions), 1, 2);
  });
}

Results col2im(const Call& c) {
  return onBatch(c["self"], 1, [&](Expr columns) {
    const Window window = windowOf(c, 2);
    const Shape sizes = sizesPerAxis(c, "output_size", 2);
    const Shape padded = window.paddedSizes(sizes);
    const Expr positions = columnPositions(c, window, sizes);
    const Expr channels = divideSizes(columns.size(1), positions.size(0));
    const Expr updates = reshape(columns, imageShape(columns.size(0), channels, positions.shape()));
    const auto taps = slicedTaps(c, window);
    const Expr image = taps
                           ? sumOfTaps(updates, *taps, padded, window)
                           : unflatten(scatterAdd(updates, 2, positions, numel(padded)), 2, padded);
    return cropImage(image, window.before, sizes);
  });
}

}  // namespace

void addConvolution(OpTable& ops) {
  ops.add({"conv1d", "conv2d", "conv3d", "convolution", "_convolution", "_convolution_mode"},
          [](const Call& c) { return convolution(c, c.flag("transposed")); });
  ops.add({"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"},
          [](const Call& c) { return convolution(c, true); });
  ops.add("convolution_backward", convolutionBackward);

  // The input is (time, batch, channels) and the weight (taps, in, out).
  ops.add("conv_tbc", [](const Call& c) {
    const Expr x = pad(permute(c["self"], {1, 2, 0}), 2, c["pad"], c["pad"]);
    const Expr y = conv(x, permute(c["weight"], {2, 1, 0}), c["bias"], Window::plain(1), 1);
    return permute(y, {2, 0, 1});
  });

  ops.add("im2col", im2col);
  ops.add("col2im", col2im);
}

}  // namespace oge
