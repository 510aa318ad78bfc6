// Where a value under a map over directions can be other than zero.
//
// A seed is zero except at the direction's own position. Element-wise products keep that, a shift
// moves it, a convolution widens it, and a sum or a matrix product over that axis ends it:
//
//     seed                  position - direction is 0
//     conv(seed, 3 taps)    position - direction is -1, 0 or 1
//
// None of this needs the size of the axis, so it holds for dynamic ones.
#pragma once

#include <optional>

#include "passes/algorithms/body.h"
#include "passes/places.h"

namespace oge {

/// A direction's number is made of digits, such as the row and the column of a pixel. This one is
/// (number / stride) % size.
struct Digit {
  Expr stride, size;
};

/// The value is zero unless
///
///     0 <= positionScale * position - digitScale * digit - offset < width
///
/// If it is cyclic, that difference counts modulo digitScale * (the digit's size).
struct Band {
  Place place;
  Expr offset = 0;
  int64_t width = 1, positionScale = 1, digitScale = 1;
  bool cyclic = false;

  /// Directions whose digits are this far apart, or further, never meet.
  int64_t period() const { return (width - 1) / digitScale + 1; }
  /// Whether the position is the digit.
  bool isExact(const Digit& digit) const;
};

/// What is known of a map's values for one digit. A value that is in neither set does not depend on
/// the digit.
struct Bands {
  Digit digit;
  std::unordered_map<Expr, Band> banded;
  std::unordered_set<Expr> mixed;
};

/// One entry for each digit, the outermost first. `nodes` are those that vary over the level.
std::vector<Bands> findBands(const Nodes& nodes, Expr level);

}  // namespace oge
