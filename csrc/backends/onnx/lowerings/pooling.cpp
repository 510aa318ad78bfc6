// In ONNX Runtime, MaxPool is 30 times slower when asked for indices. So for small kernels the
// gradient finds them from more poolings without indices.
#include "primitives/pooling.h"
#include "backends/onnx/lowerings/common.h"
#include "primitives/resizing.h"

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

OnnxAttributes onnxAttributesOf(const Node& n, const Window& window) {
  OnnxAttributes attributes = windowAttributes(window);
  attributes["kernel_shape"] = n.integers("kernel");
  return attributes;
}

/// ONNX Runtime wants less padding than the kernel has taps, even if they are dilated.
bool hasOnnxForm(const Node& n, const Target& target) {
  const Window window = Window::of(n);
  const Ints& kernel = n.integers("kernel");
  for (size_t a = 0; a < kernel.size(); ++a) {
    if (std::max(window.before[a], window.after[a]) >= kernel[a]) return false;
  }
  return (n[0].dtype() == DType::Float || n[0].dtype() == DType::Half) &&
         (!window.dilated() || supports(target, can::dilatedPool));
}

/// What MaxPool makes of NaN and of minus infinity depends on the kernel that the runtime picks.
Exprs legaliseMaxPool(const Node& n, const Target& target) {
  if (!hasOnnxForm(n, target)) return n.op->expand(n);
  if (n.has("finite")) return {};
  // Outside the branch, it reads a convolution's result in the runtime's own layout.
  Exprs fast = marked(n, "finite");
  return whileFinite(
      target, {n[0]}, n.outputs, [&] { return fast; }, [&] { return n.op->expand(n); });
}

bool isPaddedEvenly(const Window& window) {
  return window.before == window.after && window.before == Ints(window.axes(), window.before[0]);
}

Names averageInOnnx(const Node& n, OnnxEmitter& onnx) {
  Window window = Window::of(n);
  OnnxOperand image = n[0];
  if (avoids(onnx.target(), fault::unevenlyPaddedAverage) && onnx.opset() >= 19 &&
      window.axes() > 1 && (n[0].is(prim::pad) || !isPaddedEvenly(window))) {
    image = barrierNode(onnx, padImage(n[0], window), n[0].rank());
    window = window.unpadded();
  }
  OnnxAttributes attributes = onnxAttributesOf(n, window);
  if (window.padded()) attributes["count_include_pad"] = int64_t{1};
  return {onnx.node("AveragePool", {image}, attributes)};
}

}  // namespace

void lowerPooling(Lowerings& table) {
  table[&prim::max_pool] = {
      .legalise = legaliseMaxPool,
      .onnx = [](const Node& n, OnnxEmitter& onnx) -> Names {
        return {onnx.node("MaxPool", {n[0]}, onnxAttributesOf(n, Window::of(n)))};
      },
  };
  table[&prim::max_pool_spread] = {.legalise = legaliseMaxPoolSpread};
  table[&prim::max_pool_offsets] = {.legalise = legaliseMaxPoolOffsets};
  table[&prim::avg_pool] = {
      .legalise =
          [](const Node& n, const Target& target) {
            return hasOnnxForm(n, target) ? Exprs{} : n.op->expand(n);
          },
      .onnx = averageInOnnx,
  };
}

}  // namespace oge
