// Lets the layers that know libtorch add rules at run time.
#pragma once

#include "ops/table.h"

namespace oge {

/// From now on applyRule hands every call to this function.
void setRuleExtension(Exprs (*extension)(const Call&));
/// applyRule with the table alone.
Exprs applyBuiltInRule(const Call& call);
/// Why the table has no rule for a call.
std::string whyNoRule(const Call& call);

}  // namespace oge
