// Reductions and products. Axes may be negative; an empty list reduces nothing (see allAxes).
// The dtype stays, except that sums and products of bool are int64. Empty tensors are allowed
// wherever PyTorch allows them.
#pragma once

#include "ir/builder.h"

namespace oge {

Ints allAxes(Expr x);
/// The number of elements that a reduction over these axes takes into each result.
Expr countOver(Expr x, const Ints& axes);

Expr sum(Expr x, const Ints& axes, bool keep = false);
/// A sum that the runtime may take in any way, since its rounding does not matter.
Expr roughSum(Expr x, const Ints& axes, bool keep = false);
Expr mean(Expr x, const Ints& axes, bool keep = false);
Expr prod(Expr x, const Ints& axes, bool keep = false);
/// NaN wins. Ties share the gradient evenly.
Expr amax(Expr x, const Ints& axes, bool keep = false);
Expr amin(Expr x, const Ints& axes, bool keep = false);
Expr any(Expr x, const Ints& axes, bool keep = false);
Expr all(Expr x, const Ints& axes, bool keep = false);
/// The first of equals.
Expr argmax(Expr x, int64_t axis, bool keep = false);
Expr argmin(Expr x, int64_t axis, bool keep = false);
Expr cumsum(Expr x, int64_t axis, bool reverse = false);
Expr softmax(Expr x, int64_t axis);
Expr logSoftmax(Expr x, int64_t axis);

/// The adjoint of expand. Where only run time can tell whether an axis was broadcast, it decides.
Expr sumTo(Expr x, const Shape& shape);

/// torch.matmul: vectors and broadcast batches too.
Expr matmul(Expr a, Expr b);

}  // namespace oge
