// How the element-wise functions bring their operands to one dtype.
#pragma once

#include "ir/builder.h"

namespace oge {

/// An element-wise primitive on operands cast to `dtype`. The result is weak if they all are.
Expr applyIn(DType dtype, const Primitive& op, const Exprs& operands);
/// The same in their torch.result_type.
Expr applyPromoted(const Primitive& op, const Exprs& operands);

}  // namespace oge
