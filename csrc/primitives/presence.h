// Cotangents that only some runs have.
//
//     y = log(x)
//     if not y.isfinite().all(): y = x
//
// Where the branch is taken, PyTorch never goes back through log(x). A cotangent of zeros would,
// and 0 * NaN is NaN. So a cotangent carries the condition under which it is present. Gradient
// rules work on the bare value, and zeros take its place only where it meets another, or is read.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace oge {

namespace prim {
/// (value, present, bare): `bare` if `present`, else zeros, which `value` spells out.
extern const Primitive optional;
}  // namespace prim

/// Whether a node gives its first operands, and is there only to say where gradients flow.
bool isForAutograd(const Node& node);

/// g in the runs where the scalar `present` holds. With `isZeroOtherwise`, it needs no mask.
Expr onlyIf(Expr present, Expr g, bool isZeroOtherwise = false);
/// False for an undefined cotangent, and true for an ordinary one.
Expr presenceOf(Expr g);
/// Whether any of these is present.
Expr presenceOfAny(const Exprs& cotangents);
/// What g is where it is present. Elsewhere that may be anything, unless `needsNoMask(g)`.
Expr bare(Expr g);
bool needsNoMask(Expr g);

/// Applies a function that keeps zeros, such as a reshape.
Expr keepingPresence(Expr g, const std::function<Expr(Expr)>& function);
Expr addCotangents(Expr a, Expr b);

}  // namespace oge
