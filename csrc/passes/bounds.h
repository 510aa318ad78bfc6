// What can be known of a value's range before any input is.
#pragma once

#include <unordered_map>

#include "ir/graph.h"

namespace oge {

/// Finds the values that hold no infinity and no NaN, given that what a model multiplies by its
/// weights holds none, and that sums and products do not overflow. Any other input may hold them:
/// as a mask, say, or for a missing measurement.
class Bounds {
 public:
  /// Nodes must be added after their operands.
  void add(const Node& node);
  bool isFinite(Expr x) const { return of(x).trust == Trust::Finite; }

  enum class Trust : uint8_t {
    Finite,
    /// Finite if the inputs are.
    AsInputs,
    /// A division, a logarithm or the like may have made it infinite.
    None,
  };
  /// An infinite bound means "unbounded".
  struct Range {
    double low = 0, high = 0;
    Trust trust = Trust::None;
  };

 private:
  Range of(Expr x) const;
  /// Whether x is finite if any element of the mask is true, or if `inverted` false.
  bool isFiniteUnlessNone(Expr x, Expr mask, bool inverted, int depth) const;
  Range ofElementwise(const Node& node) const;
  Range ofOther(const Node& node, size_t output) const;

  std::unordered_map<Expr, Range> ranges_;
};

}  // namespace oge
