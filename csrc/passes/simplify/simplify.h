#pragma once

#include "ir/builder.h"

namespace oge {

/// The same values for less work. The autograd identities must be gone. In a program that is
/// `legalised`, forms that the target needs are not turned back into the primitives they stand for.
Program simplify(const Program& program, bool legalised = false);

}  // namespace oge
