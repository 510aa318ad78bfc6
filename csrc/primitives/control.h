// Branches and loops that are decided at run time. Both are differentiable, to any order.
// The bodies may use any outer value. They may be called more than once.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace oge {

/// Both sides give values of the same dtypes and ranks.
Exprs branch(Expr condition, const std::function<Exprs()>& whenTrue,
             const std::function<Exprs()>& whenFalse);

struct Step {
  Exprs carried;
  /// Stacked over all steps along a new first axis.
  Exprs scanned;
  /// Whether to take another step. Undefined means yes.
  Expr proceed;
};
using LoopBody = std::function<Step(Expr step, const Exprs& carried)>;

/// At most `count` steps, possibly none. Returns the last carried values, then the scanned ones.
Exprs loop(Expr count, const Exprs& initial, const LoopBody& body, Expr proceed = {});

/// A loop with one step for each row of `stacks`, which must have some. The body gets those rows,
/// and the carried values. `backwards`, it starts with the last, and so do its scanned values.
Exprs overRows(const Exprs& stacks, const Exprs& initial,
               const std::function<Step(const Exprs& rows, const Exprs& carried)>& body,
               bool backwards = false);

}  // namespace oge
