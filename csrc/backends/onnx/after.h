#pragma once

#include "ir/primitive.h"

namespace oge {

/// x, but a runtime has it only once it has computed all of `earlier`. So what is computed from it
/// is neither folded at load, nor merged with the same work on x itself, nor run early. It copies
/// nothing. It has only an ONNX form, so it is for the last passes. It must not be
/// reshaped next, or ONNX Runtime merges the two and drops the wait.
Expr after(Expr x, const Exprs& earlier);

}  // namespace oge
