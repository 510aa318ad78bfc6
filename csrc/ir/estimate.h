#pragma once

#include <unordered_map>

#include "ir/graph.h"

namespace oge {

/// Guesses how large tensors are in use, for choosing the cheaper of two right forms. Examples are
/// often tiny, so a dynamic axis counts as no less than a few dozen.
class Estimate {
 public:
  double size(Expr size) { return sizeWithin(size, kDeepest); }
  double elements(Expr x);
  double bytes(Expr x);

 private:
  static constexpr int kDeepest = 64;

  double sizeWithin(Expr size, int depth);

  std::unordered_map<Expr, double> sizes_;
};

}  // namespace oge
