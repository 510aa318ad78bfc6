#include "primitives/pooling.h"

#include <algorithm>
#include <limits>

#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/convolution.h"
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
};

const Primitive prim::max_pool_offsets = {
    .name = "max_pool_offsets",
    .infer = [](const Node& n) -> Types { return {typeOf(n[1])}; },
    .gradient = noGradient,
    .batch = [](const Batch& b) { return mergedIntoBatch(b, 2); },
    .expand = offsetsFromIndices,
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

Expr offsetsOfMaxima(const Node& spread, Expr width) {
  const Expr x = stopGradient(spread[1]);
  const Expr largest = emit(prim::max_pool, {x}, spread.attributes);
  return emit(prim::max_pool_offsets, {x, largest, width}, spread.attributes);
}

Expr windowStarts(const Node& node, Expr pooled, size_t axis) {
  const Window window = Window::of(node);
  const Expr starts =
      iota(pooled.size(imageAxis(axis))) * window.stride[axis] - window.before[axis];
  return axis == 0 ? unsqueeze(starts, 1) : starts;
}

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

Expr avgPool(Expr x, const Ints& kernel, const Window& window) {
  return emit(prim::avg_pool, {x}, attributesOf(kernel, window));
}

Expr winnerAlongLast(Expr x) {
  const Expr first = argmax(stopGradient(x), -1);
  if (!isFloating(x.dtype())) return first;
  // Positions are compared fastest as floats, which hold those of all but huge windows.
  const DType dtype = provablyAtLeast(1 << 24, x.size(-1)) ? DType::Float : DType::Int64;
  const Expr lastNan = amax(cast(isNan(x), dtype) * cast(iota(x.size(-1)), dtype), {-1});
  return maximum(first, cast(lastNan, DType::Int64));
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
