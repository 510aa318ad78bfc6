// Pooling over the spatial axes of an image (batch, channels, sizes...).
#pragma once

#include "primitives/window.h"

namespace oge {

namespace prim {
// Each has the attributes of a Window, and "kernel".
/// (x)
extern const Primitive max_pool;
/// (g, x): adds each element of g at the position of its window's maximum in x.
extern const Primitive max_pool_spread;
/// (x): padding counts as zeros.
extern const Primitive avg_pool;
}  // namespace prim

/// Every window must hold an element of x. Of equal maxima, the first gets the gradient.
Expr maxPool(Expr x, const Ints& kernel, const Window& window);
/// Where those maxima are, with the spatial axes flattened.
Expr maxPoolIndices(Expr x, const Ints& kernel, const Window& window);
Expr avgPool(Expr x, const Ints& kernel, const Window& window);

/// The flat position of the first maximum in each window, given an (outputs, taps) table of
/// positions for each axis.
Expr indicesOfMaxima(Expr x, const Exprs& positions);
/// The elements of each channel at flat positions, in the shape of `indices`.
Expr readPixels(Expr x, Expr indices);
/// Its adjoint: adds `values` into an image of zeros that has these sizes.
Expr addToPixels(Expr values, Expr indices, const Shape& sizes);

/// Adds zeros at the end of each spatial axis.
Expr padToSizes(Expr image, const Shape& sizes);

/// The gradient of 2 x 2 pooling without overlap as a mask, which is faster than a scatter.
/// Undefined for any other pooling.
Expr spreadOverTiles(Expr g, Expr x, const Ints& kernel, const Window& window);
/// The form of max_pool_spread that the target runs fastest.
Exprs legaliseMaxPoolSpread(const Node& node, const Target& target);

}  // namespace oge
