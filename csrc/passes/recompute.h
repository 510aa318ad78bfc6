#pragma once

#include "ir/graph.h"

namespace oge {

/// Has the backward pass compute cheap forward values again, where that frees much memory. It must
/// be the last pass: any other would merge the two computations.
Program recomputeCheapValues(const Program& legalised);

}  // namespace oge
