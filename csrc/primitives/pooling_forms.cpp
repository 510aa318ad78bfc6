// The gradient of max pooling. In ONNX Runtime, MaxPool is 30 times slower when asked for indices,
// so for small kernels they are found from more poolings without indices.
#include <limits>

#include "primitives/all.h"
#include "primitives/pooling.h"
#include "primitives/resizing.h"

namespace oge {
namespace {

/// Each tap costs one pooling. Beyond this, gathering the windows is as fast.
constexpr int64_t kMostComparedTaps = 16;

/// How far each window's first maximum lies from its first tap, if rows are `width` apart.
///
/// The first maximum comes after tap (i, j) exactly if neither the rows above nor the rectangle up
/// to that tap hold it, and the maximum of such a rectangle is a pooling with a smaller kernel.
Expr offsetsOfMaxima(Expr x, const Ints& kernel, const Window& window, Expr width) {
  const Expr largest = maxPool(x, kernel, window);
  const Expr padded = padImage(x, window, -std::numeric_limits<double>::infinity());
  const auto misses = [&](int64_t rows, int64_t columns) {
    const Expr part = maxPool(padded, {rows, columns}, window.unpadded());
    return cast(cropImage(part, {0, 0}, spatialSizes(largest)) < largest, DType::Float);
  };
  Expr offset;
  for (int64_t rows = kernel[0]; rows > 0; --rows) {
    if (offset) {
      offset = misses(rows, kernel[1]) * (offset + cast(width - (kernel[1] - 1), DType::Float));
    }
    for (int64_t columns = 1; columns < kernel[1]; ++columns) {
      offset = offset ? offset + misses(rows, columns) : misses(rows, columns);
    }
  }
  return offset;
}

}  // namespace

Expr maximaOfTiles(const Node& spread) {
  const Expr g = spread[0], x = spread[1];
  const Window window = Window::of(spread);
  const Ints& kernel = spread.integers("kernel");
  const bool tiles =
      kernel == Ints{2, 2} && window.stride == kernel && !window.dilated() && !window.padded();
  if (!tiles || x.dtype() != DType::Float) return {};
  const Expr winners = enlarge(offsetsOfMaxima(stopGradient(x), kernel, window, 2), kernel);
  const Expr tile = reshape(floatVector({0, 1, 2, 3}, DType::Float), {2, 1, 2});
  return eq(winners, reshape(expand(tile, {g.size(2), 2, g.size(3), 2}), spatialSizes(winners)));
}

Exprs spreadOverTiles(const Node& spread) {
  const Expr maxima = maximaOfTiles(spread);
  if (!maxima) return {};
  const Expr copies = enlarge(spread[0], spread.integers("kernel"));
  return {padToSizes(masked(copies, maxima), spatialSizes(spread[1]))};
}

Exprs legaliseMaxPoolSpread(const Node& node, const Target& /*target*/) {
  const Window window = Window::of(node);
  const Ints& kernel = node.integers("kernel");
  const Expr x = node[1];
  if (x.dtype() != DType::Float || kernel.size() != 2 || window.dilated() || kernel[1] == 1 ||
      kernel[0] * kernel[1] > kMostComparedTaps) {
    return node.op->expand(node);
  }
  const Expr top = unsqueeze(iota(node[0].size(2)) * window.stride[0] - window.before[0], 1);
  const Expr left = iota(node[0].size(3)) * window.stride[1] - window.before[1];
  Expr indices =
      cast(offsetsOfMaxima(x, kernel, window, x.size(3)), DType::Int64) + (top * x.size(3) + left);
  // Padding wins only where all is minus infinity. PyTorch then takes the first tap in the image.
  if (window.padded()) indices = maximum(indices, maximum(top, 0) * x.size(3) + maximum(left, 0));
  return {addToPixels(node[0], indices, spatialSizes(x))};
}

}  // namespace oge
