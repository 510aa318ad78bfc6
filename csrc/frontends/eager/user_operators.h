// Applies the rules that users register through onnx_grad_ext/operators.h.
#pragma once

#include "frontends/eager/concrete_call.h"

namespace oge {

/// For a run that is not recorded: gives the results of a call the gradient that a recorder would.
void applyRegisteredRules(const c10::OperatorHandle& op, const Arguments& arguments,
                          const Tensors& results);

/// Gives the operator table what only libtorch can: the running release's conventions, users' rules
/// and foreign calls. Call it before any rule is applied.
void prepareOperators();

}  // namespace oge
