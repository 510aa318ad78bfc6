// The passes that follow differentiation, in order.
#pragma once

#include "ir/builder.h"
#include "onnx/model.h"

namespace oge {

/// Removes the autograd identities, batches what vmap mapped, and simplifies. Raises the refusal of
/// any poison that an output needs. The result can be evaluated, emitted as ATen, or lowered.
Program optimise(const Program& recorded);

/// Legalises an optimised program for the target, and emits it. Every input stays, used or not.
OnnxModel lowerToOnnx(const Program& optimised, const Target& target);

}  // namespace oge
