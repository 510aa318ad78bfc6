#pragma once

#include "ir/builder.h"

namespace oge {

/// Computes before a loop what is the same in all of its steps.
Program hoistInvariants(const Program& program);

}  // namespace oge
