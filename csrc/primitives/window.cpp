#include "primitives/window.h"

#include <algorithm>

#include "primitives/all.h"

namespace oge {
namespace {

bool allAre(const Ints& values, int64_t value) {
  return std::ranges::all_of(values, [&](int64_t each) { return each == value; });
}

}  // namespace

Window Window::plain(size_t axes) {
  return {Ints(axes, 1), Ints(axes, 1), Ints(axes, 0), Ints(axes, 0)};
}

Window Window::of(const Node& node) {
  return {node.integers("stride"), node.integers("dilation"), node.integers("before"),
          node.integers("after")};
}

Attributes Window::attributes() const {
  return {{"stride", stride}, {"dilation", dilation}, {"before", before}, {"after", after}};
}

bool Window::strided() const { return !allAre(stride, 1); }
bool Window::dilated() const { return !allAre(dilation, 1); }
bool Window::padded() const { return !allAre(before, 0) || !allAre(after, 0); }
Window Window::unpadded() const { return {stride, dilation, Ints(axes(), 0), Ints(axes(), 0)}; }

Expr Window::extent(size_t axis, Expr kernel) const { return (kernel - 1) * dilation[axis] + 1; }

Shape Window::paddedSizes(const Shape& sizes) const {
  Shape result;
  for (size_t a = 0; a < axes(); ++a) result.push_back(sizes[a] + (before[a] + after[a]));
  return result;
}

Shape Window::outputSizes(const Shape& sizes, const Shape& kernel) const {
  Shape result = paddedSizes(sizes);
  for (size_t a = 0; a < axes(); ++a) {
    result[a] = divideSizes(result[a] - extent(a, kernel[a]) + stride[a], stride[a]);
  }
  return result;
}

Shape spatialSizes(Expr image) {
  expect(image.rank() >= 2, "an image has a batch axis and a channel axis");
  Shape sizes;
  for (int64_t axis = 2; axis < image.rank(); ++axis) sizes.push_back(image.size(axis));
  return sizes;
}

Ints spatialAxes(Expr image) {
  Ints axes;
  for (int64_t axis = 2; axis < image.rank(); ++axis) axes.push_back(axis);
  return axes;
}

Shape imageShape(Expr batch, Expr channels, const Shape& sizes) {
  Shape shape{batch, channels};
  shape.insert(shape.end(), sizes.begin(), sizes.end());
  return shape;
}

Expr padImage(Expr image, const Window& window, Expr fill) {
  for (size_t a = 0; a < window.axes(); ++a) {
    image = pad(image, imageAxis(a), window.before[a], window.after[a], fill);
  }
  return image;
}

Expr cropImage(Expr image, const Ints& start, const Shape& sizes) {
  for (size_t a = 0; a < sizes.size(); ++a) image = slice(image, imageAxis(a), start[a], sizes[a]);
  return image;
}

Exprs windowPositions(const Window& window, const Shape& outputs, const Shape& kernel) {
  Exprs tables;
  for (size_t a = 0; a < window.axes(); ++a) {
    const Expr starts = unsqueeze(iota(outputs[a]) * window.stride[a], 1);
    tables.push_back(starts + iota(kernel[a]) * window.dilation[a]);
  }
  return tables;
}

Expr joinPositions(const Exprs& positions, const Shape& sizes) {
  Expr flat = positions.front();
  for (size_t a = 1; a < positions.size(); ++a) {
    const Expr next = positions[a];
    const Expr joined = reshape(flat * sizes[a], {flat.size(0), 1, flat.size(1), 1}) +
                        reshape(next, {1, next.size(0), 1, next.size(1)});
    flat = reshape(joined, {flat.size(0) * next.size(0), flat.size(1) * next.size(1)});
  }
  return flat;
}

Exprs tapSlices(Expr x, const Ints& kernel, const Shape& outputs, const Window& window) {
  Exprs slices{padImage(x, window)};
  for (size_t a = 0; a < kernel.size(); ++a) {
    Exprs finer;
    for (const Expr part : slices) {
      for (int64_t tap = 0; tap < kernel[a]; ++tap) {
        finer.push_back(
            slice(part, imageAxis(a), tap * window.dilation[a], outputs[a], window.stride[a]));
      }
    }
    slices = std::move(finer);
  }
  for (Expr& part : slices) part = flatten(part, 2);
  return slices;
}

Expr toPixelRows(Expr image) { return transpose(flatten(image, 2)); }

Expr fromPixelRows(Expr rows, const Shape& sizes) { return unflatten(transpose(rows), 2, sizes); }

AtenValue atenPadded(AtenEmitter& aten, AtenValue image, const Window& window, double fill,
                     int64_t sign) {
  if (!window.padded()) return image;
  Ints pads;
  for (size_t a = window.axes(); a-- > 0;) {
    pads.insert(pads.end(), {sign * window.before[a], sign * window.after[a]});
  }
  return aten.call("aten::constant_pad_nd", {image, pads, fill}).front();
}

}  // namespace oge
