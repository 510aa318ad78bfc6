#pragma once

#include <functional>

#include "ir/builder.h"

namespace oge {

/// Tries the passes of algorithms.h on a pruned program. `finish` batches and simplifies a program.
/// Their result is taken only if it is clearly cheaper when finished, and keeps every run-time
/// check. Otherwise this returns finish(program).
Program withBestAlgorithm(const Program& program,
                          const std::function<Program(const Program&)>& finish);

}  // namespace oge
