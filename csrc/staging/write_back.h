#pragma once

#include "staging/functionalise.h"

namespace oge {

/// The value of `parent` after `part` has been written to its `view`.
Expr writeBack(Expr parent, const ViewRule& view, Expr part);

}  // namespace oge
