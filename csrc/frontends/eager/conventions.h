#pragma once

namespace oge {

/// Sets ops/conventions.h from the gradients that the running PyTorch gives. Call it before any
/// rule is applied, while no recorder is listening. Only the first call does anything.
void adoptConventions();

}  // namespace oge
