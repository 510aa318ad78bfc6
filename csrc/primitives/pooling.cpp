#include "primitives/pooling.h"

#include <algorithm>
#include <limits>

#include "ir/onnx_emitter.h"
#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/convolution.h"
#include "primitives/guards.h"
#include "primitives/resizing.h"
#include "primitives/rules.h"

namespace oge {
namespace {

Attributes attributesOf(const Ints& kernel, const Window& window) {
  Attributes attributes = window.attributes();
  attributes["kernel"] = kernel;
  return attributes;
}

Types inferPooled(const Node& n) {
  const Shape sizes = Window::of(n).outputSizes(spatialSizes(n[0]), toShape(n.integers("kernel")));
  return {{n[0].dtype(), imageShape(n[0].size(0), n[0].size(1), sizes)}};
}

Expr indicesFor(const Node& n, Expr x) {
  return maxPoolIndices(x, n.integers("kernel"), Window::of(n));
}

OnnxAttributes onnxAttributesOf(const Node& n) {
  OnnxAttributes attributes = Window::of(n).onnxAttributes();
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
         (!window.dilated() || target.opset >= 10);
}

AtenValues atenPool(const Node& n, AtenEmitter& aten, const std::string& name, double fill) {
  const Window window = Window::of(n);
  std::vector<AtenArgument> args{atenPadded(aten, aten.tensor(n[0]), window, fill),
                                 n.integers("kernel"), window.stride, Ints(window.axes(), 0)};
  if (window.dilated()) args.emplace_back(window.dilation);
  return aten.call(name + std::to_string(window.axes()) + "d", args);
}

/// The sum of each window, one axis at a time.
Expr windowSums(Expr x, const Ints& kernel, const Window& window) {
  const Shape outputs = window.outputSizes(spatialSizes(x), toShape(kernel));
  const Exprs positions = windowPositions(window, outputs, toShape(kernel));
  x = padImage(x, window);
  for (size_t a = 0; a < kernel.size(); ++a) {
    x = sum(gather(x, imageAxis(a), positions[a]), {imageAxis(a) + 1});
  }
  return x;
}

Expr avgPoolGradient(const Node& n, size_t /*i*/, Expr g) {
  const Window window = Window::of(n);
  const Ints& kernel = n.integers("kernel");
  const Shape sizes = spatialSizes(n[0]);
  g = g / numel(toShape(kernel));
  if (kernel == window.stride && !window.padded()) return padToSizes(enlarge(g, kernel), sizes);
  // A convolution with ones, for each channel alone. Dynamic channels join the batch.
  const Expr channels = g.size(1).integer() ? g.size(1) : Expr(1);
  const Expr batch = divideSizes(g.size(0) * g.size(1), channels);
  const Expr ones = full(imageShape(channels, 1, toShape(kernel)), 1, g.dtype());
  const Expr planes = reshape(g, imageShape(batch, channels, spatialSizes(g)));
  return reshape(convInput(planes, ones, sizes, window, channels), n[0].shape());
}

Expr spreadGradient(const Node& n, size_t i, Expr g) {
  if (i == 1) return {};
  const Expr maxima = maximaOfTiles(n);
  if (!maxima) return readPixels(g, indicesFor(n, n[1]));
  const Ints& kernel = n.integers("kernel");
  const Expr atMaxima = masked(cropImage(g, {0, 0}, spatialSizes(maxima)), maxima);
  return avgPool(atMaxima, kernel, Window::of(n)) * numel(toShape(kernel));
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

}  // namespace

const Primitive prim::max_pool = {
    .name = "max_pool",
    .infer = inferPooled,
    .gradient =
        [](const Node& n, size_t /*i*/, Expr g) {
          return emit(prim::max_pool_spread, {g, n[0]}, n.attributes);
        },
    .batch = batchImage,
    .expand = [](const Node& n) -> Exprs { return {readPixels(n[0], indicesFor(n, n[0]))}; },
    .legalise = legaliseMaxPool,
    .onnx = [](const Node& n, OnnxEmitter& onnx) -> Names {
      return {onnx.node("MaxPool", {n[0]}, onnxAttributesOf(n))};
    },
    .aten =
        [](const Node& n, AtenEmitter& aten) {
          return atenPool(n, aten, "aten::max_pool", -std::numeric_limits<double>::infinity());
        },
};

const Primitive prim::max_pool_spread = {
    .name = "max_pool_spread",
    .infer = [](const Node& n) -> Types { return {typeOf(n[1])}; },
    .gradient = spreadGradient,
    .batch = [](const Batch& b) { return mergedIntoBatch(b, 2); },
    .expand = [](const Node& n) -> Exprs {
      return {addToPixels(n[0], indicesFor(n, n[1]), spatialSizes(n[1]))};
    },
    .legalise = legaliseMaxPoolSpread,
};

const Primitive prim::max_pool_offsets = {
    .name = "max_pool_offsets",
    .infer = [](const Node& n) -> Types { return {typeOf(n[1])}; },
    .gradient = noGradient,
    .batch = [](const Batch& b) { return mergedIntoBatch(b, 2); },
    .expand = offsetsFromIndices,
    .legalise = legaliseMaxPoolOffsets,
};

const Primitive prim::avg_pool = {
    .name = "avg_pool",
    .infer = inferPooled,
    .gradient = avgPoolGradient,
    .batch = batchImage,
    .expand = [](const Node& n) -> Exprs {
      const Ints& kernel = n.integers("kernel");
      return {windowSums(n[0], kernel, Window::of(n)) / numel(toShape(kernel))};
    },
    .legalise =
        [](const Node& n, const Target& target) {
          return hasOnnxForm(n, target) ? Exprs{} : n.op->expand(n);
        },
    .onnx = [](const Node& n, OnnxEmitter& onnx) -> Names {
      OnnxAttributes attributes = onnxAttributesOf(n);
      if (Window::of(n).padded()) attributes["count_include_pad"] = int64_t{1};
      return {onnx.node("AveragePool", {n[0]}, attributes)};
    },
    .aten = [](const Node& n, AtenEmitter& aten) { return atenPool(n, aten, "aten::avg_pool", 0); },
};

Expr maxPool(Expr x, const Ints& kernel, const Window& window) {
  if (!isFloating(x.dtype())) return readPixels(x, maxPoolIndices(x, kernel, window));
  return emit(prim::max_pool, {x}, attributesOf(kernel, window));
}

Expr maxPoolIndices(Expr x, const Ints& kernel, const Window& window) {
  const Shape sizes = spatialSizes(x);
  Exprs positions =
      windowPositions(window, window.outputSizes(sizes, toShape(kernel)), toShape(kernel));
  // A tap in the padding repeats its window's nearest tap inside, so that it can never win.
  for (size_t a = 0; a < kernel.size(); ++a) {
    const int64_t step = window.dilation[a];
    const auto stepsOver = [&](Expr distance) {
      return truncDivide(distance + (step - 1), step) * cast(distance > 0, DType::Int64) * step;
    };
    Expr& table = positions[a];
    if (window.before[a] > 0)
      table = table - window.before[a] + stepsOver(window.before[a] - table);
    if (window.after[a] > 0) table = table - stepsOver(table - (sizes[a] - 1));
  }
  return indicesOfMaxima(x, positions);
}

Expr avgPool(Expr x, const Ints& kernel, const Window& window) {
  return emit(prim::avg_pool, {x}, attributesOf(kernel, window));
}

Expr winnerAlongLast(Expr x) {
  const Expr first = argmax(stopGradient(x), -1);
  if (!isFloating(x.dtype())) return first;
  const Expr lastNan = amax(where(isNan(x), iota(x.size(-1)), -1), {-1});
  return maximum(first, lastNan);
}

Expr indicesOfMaxima(Expr x, const Exprs& positions) {
  const Expr table = joinPositions(positions, spatialSizes(x));
  const Expr tap = winnerAlongLast(gather(flatten(stopGradient(x), 2), 2, table));
  Shape outputs;
  for (const Expr axis : positions) outputs.push_back(axis.size(0));
  return unflatten(gather(flatten(table), 0, iota(table.size(0)) * table.size(1) + tap), 2,
                   outputs);
}

Expr readPixels(Expr x, Expr indices) {
  return reshape(gatherElements(flatten(x, 2), 2, flatten(indices, 2)), indices.shape());
}

Expr padToSizes(Expr image, const Shape& sizes) {
  for (size_t a = 0; a < sizes.size(); ++a) {
    image = pad(image, imageAxis(a), 0, sizes[a] - image.size(imageAxis(a)));
  }
  return image;
}

Expr addToPixels(Expr values, Expr indices, const Shape& sizes) {
  const Expr blank = zeros({values.size(0), values.size(1), numel(sizes)}, values.dtype());
  return unflatten(scatterElements(blank, 2, flatten(indices, 2), flatten(values, 2), Combine::Add),
                   2, sizes);
}

}  // namespace oge
