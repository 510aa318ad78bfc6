// Operations that only move elements. Axes may be negative; sizes and positions are exact and
// non-negative (no -1, no clamping), and may be dynamic.
#pragma once

#include "ir/builder.h"

namespace oge {

namespace prim {
/// (x, sizes...)
extern const Primitive reshape;
/// (x, sizes...): x has at most that rank.
extern const Primitive expand;
/// (x), "order"
extern const Primitive permute;
/// (x, start, length), "axis", "step"
extern const Primitive slice;
}  // namespace prim

Expr reshape(Expr x, const Shape& shape);
/// Broadcasts x to exactly this shape.
Expr expand(Expr x, const Shape& shape);
Expr permute(Expr x, const Ints& order);
/// Elements start, start + step, ...: `length` of them, all within the axis. The step is positive.
Expr slice(Expr x, int64_t axis, Expr start, Expr length, int64_t step = 1);
Expr flip(Expr x, int64_t axis);
/// Dtypes promote.
Expr concat(const Exprs& parts, int64_t axis);
/// Adds `before` and `after` elements that equal `fill`, a scalar.
Expr pad(Expr x, int64_t axis, Expr before, Expr after, Expr fill = 0);

Expr transpose(Expr x, int64_t a = -2, int64_t b = -1);
Expr moveAxis(Expr x, int64_t from, int64_t to);
Expr unsqueeze(Expr x, int64_t axis);
/// Drops an axis whose size is 1 at run time.
Expr squeeze(Expr x, int64_t axis);
/// Merges the axes from `first` to `last`, both included. A scalar becomes a vector.
Expr flatten(Expr x, int64_t first = 0, int64_t last = -1);
/// Replaces one axis with several, or with none.
Expr unflatten(Expr x, int64_t axis, const Shape& sizes);
Expr select(Expr x, int64_t axis, Expr position);
Expr stack(const Exprs& parts, int64_t axis);
/// x, with `part` in the place of slice(x, axis, start, part.size(axis), step).
Expr replaceSlice(Expr x, Expr part, int64_t axis, Expr start, int64_t step = 1);
/// The adjoint of slice: zeros of this `size` along the axis, with `part` in its place.
Expr embedSlice(Expr part, int64_t axis, Expr size, Expr start, int64_t step = 1);

/// A vector, shaped to lie along one axis of a tensor of this rank.
Expr alongAxis(Expr vector, int64_t axis, int64_t rank);
Expr full(const Shape& shape, Expr value, DType dtype);
inline Expr zeros(const Shape& shape, DType dtype) { return full(shape, 0, dtype); }
inline Expr fullLike(Expr x, Expr value) { return full(x.shape(), value, x.dtype()); }
inline Expr zerosLike(Expr x) { return fullLike(x, 0); }
/// 0, 1, ..., count - 1 in int64.
Expr iota(Expr count);

/// The shape with one size changed.
Shape withSize(Shape shape, int64_t axis, Expr size);

}  // namespace oge
