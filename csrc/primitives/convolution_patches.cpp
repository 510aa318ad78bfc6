// Convolution as a matrix product. Within a group, with a row for each output pixel of the batch:
// outputs (rows, out) = patches (rows, taps * in) @ kernel (out, taps * in)^T.
#include "ir/estimate.h"
#include "primitives/all.h"
#include "primitives/convolution.h"

namespace oge {
namespace {

/// The pixel that each tap of each output reads. Padding is one more pixel, after the last.
Expr patchPositions(const Shape& sizes, const Shape& outputs, const Shape& kernel,
                    const Window& window) {
  const Expr positions =
      flatten(joinPositions(windowPositions(window, outputs, kernel), window.paddedSizes(sizes)));
  if (!window.padded()) return positions;
  const Expr pixels = reshape(iota(numel(sizes)), imageShape(1, 1, sizes));
  return gather(flatten(padImage(pixels, window, numel(sizes))), 0, positions);
}

/// (groups, rows, taps * in), for the positions of `taps` taps of each output.
Expr patchMatrix(Expr x, const Shape& outputs, Expr positions, Expr taps, const Window& window,
                 Expr groups) {
  const Expr patches = gather(pad(toPixelRows(x), 1, 0, window.padded() ? 1 : 0), 1, positions);
  const Expr rows = x.size(0) * numel(outputs);
  const Expr in = divideSizes(x.size(1), groups);
  const Expr split = reshape(patches, {rows, taps, groups, in});
  return reshape(moveAxis(split, 2, 0), {groups, rows, taps * in});
}

/// (groups, out, taps * in)
Expr kernelMatrix(Expr w, Expr groups) {
  const Expr columns = numel(spatialSizes(w)) * w.size(1);
  return reshape(toPixelRows(w), {groups, divideSizes(w.size(0), groups), columns});
}

/// (groups, out, rows)
Expr outputMatrix(Expr g, Expr groups) {
  const Expr rows = g.size(0) * numel(spatialSizes(g));
  return reshape(transpose(g, 0, 1), {groups, divideSizes(g.size(1), groups), rows});
}

/// Patches are as many times larger than the image as there are taps. If they are large, they are
/// gathered for one row of the kernel at a time.
int64_t partsOfPatches(Expr x, const Shape& outputs, const Shape& kernel) {
  constexpr double kMostElementsAtOnce = 1 << 19;
  constexpr int64_t kMostParts = 7;
  const int64_t rows = kernel[0].integer().value_or(1);
  const Expr elements = x.size(0) * x.size(1) * numel(outputs) * numel(kernel);
  return rows <= kMostParts && Estimate().size(elements) > kMostElementsAtOnce ? rows : 1;
}

}  // namespace

Expr convByPatches(Expr x, Expr w, const Window& window, Expr groups) {
  const Shape outputs = window.outputSizes(spatialSizes(x), spatialSizes(w));
  const Expr positions = patchPositions(spatialSizes(x), outputs, spatialSizes(w), window);
  const Expr patches = patchMatrix(x, outputs, positions, numel(spatialSizes(w)), window, groups);
  const Expr y = matmul(kernelMatrix(w, groups), transpose(patches));
  return transpose(reshape(y, imageShape(w.size(0), x.size(0), outputs)), 0, 1);
}

Expr convInputByPatches(Expr g, Expr w, const Shape& sizes, const Window& window, Expr groups) {
  const Shape kernel = spatialSizes(w);
  const Expr positions = patchPositions(sizes, spatialSizes(g), kernel, window);
  const Expr patches = matmul(transpose(outputMatrix(g, groups)), kernelMatrix(w, groups));
  const Expr split = reshape(patches, {groups, g.size(0), positions.size(0), w.size(1)});
  const Expr pixels = scatterAdd(flatten(moveAxis(split, 0, 2), 2), 1, positions, numel(sizes) + 1);
  return fromPixelRows(slice(pixels, 1, 0, numel(sizes)), sizes);
}

Expr convWeightByPatches(Expr x, Expr g, const Shape& kernel, const Window& window, Expr groups) {
  const Shape outputs = spatialSizes(g);
  const Expr positions = patchPositions(spatialSizes(x), outputs, kernel, window);
  const int64_t parts = partsOfPatches(x, outputs, kernel);
  const Expr taps = divideSizes(numel(kernel), parts);
  const Expr byPart = reshape(positions, {numel(outputs), parts, taps});
  Exprs products;
  for (int64_t part = 0; part < parts; ++part) {
    const Expr some = parts == 1 ? positions : flatten(select(byPart, 1, part));
    products.push_back(
        matmul(outputMatrix(g, groups), patchMatrix(x, outputs, some, taps, window, groups)));
  }
  const Expr w = concat(products, 2);
  const Expr in = divideSizes(x.size(1), groups);
  return fromPixelRows(reshape(w, {g.size(1), numel(kernel), in}), kernel);
}

}  // namespace oge
