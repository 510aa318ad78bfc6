// Which files may have branches that the model does not have.
#pragma once

#include "ir/builder.h"

namespace oge {

namespace prim {
/// (condition): see onlyForSpeed.
extern const Primitive only_for_speed;
}  // namespace prim

/// Whether the file is to have an If, a Loop or a NonZero only where the model branches or the
/// algorithm iterates. Each makes a GPU wait, and rules out CUDA graphs.
inline bool avoidsBranches(const Target& target) { return target.portable || target.gpu; }

/// The condition of a branch whose second side is always right, and whose first is only faster. It
/// is false in a file that avoids branches.
Expr onlyForSpeed(Expr condition);

}  // namespace oge
