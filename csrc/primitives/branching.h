// Branches that the model does not have.
#pragma once

#include "ir/builder.h"

namespace oge {

namespace prim {
/// (condition): see onlyForSpeed.
extern const Primitive only_for_speed;
}  // namespace prim

/// The condition of a branch whose second side is always right, and whose first is only faster. It
/// is false in a file for a GPU, and in a portable one.
Expr onlyForSpeed(Expr condition);

}  // namespace oge
