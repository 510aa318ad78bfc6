#pragma once

#include "ir/builder.h"

namespace oge {

/// The same values for less work. The autograd identities must be gone.
Program simplify(const Program& program);

}  // namespace oge
