// What the decisions on one path through a model have shown, and the later ones that this settles.
//
//   n == m, m > 1       n == 1: false       2 n == 2 m: true       n > 7: open
#pragma once

#include <limits>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ir/polynomial.h"

namespace oge {

class Facts {
 public:
  /// Both take a bool scalar.
  void learn(Expr condition, bool truth);
  std::optional<bool> truthOf(Expr condition) const;

 private:
  static constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  static constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();

  /// The values of `sizes`, a polynomial with no constant term and a positive last coefficient.
  /// The ends belong to it.
  struct Range {
    Polynomial sizes;
    int64_t low = kLowest, high = kHighest;
    Ints holes = {};
  };

  /// The range in which a comparison of sizes holds.
  std::optional<Range> rangeOf(Expr comparison) const;
  Range knownOf(const Polynomial& sizes) const;
  Polynomial substituted(Expr atom) const;
  Polynomial substituted(const Polynomial& p) const;
  void narrow(const Range& range, bool isInside);

  std::unordered_map<Expr, bool> truths_;
  /// What a size equals, in terms of earlier sizes.
  std::unordered_map<Expr, Polynomial> equals_;
  /// A later range of the same sizes replaces an earlier one.
  std::vector<Range> ranges_;
};

}  // namespace oge
