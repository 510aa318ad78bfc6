// Applies the rules that users register through onnx_grad_ext/operators.h.
#pragma once

namespace oge {

/// Gives the operator table what only libtorch can: the running release's conventions, users' rules
/// and foreign calls. Call it before any rule is applied.
void prepareOperators();

}  // namespace oge
