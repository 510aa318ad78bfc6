// The passes that follow differentiation, in order.
#pragma once

#include "ir/builder.h"

namespace oge {

/// Without what only autograd needs, and without the unused results of branches and loops.
Program neededPart(const Program& recorded);

/// What will run the program. libtorch has kernels of its own for factorisations.
enum class Runner : uint8_t { Any, Libtorch };

/// Removes the autograd identities, batches what vmap mapped, and simplifies. Raises the refusal of
/// any poison that an output needs. The result can be evaluated, emitted as ATen, or, for any
/// runner, lowered.
Program optimise(const Program& recorded, Runner runner = Runner::Any);

}  // namespace oge
