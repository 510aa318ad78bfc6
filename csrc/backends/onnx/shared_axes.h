#pragma once

#include "ir/builder.h"

namespace oge {

/// The graph takes axes of one name to be equal, and no runtime checks that. This adds the check.
Program checkSharedAxes(Program program);

}  // namespace oge
