// Householder's QR factorisation, with LAPACK's signs.
#pragma once

#include "ir/graph.h"

namespace oge::matrices {

struct Reflectors {
  /// R, and below it the Householder vectors without their leading 1.
  Expr packed;
  Expr scales;
};
/// Without a gradient.
Reflectors factorQr(Expr a);
/// Q b or, if `transposed`, Q^H b.
Expr applyReflectors(const Reflectors& q, Expr b, bool transposed);
/// `count` columns of Q, from the column `first` on.
Expr columnsOfQ(const Reflectors& q, Expr first, Expr count);

/// Q and R, which share the smaller of a's sizes. They have a gradient.
Exprs reducedQr(Expr a);

}  // namespace oge::matrices
