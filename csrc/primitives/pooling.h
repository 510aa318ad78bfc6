// Pooling over the spatial axes of an image (batch, channels, sizes...).
#pragma once

#include "primitives/window.h"

namespace oge {

namespace prim {
// Each has the attributes of a Window, and "kernel".
/// (x). With "finite", x holds no infinity and no NaN.
extern const Primitive max_pool;
/// (g, x): adds each element of g at the position of its window's maximum in x.
extern const Primitive max_pool_spread;
/// (x, largest, width): in two dimensions, how far each window's maximum lies from its first tap if
/// rows are `width` apart, as a float. `largest` is the max_pool of x.
extern const Primitive max_pool_offsets;
/// (x): padding counts as zeros.
extern const Primitive avg_pool;
}  // namespace prim

/// Every window must hold an element of x. Of equal maxima the first gets the gradient, and of
/// NaNs the last.
Expr maxPool(Expr x, const Ints& kernel, const Window& window);
/// Where those maxima are, with the spatial axes flattened.
Expr maxPoolIndices(Expr x, const Ints& kernel, const Window& window);
Expr avgPool(Expr x, const Ints& kernel, const Window& window);

/// Which element along the last axis a pooling takes.
Expr winnerAlongLast(Expr x);
/// The flat position of the maximum in each window, given an (outputs, taps) table of
/// positions for each axis.
Expr indicesOfMaxima(Expr x, const Exprs& positions);
/// The elements of each channel at flat positions, in the shape of `indices`.
Expr readPixels(Expr x, Expr indices);
/// Its adjoint: adds `values` into an image of zeros that has these sizes.
Expr addToPixels(Expr values, Expr indices, const Shape& sizes);

/// Adds zeros at the end of each spatial axis.
Expr padToSizes(Expr image, const Shape& sizes);

/// For max_pool_spread with 2 x 2 windows that do not overlap, a mask is faster than a scatter. It
/// marks the maxima in the part of x that the windows cover. Undefined for any other pooling.
Expr maximaOfTiles(const Node& spread);
/// The max_pool_offsets that a max_pool_spread needs.
Expr offsetsOfMaxima(const Node& spread, Expr width);
/// Where each window starts along an axis, counted from the image's edge.
Expr windowStarts(const Node& node, Expr pooled, size_t axis);
/// The expansion of max_pool_offsets.
Exprs offsetsFromIndices(const Node& node);

}  // namespace oge
