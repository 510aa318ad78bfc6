// Reads and writes at positions that are data. Indices are integers in [-size, size).
#pragma once

#include "ir/builder.h"

namespace oge {

/// numpy.take: the index, of any rank, takes the place of the axis.
Expr gather(Expr x, int64_t axis, Expr index);
/// The adjoint of gather: adds `updates` into zeros whose axis has this size. Indices may repeat.
Expr scatterAdd(Expr updates, int64_t axis, Expr index, Expr size);
/// x, with `updates` in the place of gather(x, axis, index). Of repeated indices the last wins, and
/// all receive the gradient, as in PyTorch.
Expr scatter(Expr x, int64_t axis, Expr index, Expr updates);

/// torch.gather: the index has the rank of x, and is no larger on the other axes.
Expr gatherElements(Expr x, int64_t axis, Expr index);
enum class Combine : uint8_t { Replace, Add, Multiply, Max, Min };
/// Of a scatter_elements node.
inline Combine combineOf(const Node& n) { return static_cast<Combine>(n.integer("combine")); }
/// torch.scatter_reduce with include_self. `updates` has the shape of the index. Only Replace and
/// Add have a gradient; give the others one by withGradient.
Expr scatterElements(Expr x, int64_t axis, Expr index, Expr updates, Combine combine);

/// The positions in a vector that are not zero, ascending.
Expr nonzero(Expr vector);
/// The positions of the `count` largest or smallest along an axis, in order. Ties keep their order;
/// NaN is the largest.
Expr topIndices(Expr x, int64_t axis, Expr count, bool largest);

}  // namespace oge
