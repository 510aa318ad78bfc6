// What the user has declared of dynamic sizes, and the conditions that this settles.
//
//   n <= 512, m = 2 n       n > 512: false       m % 2 == 0: true       n > 7: open
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "frontends/eager/assumptions.h"

namespace oge {

class Ranges {
 public:
  /// The ends belong to the range, and may be infinite.
  void bound(Expr size, double low, double high);
  /// size = factor root + offset. Without a root, for some whole number.
  void derive(Expr size, Expr root, int64_t factor, int64_t offset);

  /// The value of a bool scalar, if it has but one. The graph then checks that.
  std::optional<bool> settle(Expr condition, Assumptions& assumptions) const;
  /// The same answer, with no check in the file.
  std::optional<bool> truthOf(Expr condition) const;

 private:
  struct Interval {
    double low, high;
  };
  struct Declared {
    Expr size;
    Interval range;
    /// If it is derived.
    Expr equals;
  };

  const Declared* find(Expr size) const;
  Expr withDerivedSizes(Expr x) const;
  Interval intervalOf(Expr x) const;
  Interval ofComparison(const Node& node) const;

  std::vector<Declared> declared_;
};

/// The names of the inputs' axes that a scalar is computed from.
std::vector<std::string> axesBehind(Expr x);

}  // namespace oge
