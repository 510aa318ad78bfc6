// Complex numbers. Whatever only moves or adds elements takes them as they are, and all else is
// built from their parts at once:
//
//   slice(a * b)      slice(complex(ar * br - ai * bi, ar * bi + ai * br))
//
// So the cotangent of x + iy is dL/dx + i dL/dy, as in PyTorch, and no primitive's gradient needs a
// conjugate. A rule given to withGradient does. passes/split_complex leaves only the parts.
#pragma once

#include <functional>

#include "ir/primitive.h"

namespace oge {
namespace prim {

/// (real, imag), and (z).
extern const Primitive complex, real, imag, conj;
/// (z), and (a real tensor with a last axis of 2).
extern const Primitive as_pairs, from_pairs;

}  // namespace prim

/// The parts broadcast, and have one floating dtype of at least 32 bits.
Expr complex(Expr real, Expr imag);
// These take real numbers too.
Expr real(Expr z);
Expr imag(Expr z);
Expr conj(Expr z);
Expr timesI(Expr z);
/// The conjugate transpose of the last two axes.
Expr adjoint(Expr a);
/// |z|^2.
Expr squaredMagnitude(Expr z);

/// torch.view_as_real and view_as_complex.
Expr asPairs(Expr z);
Expr fromPairs(Expr pairs);
/// The tensor that an input, a weight or a constant stands for.
Expr shownBy(Expr leaf);

/// A linear function of real numbers, applied to each part.
Expr onParts(Expr z, const std::function<Expr(Expr)>& function);

// The `ofComplex` rules.
Exprs complexProduct(const Node& node);
/// For a primitive that is linear in each of its first two operands. A complex third is a bias.
Exprs complexBilinear(const Node& node);
Exprs complexQuotient(const Node& node);
Exprs complexMagnitude(const Node& node);
Exprs complexDirection(const Node& node);

}  // namespace oge
