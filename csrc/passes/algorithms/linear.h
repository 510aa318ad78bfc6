// A Jacobian is a map over directions. Each sample starts from a seed, one row of an identity
// matrix, and goes through nodes that are linear in it:
//
//     level = map_level(n)
//     seed  = cast(one_hot(level))
//     row   = (seed @ w2 * slope) @ w1
//     J     = exit_map(row, level)
//
// Nothing here asks which transform, hook or backward function has built those nodes. So whatever
// is done with them holds for the derivative that the user's program defines.
#pragma once

#include <functional>

#include "passes/algorithms/body.h"
#include "passes/places.h"

namespace oge {

namespace prim {
/// (level, stride, size): a bool vector, true at (the sample's number / stride) % size.
extern const Primitive one_hot;
}  // namespace prim

Expr oneHot(Expr level, Expr stride, Expr size);
Expr seedOf(Expr level, DType dtype);
/// Whether x is seedOf(level).
bool isSeed(Expr x, Expr level);
/// enterMap, with a one_hot in the place of the row of an identity matrix.
Expr sampleOf(Expr x, Expr level);
/// The values, from nodes of their own as far as those vary over the level. A fallback that shares
/// no large value with its shortcut keeps none of them alive.
Exprs separateCopies(const Exprs& values, Expr level);

/// The sum of steps[axis] * (the position along that axis), and the offset.
struct Ramp {
  Exprs steps;
  Expr offset;
};
/// If the elements of the int64 tensor x follow such a formula, that formula.
std::optional<Ramp> rampOf(Expr x);

/// Whether the node is a linear function of those of its operands that are `varying`, together.
bool isLinear(const Node& node, const std::function<bool(Expr)>& varying);

/// The values that are linear functions of a map's seed.
class LinearPart {
 public:
  /// Those among these nodes, which are in order.
  LinearPart(const Nodes& nodes, Expr level);
  /// Those that x is computed from.
  static LinearPart behind(Expr x, Expr level);

  bool contains(Expr x) const { return values_.contains(x); }
  const Nodes& nodes() const { return nodes_; }
  Expr seed() const { return nodes_.front()->result(); }
  /// What x, which it contains, is for another seed.
  Expr valueFor(Expr x, Expr seed) const;
  /// Whether x is still inside a map that these nodes enter or leave. It has no transpose then.
  bool crossesMapOf(Expr x) const;

 private:
  Nodes nodes_;
  std::unordered_set<Expr> values_;
};

/// Follows an axis of one value through the nodes after it that vary over a level.
class Rows {
 public:
  Rows(Expr start, int64_t axis, Expr level);

  /// Nothing if the rows are mixed on some way to x. It recurses to the values it has seen before.
  std::optional<Place> in(Expr x);

 private:
  Expr level_;
  std::unordered_map<Expr, std::optional<Place>> places_;
};

/// Applies the transpose of a linear part, from its last node back.
class Transposition {
 public:
  explicit Transposition(const LinearPart& part) : part_(&part) {}

  using Shares = std::vector<std::pair<Expr, Expr>>;
  /// For each linear operand of the node, its share of the node's cotangent.
  Shares sharesOf(const Node& node);
  void add(Expr x, Expr g);
  /// Undefined means zero.
  Expr cotangentOf(Expr x) const;

 private:
  const LinearPart* part_;
  Forms cotangents_;
  Exprs reentered_;
};

}  // namespace oge
