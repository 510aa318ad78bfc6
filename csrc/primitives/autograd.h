// Identities that say where gradients flow. optimise() removes them all.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace oge {

namespace prim {
/// (value) or (value, path): an edge of PyTorch's autograd graph. Always active, never shared.
extern const Primitive tap;
/// (value): no gradient passes.
extern const Primitive stop;
/// (value, inputs...): the gradient is a rule's.
extern const Primitive custom;
/// (values..., inputs...), "count": the gradient is what user code computes in the real engine.
extern const Primitive opaque;
}  // namespace prim

/// Whether a node gives its first operands, and is there only to say where gradients flow.
bool isForAutograd(const Node& node);

/// x, with an identity of its own that a gradient can be asked for.
Expr tap(Expr x);
/// The value of x, whose gradient goes to `path` instead.
Expr tap(Expr x, Expr path);
Expr stopGradient(Expr x);
/// A new leaf with the value of x.
inline Expr leaf(Expr x) { return tap(stopGradient(x)); }
/// x without the identities above, for looking at how it was computed.
Expr stripped(Expr x);

/// Gives one cotangent for each input; undefined means zero. It must capture no Expr: blocks are
/// rebuilt, so all that it needs comes through `inputs`.
using GradientRule = std::function<Exprs(const Exprs& inputs, Expr result, Expr g)>;
/// `result` with a gradient of its own: for kinks, ties, stability or speed. Inputs may be
/// undefined.
Expr withGradient(Expr result, const Exprs& inputs, GradientRule rule);

/// `values`, whose gradient with respect to `inputs` is given later, to Backward::add.
Exprs opaque(const Exprs& values, const Exprs& inputs);

}  // namespace oge
