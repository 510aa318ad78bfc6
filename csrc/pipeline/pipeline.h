// The passes that follow differentiation, in order.
#pragma once

#include "ir/builder.h"

namespace oge {

/// Without what only autograd needs, and without the unused results of branches and loops.
Program neededPart(const Program& recorded);

/// Removes the autograd identities, batches what vmap mapped, and simplifies. Raises the refusal of
/// any poison that an output needs. The result can be evaluated, emitted as ATen, or lowered.
Program optimise(const Program& recorded);

}  // namespace oge
