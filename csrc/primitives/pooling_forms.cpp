// The gradient of max pooling. In ONNX Runtime, MaxPool is 30 times slower when asked for indices,
// so for small kernels they are found from more poolings without indices.
#include "primitives/all.h"
#include "primitives/guards.h"
#include "primitives/pooling.h"
#include "primitives/resizing.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// Each tap costs one pooling. Beyond this, gathering the windows is as fast.
constexpr int64_t kMostComparedTaps = 16;

/// max_pool_offsets of a finite image.
///
/// The first maximum comes after tap (i, j) exactly if neither the rows above nor the rectangle up
/// to that tap hold it, and the maximum of such a rectangle is a pooling with a smaller kernel.
Expr offsetsByPooling(const Node& node) {
  const Expr x = node[0], largest = node[1], width = node[2];
  const Ints& kernel = node.integers("kernel");
  const Window window = Window::of(node);
  const Expr padded = padImage(x, window, -largestOf(x.dtype()));
  const auto misses = [&](int64_t rows, int64_t columns) {
    const Expr part =
        marked(maxPool(padded, {rows, columns}, window.unpadded()).node(), "finite")[0];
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

Expr offsetsOfMaxima(const Node& spread, Expr width) {
  const Expr x = stopGradient(spread[1]);
  const Expr largest = emit(prim::max_pool, {x}, spread.attributes);
  return emit(prim::max_pool_offsets, {x, largest, width}, spread.attributes);
}

/// Where each window starts along an axis, counted from the image's edge.
Expr windowStarts(const Node& node, Expr pooled, size_t axis) {
  const Window window = Window::of(node);
  const Expr starts =
      iota(pooled.size(imageAxis(axis))) * window.stride[axis] - window.before[axis];
  return axis == 0 ? unsqueeze(starts, 1) : starts;
}

}  // namespace

Expr maximaOfTiles(const Node& spread) {
  const Expr g = spread[0], x = spread[1];
  const Window window = Window::of(spread);
  const Ints& kernel = spread.integers("kernel");
  const bool tiles =
      kernel == Ints{2, 2} && window.stride == kernel && !window.dilated() && !window.padded();
  if (!tiles || x.dtype() != DType::Float) return {};
  const Expr winners = enlarge(offsetsOfMaxima(spread, 2), kernel);
  const Expr tile = reshape(floatVector({0, 1, 2, 3}, DType::Float), {2, 1, 2});
  return eq(winners, reshape(expand(tile, {g.size(2), 2, g.size(3), 2}), spatialSizes(winners)));
}

Exprs offsetsFromIndices(const Node& node) {
  const Expr x = node[0], largest = node[1];
  const Expr indices = maxPoolIndices(x, node.integers("kernel"), Window::of(node));
  const Expr row = truncDivide(indices, x.size(3)), column = indices - row * x.size(3);
  const Expr offsets =
      (row - windowStarts(node, largest, 0)) * node[2] + (column - windowStarts(node, largest, 1));
  return {reshape(cast(offsets, DType::Float), largest.shape())};
}

Exprs legaliseMaxPoolOffsets(const Node& node, const Target& target) {
  const Expr fast = offsetsByPooling(node);
  return whileFinite(
      target, {node[0]}, node.outputs, [&] { return Exprs{fast}; },
      [&] { return offsetsFromIndices(node); });
}

Exprs legaliseMaxPoolSpread(const Node& node, const Target& /*target*/) {
  if (const Expr maxima = maximaOfTiles(node)) {
    const Expr copies = enlarge(node[0], node.integers("kernel"));
    return {padToSizes(masked(copies, maxima), spatialSizes(node[1]))};
  }
  const Window window = Window::of(node);
  const Ints& kernel = node.integers("kernel");
  const Expr x = node[1];
  if (x.dtype() != DType::Float || kernel.size() != 2 || window.dilated() || kernel[1] == 1 ||
      kernel[0] * kernel[1] > kMostComparedTaps) {
    return node.op->expand(node);
  }
  const Expr top = windowStarts(node, node[0], 0), left = windowStarts(node, node[0], 1);
  Expr indices = cast(offsetsOfMaxima(node, x.size(3)), DType::Int64) + (top * x.size(3) + left);
  // Padding wins only where all is the lowest number. PyTorch then takes the first tap in the
  // image.
  if (window.padded()) indices = maximum(indices, maximum(top, 0) * x.size(3) + maximum(left, 0));
  return {addToPixels(node[0], indices, spatialSizes(x))};
}

}  // namespace oge
