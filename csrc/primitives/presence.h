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
/// (first, second): the first, unless a cotangent that it watches has been differentiated in turn.
extern const Primitive by_order;
}  // namespace prim

/// Which operand a by_order node gives, once the program takes no further gradient.
size_t settledOperand(const Node& byOrder);

/// g in the runs where the scalar `present` holds. With `isZeroOtherwise`, it needs no mask.
Expr onlyIf(Expr present, Expr g, bool isZeroOtherwise = false);
/// The cotangent g of an item, taken for absent where it is all zeros. A derivative of g needs the
/// path even there, so if the program takes one, g also stays present where the item is finite.
Expr absentIfZeros(Expr g, Expr item);
/// Notices whether a gradient that is built during its life differentiates such a cotangent. A path
/// that stays present may then give NaN, as zero times infinity, where eager PyTorch has no path.
class ZerosWatch {
 public:
  ZerosWatch();
  /// Tells `assume` that the gradient must have no NaN, if it is such a one.
  void check(Expr gradient, const std::function<void(Expr, const std::string&)>& assume) const;

  /// Whether such an item has a root, a logarithm or a quotient, so that ordinary inputs give NaN.
  bool isLikely() const;

 private:
  size_t before_, singularBefore_;
};
/// False for an undefined cotangent, and true for an ordinary one.
Expr presenceOf(Expr g);
/// Whether it is present whatever its conditions are, as where each side of a branch gives a part.
/// A false answer proves nothing.
bool isAlwaysPresent(Expr g);
/// Whether any of these is present.
Expr presenceOfAny(const Exprs& cotangents);
/// What g is where it is present. Elsewhere that may be anything, unless `needsNoMask(g)`.
Expr bare(Expr g);
bool needsNoMask(Expr g);

/// Applies a function that keeps zeros, such as a reshape.
Expr keepingPresence(Expr g, const std::function<Expr(Expr)>& function);
Expr addCotangents(Expr a, Expr b);

}  // namespace oge
