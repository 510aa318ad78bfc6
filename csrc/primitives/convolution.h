// Convolution and its two adjoints. The gradient of each is written in the other two.
//
// With g the shape of conv(x, w), all three are derivatives of the one number sum(g * conv(x, w)).
// Images are (batch, channels, sizes...); kernels (out channels, in channels / groups, sizes...).
#pragma once

#include "primitives/window.h"

namespace oge {

namespace prim {
// Each has the attributes of a Window, and "groups".
/// (x, w) or (x, w, bias)
extern const Primitive conv;
/// (g, w, the spatial sizes of x...)
extern const Primitive conv_input;
/// (x, g, the spatial sizes of w...)
extern const Primitive conv_weight;
}  // namespace prim

/// The bias may be undefined, and the number of groups dynamic.
Expr conv(Expr x, Expr w, Expr bias, const Window& window, Expr groups);
/// Also the transposed convolution. The sizes of g must be those that conv gives for `sizes`.
Expr convInput(Expr g, Expr w, const Shape& sizes, const Window& window, Expr groups);
Expr convWeight(Expr x, Expr g, const Shape& kernel, const Window& window, Expr groups);

// The same three as a gather of patches and a matrix product, for any dtype and any sizes.
Expr convByPatches(Expr x, Expr w, const Window& window, Expr groups);
Expr convInputByPatches(Expr g, Expr w, const Shape& sizes, const Window& window, Expr groups);
Expr convWeightByPatches(Expr x, Expr g, const Shape& kernel, const Window& window, Expr groups);

}  // namespace oge
