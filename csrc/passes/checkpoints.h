#pragma once

#include "ir/builder.h"

namespace oge {

/// Lets the gradient of a long loop keep the values of about sqrt(n) of its n steps.
Exprs keepCheckpoints(const Exprs& results);

}  // namespace oge
