// Eigenvalues of Hermitian matrices, and singular values, with PyTorch's gradients.
//
// A vector is only fixed up to its sign, or phase. Here its *leading* element, the first that is
// within kLeadingShare of the largest, is real and positive.
#pragma once

#include "ir/graph.h"

namespace oge::matrices {

/// Not 1, since the elements of a symmetric system's vectors tie, and rounding would choose.
inline constexpr double kLeadingShare = 0.9;

struct Eigensystem {
  /// Ascending.
  Expr values;
  /// As columns.
  Expr vectors;
};
/// It reads the lower triangle. The gradient is Hermitian, as if both had been read.
Eigensystem eigensystem(Expr a);

/// a is left diag(values) right^H. There are as many values as the shorter side has, descending.
/// The right vectors follow the convention, and the left ones follow them.
struct SingularSystem {
  Expr left, values, right;
};
SingularSystem singularSystem(Expr a);

/// No derivative of the values depends on the vectors' signs, so these two leave them open.
Expr eigenvalues(Expr a);
Expr singularValues(Expr a);

/// Orthonormal columns, followed by the rest of their QR factorisation's Q, with no gradient.
Expr completedBasis(Expr columns);

}  // namespace oge::matrices
