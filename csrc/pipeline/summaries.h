#pragma once

#include "ir/builder.h"

namespace oge {

/// Where a program reads only a part or a summary of a constant, stores that in its place. A model
/// that uses `self.rows.mean(0)` then does not give the rows away. Weights are left as they are.
Program storeSummaries(const Program& program);

}  // namespace oge
