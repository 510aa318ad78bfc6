#pragma once

#include "ir/rewriter.h"

namespace oge {

/// Whether a node is a run-time check, or has one in its blocks.
bool holdsCheck(const Node* node);

/// The `Finish` of a pass whose rewrites may discard an operand. In `cat([table[i], y])[n:]` the
/// slice needs only y, and the check that i is in range would go with the rest. This makes each
/// result wait for the run-time checks that it depended on before the pass, and no longer does.
Exprs keepChecks(const Block& block, const Exprs& results, Rewriter& rewriter);

}  // namespace oge
