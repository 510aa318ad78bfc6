// The rewrites of simplify.h. Each gets a node whose operands are already simple, and returns
// a value of the same type, or nothing.
#pragma once

#include <map>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "primitives/repeats.h"

namespace oge {

/// Who uses what, counted before a pass. It decides only whether a rewrite pays, never whether it
/// is right.
class Usage {
 public:
  explicit Usage(const Program& program);

  /// The users of `old` now use `fresh`.
  void inherit(Expr old, Expr fresh);
  /// Whether x has one user, in its own block, so that rewriting that user makes x unnecessary.
  bool single(Expr x) const;
  /// Whether the only user of this value, from before the pass, adds it to something.
  bool isPartialSum(Expr old) const;
  /// Whether several products of three factors have these two in common.
  bool recurs(Expr a, Expr b) const;

 private:
  std::unordered_map<Expr, int> before_, after_;
  std::unordered_set<Expr> added_;
  std::map<std::pair<int64_t, int64_t>, int> pairs_;
};

/// x, just built, after the rewrites that apply to its own node.
Expr tidied(Expr x, const Usage& usage);

/// Computes before expanding, rather than after.
Expr sinkExpand(const Node& node, const Usage& usage);
/// Merges reshapes and permutations.
Expr mergeMovement(const Node& node, const Usage& usage);
/// Computes only what a slice keeps, and does not multiply what a pad adds.
Expr narrowWork(const Node& node, const Usage& usage);
/// Turns a sum of padded pieces, the gradient of a split, into their concatenation.
Expr joinPaddedTerms(const Node& node, const Usage& usage);
/// Moves signs and small factors to where they cost nothing.
Expr regroupArithmetic(const Node& node, const Usage& usage);
/// Applies the mask of a ReLU to the gradient of the max pooling after it, which is smaller.
Expr maskBeforeSpreading(const Node& node, const Usage& usage);
/// Sums the gradient of a max pooling over the image before it is spread, as for a bias.
Expr sumBeforeSpreading(const Node& node, const Usage& usage);
/// Moves a stored factor for each channel into the kernel of a convolution's gradient.
Expr scaleKernelInstead(const Node& node, const Usage& usage);
/// Adds a scatter's few updates to the other term of a sum, rather than to zeros.
Expr spareScatteredZeros(const Node& node, const Usage& usage);
/// Reads or writes whole rows where an index is the same along them.
Expr indexByRows(const Node& node);

/// Runtimes copy whole blocks where a permutation only takes one axis to another place.
bool movesOneAxis(const Ints& order);

/// Axes of a reshape's operand, and those of its result that hold the same elements.
struct AxisGroup {
  Ints from, to;
};
/// The finest such groups that can be proved, without the axes of size 1.
std::optional<std::vector<AxisGroup>> groupAxes(const Shape& from, const Shape& to);

}  // namespace oge
