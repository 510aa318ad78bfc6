// Arithmetic on int64 scalars, in a canonical form, so that equal sizes are the same value.
//
// A size is a polynomial over atoms: size_of, size_quotient, size_relu, size_broadcast, or any
// other int64 scalar. The ordinary operators of primitives/elementwise.h come here for such
// operands.
#pragma once

#include <optional>
#include <vector>

#include "ir/builder.h"

namespace oge {

namespace prim {
/// (x), "axis": a size that is known only at run time.
extern const Primitive size_of;
/// (atoms...), "terms": see termsOf.
extern const Primitive polynomial;
/// (a, b): a / b rounded down.
extern const Primitive size_quotient;
/// (a): max(a, 0).
extern const Primitive size_relu;
/// (sizes...): the one that is not 1, or 1.
extern const Primitive size_broadcast;
}  // namespace prim

/// Whether x is an int64 scalar.
bool isSizeLike(Expr x);

/// Whether x may have wrapped around, as a large multiple of a number from the data may. Sums and
/// products of such a polynomial are right, but its quotients and its order cannot be read off it.
bool mayWrap(Expr x);
/// Whether x is made of a number from the data that is not known to be a size. It may then lie at
/// an end of int64, where its negation and its difference from another number wrap around.
bool mayBeExtreme(Expr x);

Expr addSizes(Expr a, Expr b);
Expr subtractSizes(Expr a, Expr b);
Expr multiplySizes(Expr a, Expr b);
/// Rounds down. A polynomial that `b` divides is divided at once, even if `b` might be 0.
Expr divideSizes(Expr a, Expr b);
Expr largerSize(Expr a, Expr b);
Expr smallerSize(Expr a, Expr b);
Expr broadcastSizes(Expr a, Expr b);
Shape broadcastShapes(const Shape& a, const Shape& b);
Expr numel(const Shape& shape);

/// Whether a >= b holds for all sizes, as far as can be shown.
bool provablyAtLeast(Expr a, Expr b);
bool provablyDifferent(Expr a, Expr b);

/// The size in the example, if known. For choosing the faster of two right forms, and for messages.
std::optional<int64_t> exampleOf(Expr size);
/// The sizes, if all are constants.
std::optional<Ints> staticSizes(const Shape& shape);
Shape toShape(const Ints& sizes);
/// A size that must be a constant. If it is not, refuses, saying that `what` must be fixed.
int64_t fixedSize(Expr size, const char* what);

/// One term of a `polynomial` node: the coefficient times the product of the factors.
struct Term {
  int64_t coefficient = 0;
  Exprs factors;
};
std::vector<Term> termsOf(const Node& polynomial);

}  // namespace oge
