// The geometry that convolution, pooling and im2col share. An image is (batch, channels, sizes...).
#pragma once

#include "ir/aten_emitter.h"
#include "ir/builder.h"

namespace oge {

/// How a kernel slides over the spatial axes. On each, tap k of output o reads the position
/// o * stride - before + k * dilation, and outputs go on while they end within `after`.
struct Window {
  Ints stride;
  Ints dilation;
  Ints before;
  Ints after;

  /// Stride and dilation 1, and no padding.
  static Window plain(size_t axes);
  /// From the attributes that attributes() gave.
  static Window of(const Node& node);
  Attributes attributes() const;

  size_t axes() const { return stride.size(); }
  bool strided() const;
  bool dilated() const;
  bool padded() const;
  Window unpadded() const;

  /// The distance that a kernel of this size covers on an axis.
  Expr extent(size_t axis, Expr kernel) const;
  Shape paddedSizes(const Shape& sizes) const;
  Shape outputSizes(const Shape& sizes, const Shape& kernel) const;
};

/// The spatial axis `axis` as an axis of the image.
inline int64_t imageAxis(size_t axis) { return static_cast<int64_t>(axis) + 2; }
Shape spatialSizes(Expr image);
Ints spatialAxes(Expr image);
Shape imageShape(Expr batch, Expr channels, const Shape& sizes);

Expr padImage(Expr image, const Window& window, Expr fill = 0);
/// The part of an image that has these sizes and starts at `start`.
Expr cropImage(Expr image, const Ints& start, const Shape& sizes);

/// For each axis, an (outputs, taps) table of the positions that the window reads in the padded
/// image.
Exprs windowPositions(const Window& window, const Shape& outputs, const Shape& kernel);
/// Joins such tables into one (all outputs, all taps) of positions in a flattened image.
Expr joinPositions(const Exprs& positions, const Shape& sizes);

/// For each tap, in order, the pixels that it reads for all outputs: (batch, channels, outputs).
Exprs tapSlices(Expr x, const Ints& kernel, const Shape& outputs, const Window& window);
/// Bounds the nodes of a form that has some for each tap.
inline constexpr int64_t kMostSlicedTaps = 49;

/// (batch, channels, sizes...) to (batch, pixels, channels), where a pixel is read as one block.
Expr toPixelRows(Expr image);
Expr fromPixelRows(Expr rows, const Shape& sizes);

/// Emits padImage. With a `sign` of -1 it removes the padding instead.
AtenValue atenPadded(AtenEmitter& aten, AtenValue image, const Window& window, double fill = 0,
                     int64_t sign = 1);

}  // namespace oge
