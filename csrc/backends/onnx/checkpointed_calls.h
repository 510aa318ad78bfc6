#pragma once

#include "ir/graph.h"

namespace oge {

/// Does what torch.utils.checkpoint asks for: the backward pass computes the values of such a call
/// again from its arguments, and only when it gets there.
Program recomputeCheckpointedCalls(const Program& legalised);

}  // namespace oge
