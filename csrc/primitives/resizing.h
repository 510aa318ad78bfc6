// Resizing of an image (batch, channels, sizes...).
#pragma once

#include "ir/builder.h"

namespace oge {

namespace prim {
/// (x), "factors"
extern const Primitive enlarge;
/// (x, height, width), "align_corners"
extern const Primitive bilinear;
/// (x, positions, weights), "axis": see resample.
extern const Primitive resample;
/// (g, positions, weights, size), "axis": see resampleAdjoint.
extern const Primitive resample_adjoint;
}  // namespace prim

/// Repeats each element, by a factor for each spatial axis.
Expr enlarge(Expr x, const Ints& factors);
/// Linear resizing of two spatial axes by the ratio of their sizes.
Expr bilinear(Expr x, const Shape& sizes, bool alignCorners);

/// Each output is a weighted sum of a few positions. Both tables are (outputs, taps).
struct Taps {
  Expr positions;
  /// For resampleAdjoint it may be undefined, which stands for ones.
  Expr weights;
};
/// Up to this many taps are gathered one by one, which saves a reduction over a short axis.
inline constexpr int64_t kMostSeparateTaps = 4;

/// Replaces one axis of x with the outputs.
Expr resample(Expr x, int64_t axis, const Taps& taps);
/// Its adjoint, for an axis that had this size. The weights have the dtype of g.
Expr resampleAdjoint(Expr g, int64_t axis, const Taps& taps, Expr size);

/// One axis of a resizing. Coordinates are computed in `dtype`, and round as PyTorch's do.
struct Rescaling {
  Expr from;
  Expr to;
  DType dtype = DType::Float;
  bool alignCorners = false;
  /// The user's scale factor, if any, which then overrides the ratio of the sizes.
  Expr factor;

  /// The distance between outputs, in input pixels.
  Expr step() const;
  /// The place of each output among the input pixels.
  Expr coordinates() const;
  Taps linearTaps() const;
};

/// Keys' cubic kernel at a distance in [0, 1], and in [1, 2].
Expr cubicNear(Expr distance, double a);
Expr cubicFar(Expr distance, double a);
/// PyTorch's weights for the four pixels around a point, which is `fraction` past the second.
Exprs cubicWeights(Expr fraction);

}  // namespace oge
